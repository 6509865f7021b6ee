"""Made-up records, for testing what reads them."""

import itertools
from collections import defaultdict
from datetime import datetime, timedelta, timezone
from xml.etree import ElementTree

from harness.record import Record, Speedup, Time, Timing, Verdict
from harness.record.means import over_shapes
from harness.report.parts import MAKERS
from harness.report.publish import write_reports
from harness.results.keys import by_age
from harness.results.store import Contents
from harness.settings import Settings

HOSTILE = '=cmd|"</script><img src=x onerror=alert(1)>[bold red]*[a](//b)\x1b[2J\n# \u202e'
_ticks = itertools.count()


def speedup(value, margin=0.01):
    return Speedup(value, value * (1 - margin), value * (1 + margin))


def timing(mode, value, margin=0.01, *, eager_us=800.0, gpu=None, device="cuda", rank="wall", **fields):
    """`value` is the wall speedup, and `gpu` the speedup by GPU time, which by default is the same."""
    wall, on_gpu = speedup(value, margin), speedup(gpu or value, margin) if device == "cuda" else None
    ranked = on_gpu if on_gpu and rank == "gpu" else wall
    time_us = eager_us / ranked.value
    defaults = {
        "shape": "32x256x4096",
        "clock": "loop" if ranked is wall else "cupti",
        "solution_us": (time_us,) * 5,
        "eager_us": (eager_us,) * 5,
        "compiled_us": (eager_us / 2,) * 5,
        "speedup": ranked,
        "speedup_vs_compile": speedup(ranked.value / 2, margin),
        "time": Time(time_us, eager_us / ranked.high, eager_us / ranked.low),
        "wall_speedup": wall,
        "wall_us": eager_us / value,
        "eager_wall_us": eager_us,
    }
    if on_gpu:
        defaults |= {
            "gpu_speedup": on_gpu,
            "gpu_us": eager_us / on_gpu.value,
            "eager_gpu_us": eager_us,
            "floor_us": 100.0,
        }
    return Timing(mode=mode, **defaults | fields)


def record(
    solution="a",
    train=2.0,
    eval=None,
    *,
    margin=0.01,
    verdict=Verdict.CORRECT,
    problem="p",
    gpu=None,
    eager_us=800.0,
    **fields,
):
    """Timed at one shape, where eager takes 800 us, torch.compile half of that, and the floor is 100. Each is newer."""
    values = {} if train is None else {"train": train, "eval": eval or train}
    how = {"device": fields.get("device", "cuda"), "rank": fields.get("settings", Settings).rank}
    timings = tuple(timing(mode, value, margin, eager_us=eager_us, gpu=gpu, **how) for mode, value in values.items())
    defaults = {
        **vars(over_shapes(fields.get("timings", timings))),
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
