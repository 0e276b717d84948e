"""The `Experts` that stands in for one of vLLM's expert kernels."""

from __future__ import annotations

from typing import Any

import torch

from .._config import Routing
from .._errors import UnsupportedError
from .._experts import Experts
from .._serving.refusals import REFUSALS, refuse_during_capture
from . import LOG
from .config import experts_config, pool_of, weights_of


def _make_experts(kernel: Any, activation: Any, first: Any, down: Any) -> Experts:
    config, weights = experts_config(kernel, activation), weights_of(kernel, activation, first, down)
    lora = kernel._lora_context
    pool = None if lora is None else pool_of(lora, activation)
    experts = Experts(config, weights, **(pool.options if pool else {"max_adapters": 0}))
    if experts.copied_bytes:  # vLLM updates weights through `.data`, which leaves no trace
        raise UnsupportedError("at these sizes moiety needs a copy of the weights, which would miss vLLM's updates")
    if pool is not None:
        pool.attach_to(experts)
        # vLLM does not initialise this buffer, and the rows that pad a batch read past what it has written.
        lora.punica_wrapper._token_lora_indices[lora.punica_wrapper.indices_len[0] or 0 :] = -1
    return experts


class Takeover:
    """It is set up in vLLM's profiling run, which comes before any graph is captured."""

    def __init__(self) -> None:
        self._experts: Experts | None = None
        self._refusal = ""
        self._places: tuple[object, ...] | None = None
        self._lora: Any = None

    @classmethod
    def of(cls, kernel: Any) -> Takeover:
        if "moiety" not in vars(kernel):
            kernel.moiety = cls()
        takeover: Takeover = kernel.moiety
        return takeover

    def _current(self, kernel: Any, activation: Any, first: Any, down: Any) -> Experts:
        tensors = (first, down, kernel.w1_bias, kernel.w2_bias)
        places = (activation, *(tensor.data_ptr() for tensor in tensors if tensor is not None))
        if self._places is None or kernel._lora_context is not self._lora:
            refuse_during_capture(first)
            self._experts, self._places, self._lora = None, places, kernel._lora_context
            try:
                self._experts = _make_experts(kernel, activation, first, down)
            except REFUSALS as error:
                self._refusal = str(error)
        elif places != self._places and self._experts is not None:
            self._experts, self._refusal = None, "the layer's weights have moved between calls"
        if self._experts is None:
            raise UnsupportedError(self._refusal)
        return self._experts

    def run(
        self,
        kernel: Any,
        *,
        output: Any,
        hidden_states: Any,
        w1: Any,
        w2: Any,
        topk_weights: Any,
        topk_ids: Any,
        activation: Any,
        expert_map: Any,
        apply_router_weight_on_input: bool,
        **scratch_and_scales: object,
    ) -> None:
        """Takes the arguments of `TritonExperts.apply`."""
        if kernel.post_gemm2_hook is not None or kernel.defer_finalize:
            raise UnsupportedError("the model works on each expert's output before their sum")
        experts, lora = self._current(kernel, activation, w1, w2), kernel._lora_context
        ids = enabled = None
        if lora is not None:
            # A graph that is captured without adapters is replayed with them, so the device alone decides who has one.
            gathered, enabled = lora.local_token_lora_mapping, lora.adapter_enabled
            ids = (lora.punica_wrapper._token_lora_indices if gathered is None else gathered)[: len(output)]
        # With this option vLLM has already multiplied the input by the weights.
        routing = Routing(topk_ids, torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights)
        experts(hidden_states, routing, ids, adapter_enabled=enabled, expert_map=expert_map, out=output)
        dtype = str(w1.dtype).removeprefix("torch.")
        LOG.takeover(f"{dtype} weights on {experts.device}, read in place", "TritonExperts", lora is not None)
