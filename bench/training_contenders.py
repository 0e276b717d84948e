"""moiety, PEFT and Axolotl, each training adapters on experts, and SonicMoE with none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import glue
import sonic_peer
import torch
import transformers_peer
from peer_imports import import_alone
from report import MIXED, OURS
from torch import Tensor
from training_steps import Step, leaf, trained
from workload import RANK, Case, Contender, Factors


def _moiety(case: Case, factors: Factors, backend: str, followed: bool) -> Step:
    import moiety

    model, batch, count = case.model, case.batches[0], len(factors.down_a)
    weights = moiety.ExpertWeights.fused(model.gate_up, model.down)
    experts = moiety.Experts(moiety.ExpertsConfig(top_k=model.shape.top_k), weights, backend=backend)
    x, routing = leaf(batch.x), moiety.Routing(batch.expert_ids, leaf(batch.weights))
    leaves = [x, routing.weights]
    for slot in range(count):
        a, b, down_a, down_b = own = [leaf(each[slot]) for each in trained(factors)]
        leaves += own
        gate, up = (moiety.Lora(a, half) for half in b.chunk(2, dim=1))
        adapter = {"gate": gate, "up": up, "down": moiety.Lora(down_a, down_b)}
        if followed:
            experts.follow_adapter(adapter, id=slot)
        else:
            experts.attach_adapter(slot, adapter, is_trainable=True)
    return Step(
        lambda: experts(x, routing, batch.adapter_ids if count > 1 else 0),
        leaves,
        lambda gradients: [torch.stack(list(gradients[first::4])) for first in range(4)],
    )


def _in_pefts_layout(factors: Sequence[Tensor]) -> list[Tensor]:
    """In B's columns the expert varies fastest."""
    return [
        leaf(each.permute(1, 2, 0).flatten(1) if index % 2 else each.flatten(0, 1))
        for index, each in enumerate(factors)
    ]


def _from_pefts_layout(factors: Sequence[Tensor]) -> list[Tensor]:
    return [
        each.view(len(each), RANK, -1).permute(2, 0, 1) if index % 2 else each for index, each in enumerate(factors)
    ]


def _peft(case: Case) -> Step:
    block, (expert_ids, weights) = transformers_peer.with_peft(case.model), case.batches[0].transformers_routing
    x, weights = leaf(case.batches[0].x), leaf(weights)
    wrappers = {each.parameter_name: each for each in block.modules() if hasattr(each, "parameter_name")}
    factors = [
        factor["default"].weight
        for name in ("gate_up_proj", "down_proj")
        for factor in (wrappers[name].lora_A, wrappers[name].lora_B)
    ]
    return Step(lambda: block.experts(x, expert_ids, weights), [x, weights, *factors], _from_pefts_layout)


def _axolotl(name: str) -> Any:
    return import_module(f"{import_alone('axolotl.integrations.kernels.libs').__name__}.{name}")


def _sort_without_waiting(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    experts, pairs = expert_ids.flatten().sort()
    return experts, pairs, torch.searchsorted(experts, torch.arange(num_experts, device=experts.device), right=True)


@cache
def _scattermoe_experts() -> Any:
    """Its whole search would compile for many minutes, so the smallest tiles are left out."""
    kernels = _axolotl("scattermoe_lora.kernels.lora_ops")
    forward, backward = kernels._scatter2scatter_lora, kernels._scatter2scatter_lora_dX
    forward.configs = [
        each
        for each in forward.configs
        if each.kwargs["BLOCK_M"] >= each.kwargs["BLOCK_N"] == 64 and each.num_stages <= 4
    ]
    backward.configs = [
        each
        for each in backward.configs
        if min(each.kwargs["BLOCK_M"], each.kwargs["BLOCK_K"]) >= 64 and each.num_stages == 3
    ]
    experts = _axolotl("scattermoe_lora.experts")
    experts.flatten_sort_count = _sort_without_waiting
    return experts


def _scattermoe(case: Case, factors: Factors, fused: bool) -> Step:
    model, experts = case.model, _scattermoe_experts()
    expert_ids, weights = case.batches[0].transformers_routing
    x, weights = leaf(case.batches[0].x), leaf(weights)
    own = [
        leaf(each[0].transpose(0, 1).flatten(1) if index % 2 else each[0].flatten(0, 1))
        for index, each in enumerate(trained(factors))
    ]
    module = SimpleNamespace(
        num_experts=model.shape.experts,
        gate_up_proj=model.gate_up,
        down_proj=model.down,
        act_fn=torch.nn.functional.silu,
        _scattermoe_lora={"gate_up_proj": (*own[:2], 1.0), "down_proj": (*own[2:], 1.0)},
    )
    product = partial(_axolotl("scattermoe_lora.parallel_linear_lora").parallel_linear_lora, use_fused_dX=fused)

    def forward() -> Tensor:
        experts.parallel_linear_lora = product
        output: Tensor = experts.scattermoe_experts_forward(module, x, expert_ids, weights)
        return output

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [
            each.view(len(each), -1, RANK).transpose(0, 1) if index % 2 else each
            for index, each in enumerate(gradients)
        ]

    return Step(forward, [x, weights, *own], arrange)


def _merged_sonic(case: Case, factors: Factors) -> Step:
    model, batch = case.model, case.batches[0]
    merge = _axolotl("sonicmoe.lora").MoELoRAMaterialize.apply
    x, weights, gate_up = leaf(batch.x), leaf(batch.weights), glue.interleaved_gate_up(model)
    a, b, *of_down = (each[0] for each in trained(factors))
    own = _in_pefts_layout([a, glue.interleaved(b), *of_down])

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        of_a, of_b, *rest = _from_pefts_layout(gradients)
        return [of_a, torch.cat([of_b[:, 0::2], of_b[:, 1::2]], dim=1), *rest]

    return Step(
        lambda: sonic_peer.layer(batch, x, weights, merge(gate_up, *own[:2], 1.0), merge(model.down, *own[2:], 1.0)),
        [x, weights, *own],
        arrange,
    )


def _frozen_sonic(case: Case) -> Step:
    batch = case.batches[0]
    x, weights = leaf(batch.x), leaf(batch.weights)
    return Step(lambda: sonic_peer.FrozenLayer.apply(x, weights, batch, case.model), [x, weights])  # type: ignore[no-untyped-call]


def ours(case: Case, backend: str) -> list[Contender[Step]]:
    return [
        Contender(
            name, partial(_moiety, case, factors, backend, followed), factors, "followed" if followed else "attached"
        )
        for name, factors in ((OURS, transformers_peer.single_adapter(case.model)), (MIXED, case.model.factors))
        for followed in (False, True)
    ]


def peers(case: Case) -> list[Contender[Step]]:
    one = transformers_peer.single_adapter(case.model)
    return [
        Contender("peft", partial(_peft, case), one),
        Contender("axolotl+scattermoe", partial(_scattermoe, case, one, False), one),
        Contender("axolotl+scattermoe", partial(_scattermoe, case, one, True), one, "fused dX"),
        Contender("axolotl+sonic", partial(_merged_sonic, case, one), one),
        Contender("sonic", partial(_frozen_sonic, case)),
    ]
