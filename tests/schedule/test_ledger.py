"""Whatever is damaged in a ledger's file, a task keeps its own result, or is known to be lost."""

import random

from harness.schedule.ledger import LOST, Ledger, pack

from made_records import record

RECORDS = {
    f"task{number}": record(f"s{number}", log=random.Random(number).randbytes(300).hex()) for number in range(30)
}


def test_damage_anywhere_in_the_file(tmp_path):
    ledger = Ledger(original := tmp_path / "original", 100)
    for name, made in RECORDS.items():
        ledger.finish(ledger.add(name, f"key of {name}", b"submission"), pack(made)[0], made.verdict)
    ledger.close()
    content, draws, kept = original.read_bytes(), random.Random(0), []
    used = [at for at, byte in enumerate(content) if byte and at > 100]
    for number in range(40):
        at = draws.choice([draws.choice(used), draws.randrange(4096, len(content), 4096)])
        damage = draws.choice([bytes([content[at] ^ 1]), draws.randbytes(8), bytes(4096)])
        (path := tmp_path / str(number)).write_bytes(content[:at] + damage + content[at + len(damage) :])
        ledger = Ledger(path, 100)
        found = {name: entry.record() for name in RECORDS if (entry := ledger.entry(name))}
        assert all(made in (RECORDS[name], LOST) for name, made in found.items())
        kept.append(sum(made != LOST for made in found.values()))
        for name in RECORDS:
            ledger.add(name, "a new key")
            assert ledger.entry(name).is_open
        ledger.close()
    assert sorted(kept)[len(kept) // 4] > len(RECORDS) // 2 and list(tmp_path.glob("*.damaged-*"))
