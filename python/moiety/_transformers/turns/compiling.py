"""The torch operator `moiety::module_forward`, which stands for a model's MoE layer in a compiled graph.

If the compiler traced the layer, the graph would fix the adapters and addresses that it saw. The operator hides the
layer's Python, which then runs in every call. So a compiled model follows its weights and adapters as a plain one does,
and is not compiled again when they change. The tag keeps the operator out of the compiler's CUDA graphs, whose replays
would skip that Python.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ... import _handles
from ..._graphs import is_capturing
from .entries import guard_compiled_layers
from .turn import Turn


def _run(handle: int, x: Tensor, routing: list[Tensor], adapted: bool, stamp: Tensor | None) -> Tensor:
    layer = _handles.find(handle)
    if is_capturing():
        guard_compiled_layers(layer.turn)
    with torch.no_grad():
        return layer.turn.run_layer(partial(layer.run_untraced, x.contiguous(), *routing, adapted=adapted), stamp)


def _run_fake(handle: int, x: Tensor, routing: list[Tensor], adapted: bool, stamp: Tensor | None) -> Tensor:
    return x.new_empty(x.shape)


torch.library.define(
    "moiety::module_forward",
    "(SymInt handle, Tensor x, Tensor[] routing, bool adapted, Tensor? stamp) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("moiety::module_forward", "CompositeExplicitAutograd", _run)
torch.library.register_fake("moiety::module_forward", _run_fake)


def module_forward(turn: Turn, handle: int, x: Tensor, routing: list[Tensor], adapted: bool) -> Tensor:
    return torch.ops.moiety.module_forward(handle, x, routing, adapted, None if turn.local.calling else turn.stamp)
