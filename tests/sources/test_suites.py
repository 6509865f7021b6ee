"""Finding and reading the files of SOL-ExecBench, FlashInfer Trace and KernelBench-Hard."""

import codecs
import copy
import json

import pytest

from harness.job import Job, Source
from harness.results.resume import is_up_to_date
from harness.schedule.ledger import key_of
from harness.sources.data_files import problem_version
from harness.sources.discover import default_solutions, find_jobs, find_problems
from harness.sources.suites.axes import workload_names

from made_records import record
from suite_files import (
    DEFINITION,
    FROM_A_FILE,
    REFERENCE,
    flashinfer,
    hard,
    json_solution,
    save_gain,
    sol_execbench,
    workload,
    write,
)
from texts import problem, solution

GONE = object()


def jobs_in(problems, solutions=None, *targets):
    return find_jobs(problems, solutions or default_solutions(problems), targets)


def rows(*arguments):
    return sorted(job.row for job in jobs_in(*arguments))


def changed(data, field, value):
    *outer, last = (
        int(part) if part.isdigit() else part for part in field.replace("[", ".").replace("]", "").split(".")
    )
    inner = data = copy.deepcopy(data)
    for part in outer:
        inner = inner[part]
    inner.pop(last) if value is GONE else inner.__setitem__(last, value)
    return data


def test_sol_execbench_is_read_as_it_lies(tmp_path):
    for language in ("cuda", "triton"):  # one definition, twice
        sol_execbench(folder := tmp_path / "examples" / language / "scale")
        write(folder / "solution_a.json", json_solution(language))
        write(folder / "main.py", REFERENCE)
        write(folder / "config.json", {"iterations": 3, "spec": "not a solution"})
    write(tmp_path / "examples" / "setup.py", "print('a script')")
    both = [("scale_rows", "cuda"), ("scale_rows", "triton")]
    assert rows(tmp_path / "examples") == both and len(find_problems(tmp_path)) == 1
    elsewhere = tmp_path / "none", tmp_path / "none"
    assert rows(*elsewhere, tmp_path / "examples") == both
    assert rows(folder) == rows(*elsewhere, folder / "solution_a.json") == rows(*elsewhere, folder) == both[1:]


def test_definitions_that_share_only_their_name_keep_their_own_solutions(tmp_path):
    for count in (1, 2):
        sol_execbench(tmp_path / f"v{count}", workload(count))
        write(tmp_path / f"v{count}" / "solution.json", json_solution())
    assert rows(tmp_path) == [("v1", "mine"), ("v2", "mine")]
    write(tmp_path / "far" / "other.json", json_solution("other"))
    assert "may be for v1 or v2" in jobs_in(tmp_path)[-1].problem.fault


def test_a_json_solution_anywhere_belongs_to_the_definition_that_it_names(tmp_path):
    flashinfer(root := tmp_path / "trace")
    flashinfer(root, name="other")
    write(root / "solutions" / "me" / "a" / "b" / "c" / "d" / "x.json", json_solution(language="python"))
    write(root / "solutions" / "y.json", json_solution("second") | {"definition": "other"})
    assert rows(root / "definitions" / "affine" / "other.json") == [("other", "second")]
    write(root / "solutions" / "scale_rows" / "plain.py", REFERENCE)
    assert rows(root) == [("other", "second"), ("scale_rows", "mine"), ("scale_rows", "plain")]
    write(root / "solutions" / "z.json", json_solution("lost") | {"definition": "absent"})
    assert "`definition` of" in jobs_in(root)[-1].problem.fault


def test_suites_and_model_files_share_a_folder(tmp_path):
    sol_execbench(tmp_path / "problems" / "scale")
    write(tmp_path / "problems" / "p.py", problem("return x"))
    write(tmp_path / "solutions" / "p" / "a.py", solution("return x"))
    write(tmp_path / "solutions" / "b" / "solution.json", json_solution("b", {"kernel.py": None}))
    write(tmp_path / "solutions" / "b" / "kernel.py", REFERENCE)
    assert rows(tmp_path / "problems") == [("p", "a"), ("scale_rows", "b")]


def test_kernelbench_hards_runs_find_their_problem_and_card(tmp_path):
    hard(folder := tmp_path / "hard" / "problems-h100" / "01_gemm")
    hard(tmp_path / "hard" / "problems-b200" / "01_gemm", '[{"rows": 2}]')
    write(folder / "check.py", "print('PASS')")
    write(folder / "solution.py", "class Model: ...")
    write(tmp_path / "runs" / "b200" / "day_model_01_gemm_solution.py.txt", "class Model: ...")
    assert rows(tmp_path) == [
        ("hard/problems-b200/01_gemm", "day_model_01_gemm"),
        ("hard/problems-h100/01_gemm", "solution"),
    ]
    write(tmp_path / "mine" / "01_gemm" / "a.py", "class Model: ...")
    write(tmp_path / "mine" / "night_01_gemm" / "solution.py", "class Model: ...")
    assert rows(folder.parent, tmp_path / "mine") == [("01_gemm", "a"), ("01_gemm", "night_01_gemm")]


def test_files_as_editors_save_them_are_the_same_problem(tmp_path):
    file = sol_execbench(tmp_path, workload(2), workload(3))
    (before,) = find_problems(tmp_path)
    file.write_bytes(json.dumps(DEFINITION).encode("utf-16"))
    lines = (tmp_path / "workload.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "workload.jsonl").write_bytes(codecs.BOM_UTF8 + lines)
    (after,) = find_problems(tmp_path)
    assert (after.fault, problem_version(after)) == ("", problem_version(before))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", GONE),
        ("axes", []),
        ("axes.half.value", -1),
        ("axes.rows.type", "free"),
        ("axes.width.expression", "half / 3"),
        ("axes.width.expression", "__import__('os')"),
        ("axes.width.expression", "9 ** 9 ** 9"),
        ("inputs.x.dtype", "float33"),
        ("inputs.x.shape", GONE),
        ("inputs.x.shape[1]", "depth"),
        ("inputs", dict(reversed(DEFINITION["inputs"].items()))),
        ("outputs", {}),
        ("reference", "def run(:"),
        ("reference", "def walk(): ..."),
        ("custom_inputs_entrypoint", "absent"),
    ],
)
def test_a_malformed_definition_names_the_field(tmp_path, field, value):
    write(sol_execbench(tmp_path), changed(DEFINITION, field, value))
    assert f"`{field}`" in find_problems(tmp_path)[0].fault


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("uuid", GONE),
        ("axes.rows", GONE),
        ("axes.rows", "12"),
        ("inputs.shift.value", GONE),
        ("inputs.shift.type", "custom"),
        ("inputs.gain.tensor_key", GONE),
        ("inputs.gian", {"type": "random"}),
        ("tolerance.max_atol", "tight"),
    ],
)
def test_a_malformed_workload_names_its_line_and_the_field(tmp_path, field, value):
    bad = changed(workload(3, gain=FROM_A_FILE) | {"tolerance": {}}, field, value)
    sol_execbench(tmp_path / "sol", workload(2), bad)
    flashinfer(tmp_path / "trace", workload(2), bad)
    assert f"workload.jsonl, line 2: `{field}`" in find_problems(tmp_path / "sol")[0].fault
    assert f"scale_rows.jsonl, line 2: `workload.{field}`" in find_problems(tmp_path / "trace")[0].fault


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", GONE),
        ("definition", 3),
        ("spec", GONE),
        ("spec.languages", ["triton", "cutlass"]),
        ("spec.languages", ["rust"]),
        ("spec.entry_point", "main.py"),
        ("spec.entry_point", "other.py::run"),
        ("spec.destination_passing_style", "no"),
        ("sources[0].path", "../main.py"),
        ("sources[0].content", GONE),
    ],
)
def test_a_malformed_solution_has_a_row_that_names_the_field(tmp_path, field, value):
    sol_execbench(tmp_path)
    write(tmp_path / "mine.json", changed(json_solution(), field, value))
    (job,) = jobs_in(tmp_path)
    assert job.row == ("scale_rows", "mine") and f"`{field}`" in job.solution.fault


def test_a_file_that_is_cut_short_spoils_only_its_own_row(tmp_path):
    flashinfer(tmp_path)
    flashinfer(tmp_path, name="other")
    write(tmp_path / "workloads" / "affine" / "other.jsonl", '{"definition": "oth')
    write(tmp_path / "solutions" / "cut.json", json.dumps(json_solution())[:-20])
    assert [found.fault[:30] for found in find_problems(tmp_path)] == ["Cannot read other.jsonl: line ", ""]
    (job,) = jobs_in(tmp_path)
    assert job.row == ("scale_rows", "cut") and "is not valid JSON" in job.solution.fault


def test_a_malformed_problem_yaml_names_the_field(tmp_path):
    write(hard(tmp_path).with_name("problem.yaml"), "tolerance:\n  bfloat16: loose")
    assert "problem.yaml: `tolerance.bfloat16`" in find_problems(tmp_path)[0].fault


@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: sol_execbench(folder, workload(13, gain=FROM_A_FILE)),
        lambda folder: save_gain(folder, [2] * 16),
        lambda folder: write(folder / "main.py", f"{REFERENCE}# edited"),
    ],
    ids=["a workload", "a safetensors file", "a source beside the JSON"],
)
def test_a_stored_result_is_stale_after_an_edit_of(tmp_path, edit):
    sol_execbench(tmp_path, workload(12, gain=FROM_A_FILE))
    save_gain(tmp_path, [1] * 16)
    write(tmp_path / "solution.json", json_solution(sources={"main.py": None}))
    write(tmp_path / "main.py", REFERENCE)
    (job,) = jobs_in(tmp_path)
    stored = record(
        problem_hash=problem_version(job.problem), solution_hash=job.solution.digest, source=job.solution.text
    )
    assert is_up_to_date(stored, *jobs_in(tmp_path))
    edit(tmp_path)
    assert not is_up_to_date(stored, *jobs_in(tmp_path))


def test_other_shapes_are_another_version_and_no_repeat_to_a_server(tmp_path):
    both = [find_problems(hard(tmp_path, f"[{{'rows': {rows}}}]"))[0] for rows in (1, 2)]
    assert len(set(map(problem_version, both))) == len({key_of(Job(one, Source("s", ""))) for one in both}) == 2


def test_a_workload_is_named_by_the_sizes_that_vary():
    assert workload_names([{"m": 1, "k": 8}, {"m": 2, "k": 8}, {"m": 1, "k": 8}]) == ["m=1", "m=2", "m=1#2"]
    assert workload_names([{"m": 1, "k": 8}]) == ["m=1,k=8"] and workload_names([{}]) == ["default"]
