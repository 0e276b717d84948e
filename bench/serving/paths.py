"""The ways in which each engine can run the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .random_model import WEIGHT_BITS


@dataclass(frozen=True)
class EnginePath:
    with_adapters: bool = True
    with_moiety: bool = False
    weights: tuple[str, ...] = tuple(WEIGHT_BITS)  # those for which the engine has this path
    options: Mapping[str, object] = field(default_factory=dict)
    options_by_weights: Mapping[str, Mapping[str, object]] = field(default_factory=dict)


def _triton_v2(runner: str, *weights: str) -> EnginePath:
    return EnginePath(weights=weights, options={"lora_backend": "triton_v2", "moe_runner_backend": runner})


_ALL_BUT_MXFP4 = tuple(weights for weights in WEIGHT_BITS if weights != "mxfp4")
_MARLIN = {"moe_runner_backend": "marlin"}
_MOIETY, _MOIETY_BASE = EnginePath(with_moiety=True), EnginePath(with_adapters=False, with_moiety=True)
# The closest rivals come first, so that they are timed beside moiety where the GPU cannot hold every engine.
PATHS = {
    "vllm": {
        "moiety": _MOIETY,
        "base": EnginePath(with_adapters=False),
        "default": EnginePath(),
        "moiety-base": _MOIETY_BASE,
    },
    "sglang": {
        "moiety": _MOIETY,
        # By default it would expand MXFP4 to bf16, and only `lora_marlin` can put adapters on that format.
        "base": EnginePath(with_adapters=False, options_by_weights={"mxfp4": _MARLIN}),
        "lora_triton": _triton_v2("lora_triton", "bf16", "fp8"),
        "lora_marlin": _triton_v2("lora_marlin", "mxfp4", "nvfp4", "fp8"),
        "lora_cutedsl": _triton_v2("lora_cutedsl", "bf16", "fp8"),
        "virtual": EnginePath(
            weights=_ALL_BUT_MXFP4, options={"lora_use_virtual_experts": True}, options_by_weights={"int4": _MARLIN}
        ),
        # With adapters on int4 it does not start unless a runner is named.
        "default": EnginePath(weights=_ALL_BUT_MXFP4, options_by_weights={"int4": _MARLIN}),
        "triton": EnginePath(weights=("int4",), options={"moe_runner_backend": "triton"}),
        "moiety-base": _MOIETY_BASE,
    },
}
