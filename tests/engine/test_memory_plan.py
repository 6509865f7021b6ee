"""Reservations on a card, and problems too large or too slow for the CPU.

The large tensors are never written, so they take no real memory.
"""

from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.engine import memory_plan
from harness.system.lock import SLOTS
from harness.system.memory import free_bytes

from texts import problem, solution

GIB = 1 << 30
# Linux grants each of these eight pieces, since each alone would fit.
HOARD = "held = [torch.empty({piece}, dtype=torch.uint8) for _ in range(8 * (x.element_size() >= {size}))]\n"


@pytest.fixture(scope="module")
def on_cpu():
    with Evaluator(Settings(device="cpu", mode="eval", time_budget_s=0.01, seed=1)) as made:
        yield made


@pytest.mark.slow
def test_float64_is_given_up_where_its_tensors_together_exceed_the_machine(on_cpu):
    text = problem(HOARD.format(piece=free_bytes() // 3, size=8) + "return x.exp()")
    record = on_cpu.evaluate(text, solution("return x.exp()"))
    assert record.verdict == "correct", record.reason
    assert "does not fit in memory" in record.notes[0]
    assert on_cpu.evaluate(text, solution("return x.half().exp().float()")).verdict == "incorrect"


@pytest.mark.slow
def test_a_reference_that_never_fits_is_not_the_solutions_fault(on_cpu):
    text = problem(HOARD.format(piece=free_bytes() // 3, size=4) + "return x.exp()")
    record = on_cpu.evaluate(text, solution("return x.exp()"))
    assert record.verdict == "harness_error" and "does not fit in memory" in record.reason


@pytest.mark.slow
@pytest.mark.parametrize(("free_mib", "verdict"), [(20, "harness_error"), (30, "correct")])
def test_a_solution_is_not_started_without_room_for_its_tensors(on_cpu, free_mib, verdict):
    """The problem has its judge see a small machine, and take the reference's own allocations to fit."""
    small_machine = f"""
        import contextlib
        from harness.system import memory
        memory.free_bytes, memory.within_free_memory = lambda: {free_mib} << 20, contextlib.nullcontext
    """
    record = on_cpu.evaluate(problem("return -x", "torch.randn(1 << 20)", init=small_machine), solution("return -x"))
    assert record.verdict == verdict, record.reason


@pytest.mark.slow
def test_a_slow_reference_still_has_sixteen_timed_calls_in_a_row_checked(on_cpu):
    """The lazy solution is right in the 8 declared trials and the next 15 calls."""
    text = problem("import time\ntime.sleep(0.3 * (x.element_size() == 4))\nreturn x.exp()")
    lazy = solution("self.calls += 1\nreturn x.exp() if self.calls < 8 + 16 else x", init="self.calls = 0")
    record = on_cpu.evaluate(text, lazy)
    assert record.verdict == "incorrect" and "timed call" in record.reason


def test_memory_that_a_solution_takes_does_not_weaken_the_next_ones_check(on_cpu, tmp_path):
    """The problem stands in for a device on which float64 does not fit while the first solution holds memory."""
    lock = f"lock = open({str(tmp_path / 'memory')!r})\nimport fcntl\n"
    (tmp_path / "memory").touch()
    needs_room = """
try:
    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB) if x.element_size() == 8 else None
except OSError:
    raise MemoryError from None
return x.exp()"""
    text = problem(lock + needs_room)
    settings = replace(on_cpu.settings, allow_read=[tmp_path])
    greedy = on_cpu.submit(
        text, solution("return x.exp()", lock + "fcntl.flock(lock, fcntl.LOCK_EX)"), settings
    ).result()
    assert greedy.verdict == "correct" and "does not fit in memory" in greedy.notes[0]
    modest = on_cpu.evaluate(text, solution("return x.exp()"))
    assert modest.verdict == "correct" and not any("float64" in note for note in modest.notes)


@pytest.mark.parametrize("eager_gib", [0.1, 3, 9, 30, 60])
def test_a_solution_may_use_at_least_what_the_reference_took(eager_gib):
    needs = memory_plan.Needs(int(eager_gib * GIB), int(2 * eager_gib * GIB), GIB, False)
    assert memory_plan.MemoryPlan().reservation(needs, 80 * GIB).worker * 80 >= eager_gib


@pytest.mark.parametrize(("weight_gib", "is_whole_card"), [(0, False), (1, False), (4, False), (16, True)])
def test_a_first_run_has_room_for_the_weights_in_float64(weight_gib, is_whole_card):
    plan = memory_plan.MemoryPlan()
    usual = plan.reservation(None, 80 * GIB)
    roomy = usual.with_room_for(weight_gib * GIB, 80 * GIB)
    assert (roomy.judge - usual.judge) * 80 >= 3 * weight_gib and (roomy == usual) == (weight_gib == 0)
    whole = plan.with_more_memory(None, 80 * GIB).reservation(None, 80 * GIB)
    assert (roomy == whole) == is_whole_card and whole.with_room_for(weight_gib * GIB, 80 * GIB) == whole


@pytest.mark.parametrize("eager_gib", [0.01, 0.5, 2, 5, 9, 30])
def test_each_try_has_more_memory_and_the_whole_card_comes_last(eager_gib):
    needs = memory_plan.Needs(int(eager_gib * GIB), int(2 * eager_gib * GIB), GIB // 8, False)
    plans = [memory_plan.MemoryPlan()]
    while plans[-1].can_take_more_of("cuda"):
        plans.append(plans[-1].with_more_memory(needs, 80 * GIB))
    first, *others, last = (plan.reservation(needs, 80 * GIB) for plan in plans)
    assert last.slots == SLOTS and len(others) == (eager_gib <= 5)
    for second in others:
        assert second.judge > 1.5 * first.judge and second.worker > 1.5 * first.worker and second.slots < SLOTS
    for part in (one for one in (first, *others) if one.slots < SLOTS):
        assert part.judge + part.worker < part.slots / SLOTS
