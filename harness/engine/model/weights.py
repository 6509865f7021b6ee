"""Finds a model's tensors, and gives constant ones other values while the model is being built."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from harness.engine.model.seeds import derive_seed

_NORMS: tuple[Any, ...] = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_DEFAULTS = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


def named_tensors(model: nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each tensor's name and kind, once, in the order of construction."""
    seen = set()
    for prefix, module in model.named_modules():
        for kind, table in (
            ("parameter", module._parameters),
            ("buffer", module._buffers),
            ("attribute", vars(module)),
        ):
            for name, tensor in table.items():
                is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
                if is_dense and not nn.parameter.is_lazy(tensor) and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield f"{prefix}.{name}".lstrip("."), kind, tensor


def is_lazy(model: nn.Module) -> bool:
    """Whether some of its tensors only come into being in its first call."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


@torch.no_grad()
def vary(tensor: torch.Tensor, default: float, seed: int) -> None:
    """Moves a constant tensor off its default, keeping the sign, without touching the global generator."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    noise += 0.1 * noise.sign()  # so that even a single value is well away from its default
    tensor.copy_(default * (1 + noise) if default else noise / 2)


def vary_constants(layer: nn.Module, seed: int) -> None:
    """For a layer that is a constructor's argument: its constant parameters, and its norms' constant statistics."""
    for name, kind, tensor in named_tensors(layer):
        owner, _, own_name = name.rpartition(".")
        is_statistic = own_name in _NORM_DEFAULTS and isinstance(layer.get_submodule(owner), _NORMS)
        if (kind == "parameter" or is_statistic) and tensor.is_floating_point() and tensor.element_size() > 1:
            flat = tensor.detach().reshape(-1)
            if len(flat) and flat[0].isfinite() and bool((flat == flat[0]).all()):
                vary(tensor, float(flat[0]), derive_seed(seed, name))


@contextmanager
def varied_norms(seed: int) -> Iterator[dict[int, tuple[torch.Tensor, torch.Tensor, float]]]:
    """Gives norm layers random values as they are built, so that a constructor that folds them sees those.

    Yields each such tensor, a copy of its values and its default, by the tensor's id.
    """
    drawn: dict[int, tuple[torch.Tensor, torch.Tensor, float]] = {}
    layers: dict[nn.Module, int] = {}

    def varying(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_parameters(layer: nn.Module) -> None:
            reset(layer)
            for name, default in _NORM_DEFAULTS.items():
                tensor = getattr(layer, name, None)
                if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or nn.parameter.is_lazy(tensor)):
                    vary(tensor, default, derive_seed(seed, layers.setdefault(layer, len(layers)), name))
                    drawn[id(tensor)] = (tensor, tensor.detach().clone(), default)

        return reset_parameters

    with ExitStack() as stack:
        for norm in _NORMS:
            stack.enter_context(patch.object(norm, "reset_parameters", varying(norm.reset_parameters)))
        yield drawn


Preset = tuple[float, torch.Tensor]  # a constant's default, and the values that it gets instead


@contextmanager
def registrations(presets: dict[int, Preset]) -> Iterator[list[torch.Tensor]]:
    """Yields the parameters and buffers in the order of their registration.

    The one at each position of `presets` gets its other values as soon as it is registered and holds its default.
    """
    registered: list[torch.Tensor] = []
    presetter = _Presetter()

    def on_registration(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None:
            if len(registered) in presets:
                presetter.watch(tensor, presets[len(registered)])
            registered.append(tensor)

    with ExitStack() as stack:
        stack.enter_context(hooks.register_module_parameter_registration_hook(on_registration))
        stack.enter_context(hooks.register_module_buffer_registration_hook(on_registration))
        if presets:
            stack.enter_context(presetter)
        yield registered


class _Presetter(TorchFunctionMode):
    """Looks again after each in-place function, since `nn.init` fills a parameter after its registration."""

    def __init__(self) -> None:
        self._watched: list[tuple[torch.Tensor, Preset]] = []

    def watch(self, tensor: torch.Tensor, preset: Preset) -> None:
        self._watched.append((tensor, preset))
        self._apply(self._watched[-1:])

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.endswith("_") and isinstance(result, torch.Tensor) and not nn.parameter.is_lazy(result):
            self._apply([entry for entry in self._watched if entry[0].data_ptr() == result.data_ptr()])
        return result

    @staticmethod
    def _apply(watched: Sequence[tuple[torch.Tensor, Preset]]) -> None:
        for tensor, (default, values) in watched:
            if tensor.numel() == values.numel() and bool((tensor.data.to(values.dtype) == default).all()):
                tensor.data.copy_(values.reshape(tensor.shape))
