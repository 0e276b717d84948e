"""The torch operators that stand for a model's layer in a compiled graph.

If the compiler traced the layer, the graph would fix the adapters and addresses that it saw. An operator hides the
layer's Python, which then runs in every call. So a compiled model follows its weights and adapters as a plain one does,
and is not compiled again when they change.

A replay of the compiler's own CUDA graphs would skip that Python. So within them `moiety::module_replay` only reads its
ids from a tensor of its own, and the rest runs before each replay. `moiety::module_forward` is for calls that cannot be
prepared so, and its tag keeps it out of those graphs. So does that of `moiety::module_train`, a call with gradients.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _handles
from ..._compiled_autograd import fake_ticket, gradients_of_operands, save_operands, with_ticket
from ..._graphs import guard_replays, is_capturing
from ..common.allocation import lasting_empty
from ..common.peft_layers import refuse_replay
from .entries import guard_compiled_layers
from .turn import Turn, Use


def _run(handle: int, x: Tensor, routing: list[Tensor], adapted: bool, stamp: Tensor | None) -> Tensor:
    layer = _handles.find(handle)
    if is_capturing():
        guard_compiled_layers(layer.turn)
    with torch.no_grad():
        return layer.turn.run_layer(partial(layer.run_untraced, x.contiguous(), *routing, adapted=adapted), stamp)


class _ReplayedIds:
    """One call's adapter for each token. As `Local.id_rows`, it gives them to whichever layer asks."""

    def __init__(self, handle: int, inputs: list[Tensor], adapted: bool) -> None:
        self._handle, self._layer, self._adapted = handle, _handles.find(handle), adapted
        self._inputs = [torch.empty(it.shape, device="meta") for it in inputs]
        allocate: Any = lasting_empty if is_capturing() else torch.empty
        self._row = allocate((inputs[0].shape[:-1].numel(),), dtype=torch.int32, device=inputs[0].device)
        self._ids: tuple[int, ...] = ()

    def __getitem__(self, layer: object) -> Any:
        return self._row

    get = __getitem__

    def update_row(self) -> None:
        ids = self._layer.prepare_replay(*self._inputs, adapted=self._adapted)
        if ids != self._ids:
            with torch.inference_mode():  # in which any tensor can be written
                self._row.copy_(torch.from_numpy(np.array(ids, np.int32).repeat(len(self._row) // len(ids))))
            self._ids = ids

    @contextmanager
    def around_replay(self) -> Iterator[None]:
        self.update_row()
        if self._layer._handle != self._handle:
            refuse_replay("the experts' weights have moved")
        yield


def _is_for_compilers_graph() -> bool:
    """Whether the compiler is recording one, or warming up for it. In a user's capture the adapters stay fixed."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == "torch._inductor.cudagraph_trees" for frame in callers)


def _replay(handle: int, x: Tensor, routing: list[Tensor], adapted: bool) -> Tensor:
    if not _is_for_compilers_graph():
        return _run(handle, x, routing, adapted, None)
    layer, ids = _handles.find(handle), _ReplayedIds(handle, [x, *routing], adapted)
    turn = layer.turn

    def run() -> Any:
        if is_capturing():
            guard_replays(turn, partial(turn.taken, Use.CALL))
            guard_replays(id(ids), ids.around_replay)
        else:
            ids.update_row()
        turn.local.id_rows = ids
        return layer.run_untraced(x.contiguous(), *routing, adapted=adapted)

    with torch.no_grad():
        return turn.run(Use.CALL, run)


def _fake(handle: int, x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


_OPERANDS = "SymInt handle, Tensor x, Tensor[] routing, bool adapted"
torch.library.define(
    "moiety::module_forward", f"({_OPERANDS}, Tensor? stamp) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)
torch.library.define("moiety::module_replay", f"({_OPERANDS}) -> Tensor")
for _name, _kernel in {"moiety::module_forward": _run, "moiety::module_replay": _replay}.items():
    torch.library.impl(_name, "CompositeExplicitAutograd", _kernel)
    torch.library.register_fake(_name, _fake)


def _train(
    handle: int, inputs: list[Tensor], adapted: bool, stamp: Tensor | None, parameters: list[Tensor]
) -> list[Tensor]:
    """The output and a ticket; see _compiled_autograd.py."""
    layer = _handles.find(handle)
    return with_ticket(
        inputs, lambda leaves: [layer.turn.run_layer(partial(layer.run_untraced, *leaves, adapted=adapted), stamp)]
    )


def _fake_train(handle: int, inputs: list[Tensor], *others: object) -> list[Tensor]:
    return [_fake(handle, inputs[0]), fake_ticket()]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    save_operands(ctx, inputs[1], inputs[4], output[1])


def _differentiate(context: Any, given: list[Tensor]) -> tuple[Any, ...]:
    of_inputs, of_parameters = gradients_of_operands(context, given[:1])
    return None, of_inputs, None, None, of_parameters


torch.library.define(
    "moiety::module_train",
    "(SymInt handle, Tensor[] inputs, bool adapted, Tensor? stamp, Tensor[] parameters) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("moiety::module_train", "CompositeExplicitAutograd", _train)
torch.library.register_fake("moiety::module_train", _fake_train)
torch.library.register_autograd("moiety::module_train", _differentiate, setup_context=_keep_for_backward)


@torch.compiler.disable
def _run_outside_graph(handle: int, x: Tensor, routing: list[Tensor], adapted: bool) -> Tensor:
    return _handles.find(handle).run_untraced(x, *routing, adapted=adapted)


def module_forward(
    turn: Turn,
    handle: int,
    x: Tensor,
    routing: list[Tensor],
    adapted: bool,
    device: Any,
    parameters: Sequence[Tensor] = (),
) -> Tensor:
    """`device` is the layer's, and `parameters` are those of its adapters that require a gradient.

    Compiled code that does not hold the turn must check its `stamp` in every layer.
    """
    local = turn.local
    if torch.is_grad_enabled() and (parameters or any(it.requires_grad for it in (x, *routing))):
        if turn.tape is not None or device != x.device:  # torch's own operators then stand between it and its inputs
            return _run_outside_graph(handle, x, routing, adapted)
        stamp = None if local.calling else turn.stamp
        return torch.ops.moiety.module_train(handle, [x, *routing], adapted, stamp, list(parameters))[0]
    if (
        local.held is not None
        and local.step is None
        and turn.tape is None
        and not turn.has_hooks
        and device == x.device
    ):
        return torch.ops.moiety.module_replay(handle, x, routing, adapted)
    return torch.ops.moiety.module_forward(handle, x, routing, adapted, None if local.calling else turn.stamp)
