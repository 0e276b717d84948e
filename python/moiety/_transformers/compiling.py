"""The torch operator `moiety::module_forward`, which stands for a model's MoE layer in a compiled graph.

It hides the layer's Python from the compiler. So a compiled model follows its weights and adapters as a plain one does,
and is not compiled again when they change. The tag keeps it out of the compiler's CUDA graphs, which would skip that
Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _handles

_SEPARATOR = "\n"


def _run(handle: int, x: torch.Tensor, routing: list[torch.Tensor], names: str | None) -> Any:
    with torch.no_grad():
        return _handles.find(handle).run_compiled(
            x.contiguous(), routing, None if names is None else names.split(_SEPARATOR)
        )


def _run_fake(handle: int, x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)


torch.library.define(
    "moiety::module_forward",
    "(SymInt handle, Tensor x, Tensor[] routing, str? names) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("moiety::module_forward", "CompositeExplicitAutograd", _run)
torch.library.register_fake("moiety::module_forward", _run_fake)


def run_module(handle: int, x: Any, routing: list[Any], names: Sequence[str] | None) -> Any:
    return torch.ops.moiety.module_forward(handle, x, routing, None if names is None else _SEPARATOR.join(names))
