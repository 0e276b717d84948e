"""moiety's `Experts`, with default options and the suite's adapters loaded."""

from __future__ import annotations

from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from block_fp8 import FP8_BLOCK, FP8_TOLERANCE, to_block_fp8
from int4 import Int4
from report import OURS
from workload import ADAPTERS, Case, Contender, Forward, Model

if TYPE_CHECKING:
    import moiety


@cache
def _experts(model: Model, backend: str, fp8: bool = False) -> moiety.Experts:
    import moiety  # here, so that the peers can be timed without it

    if isinstance(model.down, Int4):
        gate_up = zip(model.gate_up.codes.chunk(2, dim=1), model.gate_up.scales.chunk(2, dim=1), strict=True)
        gate, up, down = (
            moiety.Quantized("int4", codes, scales, group_size=model.down.group_size)
            for codes, scales in (*gate_up, (model.down.codes, model.down.scales))
        )
        weights = moiety.ExpertWeights(gate=gate, up=up, down=down)
    elif fp8:
        gate, up, down = (
            moiety.Quantized("fp8", *to_block_fp8(each), group_size=FP8_BLOCK, block_rows=FP8_BLOCK)
            for each in (*model.gate_up.chunk(2, dim=1), model.down)
        )
        weights = moiety.ExpertWeights(gate=gate, up=up, down=down)
    else:
        weights = moiety.ExpertWeights.fused(model.gate_up, model.down)
    experts = moiety.Experts(
        moiety.ExpertsConfig(top_k=model.shape.top_k), weights, backend=backend, fp8_activations=fp8
    )
    factors = model.factors
    for slot in range(ADAPTERS):
        gate, up = map(moiety.Lora, factors.gate_up_a[slot].chunk(2, dim=1), factors.gate_up_b[slot].chunk(2, dim=1))
        down = moiety.Lora(factors.down_a[slot], factors.down_b[slot])
        experts.load_adapter({"gate": gate, "up": up, "down": down}, id=slot)
    return experts


def forget_layers() -> None:
    _experts.cache_clear()


def _forward(case: Case, backend: str, with_adapters: bool, fp8: bool = False) -> Forward:
    import moiety

    experts = _experts(case.model, backend, fp8)
    workspace = torch.empty(experts.workspace_bytes(case.tokens), dtype=torch.uint8, device=case.model.device)
    return lambda batch: experts(
        batch.x,
        moiety.Routing(batch.expert_ids, batch.weights),
        batch.adapter_ids if with_adapters else None,
        workspace=workspace,
    )


def contenders(case: Case, backend: str = "auto") -> list[Contender]:
    return [
        Contender(OURS, partial(_forward, case, backend, False)),
        Contender(OURS, partial(_forward, case, backend, True), case.model.factors),
    ]


def in_fp8(case: Case, backend: str) -> list[Contender]:
    """With FP8 activations too."""
    return [
        Contender(OURS, partial(_forward, case, backend, factors is not None, True), factors, tolerance=FP8_TOLERANCE)
        for factors in (None, case.model.factors)
    ]
