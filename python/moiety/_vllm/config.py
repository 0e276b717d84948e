"""What one of vLLM's expert kernels is set up to compute, in moiety's terms."""

from __future__ import annotations

from typing import Any

from .._config import Activation, ActivationKind, ExpertsConfig, ExpertWeights
from .._errors import UnsupportedError
from .._serving.fused import expert_weights, halves
from .._serving.pool import Pool
from .._serving.refusals import refuse_other_fields

# The fields that are followed, or that cannot change what the experts compute.
_CONFIG_FIELDS = {
    *(
        "num_experts",
        "num_local_experts",
        "num_logical_experts",
        "experts_per_token",
        "hidden_dim",
        "hidden_dim_unpadded",
    ),
    *("intermediate_size", "intermediate_size_per_partition", "intermediate_size_per_partition_unpadded"),
    *("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "has_bias", "is_lora_enabled", "in_dtype", "device"),
    *("routing_method", "router_logits_dtype", "has_hash_routing", "require_routing_replay_capture"),
    *("require_decomposed_backend", "moe_backend", "moe_parallel_config", "elastic_ep_max_dp_size"),
    *("max_num_tokens", "max_capture_size", "shared_expert_prefix", "skip_final_all_reduce", "rocm_aiter_fmoe_enabled"),
}
_LORA_FIELDS = {
    *("w13_lora_a_stacked", "w13_lora_b_stacked", "w2_lora_a_stacked", "w2_lora_b_stacked", "w13_num_slices"),
    *("adapter_enabled", "max_loras", "top_k", "local_num_experts", "enable_moe_shared_loras"),
    *("punica_wrapper", "local_token_lora_mapping", "fully_sharded", "tp_rank", "tp_size"),
    *("use_tuned_config", "aux_stream", "events", "original_hidden_states"),
}
_KINDS: dict[str, ActivationKind] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}
_INTERLEAVED = "swigluoai"  # gpt-oss's activation, which reads gate and up from alternate rows


def _activation(name: str, options: Any) -> Activation:
    """vLLM's other activations ignore the limit, and gpt-oss's has its constants built in."""
    if name == _INTERLEAVED:
        return Activation(alpha=1.702, limit=7, up_offset=1)
    if name == "swigluoai_uninterleave":
        return Activation(alpha=options.alpha, limit=options.clamp_limit, up_offset=options.beta)
    if name == "silu" and options.clamp_limit is not None:
        return Activation(limit=options.clamp_limit)
    if name not in _KINDS:
        raise UnsupportedError(f"moiety has no activation {name}")
    return Activation(_KINDS[name])


def experts_config(kernel: Any, activation: Any) -> ExpertsConfig:
    refuse_other_fields(kernel.moe_config, _CONFIG_FIELDS)
    top_k = kernel.moe_config.experts_per_token
    return ExpertsConfig(top_k=top_k, activation=_activation(activation.value, kernel.activation_config))


def weights_of(kernel: Any, activation: Any, first: Any, down: Any) -> ExpertWeights:
    if kernel.quant_dtype is not None or kernel.weight_quant_dtype is not None:
        raise UnsupportedError("the plug-in does not read quantised weights")
    if getattr(first, "_vllm_is_uva_offloaded", False) or getattr(down, "_vllm_is_uva_offloaded", False):
        raise UnsupportedError("the weights are offloaded to the host")
    interleaved = activation.value == _INTERLEAVED
    return expert_weights(first, down, kernel.w1_bias, kernel.w2_bias, activation.is_gated, interleaved)


def pool_of(lora: Any, activation: Any) -> Pool:
    refuse_other_fields(lora, _LORA_FIELDS)
    if lora.fully_sharded:
        raise UnsupportedError("--fully-sharded-loras needs a collective between an adapter's two factors")
    a, b, down = lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, (*lora.w2_lora_a_stacked, *lora.w2_lora_b_stacked)
    if not activation.is_gated:
        return Pool({"up": (a[0], b[0]), "down": down})
    if len(a) == 1:  # an adapter on the fused matrix has one A, and B's rows lie as the weights' do
        a, b = a * 2, halves(b[0], activation.value == _INTERLEAVED, axis=2)
    return Pool({"gate": (a[0], b[0]), "up": (a[1], b[1]), "down": down})
