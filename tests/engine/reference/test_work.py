"""The floor counts what the reference really reads and writes."""

import pytest
import torch
import torch.nn.functional as F

from harness.engine.reference.work import WorkCounter

ROW = 64 * 4  # bytes


def scatter(table, x, rows):
    table[rows] = x[:3]
    return x[:1] * 2


@pytest.mark.parametrize(
    ("forward", "read", "written"),
    [
        (lambda table, x, rows: x * x + x.t().t(), 8 * ROW, 8 * ROW),
        (lambda table, x, rows: table[:12].sum(0), 12 * ROW, ROW),
        (lambda table, x, rows: table[:12] + table[6:18], 18 * ROW, 12 * ROW),
        (lambda table, x, rows: table[:, ::4].clone(), 25 * ROW, 25 * ROW),
        (lambda table, x, rows: table[0].expand(100, 64) + 1, ROW, 100 * ROW),
        (lambda table, x, rows: table.flatten().unfold(0, 8, 1)[:57].sum(), ROW, 4),
        (lambda table, x, rows: F.embedding(rows, table), 2 * ROW + 24, 3 * ROW),
        (lambda table, x, rows: table[10:][rows], 2 * ROW + 24, 3 * ROW),
        (lambda table, x, rows: table.index_select(0, rows) + table[5], 2 * ROW + 24, 3 * ROW),
        (scatter, 3 * ROW + 24, 4 * ROW),
        (lambda table, x, rows: table[:8].copy_(x), 8 * ROW, 8 * ROW),
        (lambda table, x, rows: x.add_(1), 8 * ROW, 8 * ROW),
        (lambda table, x, rows: torch.zeros_like(table)[:2], 0, 2 * ROW),
        (lambda table, x, rows: table.t(), 0, 0),
        (lambda table, x, rows: x.sum(0).expand(1000, 64), 8 * ROW, ROW),
    ],
)
def test_bytes(forward, read, written):
    sources = torch.randn(100, 64), torch.randn(8, 64), torch.tensor([5, 7, 5])
    with WorkCounter(sources) as counter:
        result = forward(*sources)
    work = counter.work([result])
    assert (work.read_bytes, work.written_bytes) == (read, written)


def test_a_product_counts_its_flops_and_a_causal_one_half():
    def flops(forward, *tensors):
        with WorkCounter([]) as counter:
            forward(*tensors)
        return counter.work([]).flops

    assert flops(torch.mm, torch.ones(3, 4), torch.ones(4, 5)) == 2 * 3 * 4 * 5
    q = torch.empty(1, 2, 32, 16, device="meta", dtype=torch.float16)
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    assert flops(attend, q, q, q, 0.0, True) == flops(attend, q, q, q) / 2 == 2 * 2 * 32 * 32 * 16


def test_a_product_of_8_bit_values_counts_half_even_where_the_reference_widens_them():
    def flops(first, second):
        with WorkCounter([first, second]) as counter:
            (first.float() * 0.5) @ second.float()
        return counter.work([]).flops_as_16_bit

    wide = torch.ones(16, 16)
    codes = wide.to(torch.float8_e4m3fn)
    assert flops(codes, codes) == flops(codes, wide) / 2 == flops(wide, wide) / 2 == 16**3
