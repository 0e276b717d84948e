"""SonicMoE's layer, without its router."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import glue
import sonic_kernels
import torch
from torch import Tensor
from workload import Batch, Case, Contender, Forward, Model


def layer(batch: Batch, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`gate_up` is interleaved. Its backward gives gradients for the experts' weights too, wanted or not."""
    sonic, swiglu = sonic_kernels.functions(), import_module("sonicmoe.enums").ActivationType.SWIGLU
    tokens, top_k = weights.shape
    _, offsets, *indices = glue.sort(batch.expert_ids, len(down))
    rest = (top_k, *indices, None, False, swiglu)
    inference = not torch.is_grad_enabled()
    hidden = sonic._UpProjection.apply(
        x, gate_up.permute(1, 2, 0), None, offsets, tokens * top_k, *rest, inference, False
    )
    output: Tensor = sonic._DownProjection.apply(*hidden, down.permute(1, 2, 0), None, weights, offsets, tokens, *rest)
    return output


class FrozenLayer(torch.autograd.Function):
    """The calls of SonicMoE's two autograd functions, less those for the gradients of the experts' weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor, batch: Batch, model: Model) -> Tensor:
        sonic, shape = sonic_kernels.functions(), model.shape
        rows = glue.sort(batch.expert_ids, shape.experts)
        gate_up, down = glue.interleaved_gate_up(model).permute(1, 2, 0), model.down.permute(1, 2, 0)
        kept, hidden, y = (x.new_empty(weights.numel(), size) for size in (2 * shape.width, shape.width, shape.hidden))
        output = torch.empty_like(x)
        sonic._up_projection_forward(x, gate_up, kept, hidden, None, rows.offsets, rows.token_of_row, "swiglu")
        sonic._down_projection_forward(down, hidden, y, None, rows.offsets)
        sonic._router_forward(y, output, weights.view(-1), rows.row_of_pair, None, shape.top_k, shape.hidden, False)
        context.save_for_backward(kept, weights, gate_up, down, *rows)
        context.shape = shape
        return output

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        sonic, shape = sonic_kernels.functions(), context.shape
        kept, weights, gate_up, down, _, offsets, token_of_row, pair_of_row, row_of_pair = context.saved_tensors
        of_kept, of_weights, of_x = map(torch.empty_like, (kept, weights, given[0]))
        hidden, of_rows = (kept.new_empty(len(kept), size) for size in (shape.width, shape.hidden))
        rest = (hidden, weights.view(-1), offsets, token_of_row, pair_of_row, "swiglu")
        sonic._down_projection_backward_act(given[0], kept, down, of_kept, of_weights.view(-1), None, None, *rest)
        sonic._up_projection_backward_act(gate_up, of_rows, of_kept, None, offsets, True)
        sonic._token_broadcast_backward(of_x, of_rows, row_of_pair, None, shape.top_k, shape.hidden, False)
        return of_x, of_weights, None, None


def _make(model: Model) -> Forward:
    gate_up = glue.interleaved_gate_up(model)
    return lambda batch: layer(batch, batch.x, batch.weights, gate_up, model.down)


def contender(case: Case) -> Contender:
    return Contender("sonic", partial(_make, case.model))
