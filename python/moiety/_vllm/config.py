"""What one of vLLM's layers is set up to compute, in moiety's terms."""

from __future__ import annotations

from typing import Any

from .._config import Activation, ActivationKind, ExpertsConfig
from .._errors import UnsupportedError
from .._serving.fused import halves
from .._serving.pool import Pool
from .._serving.refusals import refuse_other_fields
from .._serving.stored import Geometry

# The fields that are followed, or that cannot change what the experts compute.
_CONFIG_FIELDS = {
    *("num_experts", "num_local_experts", "num_logical_experts", "experts_per_token"),
    *("hidden_dim", "hidden_dim_unpadded"),
    *("intermediate_size", "intermediate_size_per_partition", "intermediate_size_per_partition_unpadded"),
    *("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "has_bias", "is_lora_enabled", "in_dtype", "device"),
    *("routing_method", "router_logits_dtype", "has_hash_routing", "require_routing_replay_capture"),
    *("require_decomposed_backend", "moe_backend", "moe_parallel_config", "elastic_ep_max_dp_size"),
    *("max_num_tokens", "max_capture_size", "shared_expert_prefix", "skip_final_all_reduce"),
    *("rocm_aiter_fmoe_enabled", "aiter_fmoe_shared_expert_enabled"),  # which are None on other platforms
}
LORA_FIELDS = {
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


def _activation(moe: Any) -> Activation:
    """vLLM's other activations ignore the limit, and gpt-oss's has its constants built in."""
    name = moe.activation.value
    if name == _INTERLEAVED:
        return Activation(alpha=1.702, limit=7, up_offset=1)
    if name == "swigluoai_uninterleave" and moe.swiglu_limit is not None:
        alpha = 1 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return Activation(alpha=alpha, limit=moe.swiglu_limit, up_offset=moe.swiglu_beta or 0)
    if name == "silu" and moe.swiglu_limit is not None:
        return Activation(limit=moe.swiglu_limit)
    if name not in _KINDS:
        raise UnsupportedError(f"moiety has no activation {name}")
    return Activation(_KINDS[name])


def experts_config(moe: Any) -> ExpertsConfig:
    """From a `FusedMoEConfig`."""
    refuse_other_fields(moe, _CONFIG_FIELDS)
    return ExpertsConfig(top_k=moe.experts_per_token, activation=_activation(moe))


def geometry_of(moe: Any) -> Geometry:
    """Where the ranks' shares are rounded up to whole groups, the last rank's ends in padding."""
    share = moe.intermediate_size_per_partition
    return Geometry(
        hidden=moe.hidden_dim,
        width=min(share, moe.intermediate_size - moe.tp_rank * share),
        dtype=moe.in_dtype,
        gated=moe.activation.is_gated,
        interleaved=moe.activation.value == _INTERLEAVED,
    )


def pool_of(lora: Any, geometry: Geometry) -> Pool:
    """From a `MoELoRAContext`."""
    a, b, width = lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, geometry.width
    if geometry.gated and len(a) == 1:  # an adapter on the fused matrix has one A, and B's rows lie as the weights' do
        a, b = a * 2, halves(b[0], geometry.interleaved, axis=2)
    targets = ("gate", "up") if geometry.gated else ("up",)
    factors = {target: (a[index], b[index][:, :, :width]) for index, target in enumerate(targets)}
    return Pool(factors | {"down": (lora.w2_lora_a_stacked[0][..., :width], lora.w2_lora_b_stacked[0])})
