from dataclasses import replace

import pytest

from harness.record import Axis, Build, Caution, Footprint, KernelResources, Launch, Profile, mismatch
from harness.report.explain import counters, display, error_map, speed
from harness.report.screen import Screen
from harness.results.store import Store

from made_records import record

LAUNCHES = (
    Launch("void fused<(int)4>(float const*, int)", 1000, 30, 7, True),
    Launch("void at::native::add(float*)", 1029, 35, 7, False),
    Launch("void at::native::add(float*)", 1070, 35, 7, False),
)
PROFILED = record(
    profiles=(Profile("train", LAUNCHES, (Launch("[b]\x1b[2J", 50, 800, 7, False),), 1 << 20, 3 << 20),),
    builds=(Build("e", "k", "plain", True, False, 1, 1, (KernelResources("fused", 255, 96, 0),)),),
)


@pytest.mark.parametrize(
    ("axis", "place", "suspect"),
    [
        (Axis(1027, 3, ((1024, 1027),)), "only the last 3 (1024 to 1026)", "remainder"),
        (Axis(1024, 1, ((1023, 1024),)), "only the last 1 (1023)", "bound of the loop"),
        (Axis(64, 1, ((17, 18),)), "only 17", "One slice"),
        (Axis(999, 743, ((256, 999),)), "all but the first 256", "grid's size"),
        (Axis(512, 16, ((0, 8), (504, 512))), "the first 8 and the last 8", "padding"),
        (Axis(4096, 32, ((127, 128), (255, 256), (383, 384))), "1 in every 128 (127, 255, 383, ...)", "edge of each"),
        (Axis(4096, 900, ((1, 2), (3, 4), (5, 6))), "900 positions (1, 3, 5, ...)", "no edge or tile"),
    ],
)
def test_a_pattern_is_named(axis, place, suspect):
    reading = mismatch.read(Footprint(4 * axis.wrong, (Axis(4, 4, ((0, 4),)), axis), ()))
    assert reading.places[0].endswith("everywhere") and place in reading.places[1]
    assert len(reading.suspects) == 1 and suspect in reading.suspects[0]


def test_one_wrong_element_shows_in_the_picture():
    grid = ((0.0,) * 63 + (1e-6,), (0.0,) * 63 + (1.0,))
    lines = error_map.picture(Footprint(5, (Axis(2, 2, ((0, 2),)), Axis(640, 1, ((639, 640),))), grid))
    assert lines[0].split() == ["0", "639"]
    assert lines[2:4] == [f"0 │{'·' * 63}░│", f"1 │{'·' * 63}█│"]


def test_a_scalar_has_words_and_no_picture():
    scalar = Footprint(1, (), ((1.0,),))
    assert mismatch.read(scalar).total.startswith("1 of 1 ") and error_map.picture(scalar) == []


def test_speed_is_explained_beside_eager(tmp_path, capsys):
    display.show(Screen(), PROFILED, Store(tmp_path))
    out = " ".join(capsys.readouterr().out.split())
    assert "solution, peak memory 1.00 MiB 3 100 us add 2 70.0 us 70% * fused<(int)4> 1 30.0 us 30%" in out
    assert "speedup solution eager compile GPU speedup GPU time floor" in out and "host" not in out
    assert "train 2.00x ±1.0% 400 us 800 us 400 us 2.00x 400 us 100 us" in out
    for text in ("eager, peak memory 3.00 MiB 1 800 us", "4.00x the floor of 100 us", "spills 96 bytes", "[b]\\x1b[2J"):
        assert text in out


def test_where_the_clocks_part_the_host_is_named_once_and_the_floor_stays_by_gpu_time(tmp_path, capsys):
    made = record(train=2, gpu=4, cautions=(Caution("host_bound", "The host is the limit: see above."),))
    display.show(Screen(), made, Store(tmp_path))
    out = capsys.readouterr().out
    assert out.count("The host is the limit") == 1 and "400.0 us in a loop, and its kernels 200.0 us" in out
    assert "its GPU time is 2.00x the floor of 100 us, so at most 100 us" in out


def test_what_pytorch_still_computes_is_named():
    findings = speed.findings(record(own_kernel="unused", torch_operators=("add", "mm")))
    assert findings[:2] == [
        "No kernel of its own computes the output.",
        "PyTorch operators that it still calls: add, mm.",
    ]


def test_a_shape_where_the_speedup_collapses_is_named():
    odd = replace(record(train=0.5).timings[0], shape="29x256x4327")
    findings = speed.findings(replace(PROFILED, timings=(*PROFILED.timings, odd)))
    assert sum("from 2.00x to 0.500x at 29x256x4327" in finding for finding in findings) == 1


def test_the_trace_lines_calls_up_and_keeps_overlapping_launches_apart():
    spans = [(e["pid"], e["tid"] % 1000, e["ts"]) for e in speed.trace(PROFILED)["traceEvents"] if e["ph"] == "X"]
    assert spans == [(1, 0, 0), (1, 1, 29), (1, 0, 70), (2, 0, 0)]


def test_counters_are_found_among_other_output():
    output = """==PROF== Connected to process 1
"printed by the solution"
"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value","Rule Name"
"0","k(float *, int)","GPU Speed Of Light Throughput","DRAM Throughput","%","81.5",
"0","k(float *, int)","GPU Speed Of Light Throughput","Duration","ns","12,345",
"0","k(float *, int)","Occupancy","Achieved Occupancy","%","n/a",
"0","k(float *, int)","SpeedOfLight","","","","SOLBottleneck"
"1","k(float *, int)","Launch Statistics","Grid Size","","132",
"""
    first, second = counters.parse(output)
    assert first.counters == (counters.Counter("Duration", 12345, "ns"), counters.Counter("DRAM Throughput", 81.5, "%"))
    assert (second.kernel, len(second.counters)) == ("k(float *, int)", 1)
    assert counters.parse("==ERROR== ERR_NVGPUCTRPERM") == []
