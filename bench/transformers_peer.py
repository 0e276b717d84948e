"""transformers' experts with `grouped_mm`, alone and under PEFT."""

from __future__ import annotations

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from workload import RANK, Batch, Contender, Factors, Forward, Model

_QWEN3 = "transformers.models.qwen3_moe.modeling_qwen3_moe"


def import_libraries() -> None:
    import_module(_QWEN3)
    import_module("peft")


def _block(model: Model) -> Any:
    """A module whose child `experts` reads the model's weights in place."""
    qwen3 = import_module(_QWEN3)
    shape = model.shape
    config = qwen3.Qwen3MoeConfig(
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.width,
        num_experts=shape.experts,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        experts = qwen3.Qwen3MoeExperts(config)
    experts.gate_up_proj = torch.nn.Parameter(model.gate_up, requires_grad=False)
    experts.down_proj = torch.nn.Parameter(model.down, requires_grad=False)
    return torch.nn.ModuleDict({"experts": experts})


def _forward(block: Any, batch: Batch) -> Tensor:
    output: Tensor = block.experts(batch.x, *batch.transformers_routing)
    return output


@cache
def single_adapter(model: Model) -> Factors:
    """PEFT refuses to mix adapters on experts, and gives gate and up one A."""
    factors = model.factors
    shared_a = factors.gate_up_a[:1, :, :RANK].repeat(1, 1, 2, 1)
    return Factors(shared_a, factors.gate_up_b[:1], factors.down_a[:1], factors.down_b[:1])


def with_peft(model: Model) -> Any:
    """A module whose child `experts` has the single adapter."""
    peft = import_module("peft")
    factors = single_adapter(model)
    targets = {
        "gate_up_proj": (factors.gate_up_a[0, :, :RANK], factors.gate_up_b[0]),
        "down_proj": (factors.down_a[0], factors.down_b[0]),
    }
    config = peft.LoraConfig(
        r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=[f"experts.{name}" for name in targets]
    )
    block = peft.inject_adapter_in_model(config, _block(model)).eval()
    for wrapper in block.modules():
        if hasattr(wrapper, "parameter_name"):
            a, b = targets[wrapper.parameter_name]
            # In B's columns the expert varies fastest.
            wrapper.lora_A["default"].weight = torch.nn.Parameter(a.flatten(0, 1).contiguous())
            wrapper.lora_B["default"].weight = torch.nn.Parameter(b.permute(1, 2, 0).flatten(1).contiguous())
    return block


@cache
def _peft_forward(model: Model) -> Forward:
    return partial(_forward, with_peft(model))


def contenders(model: Model) -> list[Contender]:
    return [
        Contender("transformers", lambda: partial(_forward, _block(model))),
        Contender("peft", partial(_peft_forward, model), single_adapter(model), "one adapter", most_batches=2),
    ]
