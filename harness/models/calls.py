"""Watches the calls of a model's modules, and copies their arguments as they are at that moment."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from harness.engine.model.nesting import walk
from harness.engine.model.taint import storage_id
from harness.errors import UsageError

T = TypeVar("T")
Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments by position, and by keyword
HOOK_TABLES = tuple(name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict))


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}. Give a torch.nn.Module, such as a pipeline's .model.")


def require_run(run: object) -> None:
    if not callable(run) or isinstance(run, nn.Module):
        raise UsageError("`run` must be a function without arguments that calls the model, as in lambda: model(x).")


def device_of(module: nn.Module, default: torch.device | None = None) -> torch.device:
    devices = [tensor.device for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_meta]
    return next((d for d in devices if d.type != "cpu"), devices[0] if devices else default or torch.device("cpu"))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def watching(
    modules: Iterable[nn.Module], on_entry: Callable[[nn.Module, Call], None], on_exit: Callable[[nn.Module, Any], None]
) -> Iterator[None]:
    """Both see what `forward` itself gets and gives, inside the module's own hooks. A compiled model runs eagerly."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        entry = _Hook(lambda module, arguments, keywords: on_entry(module, (arguments, keywords)))
        leave = _Hook(lambda module, _, output: on_exit(module, output))
        for module in (module for module in modules if not isinstance(module, torch.jit.ScriptModule)):
            stack.enter_context(module.register_forward_pre_hook(entry, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        yield


class _Hook:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        self._function(*arguments)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list({id(item): item for _, item in walk(value, "") if isinstance(item, torch.Tensor)}.values())


def copied(
    value: T,
    device: torch.device | None = None,
    *,
    change: Callable[[torch.Tensor], torch.Tensor] = lambda memory: memory,
    shared: Iterable[torch.Tensor] = (),
) -> T:
    """A deep copy that keeps strides and overlaps. `change` is applied to each storage.

    Parameters and the tensors in `shared` are not copied. Of a module's hooks, only those are kept that prepare the
    call of a submodule, as `weight_norm`'s do.
    """
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for module in value.modules() if isinstance(value, nn.Module) else ():
        for name in HOOK_TABLES:
            table, is_kept = vars(module)[name], module is not value and name.startswith("_forward_pre_hooks")
            keys = [key for key, hook in module._forward_pre_hooks.items() if is_kept and not isinstance(hook, _Hook)]
            memo[id(table)] = type(table)((key, table[key]) for key in keys if key in table)
    memories: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    for tensor in (tensor for tensor in tensors_in(value) if id(tensor) not in memo):
        if isinstance(tensor, nn.Parameter):
            memo[id(tensor)] = tensor
        elif type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
            memo[id(tensor)] = tensor.detach().clone()
        else:
            plain = tensor.detach().resolve_conj().resolve_neg()
            if (key := (storage_id(plain), plain.dtype)) not in memories:
                whole = plain.as_strided((plain.untyped_storage().nbytes() // plain.element_size(),), (1,), 0)
                memories[key] = change(whole.to(device or whole.device, copy=True))
            memo[id(tensor)] = memories[key].as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return copy.deepcopy(value, memo)
