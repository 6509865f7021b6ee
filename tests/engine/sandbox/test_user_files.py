"""Which paths stand for a user's folder without its hidden files and results, and which the variables name."""

import re

from harness.engine.sandbox import system_files, user_files
from harness.system import variables
from harness.system.paths import is_within, with_links

from texts import ROOT


def shown(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return {path.removeprefix(f"{root}/") for path in user_files.public([str(root)]).paths}


def test_only_a_folder_with_something_to_hide_is_taken_apart(tmp_path):
    assert shown(tmp_path, "a/b/c", "d/e", "d/f/g") == {str(tmp_path)}
    assert shown(tmp_path, "d/.env") == {"a", "d/e", "d/f"}


def test_results_among_the_users_own_files(tmp_path):
    record = f"records/p/s/{1:020}.cpu.json"
    files = (record, "results.csv", "leaderboard.html", "mine.py", f"out/{record}", "out/x", "data/records/1.csv")
    assert shown(tmp_path, *files) == {"mine.py", "data"}


def test_what_is_too_far_to_search_is_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(user_files, "MOST_FOLDERS", 3)
    assert shown(tmp_path, "a/near", "a/far/.env", "b/near") == {"a/near", "b"}


def test_the_systems_secrets_are_not_among_its_files():
    secrets = ("/etc/shadow", "/etc/ssh/ssh_host_rsa_key", "/etc/ssl/private/key.pem", "/etc/pip.conf", "/root/.ssh")
    assert not any(is_within(path, system_files.paths()) for path in secrets)
    assert user_files.public(["/", "/etc", "/dev"]).paths == ()


def test_links_on_the_way(tmp_path):
    (tmp_path / "real").mkdir()
    for name, target in (("first", "second/../real"), ("second", tmp_path / "real"), ("circle", "circle")):
        (tmp_path / name).symlink_to(target)
    assert with_links(f"{tmp_path}/first/x") == [f"{tmp_path}/{name}" for name in ("first", "second", "real/x")]
    assert set(with_links(f"{tmp_path}/circle")) == {f"{tmp_path}/circle"}


def test_the_paths_that_variables_name():
    given = {
        "CPATH": "/a:/b c",
        "NVCC_APPEND_FLAGS": "-O3 -I/d --x=/e",
        "TMPDIR": "/f",
        "DATA": "/g",
        "TVM_CACHE_DIR": "/h",
    }
    assert set(variables.named_paths(given)) == {"/a", "/b", "/b c", "/d", "/e"}


def test_the_docs_list_every_variable():
    listed = set(re.findall(r"`([^`\s]+)`", (ROOT / "docs" / "sandbox.md").read_text()))
    assert {*variables.OF_THE_SESSION, *variables.OF_THE_TOOLS, *variables.NEVER} - listed == {"HARNESS_BUILDS_FOR"}
