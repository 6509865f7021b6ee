"""Made-up records, for testing what reads them."""

import itertools
from collections import defaultdict
from datetime import datetime, timedelta, timezone
from xml.etree import ElementTree

from harness.record import Record, Speedup, Timing, Verdict
from harness.report.parts import MAKERS
from harness.report.publish import write_reports
from harness.results.keys import by_age
from harness.results.store import Contents

HOSTILE = '=cmd|"</script><img src=x onerror=alert(1)>[bold red]*[a](//b)\x1b[2J\n# \u202e'
_ticks = itertools.count()


def speedup(value, margin=0.01):
    return Speedup(value, value * (1 - margin), value * (1 + margin))


def record(solution="a", train=2.0, eval=None, *, margin=0.01, verdict=Verdict.CORRECT, problem="p", **fields):
    """Timed at one shape, where eager takes 800 us, torch.compile 400 and the floor is 100. Each is newer."""
    values = {} if train is None else {"train": train, "eval": eval or train}
    clock = "events" if fields.get("device", "cuda") == "cuda" else "host"
    timings = tuple(
        Timing(
            mode, "32x256x4096", clock, (800 / value,) * 5, (800.0,) * 5, speedup(value, margin), 800 / value + 10,
            830.0, (400.0,) * 5, speedup(value / 2, margin), 100.0,
        )
        for mode, value in values.items()
    )  # fmt: skip
    defaults = {
        "speedups": {timing.mode: timing.speedup for timing in timings},
        "speedups_vs_compile": {timing.mode: timing.speedup_vs_compile for timing in timings},
        "timings": timings,
        "device": "cuda",
        "card": "Card A",
        "problem_hash": "version1",
        "solution_hash": "text1",
        "seed": 7,
        "created": (datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=next(_ticks))).isoformat(),
    }
    return Record(problem=problem, solution=solution, verdict=verdict, **defaults | fields)


def sample(run, number, train=2.0, verdict=Verdict.CORRECT, *, level=1, index=0, **fields):
    """Of a KernelBench run, judged together with others from the folder above them."""
    problem, name = f"{number}_Op{level}", f"{run}/level_{level}_problem_{number}_sample_{index}_kernel"
    paths = {"problem_path": f"kb/level{level}/{problem}.py", "solution_path": f"runs/{name}.py"}
    return record(name, train, problem=problem, verdict=verdict, **paths | fields)


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def publish(folder, records):
    """Writes a results folder's reports straight from whole records, with no store and no index."""
    by_row = defaultdict(list)
    for one in records:
        by_row[one.row].append(one)
    write_reports(folder, Contents(by_age(records), ()), lambda kind: lambda one: MAKERS[kind](one, by_row[one.row]))
