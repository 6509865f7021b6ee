"""Lays a call's inputs out in other ways, with the same values. A function's callers pass it views of all kinds."""

from collections import Counter

import torch

from harness.engine.model.arguments import Arguments, Layout
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import INPUT
from harness.trial import Strides

TRANSPOSED, SLICED, STEPPED = "transposed", "as a slice of wider rows", "as every other element"
_MOST_ALONE = 8
_MARGIN = 16  # elements on each side of a sliced row, which keep it as aligned as it was


def choices(inputs: Arguments) -> dict[str, Strides]:
    """By a trial's name. Each input goes alone too: a kernel may refuse one and misread another."""
    tensors, found = inputs.tensors, dict[str, Strides]()
    names = {id(value): name for name, value in walk(inputs.form.bind(tensors), INPUT)}
    for kind in (TRANSPOSED, SLICED, STEPPED):
        able = [at for at in _unshared(inputs.form.layout) if _is_changed_by(kind, tensors[at])]
        found |= {f"{names.get(id(tensors[at]), INPUT)} {kind}": Strides(kind, (at,)) for at in able[:_MOST_ALONE]}
        found |= {f"every input {kind}": Strides(kind, tuple(able))} if len(able) > 1 else {}
    return found


def restrided(inputs: Arguments, strides: Strides) -> Arguments:
    tensors = inputs.tensors
    for at in strides.tensors:
        tensors[at] = _laid_out(strides.kind, tensors[at].detach())
    return Arguments.of(inputs.form.bind(tensors), inputs.memories[0].device.type)


def _unshared(layout: Layout) -> list[int]:
    """Views of one storage stay as they are, since the call may rely on their overlap."""
    views = Counter(view.storage for view in layout.views)
    return [at for at, view in enumerate(layout.views) if views[view.storage] == 1]


def _is_changed_by(kind: str, tensor: torch.Tensor) -> bool:
    has_rows = tensor.dim() > 1 and tensor.numel() > tensor.shape[-1]
    if kind == TRANSPOSED:
        return has_rows and tensor.shape[-1] > 1 and tensor.stride(-1) == 1
    return has_rows if kind == SLICED else tensor.numel() > 1


def _laid_out(kind: str, tensor: torch.Tensor) -> torch.Tensor:
    """Gaps hold other elements of the tensor, so that reading one gives a wrong answer, and no wild index."""
    if kind == TRANSPOSED:
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    width = tensor.shape[-1]
    shape = (*tensor.shape[:-1], width + 2 * _MARGIN if kind == SLICED else 2 * width)
    count = torch.Size(shape).numel()
    wider = tensor.flatten().repeat(count // tensor.numel() + 2)[1 : count + 1].clone().view(shape)
    return (wider[..., _MARGIN:-_MARGIN] if kind == SLICED else wider[..., ::2]).copy_(tensor)
