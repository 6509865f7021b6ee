"""The records that earlier releases stored keep opening, with every field.

Those in format_1 and published_0_1_2 are 0.1.2's, and those in published_0_2_0 are 0.2.0's. Never write them again.
"""

import csv
import json
import shutil

import pytest

from harness.cli.main import main
from harness.report.publish import publish_store
from harness.results.store import Store

from texts import ROOT

FOLDERS = [ROOT / "tests" / name for name in ("format_1", "published_0_1_2", "published_0_2_0")]


def stored_in(folder):
    return [json.loads(path.read_text()) for path in folder.glob("records/*/*/*.json")]


def leaves(data, path=()):
    """Every value by its path. A list is there with its length, so that an empty one counts too."""
    if isinstance(data, dict):
        return {at: leaf for key, value in data.items() for at, leaf in leaves(value, (*path, key)).items()}
    if isinstance(data, list):
        return {path: len(data)} | leaves(dict(enumerate(data)), path)
    return {path: data}


@pytest.mark.parametrize("folder", [*FOLDERS, *(ROOT / "results").glob("nvidia-*")], ids=lambda folder: folder.name)
def test_every_stored_field_comes_back_equal(folder):
    contents, stored = Store(folder).read(), stored_in(folder)
    assert stored and len(contents.records) == len(stored) and not contents.unreadable
    read = {record.created: leaves(record.to_dict()) for record in contents.records}
    for data in stored:
        assert {at: read[data["created"]].get(at, "lost") for at in leaves(data)} == leaves(data)


@pytest.mark.parametrize("release", [FOLDERS[:2], FOLDERS[2:]], ids=["0.1.2", "0.2.0"])
def test_each_release_is_covered_by_failures_timings_profiles_and_builds(release):
    stored = [data for folder in release for data in stored_in(folder)]
    assert all(any(data[name] for data in stored) for name in ("failures", "timings", "profiles", "builds"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_they_are_published_and_scored_and_left_as_they_are(folder, tmp_path, capsys):
    copy = shutil.copytree(folder, tmp_path / "results")
    assert publish_store(Store(copy)) == ()
    with (copy / "results.csv").open(encoding="utf-8") as file:
        rows = {(row["problem"], row["solution"], row["verdict"]) for row in csv.DictReader(file)}
    assert rows == {(data["problem"], data["solution"], data["verdict"]) for data in stored_in(folder)}
    assert main(["score", str(copy), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert sum(sum(one["summary"]["verdicts"].values()) for one in scores) == len(rows)
    assert all(path.read_bytes() == (copy / path.relative_to(folder)).read_bytes() for path in folder.rglob("*.json"))
