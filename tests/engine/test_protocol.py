"""Seeded properties of the messages and the staging buffer."""

import contextlib
import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.engine.device.base import Findings, TracedCall
from harness.engine.model.arguments import Layout, Storage
from harness.engine.model.outputs import Outline
from harness.engine.model.state import Entry
from harness.engine.protocol.faults import Fault
from harness.engine.protocol.staging import windows
from harness.engine.protocol.timing import BlockEnded, slot, slot_bytes
from harness.plain import from_plain
from harness.system.channel import Decoder, Garbled, encode

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["time_us", "kind", "cause", "x"]), inner)
    ),
)


@given(st.lists(st.builds(Fault) | st.builds(Outline), max_size=4), st.integers(1, 40))
def test_messages_survive_any_fragmentation(messages, step):
    stream, decoder, received = b"".join(map(encode, messages)), Decoder(), []
    for start in range(0, len(stream), step):
        decoder.feed(stream[start : start + step])
        received += iter(lambda: decoder.pop([Fault, Outline]), None)
    assert received == messages


@given(st.binary(max_size=40) | st.just(b"[" * 200_000), st.booleans())
def test_any_bytes_are_a_message_or_garbled(data, framed):
    decoder = Decoder()
    decoder.feed(len(data).to_bytes(4, "big") + data if framed else data)
    with contextlib.suppress(Garbled):
        assert isinstance(decoder.pop([Fault]), Fault | None)


@given(json_values)
def test_a_message_of_another_kind_or_form_is_garbled(fields):
    for body in (["Outline", fields], ["Fault", [fields]], {"Fault": fields}):
        decoder, data = Decoder(), json.dumps(body).encode()
        decoder.feed(len(data).to_bytes(4, "big") + data)
        with pytest.raises(Garbled):
            decoder.pop([Fault])


@given(json_values, st.sampled_from([Findings, BlockEnded, Fault, Outline, Entry, TracedCall]))
def test_any_reply_is_well_formed_or_refused(data, kind):
    with contextlib.suppress(ValueError):
        assert isinstance(from_plain(kind, data), kind)


@given(st.lists(st.integers(0, 5000), max_size=6))
def test_windows_carry_every_byte_once(sizes):
    plan = windows(sizes, capacity=1024)
    for window in plan:
        assert all(a.offset + a.size <= b.offset for a, b in pairwise(window))
        assert all(piece.offset + piece.size <= 1024 for piece in window)
    carried = [(p.tensor, byte) for window in plan for p in window for byte in range(p.start, p.start + p.size)]
    assert carried == [(tensor, byte) for tensor, size in enumerate(sizes) for byte in range(size)]


@given(st.lists(st.integers(0, 700), max_size=3))
def test_an_arenas_slots_do_not_overlap(lengths):
    layout = Layout(tuple(Storage("int16", length) for length in lengths))
    arena = torch.zeros(5 * slot_bytes(layout), dtype=torch.uint8)
    for number in range(5):
        for position, memory in enumerate(slot(arena, layout, number)):
            memory.fill_(10 * number + position)
    for number in range(5):
        found = [memory.tolist() for memory in slot(arena, layout, number)]
        assert found == [[10 * number + position] * length for position, length in enumerate(lengths)]
