"""DoRA scales each output by a gain: its magnitude over the norm of its row of the adapted weight.

PEFT works those norms out in every call, which costs far more than a decode step's product.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..._graphs import is_capturing
from .peft_layers import refuse_replay


def added_by_dora(
    gain: Any, x: Any, *, lora_A: Any, lora_B: Any, scaling: float, base_layer: Any, base_result: Any, **_: Any
) -> Any:
    """What PEFT's `DoraLinearLayer` returns, with its keywords."""
    product = base_result if base_layer.bias is None else base_result - base_layer.bias
    return torch.addcmul((gain - 1) * product, gain, lora_B(lora_A(x)), value=scaling)


def dora_modules(layer: Any) -> list[Any]:
    """Those of a layer of PEFT that are for a linear module."""
    table = layer._modules.get("lora_magnitude_vector", {})
    return [it for it in table.values() if type(it).__name__ == "DoraLinearLayer" and not it.fan_in_fan_out]


class KeptGain:
    """Replaces the `forward` of one of those, to work the gain out once in each `generate`.

    The prompt does that. The gain keeps its address, so the graph of the decode step need only read it.
    """

    def __init__(self) -> None:
        self._gain: Any = None
        self._period: object = None

    def __call__(self, entry: Any, method: Any, /, x: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or keywords.get("base_result") is None:
            return method(x, **keywords)
        is_replayed, period = entry.turn.local.id_rows is not None, entry.turn.period()
        weight = keywords["base_layer"].weight
        if type(weight) is not torch.nn.Parameter or not weight.is_floating_point() or not (is_replayed or period):
            return method(x, **keywords)
        if not is_replayed and period != self._period:
            a, b = keywords["lora_A"].weight, keywords["lora_B"].weight
            norms = entry.module.get_weight_norm(
                weight=weight.to(x.dtype), lora_weight=(b @ a).to(x.dtype), scaling=keywords["scaling"]
            )
            self._keep(entry.module.weight / norms)
            self._period = period
        if is_capturing():
            entry.turn.guard(self, partial(self._check_captured, self._gain))
        return added_by_dora(self._gain, x, **keywords)

    def _check_captured(self, gain: Any) -> None:
        if self._gain is not gain:
            refuse_replay("an adapter with DoRA was cast or moved")

    def _keep(self, gain: Any) -> None:
        old = self._gain
        if old is None or (old.shape, old.dtype, old.device) != (gain.shape, gain.dtype, gain.device):
            self._gain = gain
            return
        with torch.inference_mode():  # in which any tensor can be written
            old.copy_(gain)
