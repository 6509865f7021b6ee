"""A problem's version covers the data files that it names."""

import shutil

import pytest

from harness.cli.judging import judge_and_publish
from harness.results.ranking import boards
from harness.results.store import Store
from harness.sources.data_files import problem_version
from harness.sources.discover import find_jobs, find_problems
from harness.sources.paired import problem_hash

from texts import lay_out, problem, solution

TOP = "import glob, os\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


def version(folder):
    return problem_version(find_problems(folder / "problems")[0])


def changes(folder, code, file):
    lay_out(folder, f"{TOP}{code}\n{problem('return x')}")
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text("1")
    before = version(folder)
    (folder / file).write_text("22")
    return version(folder) != before


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("torch.load(HERE / 'w.pt')", "problems/w.pt"),
        ("np.load(os.path.join(os.path.dirname(__file__), 'data', 'table.npy'))", "problems/data/table.npy"),
        ("open(HERE / '../shared/sizes')", "shared/sizes"),
        ("load_file(HERE.parent / 'shared' / 'w.safetensors')", "shared/w.safetensors"),
        ("open('in the working directory.txt')", "work/in the working directory.txt"),
        ("open('ROOT/far/away[1].bin')", "far/away[1].bin"),
        ("open(f'{HERE}/data/w.pt')", "problems/data/w.pt"),
        ("open(os.path.dirname(__file__) + '/w.pt')", "problems/w.pt"),
        ("[torch.load(HERE / f'part_{n}.pt') for n in range(3)]", "problems/part_2.pt"),
        ("open(HERE / 'part_%02d.pt' % 2)", "problems/part_02.pt"),
        ("np.load(Path(__file__).with_suffix('.npy'))", "problems/p.npy"),
        ("list(map(torch.load, HERE.glob('*.pt')))", "problems/any.pt"),
        ("list(map(open, (HERE / 'tables').iterdir()))", "problems/tables/any"),
        (
            "open(HERE / 'w.pt')\ndef make():\n    torch.save(1, 'w.pt')\nif __name__ == '__main__':\n    make()",
            "problems/w.pt",
        ),
        ("open(HERE / 'w.pt'), '~\\0', '\\ud800/*.pt', 'x' * 9999", "problems/w.pt"),
        ("from _helper import TABLE", "problems/table.csv"),
    ],
)
def test_a_file_that_it_reads(tmp_path, code, file):
    (tmp_path / "problems").mkdir()
    (tmp_path / "problems" / "_helper.py").write_text("TABLE = open(HERE / 'table.csv')")
    assert changes(tmp_path, code.replace("ROOT", str(tmp_path)), file)


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("torch.load(HERE / 'w.pt')", "problems/other.pt"),
        ("# open('w.pt')", "problems/w.pt"),
        ("open(HERE / 'calls.txt', 'a')", "problems/calls.txt"),
        ("KEPT = HERE / 'kept.pt'\ntorch.save(torch.ones(1), KEPT)\ntorch.load(KEPT)", "problems/kept.pt"),
        ("os.listdir('..'), open(f'{HERE}.csv'), '.', '/'", "results.csv"),
        ("class ModelNew:\n    tuned = open(HERE / 'tuned.json')", "problems/tuned.json"),
    ],
)
def test_a_file_that_the_reference_does_not_read(tmp_path, code, file):
    assert not changes(tmp_path, code, file)


def test_a_version_depends_on_no_place_and_without_data_on_the_text_alone(tmp_path):
    assert changes(tmp_path, "open(HERE / 'w.pt')", "problems/w.pt")
    shutil.copytree(tmp_path / "problems", tmp_path / "copy" / "problems")
    assert version(tmp_path / "copy") == version(tmp_path)
    (tmp_path / "problems" / "w.pt").unlink()
    assert version(tmp_path) == problem_hash((tmp_path / "problems" / "p.py").read_text())


@pytest.mark.slow
def test_results_from_before_a_change_of_data_stand_in_a_table_of_their_own(tmp_path, evaluator):
    text = TOP + problem("return x * 2", "torch.randn(24, 40) * float((HERE / 'scale.txt').read_text())")
    lay_out(tmp_path, text, right=solution("return x + x"), broken="class ModelNew(")
    store = Store(tmp_path / "results")

    def tables_after_judging(scale, *targets):
        (tmp_path / "problems" / "scale.txt").write_text(scale)
        jobs = find_jobs(tmp_path / "problems", tmp_path / "solutions", targets)
        judge_and_publish(jobs, evaluator, store, force=False)
        found = boards(store.read().records)
        return [(board.outdated, [entry.record.solution for entry in board.entries]) for board in found]

    assert tables_after_judging("1") == [(False, ["right", "broken"])]
    assert tables_after_judging("3", tmp_path / "solutions/p/right.py") == [(False, ["right"]), (True, ["broken"])]
