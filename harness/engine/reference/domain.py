"""Tells whether changed inputs are still in a problem's domain, by what the reference makes of them."""

from collections.abc import Mapping

import torch

from harness.engine.compare.distance import is_inexact, measure
from harness.engine.model.outputs import OUTPUT
from harness.trial import Trial

# A result has blown up if it grows by more than this factor, times that of the inputs to this power.
_BLOW_UP_FACTOR, _HIGHEST_DEGREE = 1000.0, 4
_SIGNED_FACTOR = 5.0  # the largest of many draws of `torch.randn`, over that of `torch.rand`


class Domain:
    def __init__(self) -> None:
        self.is_finite = True  # on the problem's own inputs
        self._usual: dict[str, float] = {}  # each output's largest finite magnitude there

    def learn(self, results: Mapping[str, torch.Tensor | None], *, is_finite: bool) -> None:
        """From a call on the problem's own inputs."""
        self.is_finite &= is_finite
        for name, tensor in _outputs(results).items():
            self._usual[name] = max(self._usual.get(name, 1.0), measure(tensor)[0].largest)

    def holds(self, trial: Trial, results: Mapping[str, torch.Tensor | None]) -> bool:
        """False if an output is newly NaN or infinite, or has blown up, as under a decay of the wrong sign."""
        scale = abs(trial.input_scale)
        factor = max(scale, 1 / scale, 1 + trial.input_shift, 1 / abs(trial.parameter_scale))
        growth = _BLOW_UP_FACTOR * (_SIGNED_FACTOR if trial.signed else factor) ** _HIGHEST_DEGREE
        for name, tensor in _outputs(results).items():
            size, is_finite = measure(tensor)
            if (self.is_finite and not is_finite) or size.largest > growth * self._usual.get(name, torch.inf):
                return False
        return True


def _outputs(results: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    return {n: t for n, t in results.items() if n.startswith(OUTPUT) and t is not None and is_inexact(t)}
