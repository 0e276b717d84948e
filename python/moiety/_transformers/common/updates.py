"""Adds adapters' updates to the output of a model's dense product, through a `Linear` that has no weights."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._linear import Linear

OUTPUT = "output"
MAX_RANK = 256


def can_update(device: Any, dtype: Any) -> bool:
    halves = (torch.bfloat16, torch.float16)
    return (device.type == "cuda" and dtype in halves) or (device.type == "cpu" and dtype in (*halves, torch.float32))


def workspace_for(layer: Any, x: Any) -> Any:
    """From torch's allocator, so that all layers share it. A layer's own is kept, and one more for each graph."""
    return x.new_empty(layer.workspace_bytes(x.numel() // x.shape[-1]), dtype=torch.uint8)


class Updates(Linear):
    @classmethod
    def of(cls, module: Any, max_adapters: int, threads: int) -> Updates:
        """For a `torch.nn.Linear`."""
        (outputs, inputs), dtype, device = module.weight.shape, module.weight.dtype, module.weight.device
        options: Any = {"max_adapters": max_adapters, "max_rank": MAX_RANK, "threads": threads}
        return cast(Updates, cls.from_shape(inputs, {OUTPUT: outputs}, dtype=dtype, device=device, **options))

    def add(self, x: Any, output: Any, ids: Any) -> Any:
        """It may write to `output`. Use the result in its place, which has the gradient."""
        if torch.is_grad_enabled() and torch._C._len_torch_dispatch_stack():
            # Selective checkpointing may have kept the product, and would repeat the layer with the update in it.
            with _disable_current_modes():
                output = output.clone()
        return self._with_update(x.contiguous(), output, ids, workspace_for(self, x))
