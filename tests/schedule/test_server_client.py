"""`--server` and `Evaluator(server=...)`."""

import json
import os
import signal
import socket
from dataclasses import replace

import pytest

from harness import Evaluator, HarnessError, Settings, UsageError
from harness.cli.main import main
from harness.plain import from_plain
from harness.record import FORMAT
from harness.results.store import Store
from harness.schedule.server import client
from harness.schedule.server.messages import Offer

from servers import PROBLEM, Server, sample
from texts import lay_out, problem, run_eval, solution, wait_for


def test_a_laptop_without_a_compiler_sends_its_files_and_resumes(real_server, tmp_path, capsys):
    reads = "import json, os, _half\nBY = json.load(open(os.path.dirname(__file__) + '/tables/by.json'))"
    flags = lay_out(tmp_path, problem("return x * 3"), mine=solution("return _half.times(x, BY)", reads))
    (folder := tmp_path / "solutions" / "p").joinpath("tables").mkdir()
    (folder / "tables" / "by.json").write_text("3")
    (folder / "_half.py").write_text("def times(x, by):\n    return x * by")
    flags += ["--server", real_server.url, "--check-only"]

    def newest():
        return Store(tmp_path / "results").read().records[-1]

    done = run_eval(*flags, env=os.environ | {"PATH": "", "CXX": ""}, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Traceback")) == (0, 0) and "1 correct" in done.stdout
    first = newest()
    assert (first.solution_path, first.settings.sandbox) == ("solutions/p/mine.py", "strict")
    assert {found.name for found in first.dependencies} == {"solutions/p/_half.py", "solutions/p/tables/by.json"}
    assert run_eval(*flags, cwd=tmp_path).returncode == 0 and newest() == first
    (folder / "tables" / "by.json").write_text("[3")
    assert main(["explain", str(folder / "mine.py"), *flags, "--json"]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert "JSONDecodeError" in explained["result"]["reason"] and f"{folder}/mine.py" in explained["log"]


def test_ncu_and_ray_are_refused_with_a_server(real_server, tmp_path, capsys):
    flags = lay_out(tmp_path, PROBLEM, mine=solution("return x"))
    explain = ["explain", str(tmp_path / "solutions" / "p" / "mine.py"), *flags, "--ncu"]
    assert main([*explain, "--server", real_server.url]) == 2 and "--server" in capsys.readouterr().err
    assert main([*flags, "--server", real_server.url, "--ray", "local"]) == 2 and "not both" in capsys.readouterr().err


def test_it_outlasts_restarts_and_cancels_what_it_no_longer_wants(tmp_path, monkeypatch):
    with Server(tmp_path, "--mode", "eval", "--timeout", 9, "--max-queue", 1, "--max-body", 1) as server:
        monkeypatch.setenv("HARNESS_SERVER", server.url)
        monkeypatch.setattr(client, "_FULL_PAUSE_S", 0.05)
        with Evaluator() as evaluator:
            assert (evaluator.card.name, evaluator.settings.mode) == ("Card A", "eval")
            asked = replace(evaluator.settings, timeout_s=99, sandbox="off", mode="train")
            held = evaluator.submit(PROBLEM, sample("held", holds=True), asked)
            wait_for(lambda: server.events("held"))
            behind = evaluator.submit(PROBLEM, sample("behind"))  # the queue is full
            assert "1 MiB" in evaluator.evaluate(PROBLEM, sample("large") + "#" * (2 << 20)).reason
            for how in (signal.SIGKILL, signal.SIGINT):
                server.stop(how)
                server.start("--timeout", 9)
            server.release("held")
            assert held.result().settings == replace(asked, timeout_s=9, sandbox="strict")
            assert behind.result().verdict == "correct"

            same = [evaluator.submit(PROBLEM, sample("same"), reuse=reuse).result() for reuse in (True, True, False)]
            assert same[0] == same[1] != same[2]

            dropped, left = (evaluator.submit(PROBLEM, sample(name, holds=True)) for name in ("dropped", "left"))
            wait_for(lambda: server.events("dropped") and server.events("left"))
            assert dropped.cancel()
            wait_for(lambda: "cancelled" in server.events("dropped"))
        assert isinstance(left.exception(), HarnessError)
        wait_for(lambda: "cancelled" in server.events("left"))


def test_the_token_comes_from_the_variable_or_the_url_and_is_never_shown(tmp_path, monkeypatch):
    with Server(tmp_path, HARNESS_TOKEN="sesame") as server:
        for url in (server.url, server.url.replace("//", "//x:barley@")):
            with pytest.raises(UsageError, match="HARNESS_TOKEN") as raised:
                Evaluator(server=url)
            assert "barley" not in str(raised.value)
        Evaluator(server=server.url.replace("//", "//x:sesame@") + "/").close()
        monkeypatch.setenv("HARNESS_TOKEN", "sesame\n")
        with pytest.raises(UsageError, match="runs on cuda"):
            Evaluator(Settings(device="cpu"), server=server.url)
        with pytest.raises(UsageError, match="not this harness's server"):
            Evaluator(server=f"{server.url}/other")
        with Evaluator(server=server.url.removeprefix("http://")) as evaluator:
            monkeypatch.setattr(client, "RECONNECT_S", 0.2)
            future = evaluator.submit(PROBLEM, sample("lost", holds=True))
            wait_for(lambda: server.events("lost"))
            server.stop()
            with pytest.raises(HarnessError, match="Lost the server"):
                future.result()


def test_a_server_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT_S", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match=r"Cannot reach the server at http://127\.0\.0\.1"):
            Evaluator(server=f"http://x:sesame@127.0.0.1:{closed.getsockname()[1]}")
    for url in ("ftp://localhost", "http://", "localhost:port"):
        with pytest.raises(UsageError, match="no HTTP URL"):
            Evaluator(server=url)


def test_a_server_that_times_by_another_method_is_refused(real_server, monkeypatch):
    monkeypatch.setattr(client, "FORMAT", FORMAT + 1)
    with pytest.raises(UsageError, match=f"records of format {FORMAT}.*Upgrade the server"):
        Evaluator(server=real_server.url)
    offer = real_server.call("/judge")[1]
    assert offer.pop("format") == FORMAT and from_plain(Offer, offer).format == 1  # as 0.2.0 sends it
