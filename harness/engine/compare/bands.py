"""Sets a tensor's outsize elements apart, so that they do not decide the tolerance for the rest.

Band 0 is the bulk. Other bands hold values beyond a wide gap above it (masks, sentinels), or rows or columns that are
far larger than the median one. Magnitudes that fall off smoothly, as in a softmax, stay in one band.
A result that grows without bound has no bulk. Its bands count up from its smallest row or column.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch

from harness.engine.compare.distance import CHUNK, Subset, chunks, thinned

_GAP_OCTAVES = 5  # empty ones, between two groups of magnitudes
_BULK_OCTAVES, _FEWEST_IN_BULK = 8, 16  # below a gap, half the elements must lie this close under it
_PLATEAU_OCTAVES = 3  # a group this narrow is a mask or a sentinel, and says nothing about its row
_LINE_OCTAVES, _LINE_BANDS, _SHORTEST_LINE = 3, 12, 8
_MOST_GAPS = 8
_RUNAWAY, _RUNGS = 2.0**30, 56  # the spread of its lines' peaks at which a result has no bulk; enough bands for float32
_LOWEST, _OCTAVES = -1100, 2200  # float64's exponents


def negligible(largest: float) -> float:
    """What float32 loses beside 1, or beside `largest` if that is less. No band is held to a finer scale."""
    return 2.0**-23 * min(1.0, largest)


def find_bands(truth: torch.Tensor, largest: float, *, has_overflowed: bool = False) -> torch.Tensor | None:
    """Each element's band, or None if all are in the bulk. `largest` is the largest finite magnitude."""
    if truth.numel() <= _FEWEST_IN_BULK or not largest:
        return None
    sample = _sizes(thinned(truth, 4096)).cpu()
    bulk, real = below_any_gap(sample), sample[sample > negligible(largest)]
    if len(bulk) and not has_overflowed and largest <= 32 * float(bulk.median()):  # this settles nearly every tensor
        return None
    groups = []
    if len(bulk) < len(real) or not len(real) or largest > 2**_GAP_OCTAVES * float(real.max()):
        octaves = torch.stack([_histogram(piece, largest) for (piece,) in chunks(truth)]).sum(dim=0)
        groups = _groups_above_the_bulk(octaves.tolist())
    ceiling = math.inf  # from here up there are only plateaus
    for low, high in reversed(groups):
        if high - low >= _PLATEAU_OCTAVES:
            break
        ceiling = _magnitude(low)
    table = truth.reshape(-1, truth.shape[-1])
    row_peaks, column_peaks = _peaks(table, ceiling)
    if (ladder := _ladder(row_peaks, column_peaks, largest, has_overflowed=has_overflowed)) is not None:
        for values, part in chunks(table, ladder) if groups else ():
            part.masked_fill_(_sizes(values) >= ceiling, _RUNGS + 1)
        return ladder.reshape(truth.shape)
    rows, columns = _line_bands(row_peaks, table.shape[1], largest), _line_bands(column_peaks, table.shape[0], largest)
    if not (groups or rows.any() or columns.any()):
        return None
    bands = torch.maximum(rows, columns).contiguous()
    for values, part in chunks(table, bands) if groups else ():
        sizes = _sizes(values)
        for number, (low, _) in enumerate(groups[:_MOST_GAPS], _LINE_BANDS + 1):
            unclaimed = (part == 0) | (part > _LINE_BANDS) | (sizes >= ceiling)
            part.masked_fill_((sizes >= _magnitude(low)) & unclaimed, number)
    return bands.reshape(truth.shape)


def below_any_gap(values: torch.Tensor) -> torch.Tensor:
    """The magnitudes of a flat sample that are neither negligible nor beyond a gap."""
    sizes = _sizes(values)
    largest = float(sizes.max()) if len(sizes) else 0.0
    groups = _groups_above_the_bulk(_histogram(values, largest).tolist())
    return sizes[(sizes > negligible(largest)) & (sizes < (_magnitude(groups[0][0]) if groups else math.inf))]


def members(bands: torch.Tensor | None) -> Iterator[tuple[int, Subset | None]]:
    """Each band's number and elements. Without bands, None stands for all."""
    if bands is None:
        yield 0, None
        return
    counts = sum(torch.bincount(piece, minlength=256) for (piece,) in chunks(bands))
    for number in sorted({0, *torch.as_tensor(counts).nonzero().flatten().tolist()}):
        yield number, Subset(bands, number)


def _sizes(values: torch.Tensor) -> torch.Tensor:
    wide = values if values.element_size() >= 4 else values.float()
    return wide.abs().nan_to_num_(0, 0, 0)


def _magnitude(octave: int) -> float:
    return 2.0 ** (octave + _LOWEST - 1)


def _histogram(values: torch.Tensor, largest: float) -> torch.Tensor:
    sizes = _sizes(values)
    return torch.bincount(torch.frexp(sizes[sizes > negligible(largest)]).exponent - _LOWEST, minlength=_OCTAVES)


def _groups_above_the_bulk(counts: list[int]) -> list[tuple[int, int]]:
    """The first and last octave of each, from the lowest gap that has a bulk under it."""
    occupied = [octave for octave, count in enumerate(counts) if count]
    gaps = [(below, above) for below, above in pairwise(occupied) if above - below > _GAP_OCTAVES]
    for position, (below, _) in enumerate(gaps):
        under, close = sum(counts[: below + 1]), sum(counts[below - _BULK_OCTAVES : below + 1])
        if close >= max(_FEWEST_IN_BULK, under / 2):
            ends = [end for end, _ in gaps[position + 1 :]] + occupied[-1:]
            return [(above, end) for (_, above), end in zip(gaps[position:], ends, strict=True)]
    return []


def _peaks(table: torch.Tensor, ceiling: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's and each column's largest magnitude under `ceiling`."""
    row_peaks, column_peaks = [], list[torch.Tensor]()
    for part in table.split(max(1, CHUNK[table.device.type] // table.shape[1])):
        sizes = _sizes(part)
        sizes = sizes if ceiling == math.inf else sizes.masked_fill_(sizes >= ceiling, 0)
        row_peaks.append(sizes.amax(dim=1, keepdim=True))
        column_peaks = [torch.stack([sizes.amax(dim=0), *column_peaks]).amax(dim=0)]
    return torch.cat(row_peaks), column_peaks[0]


def _line_bands(peaks: torch.Tensor, length: int, largest: float) -> torch.Tensor:
    """A band for each row, or each column, by its peak over that of the median one."""
    real = peaks[peaks > negligible(largest)]
    if length < _SHORTEST_LINE or not len(real):
        return torch.zeros_like(peaks, dtype=torch.uint8)
    return ((peaks.double() / real.median()).log2() / _LINE_OCTAVES).clamp(0, _LINE_BANDS).to(torch.uint8)


def _ladder(rows: torch.Tensor, columns: torch.Tensor, largest: float, *, has_overflowed: bool) -> torch.Tensor | None:
    """Each element's band by the smaller of its row's and its column's peak. None unless the result runs away."""
    usable = [peaks for peaks, others in ((rows, columns), (columns, rows)) if len(others) >= _SHORTEST_LINE]
    peaks = torch.cat([peaks.flatten() for peaks in usable or (rows, columns)])
    real = peaks[peaks > negligible(largest)]
    least, most = map(float, real.aminmax()) if len(real) else (1.0, 1.0)
    if not (has_overflowed or most > _RUNAWAY * max(least, 1.0)):
        return None
    rungs = [
        ((p.double() / least).log2() / _LINE_OCTAVES).clamp(0, _RUNGS).to(torch.uint8)
        for p in usable or (rows, columns)
    ]
    return torch.minimum(rungs[0], rungs[-1]).expand(len(rows), len(columns)).contiguous()
