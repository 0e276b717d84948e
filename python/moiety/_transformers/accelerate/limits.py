"""What moiety does not train. A call with gradients then runs the original code, and the user is told once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..turns.turn import Turn


def why_not_trained(module: Any, weight: Any, layers: Iterable[Any]) -> str | None:
    """For a module with this base `weight`, and PEFT's `layers` around it."""
    # They free the weights after the forward, and gather them again for the backward, perhaps at other addresses.
    if getattr(module, "_is_fsdp_managed_module", False) or hasattr(weight, "ds_id"):
        return "FSDP or ZeRO shards the model"
    if any(torch.is_tensor(scale) and scale.requires_grad for layer in layers for scale in layer.scaling.values()):
        return "an adapter's scale is trained"
    return None


def tell_of_original(turn: Turn, what: str, reason: str) -> None:
    turn.tell_once(f"with gradients, {what} run the code of transformers and PEFT in place of moiety's: {reason}")
