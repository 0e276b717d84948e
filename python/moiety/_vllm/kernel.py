"""moiety in the form of one of vLLM's modular kernels, so that vLLM can give it a pool and put a dispatch around it."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from .._config import Routing
from .bound import BoundExperts


class MoietyExperts(LoRAExpertsMixin, FusedMoEExpertsModular):  # type: ignore[misc]
    """To vLLM it is unquantised, since it takes 16-bit inputs and knows its own weights."""

    # Only vLLM's own choice of a kernel asks these, and this one is never among its candidates.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def __init__(self, moe_config: Any, bound: BoundExperts) -> None:
        super().__init__(moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
        self.bound = bound

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def set_lora_context(self, context: Any) -> None:
        super().set_lora_context(context)
        self.bound.use_pool(context)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, x: Any, first: Any, down: Any, ids: Any) -> tuple[int, ...]:
        return len(first), len(x), 0, x.shape[1], ids.shape[1]

    def workspace_shapes(self, tokens: int, rows: int, hidden: int, *others: object) -> tuple[tuple[int, ...], ...]:
        """Of vLLM's two scratch tensors, which moiety does not use, and of the output."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        *,
        output: Any,
        hidden_states: Any,
        topk_weights: Any,
        topk_ids: Any,
        expert_map: Any,
        apply_router_weight_on_input: bool,
        **weights_and_scratch: object,
    ) -> None:
        # With this option vLLM has already multiplied the input by the weights.
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self.bound(hidden_states, Routing(topk_ids, weights), expert_map, output)
