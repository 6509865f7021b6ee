"""The text that a model reads before its next turn."""

import pytest

from harness import Settings, UsageError, Verdict
from harness.record import LOAD, Axis, Failure, Footprint, Launch, Profile

from made_records import HOSTILE, record
from texts import problem, solution

NVCC_LOG = """\
$ /opt/cuda/bin/nvcc -I/home/me/include -c cuda.cu
/home/me/.cache/builds/ab12/cuda.cu(4): error: identifier "idx" is undefined
      out[idx] = 0;
          ^

/home/me/.cache/builds/ab12/cuda.cu(9): warning #177-D: variable "spare" was declared but never referenced
/home/me/.cache/builds/ab12/cuda.cu(11): error: expected a ";"
      return out
                ^

2 errors detected in the compilation of "/home/me/.cache/builds/ab12/cuda.cu".
"""


def rejected(verdict, message, trial=LOAD, **fields):
    failure = Failure(trial, message, **fields.pop("failure", {}))
    return record(train=None, verdict=verdict, reason=message, failures=(failure,), **fields)


def test_compiler_errors_come_with_their_source_lines():
    source = "import torch\nSOURCE = '''\n    out[idx] = 0;\n    return out\n'''"
    message = 'mine.py:3: error: identifier "idx" is undefined'
    made = rejected(Verdict.COMPILE_ERROR, message, log=NVCC_LOG, source=source, solution_path="solutions/p/mine.py")
    assert made.feedback().split("\n")[1:] == [
        message,
        "  3 | out[idx] = 0;",
        'error: expected a ";"',
        "      return out",
    ]


def test_a_wrong_result_says_which_trial_and_where():
    where = Footprint(48, (Axis(24, 24, ((0, 24),)), Axis(34, 2, ((32, 34),))), ())
    failure = {"mode": "eval", "shape": "24x34", "footprint": where}
    text = rejected(Verdict.INCORRECT, "output is off", "declared trial 1", failure=failure).feedback()
    assert "declared trial 1 (eval mode, inputs 24x34): output is off" in text
    assert "48 of 816 elements" in text and "only the last 2 (32 to 33)" in text


def test_an_accepted_solution_is_told_its_speedup_kernels_and_operators():
    launches = (Launch("void at::native::reduce<4>(int)", 0, 10, 0, False), Launch("mine(float*)", 10, 30, 0, True))
    text = record(
        train=1.5, torch_operators=("sum",), profiles=(Profile("train", launches, launches, 0, 0),)
    ).feedback()
    assert "1.50x in train" in text and "still calls: sum." in text
    assert text.index("30.0 us (75%) mine, its own") < text.index("10.0 us (25%) reduce<4>, from a library")
    assert "on a CPU" in record(device="cpu").feedback()


@pytest.mark.parametrize("rank", ["wall", "gpu"])
def test_it_has_both_clocks_and_says_whom_the_host_limits_where_they_part(rank):
    def told(gpu):
        return record(train=2, gpu=gpu, settings=Settings(rank=rank)).feedback()

    ranked, other = told(8).split("\n")[1:3]
    assert ("2.00x" in ranked and "8.00x" in other) if rank == "wall" else ("8.00x" in ranked and "2.00x" in other)
    assert "The host is the limit: a call takes 400.0 us in a loop, and its kernels 100.0 us" in told(8)
    assert "The host is the limit for PyTorch" in told(1) and "is the limit" not in told(2.2)


@pytest.mark.parametrize("verdict", [v for v in Verdict if v != Verdict.CORRECT])
def test_it_holds_no_path_seed_or_control_character_and_keeps_to_the_limit(verdict):
    message = f"cannot open '/home/me/My Secret/a.bin' or /srv/secret/b.h (--seed 918273645 repeats it) {HOSTILE}"
    log = 'Traceback\n  File "/secret place/lib/x.py", line 3\n-I/secret/inc/x 918273645\n4455667788 secret/p/mine.py:1'
    made = rejected(verdict, message, log=log, seed=918273645, timing_seed=4455667788, solution_path="secret/p/mine.py")
    text = made.feedback()
    assert "a.bin" in text and "b.h" in text
    assert not any(word in text.lower() for word in ("secret", "918273645", "4455667788", "seed", "\x1b", "\u202e"))
    assert all(len(made.feedback(limit)) <= limit for limit in range(len(text) + 1))


def test_division_and_comments_are_no_paths():
    line = "y = a/b/c + (d)/e/f; // see /* this */"
    assert line in rejected(Verdict.COMPILE_ERROR, "solution.py:1: error: no", source=line).feedback()


def test_a_negative_limit_is_refused():
    with pytest.raises(UsageError, match="limit"):
        record().feedback(-1)


def test_a_real_exception_shows_its_line(evaluator):
    made = evaluator.evaluate(problem("return x.relu()"), solution("print('so far')\nreturn F.linear(x, x.T)"))
    text = made.feedback()
    assert "| return F.linear(x, x.T)" in text and "RuntimeError" in text and "so far" in text
    assert "/" not in text and "seed" not in text
