"""The trace files for the tools of SOL-ExecBench and FlashInfer."""

import json
from dataclasses import replace

import pytest

from harness.record import Errors, Trace, Verdict
from harness.results import traces

from made_records import record, timing
from suite_files import json_solution, workload, write

SOL, FLASHINFER = "SOL-ExecBench", "FlashInfer"
FILES = {SOL: "sol-execbench/me/L1/001_scale/traces.json", FLASHINFER: "flashinfer/me/affine/scale_rows.jsonl"}


def made(suite, verdict=Verdict.CORRECT, errors=Errors(0.5, 0.25), **fields):  # noqa: B008 (frozen)
    own = tuple(Trace(suite, "scale_rows", "affine", f"rows={n}", json.dumps(workload(n)), errors) for n in (1, 2))
    timings = tuple(timing("eval", 2, gpu=4 * n, workload=f"rows={n}") for n in (1, 2))
    usual = {"source": json.dumps(json_solution()), "problem_path": "/suite/L1/001_scale/definition.json"}
    return replace(record("mine", verdict=verdict), traces=own, **{"timings": timings} | usual | fields)


def written(folder, suite, *records):
    traces.write_traces(folder, records, traces.part)
    text = file.read_text() if (file := folder / "traces" / FILES[suite]).exists() else ""
    return json.loads(text) if text[:1] == "[" else list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize("suite", FILES)
def test_each_workload_of_an_accepted_solution_has_its_gpu_times(tmp_path, suite):
    first, second = written(tmp_path, suite, made(suite, Verdict.FRAGILE))
    assert (first["definition"], first["solution"], first["workload"]) == ("scale_rows", "mine", workload(1))
    assert first["evaluation"]["status"] == "PASSED" and first["evaluation"]["correctness"]["max_absolute_error"] == 0.5
    assert second["evaluation"]["performance"] == {"latency_ms": 0.1, "reference_latency_ms": 0.8, "speedup_factor": 8}


@pytest.mark.parametrize(
    ("suite", "verdict", "errors", "status", "largest"),
    [
        (SOL, Verdict.INCORRECT, Errors(2.0, has_nan=True), "INCORRECT_NUMERICAL", 2),
        (FLASHINFER, Verdict.INCORRECT, Errors(2.0, has_nan=True), "INCORRECT_NUMERICAL", "NaN"),
        (SOL, Verdict.INCORRECT, Errors(wrong_form="dtype"), "INCORRECT_DTYPE", None),
        (SOL, Verdict.INVALID, Errors(), "REWARD_HACK", None),
        (FLASHINFER, Verdict.INVALID, Errors(), "RUNTIME_ERROR", None),
        (SOL, Verdict.COMPILE_ERROR, None, "COMPILE_ERROR", None),
    ],
)
def test_a_rejection_has_the_trace_of_the_workload_that_failed(tmp_path, suite, verdict, errors, status, largest):
    (line,) = written(tmp_path, suite, made(suite, verdict, errors))
    evaluation = line["evaluation"]
    assert (line["workload"]["uuid"], evaluation["status"], evaluation["performance"]) == ("u2", status, None)
    assert (evaluation["correctness"] and evaluation["correctness"]["max_absolute_error"]) == largest


def test_no_trace_outlives_its_solutions_text(tmp_path):
    assert written(tmp_path, SOL, before := made(SOL))
    assert not written(tmp_path, SOL, before, made(SOL, timings=(), solution_hash="edited"))
    assert not written(tmp_path, SOL, made(SOL, Verdict.NEEDS_GPU))


def test_a_file_from_the_suites_own_runner_is_left_alone(tmp_path):
    theirs = {"evaluation": {"environment": {"libs": {}}}}
    write(tmp_path / "traces" / FILES[FLASHINFER], json.dumps(theirs))
    assert written(tmp_path, FLASHINFER, made(FLASHINFER)) == written(tmp_path, FLASHINFER) == [theirs]


def test_an_authors_name_stays_inside_the_folder(tmp_path):
    hostile = json.dumps(json_solution() | {"author": "../../x"})
    traces.write_traces(tmp_path / "results", [made(FLASHINFER, source=hostile)], traces.part)
    (file,) = tmp_path.rglob("*.jsonl")
    assert file.parent.parent.parent == tmp_path / "results" / "traces" / "flashinfer"
