"""`matmul_ogs` of Triton's own `triton_kernels`, as vLLM's wheel has it."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import glue
import triton
import triton.language as tl
from peer_imports import import_alone
from torch import Tensor
from workload import Batch, Case, Contender, Forward, Model


def _module(name: str) -> Any:
    import_alone("vllm.third_party.triton_kernels", "triton_kernels")
    return import_module(f"triton_kernels.{name}")


@triton.jit
def _swiglu(values: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-alpha * gate)) * up


def _product(may_persist: bool, x: Tensor, weights: Tensor, routing: Any, **options: Any) -> Tensor:
    flags = _module("matmul_ogs_details.opt_flags")
    flags.reset_opt_flags_constraints()
    if not may_persist:
        flags.update_opt_flags_constraints({"is_persistent": False})
    output: Tensor = _module("matmul_ogs").matmul_ogs(x, weights.mT, None, routing, **options)
    return output


def _make(model: Model, own_sum: bool, persistent: tuple[str, ...]) -> Forward:
    ogs, shape = _module("matmul_ogs"), model.shape
    gate_up = glue.interleaved_gate_up(model)
    activation = ogs.FusedActivation(ogs.FnSpecs("plain_swiglu", _swiglu, ("alpha",), reduction_n=2), (1.0,))

    def forward(batch: Batch) -> Tensor:
        rows = glue.sort(batch.expert_ids, shape.experts)
        ragged = _module("tensor").make_ragged_tensor_metadata(rows.counts, batch.expert_ids.numel())
        weights = batch.weights.flatten()[rows.pair_of_row] if own_sum else None
        routing = ogs.RoutingData(weights, rows.counts, shape.experts, shape.top_k, ragged)
        gather = ogs.GatherIndx(rows.pair_of_row, rows.row_of_pair)
        hidden = _product(
            "up" in persistent, batch.x, gate_up, routing, gather_indx=gather, fused_activation=activation
        )
        down = partial(_product, "down" in persistent, hidden, model.down, routing)
        if own_sum:
            return down(scatter_indx=ogs.ScatterIndx(rows.row_of_pair, rows.pair_of_row), gammas=weights)
        return glue.combine(down(), rows.row_of_pair, batch.weights)

    return forward


def contenders(case: Case) -> list[Contender]:
    return [
        Contender(name, partial(_make, case.model, own_sum, persistent), settings=f"may persist: {persistent}")
        for name, own_sum in (("ogs", True), ("ogs+sum", False))
        for persistent in (("up", "down"), ("down",), ())
    ]
