"""Checks and times GPU kernels against a PyTorch reference. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.errors import HarnessError, UsageError
    from harness.functions.benchmarking import benchmark
    from harness.models.applying import apply
    from harness.models.capturing import capture
    from harness.record import Record, Verdict
    from harness.schedule.evaluator import Evaluator
    from harness.schedule.kernelbench_api import eval_kernel_against_ref
    from harness.settings import Settings

__version__ = "0.3.0"
__all__ = [
    "Evaluator",
    "HarnessError",
    "Record",
    "Settings",
    "UsageError",
    "Verdict",
    "apply",
    "benchmark",
    "capture",
    "eval_kernel_against_ref",
]

_HOMES = {
    "Evaluator": "schedule.evaluator",
    "HarnessError": "errors",
    "Record": "record",
    "Settings": "settings",
    "UsageError": "errors",
    "Verdict": "record",
    "apply": "models.applying",
    "benchmark": "functions.benchmarking",
    "capture": "models.capturing",
    "eval_kernel_against_ref": "schedule.kernelbench_api",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `--help` answers at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_HOMES[name]}"), name)
