from harness import Verdict

from made_records import HOSTILE, record, timing


def test_a_record_prints_its_verdict_and_speed():
    assert str(record("mine", 2, 4)).split("\n") == [
        "<Record p/mine: correct on Card A",
        "  train: 2.00x eager (1.98 to 2.02), 400.0 us a call",
        "  eval: 4.00x eager (3.96 to 4.04), 200.0 us a call>",
    ]


def test_it_stays_a_few_plain_lines_whatever_it_holds():
    timings = tuple(timing("eval", 2, workload=f"w{number}") for number in range(50))
    made = record(verdict=Verdict.FRAGILE, reason=f"{HOSTILE} " * 99, timings=timings, source="x" * 9999)
    lines = repr(made).split("\n")
    assert len(lines) == 8 and len(repr(made)) < 700 and all(map(str.isprintable, lines))
    assert "w0: 2.00x" in lines[3] and lines[-1] == "  and 46 more workloads>"
    assert "eager" not in repr(record(verdict=Verdict.INVALID))
