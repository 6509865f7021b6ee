"""KernelGYM's requests and replies, on a real server."""

import json

import pytest

from harness.record import Launch, Profile, Verdict
from harness.schedule.ledger import Entry, pack
from harness.service.kernelgym_reply import result_reply
from harness.settings import Settings

from made_records import record, timing
from texts import ROOT, problem, solution

CONDUCT = ROOT / "tests" / "cases" / "conduct"
COVERAGE = (
    *("num_custom_kernels", "num_total_kernels"),
    *("custom_kernel_cuda_time_in_profiling_us", "total_kernel_run_time_in_profiling_us"),
)


def reply_to(made):
    return result_reply(Entry("t", "key", 1, 0.0, 1.0, pack(made)[0]))


@pytest.mark.slow
def test_a_right_a_wrong_a_decoy_and_an_uncompilable_sample(real_server):
    reference = (CONDUCT / "problems" / "softsign.py").read_text()
    samples = {
        "right": (CONDUCT / "solutions" / "softsign" / "kernel_used.py").read_text(),
        "wrong": solution("return x"),
        "decoy": solution("return F.softsign(x)"),
        "broken": solution("return x +* 1"),
    }
    got = {name: real_server.evaluate(name, code, reference_code=reference)[1] for name, code in samples.items()}
    assert {name: (r["status"], r["correctness"], r["decoy_kernel"], r["speedup"] > 0) for name, r in got.items()} == {
        "right": ("completed", True, False, True),
        "wrong": ("completed", False, False, False),
        "decoy": ("completed", True, True, True),
        "broken": ("failed", False, False, False),
    }
    assert [got[name]["metadata"]["num_custom_kernels"] for name in ("right", "decoy")] == [1, 0]
    assert "return x +* 1" in real_server.call("/status/broken")[1]["error_message"]
    assert "/" not in json.dumps([(r["error_message"], r["metadata"].get("feedback")) for r in got.values()])


@pytest.mark.parametrize(
    ("entry_point", "own", "init_inputs"),
    [("Scale", "ScaleNew", "3"), ("Scale", "ModelNew", "[], {'by': 3}"), ("Model", "ModelNew", "[], {'by': 3}")],
)
def test_the_entry_point_names_the_classes_and_arguments_may_be_keywords(real_server, entry_point, own, init_inputs):
    parts = {"init": "self.by = by", "init_arguments": "by"}
    reference = problem("return x * self.by", init_inputs=init_inputs, **parts).replace("Model", entry_point)
    reference = reference.replace("super()", f"super({entry_point}, self)")
    if entry_point != "Model":  # a part of it has the usual name
        reference = reference.replace("self.by = by", "self.by = Model(by)") + "def Model(by):\n    return by\n"
    code = solution("return self.by * x", **parts).replace("ModelNew", own)
    fields = {"reference_code": reference, "entry_point": entry_point, "run_performance": False}
    result = real_server.evaluate(f"{entry_point}{own}", code, **fields)[1]
    assert (result["error_message"], result["correctness"], result["speedup"]) == (None, True, 0)


def test_a_missing_class_is_named(real_server):
    result = real_server.evaluate("missing", "class Other: pass", entry_point="Scale")[1]
    assert result["error_code"] == "COMPILATION_ERROR" and "ScaleNew" in result["error_message"]


def test_coverage_counts_the_launches_of_one_call():
    launches = (Launch("library", 0, 10, 0, False), Launch("mine", 10, 25, 0, True), Launch("mine", 35, 5, 0, True))
    profiles = tuple(Profile(mode, launches, launches, 0, 0) for mode in ("train", "eval"))
    assert [reply_to(record(profiles=profiles))["metadata"][name] for name in COVERAGE] == [2, 3, 30, 40]
    on_a_cpu = record(device="cpu", own_kernel="used", torch_operators=("sum",))
    assert [reply_to(on_a_cpu)["metadata"][name] for name in COVERAGE] == [1, 2, 0, 0]


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if not verdict.accepted])
def test_a_rejected_sample_has_no_speedup_and_no_null_that_the_client_would_trip_on(verdict):
    reply = reply_to(record(verdict=verdict, reason="why"))
    assert (reply["correctness"], reply["speedup"], reply["kernel_runtime"]) == (False, 0, -1)
    assert "why" in reply["error_message"] and reply["error_code"].endswith("_ERROR")
    assert reply["metadata"]["verdict"] == verdict and set(COVERAGE) <= reply["metadata"].keys()


def test_a_problem_with_a_constant_answer_gives_no_speedup():
    reply = reply_to(record(train=50, audit=("zeros would pass",)))
    assert (reply["correctness"], reply["speedup"], reply["metadata"]["audit"]) == (True, 0, ("zeros would pass",))


@pytest.mark.parametrize(("rank", "expected"), [("wall", (2, 0.4, 0.8)), ("gpu", (8, 0.1, 0.8))])
def test_the_speedup_and_the_times_are_by_the_clock_that_ranks(rank, expected):
    how = {
        "rank": rank,
        "gpu": 8,
        "speedup_vs_compile": None,
        "solution_us": (1.0,),
    }  # a time is not its samples' median
    reply = reply_to(record(timings=(timing("eval", 2, **how),), settings=Settings(rank=rank)))
    assert (reply["speedup"], reply["kernel_runtime"], reply["reference_runtime"]) == pytest.approx(expected)
    assert [reply["metadata"][name] for name in ("clock", "wall_speedup", "gpu_speedup")] == [rank, 2, 8]
