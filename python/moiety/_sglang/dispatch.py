"""One call: from the output of an SGLang dispatcher to the input of its combine."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.runtime_context import get_parallel

from .._config import Requests, Routing
from .._errors import UnsupportedError
from .._experts import Experts
from .._serving.refusals import refuse_other_fields
from .config import check_runner, drops_routing_weights

_LORA_FIELDS = {
    *("gate_up_lora_a_weights", "gate_up_lora_b_weights", "down_lora_a_weights", "down_lora_b_weights"),
    *("seg_indptr", "req_to_lora", "token_lora_mapping", "lora_ranks", "adapter_enabled", "max_lora_rank"),
    *("num_experts", "has_active_lora", "experts_shared_outer_loras", "cg_buffers", "lora_use_virtual_experts"),
}


class RowAdapters(NamedTuple):
    """Takes the place of SGLang's `LoRAInfo` after an all-to-all: a layer's part of the pool, and each row's slot."""

    gate_up_lora_a_weights: Any
    gate_up_lora_b_weights: Any
    down_lora_a_weights: Any
    down_lora_b_weights: Any
    slots: Any
    lora_ranks: Any


def _run_standard(experts: Experts, runner: Any, batch: Any, lora: Any) -> Any:
    x, top, config = batch.hidden_states, batch.topk_output, runner.config
    if not TopKOutputChecker.format_is_standard(top):
        raise UnsupportedError(f"the routing is a {type(top).__name__}, without ids and weights")
    if batch.hidden_states_scale is not None:
        raise UnsupportedError("the standard dispatcher quantised the activations")
    if config.no_combine:
        out = None
    elif config.inplace and runner.runner_backend.is_triton():
        out = x
    else:
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)  # where the all-reduce that follows is fastest
    weights = torch.ones_like(top.topk_weights) if drops_routing_weights(config) else top.topk_weights
    routing = Routing(top.topk_ids, weights)
    if lora is None:
        return standard.StandardCombineInput(experts(x, routing, out=out))
    # `has_active_lora` is false while a graph is captured, so the device alone decides which tokens have an adapter.
    ids = lora.token_lora_mapping
    if ids is None or ids.shape[0] != x.shape[0]:
        ids = Requests(lora.seg_indptr, lora.req_to_lora)  # the rows after the last request are padding
    out = experts(x, routing, ids, adapter_enabled=lora.adapter_enabled, adapter_ranks=lora.lora_ranks, out=out)
    return standard.StandardCombineInput(out)


def _run_rows(experts: Experts, batch: Any, **adapters: Any) -> Any:
    out = experts(
        batch.hidden_states,
        Routing(batch.topk_ids, batch.topk_weights),
        input_scales=batch.hidden_states_scale,
        expected_pairs=sum(batch.num_recv_tokens_per_expert),
        **adapters,
    )
    return deepep.DeepEPNormalCombineInput(out, batch.topk_ids, batch.topk_weights)


def _output_dtype(experts: Experts, batch: Any) -> Any:
    return batch.hidden_states.dtype if batch.hidden_states_scale is None else getattr(torch, experts._dtype)


def _run_slabs(experts: Experts, batch: Any, **adapters: Any) -> Any:
    """The batch's routing is that of the tokens which this rank sent, and is for the combine."""
    if getattr(batch, "per_token_scale", None) is not None:
        raise UnsupportedError("the dispatcher sent NVFP4 activations")
    out = experts(
        batch.hidden_states,
        slab_counts=batch.masked_m,
        # SGLang's combine reads only the rows in use, so the others need not be zeroed.
        out=torch.empty_like(batch.hidden_states, dtype=_output_dtype(experts, batch)),
        input_scales=batch.hidden_states_scale,
        expected_pairs=batch.expected_m * batch.masked_m.shape[0],
        **adapters,
    )
    return deepep.DeepEPLLCombineInput(out, batch.topk_ids, batch.topk_weights)


# By class, since Mori's outputs have DeepEP's tags and other contents. NIXL uses DeepEP's class.
_AFTER_ALL_TO_ALL = {
    "DeepEPNormalDispatchOutput": _run_rows,
    "DeepEPLLDispatchOutput": _run_slabs,
    "MooncakeDispatchOutput": _run_slabs,
    "PplxDispatchOutput": _run_slabs,
}


def is_all_to_all(batch: Any) -> bool:
    return not isinstance(batch, standard.StandardDispatchOutput)


def check_call(runner: Any, batch: Any, lora: Any) -> None:
    check_runner(runner.runner_backend.value, runner.config)
    if runner.down_gemm_overlap_args is not None:
        raise UnsupportedError("single-batch overlap waits for signals from SGLang's own down projection")
    if is_all_to_all(batch):
        if type(batch).__name__ not in _AFTER_ALL_TO_ALL:
            raise UnsupportedError(f"moiety does not read a {type(batch).__name__}")
        if lora is not None and not isinstance(lora, RowAdapters):
            raise UnsupportedError("this all-to-all does not carry adapter ids, so the rows' adapters are unknown")
    elif lora is not None:
        refuse_other_fields(lora, _LORA_FIELDS)


def check_fallback(batch: Any, lora: Any, refusal: Exception) -> None:
    if lora is not None and is_all_to_all(batch):
        raise UnsupportedError(f"{refusal}; SGLang itself cannot apply adapters after an all-to-all") from refusal


def run(experts: Experts, runner: Any, batch: Any, lora: Any) -> Any:
    if is_all_to_all(batch):
        adapters = {} if lora is None else {"adapter_ids": lora.slots, "adapter_ranks": lora.lora_ranks}
        return _AFTER_ALL_TO_ALL[type(batch).__name__](experts, batch, **adapters)
    return _run_standard(experts, runner, batch, lora)
