"""Whether leaves are close to eager's. It reads them where they arrive, and seldom waits for the device."""

import math
from collections.abc import Iterable

import torch

from harness.engine.compare.bands import find_bands, members
from harness.engine.compare.distance import Magnitude, is_inexact, measure
from harness.engine.compare.values import Expected, compare_values
from harness.engine.model.outputs import Leaf, bits, identical

_EVEN_WITHIN = 32  # times its median: a buffer's scale counts up to this


def expected_near(leaf: Leaf, share: Magnitude | None) -> Expected:
    """Eager's leaf, with that share of each band's size as the allowance. Without a share, it must be equal."""
    if leaf.tensor is None or share is None or not is_inexact(leaf.tensor) or leaf.tensor.element_size() == 1:
        return Expected(leaf.outline, leaf.tensor)
    whole = measure(leaf.tensor)[0]
    bands = find_bands(leaf.tensor, whole.largest)
    scales = {
        band: whole if subset is None else measure(leaf.tensor, None, subset)[0] for band, subset in members(bands)
    }
    allowances = {band: scale.times(share.rms, share.largest) for band, scale in scales.items()}
    return Expected(leaf.outline, leaf.tensor, allowances.pop(0), scales[0], bands, allowances)


def is_near(pieces: Iterable[torch.Tensor], expected: Expected) -> bool:
    """`pieces` are consecutive flat parts of the leaf. All are read, even after a wrong one."""
    assert expected.truth is not None
    truth, bands = expected.truth.reshape(-1), None if expected.bands is None else expected.bands.reshape(-1)
    squares, counts, start, is_sound = dict[int, float](), dict[int, int](), 0, True
    for piece in pieces:
        part = slice(start, start := start + len(piece))
        wanted = truth[part].to(piece.device)
        if expected.allowance is None:
            is_sound = is_sound and identical(piece, wanted)
            continue
        for band, subset in members(None if bands is None else bands[part]) if is_sound else ():
            error, is_finite = measure(piece, wanted, subset)
            count = len(piece) if subset is None else subset.count
            squares[band], counts[band] = squares.get(band, 0.0) + error.rms**2 * count, counts.get(band, 0) + count
            is_sound &= error.largest <= expected.outsize.get(band, expected.allowance).largest
            if not is_finite:  # NaN and infinity must be in the same places
                is_sound &= (
                    compare_values(piece, Expected(expected.outline, wanted, Magnitude(math.inf, math.inf))) is None
                )
    bounds = {0: expected.allowance or Magnitude()} | expected.outsize
    return is_sound and all(math.sqrt(squares[band] / max(counts[band], 1)) <= bounds[band].rms for band in squares)


def are_all_near(leaves: list[tuple[torch.Tensor, torch.Tensor, Magnitude | None]]) -> bool:
    """For many small leaves, each with eager's and its share. They are judged on the host, after one copy."""
    if not leaves:
        return True
    flat = [tensor.reshape(-1) for pair in leaves for tensor in pair[:2]]
    raw = torch.cat([tensor.contiguous().view(torch.uint8) for tensor in flat]).cpu().split([t.nbytes for t in flat])
    on_host = [data.clone().view(tensor.dtype) for data, tensor in zip(raw, flat, strict=True)]
    for actual, eager, (_, _, share) in zip(on_host[::2], on_host[1::2], leaves, strict=True):
        if torch.equal(bits(actual), bits(eager)):
            continue
        if share is None or not eager.is_floating_point() or eager.element_size() == 1:
            return False
        sizes, errors = eager.double().abs(), (actual.double() - eager.double()).abs()
        sizes = sizes.clamp(max=_EVEN_WITHIN * sizes.median())
        if not (errors.norm() <= share.rms * sizes.norm() and errors.max() <= share.largest * sizes.max()):
            return False
    return True
