"""SGLang's expert weights and LoRA pool, as views that moiety reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._errors import UnsupportedError
from .._serving.fused import expert_weights, halves, in_place
from .._serving.packed import PackedLayer
from .._serving.pool import Pool
from .._serving.refusals import refuse_other_fields

_COMMON_FIELDS = {"w13_weight", "w2_weight", "w13_scale", "w2_scale", "block_shape", "w2_block_shape"}
_FIELDS_BY_CLASS = {
    "PackedInfo": {"layer", "w13_weight"},
    "DeepGemmMoeQuantInfo": _COMMON_FIELDS | {"use_fp8"},
    # Activations are scaled on the fly, so a checkpoint's a13_scale and a2_scale are not needed.
    "TritonMoeQuantInfo": _COMMON_FIELDS
    | {"b13", "b2", "a13_scale", "a2_scale", "per_channel_quant", "fuse_swiglu_interleaved", "use_fp8_w8a8"},
}
_TENSOR_FIELDS = ("w13_weight", "w2_weight", "w13_scale", "w2_scale", "b13", "b2")


@dataclass(frozen=True, eq=False)
class PackedInfo:
    """Stands for SGLang's record of a layer's weights, where moiety has packed them."""

    layer: PackedLayer
    w13_weight: Any  # SGLang asks it for the device

    @classmethod
    def of(cls, layer: PackedLayer) -> PackedInfo:
        return cls(layer, torch.empty(0, device=layer.device))


def check_quant_info(info: Any) -> None:
    name = type(info).__name__
    if name not in _FIELDS_BY_CLASS:
        raise UnsupportedError(f"moiety does not read the weights of a {name}")
    refuse_other_fields(info, _FIELDS_BY_CLASS[name])


def addresses_of(info: Any) -> list[int]:
    tensors = vars(info)
    return [tensor.data_ptr() for name in _TENSOR_FIELDS if (tensor := tensors.get(name)) is not None]


class Weights:
    """Plain or FP8 weights, as views of SGLang's."""

    def __init__(self, info: Any, config: Any) -> None:
        self.matrices = (info.w13_weight, info.w2_weight)
        self.is_fp8 = info.w13_weight.dtype == torch.float8_e4m3fn
        field, dtype = vars(info).get, config.params_dtype
        first = in_place(info.w13_weight, info.w13_scale, info.block_shape, dtype)
        down = in_place(info.w2_weight, info.w2_scale, field("w2_block_shape") or info.block_shape, dtype)
        if field("b13") is not None and config.apply_router_weight_on_input:
            raise UnsupportedError("with apply_router_weight_on_input, SGLang weights the bias and moiety does not")
        alternate = field("fuse_swiglu_interleaved") or (config.gemm1_alpha is not None and config.gate_up_interleaved)
        self.views = expert_weights(first, down, field("b13"), field("b2"), config.is_gated, bool(alternate))


class PoolTensors(NamedTuple):
    """One layer's part of SGLang's pool, with S slots of R ranks. An expert axis of 1 serves every expert."""

    gate_up_a: Any  # [S, E, 2R, H]
    gate_up_b: Any  # [S, E, 2I, R], with the adapter's scale in it
    down_a: Any  # [S, E, R, I]
    down_b: Any  # [S, E, H, R]

    @classmethod
    def of(cls, owner: Any) -> PoolTensors:
        """From a `LoRAInfo` or a `FusedMoEWithLoRA`."""
        return cls(
            owner.gate_up_lora_a_weights,
            owner.gate_up_lora_b_weights,
            owner.down_lora_a_weights,
            owner.down_lora_b_weights,
        )

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self]

    def views(self, config: Any) -> Pool:
        a, b, down = self.gate_up_a, self.gate_up_b, (self.down_a, self.down_b)
        if not config.is_gated:
            return Pool({"up": (a, b), "down": down})
        # The pool alternates B's rows whenever there is an alpha, whether or not the weights' rows do.
        gate, up = zip(halves(a, False, axis=2), halves(b, config.gemm1_alpha is not None, axis=2), strict=True)
        return Pool({"gate": gate, "up": up, "down": down})
