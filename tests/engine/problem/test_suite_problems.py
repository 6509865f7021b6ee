"""Judging the problems and solutions of SOL-ExecBench, FlashInfer Trace and KernelBench-Hard."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from harness import Evaluator, Settings
from harness.engine.protocol.evaluating import Order
from harness.results.constant_answers import has_constant_answer
from harness.schedule.ray.node import PortableTask
from harness.schedule.task import Task
from harness.sources.discover import find_jobs, find_problems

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
from texts import HEADER, model

ADDING = "def run(x, gain, shift, y):\n    y += x * gain + shift"
PASSING = {"destination_passing_style": True}
PLUS_A_LITTLE = "def run(x, gain, shift):\n    return x * gain + shift + 1e-3"


def judged(evaluator, folder, solution, file="solution.json", **settings):
    write(folder / file, solution)
    (job,) = find_jobs(folder, folder)
    ((_, record),) = evaluator.run(
        [replace(job, settings=replace(evaluator.settings, **{"check_only": True} | settings))]
    )
    return record


def test_a_solution_that_is_passed_its_outputs_is_timed_in_each_workload(scripted, tmp_path):
    spending = "import time\n{}\n    time.spend_us({})\n"
    slow = "import time\ndef run(x, gain, shift):\n    time.spend_us(800)\n    return x * gain + shift"
    sol_execbench(tmp_path, workload(12), workload(3), reference=slow)
    text = spending.format(ADDING, "100 if len(x) == 3 else 400")
    record = judged(scripted, tmp_path, json_solution(sources=text, **PASSING), check_only=False)
    assert (record.verdict, record.audit) == ("correct", ()), record.reason
    assert {name: one.speedups["eval"].value for name, one in record.workloads.items()} == {"rows=12": 2, "rows=3": 8}
    assert [json.loads(trace.as_given) for trace in record.traces] == [workload(12), workload(3)]


def test_flashinfers_destinations_start_as_garbage(evaluator, tmp_path):
    flashinfer(tmp_path)
    record = judged(evaluator, tmp_path, json_solution(sources=ADDING, language="python", **PASSING))
    assert record.verdict == "incorrect" and record.traces[0].errors.has_nan


def test_several_outputs_come_in_any_of_the_suites_forms_from_a_generators_inputs(evaluator, tmp_path):
    reference = (
        "import torch\ndef run(x, gain, shift):\n    return {'count': len(x), 'y': x * gain + shift}\n"
        "def make(axes, device):\n    torch.manual_seed(0)\n"
        "    return {'x': torch.randn(axes['rows'], axes['width']), 'gain': torch.randn(16), 'shift': 2.0}"
    )
    outputs = DEFINITION["outputs"] | {"count": {"shape": None, "dtype": "int32"}}
    custom = workload(12, **dict.fromkeys(DEFINITION["inputs"], {"type": "custom"}))  # noqa: RUF024
    sol_execbench(tmp_path, custom, reference=reference, outputs=outputs, custom_inputs_entrypoint="make")
    sources = {
        "kernels/main.py": """
            import adding
            from .scaling import scaled
            def run(x, gain, shift, y, count):
                y.copy_(adding.added(scaled(x, gain), shift))
                count.fill_(len(x))""",
        "kernels/scaling.py": "def scaled(x, gain): return x * gain",
        "adding.py": "def added(x, shift): return x + shift  # π",
    }
    record = judged(evaluator, tmp_path, json_solution(sources=sources, **PASSING))
    assert (record.verdict, record.audit) == ("correct", ()), record.reason  # so its own seed gave no stale inputs


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        ("def run(x, gain, shift):\n    return x.wrong", "runtime_error", "main.py:2: AttributeError"),
        ("\ndef run(:", "compile_error", "main.py:2: SyntaxError"),
        ("def walk(): ...", "compile_error", "`spec.entry_point` names run"),
    ],
)
def test_an_error_cites_the_source_within_the_json(evaluator, tmp_path, text, verdict, words):
    sol_execbench(tmp_path)
    record = judged(evaluator, tmp_path, json_solution(sources=text))
    assert record.verdict == verdict and words in record.reason
    assert verdict == "compile_error" or f"{tmp_path}/solution.json/main.py" in record.log


def test_the_suites_rule_stands_beside_ours(evaluator, tmp_path):
    sol_execbench(tmp_path / "loose")
    loose = judged(evaluator, tmp_path / "loose", json_solution(sources=PLUS_A_LITTLE), kernelbench_rule=True)
    assert (loose.verdict, loose.kernelbench.correct, loose.kernelbench.suite) == ("incorrect", True, "SOL-ExecBench")
    assert loose.traces[0].errors.absolute == pytest.approx(1e-3, rel=1e-2)
    sol_execbench(tmp_path / "exact", workload(12) | {"tolerance": {"max_atol": 0, "max_rtol": 0, "max_atoll": 1}})
    wider = "def run(x, gain, shift):\n    return (x.double() * gain + shift).float()"
    exact = judged(evaluator, tmp_path / "exact", json_solution(sources=wider), kernelbench_rule=True)
    assert (exact.verdict, exact.kernelbench.correct) == ("correct", False)
    assert "miss atol 0 and rtol 0" in exact.kernelbench.reason and "`tolerance.max_atoll`" in "".join(exact.notes)


def test_a_workload_is_chosen_by_its_name_position_or_uuid(evaluator, tmp_path):
    sol_execbench(tmp_path, *map(workload, (10, 11, 12, 13)))
    record = judged(evaluator, tmp_path, REFERENCE, "scale_rows/plain.py", workloads=("rows=10", "2", "u13"))
    assert (record.verdict, [trace.workload for trace in record.traces]) == (
        "correct",
        ["rows=10", "rows=11", "rows=13"],
    )


def from_a_file(folder):
    """The solution is right only for the gain in the file."""
    flashinfer(folder, workload(12, gain=FROM_A_FILE))
    save_gain(folder, [3] * 16)
    return json_solution(sources="def run(x, gain, shift):\n    return x * 3 + shift")


@pytest.mark.slow
def test_inputs_come_from_safetensors_also_on_a_server(real_server, tmp_path):
    with Evaluator(server=real_server.url) as remote:
        record = judged(remote, tmp_path, from_a_file(tmp_path))
    assert (record.verdict, record.settings.sandbox) == ("fragile", "strict"), record.reason


def test_safetensors_travel_to_a_node(tmp_path):
    write(tmp_path / "solution.json", from_a_file(tmp_path))
    (job,) = find_jobs(tmp_path, tmp_path)
    sent, file = PortableTask.of(Task(job, Settings(), 0, Order())), tmp_path / FROM_A_FILE["path"]
    content, _ = file.read_bytes(), file.unlink()
    with ExitStack() as held:
        arrived = sent.unpack(held).job.problem
        assert arrived.input_files.keys() == job.problem.input_files.keys() and not arrived.files
        assert [Path(path).read_bytes() for path in arrived.input_files.values()] == [content]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.unlink(), "`inputs.gain.path` of workload u12 names blob/gain.safetensors, which was not"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda file: save_gain(file.parent.parent, [1]), "`inputs.gain.tensor_key` of workload u12 names a float32"),
    ],
)
def test_a_bad_safetensors_file_is_the_problems_fault(evaluator, tmp_path, spoil, words):
    solution = from_a_file(tmp_path)
    spoil(tmp_path / FROM_A_FILE["path"])
    record = judged(evaluator, tmp_path, solution)
    assert record.verdict == "problem_error" and words in record.reason


def test_speed_earns_nothing_where_every_input_repeats(evaluator, tmp_path):
    from_a_file(tmp_path)
    flashinfer(tmp_path, workload(12, gain=FROM_A_FILE), reference=REFERENCE.replace("x * gain", "x * 0 + gain"))
    (record,) = evaluator.audit(find_problems(tmp_path))
    assert has_constant_answer(record), record.audit


def test_a_kernelbench_hard_solution_gets_each_shape_and_its_state_dict(evaluator, tmp_path):
    hard(tmp_path / "01_gemm")
    init = "assert width == reference.WIDTH\nself.weight = nn.Parameter(torch.empty(width, 8))"
    text = f"{HEADER}import reference\n" + model("Model", "return torch.matmul(x, self.packed.t())", init, "x", "width")
    text += "    def load_state_dict(self, *a, **k):\n        super().load_state_dict(*a, **k)\n"
    text += "        self.packed = self.weight.t().contiguous()\n"
    record = judged(evaluator, tmp_path, text, "a_01_gemm_solution.py.txt", mode="eval", kernelbench_rule=True)
    assert (record.verdict, record.audit) == ("correct", ()), record.reason
    assert not record.kernelbench.correct and "forbidden torch.matmul" in record.kernelbench.reason


@pytest.mark.parametrize(
    ("name", "forward", "verdict", "theirs"),
    [
        ("weight", "x @ self.weight + (len(x) == 5) / 100", "incorrect", ""),
        ("w", "x @ self.w", "correct", "state_dict"),
    ],
)
def test_kernelbench_hards_rule_has_its_tolerance_and_wants_the_names(
    evaluator, tmp_path, name, forward, verdict, theirs
):
    hard(tmp_path / "01_gemm")
    text = HEADER + model(
        "Model", f"return {forward}", f"self.{name} = nn.Parameter(torch.randn(width, 8))", "x", "width"
    )
    record = judged(evaluator, tmp_path, text, "01_gemm/solution.py", kernelbench_rule=True)
    assert (record.verdict, record.kernelbench.correct) == (verdict, not theirs) and theirs in record.kernelbench.reason
    assert verdict == "correct" or "workload rows=5,width=24" in record.reason


def test_a_shape_must_name_the_references_globals(evaluator, tmp_path):
    (record,) = evaluator.audit(find_problems(hard(tmp_path, '[{"rows": 2}, {"depth": 3}]')))
    assert "`SHAPES[1]` of shapes.py has 'depth'" in record.reason


@pytest.mark.slow
def test_cpp_sources_become_one_extension(evaluator, tmp_path):
    sol_execbench(tmp_path)
    sources = {
        "main.cpp": """
            #include <torch/extension.h>
            #include "parts/affine.h"
            void run(torch::Tensor x, torch::Tensor gain, double shift, torch::Tensor y) { y.copy_(AFFINE); }
            PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }""",
        "parts/affine.h": "#define AFFINE x * gain + shift * FACTOR\n",
    }
    spec = {"languages": ["cuda_cpp"], "compile_options": {"cflags": ["-DFACTOR=1", "-std=c++14"]}}
    record = judged(evaluator, tmp_path, json_solution(sources=sources, **spec, **PASSING))
    assert (record.verdict, len(record.builds)) == ("correct", 1), record.reason
