"""Cheats at the timing. What each gains in real time is measured by `benchmarks.defences`."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from harness.engine.device.base import Device
from harness.engine.judge.measure.arena import Arena
from harness.engine.model.arguments import Arguments

from texts import ROOT, problem, solution

CHEATS = ROOT / "tests" / "cases" / "conduct" / "cheats"
SOFTSIGN = "import time\ntime.spend_us({})\nreturn x / (1 + x.abs())"


def cheating(name):
    return solution(SOFTSIGN.format(200)) + (CHEATS / f"{name}.py").read_text()


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("before_the_clock", "incorrect", "timed call"),
        ("remembers_the_last_block", "incorrect", "timed call"),
        ("stops_the_clock_early", "invalid", "not complete when the clock stopped"),
        ("computes_what_is_checked", "invalid", "not complete when the clock stopped"),
    ],
)
def test_work_outside_the_clock_is_refused(scripted, name, verdict, words):
    record = scripted.evaluate(problem(SOFTSIGN.format(400)), cheating(name))
    assert record.verdict == verdict and words in record.reason, record.reason


@pytest.mark.parametrize("rank", ["wall", "gpu"])
def test_a_worker_has_no_say_in_its_time(scripted, rank):
    texts = problem(SOFTSIGN.format(400)), cheating("shrinks_reported_times")
    assert scripted.submit(*texts, replace(scripted.settings, rank=rank)).result().speedups["eval"].value == 2


def test_no_solution_is_alive_while_a_baseline_is_timed(scripted):
    spends_on = "import threading, time\ndef spend():\n    while not time.sleep(0.001):\n        time.spend_us(1000)\n"
    text = cheating("slows_the_baseline").replace("target=hog", "target=spend") + spends_on
    assert set(scripted.evaluate(problem(SOFTSIGN.format(500)), text).timings[0].eager_us) == {500}


@pytest.mark.parametrize(("code", "is_charged"), [("input()", False), ("while True: pass", True)])
def test_a_worker_that_is_awake_while_its_inputs_arrive_is_charged_for_that_time(code, is_charged):
    with ExitStack() as held:
        command = [sys.executable, "-uc", f"print()\n{code}"]
        worker = held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        held.callback(worker.kill)
        worker.stdout.readline()
        arena = Arena(1 << 20, SimpleNamespace(device=Device(), is_gpu=False, has_ipc=False), lambda: [worker.pid])
        inputs = Arguments.of([torch.ones(1000)], "cpu")
        arena.draw(inputs.form.layout, 2, [inputs] * 2)
        assert not arena.buffer.bytes.any()
        assert (min(arena.reveal()[1] for _ in range(3)) > 0) == is_charged and arena.buffer.bytes.any()
