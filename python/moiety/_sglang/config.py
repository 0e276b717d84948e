"""What SGLang's `MoeRunnerConfig` asks for, in moiety's terms."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_a2a_backend

from .._config import Activation, ActivationKind, ExpertsConfig
from .._errors import UnsupportedError
from .._serving.refusals import refuse_other_fields

# The fields that are followed, or that cannot change the result.
_COMMON_FIELDS = {
    *("layer", "layer_id", "runner_backend", "routing_method_type", "params_dtype", "silu_mul_keep_fp32"),
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "hidden_size", "intermediate_size_per_partition"),
    *("top_k", "activation", "is_gated", "swiglu_limit", "gate_up_interleaved"),
    *("inplace", "no_combine", "routed_scaling_factor"),
}
_FIELDS_BY_RUNNER = {
    "deep_gemm": _COMMON_FIELDS,
    "triton": _COMMON_FIELDS
    | {"apply_router_weight_on_input", "no_combine_keep_router_weight", "gemm1_alpha", "gemm1_clamp_limit"},
}
_ALL_TO_ALLS = ("deepep", "mooncake", "nixl", "pplx")
_KINDS: dict[str, ActivationKind] = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2"}


def check_runner(name: str, config: Any) -> None:
    if name not in _FIELDS_BY_RUNNER:
        raise UnsupportedError(f"the runner is {name}; for these weights moiety stands in for triton and deep_gemm")
    refuse_other_fields(config, _FIELDS_BY_RUNNER[name])


def uses_all_to_all(layer: Any) -> bool:
    name = get_moe_a2a_backend().value
    if name != "none" and name not in _ALL_TO_ALLS:
        raise UnsupportedError(f"the all-to-all is {name}, not one of {', '.join(_ALL_TO_ALLS)}")
    return not isinstance(layer.dispatcher, StandardDispatcher)


def _activation(config: Any) -> Activation:
    if config.activation not in _KINDS:
        raise UnsupportedError(f"moiety has no activation {config.activation}")
    limits = [
        name for name in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit") if getattr(config, name) is not None
    ]
    if not limits:
        return Activation(_KINDS[config.activation])
    if config.activation == "silu" and config.is_gated:
        if limits == ["swiglu_limit"]:
            return Activation(limit=config.swiglu_limit)
        if limits == ["gemm1_alpha", "gemm1_clamp_limit"]:
            return Activation(alpha=config.gemm1_alpha, limit=config.gemm1_clamp_limit, up_offset=1)
    raise UnsupportedError(f"moiety has no activation {config.activation} with only {' and '.join(limits)}")


def experts_config(config: Any, all_to_all: bool) -> ExpertsConfig:
    """After an all-to-all, with `no_combine`, and for Marlin's MXFP4, the model applies the scaling factor."""
    if all_to_all and (config.no_combine or config.apply_router_weight_on_input):
        raise UnsupportedError("no_combine and apply_router_weight_on_input need the standard dispatcher")
    model_scales = all_to_all or config.no_combine or config.layer.should_fuse_routed_scaling_factor_in_topk
    scales = config.routed_scaling_factor is not None and not model_scales
    return ExpertsConfig(
        top_k=config.top_k,
        activation=_activation(config),
        weight_on_input=config.apply_router_weight_on_input,
        routed_scaling_factor=config.routed_scaling_factor if scales else 1.0,
        no_combine=config.no_combine,
    )


def drops_routing_weights(config: Any) -> bool:
    return bool(
        config.no_combine and not config.no_combine_keep_router_weight and not config.apply_router_weight_on_input
    )
