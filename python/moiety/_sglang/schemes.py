"""How each of SGLang's methods for integer and FP4 experts holds a checkpoint, before it repacks it for Marlin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_model

from .._errors import BadFileError, UnsupportedError
from .._serving import packings, schemes
from .._serving.stored import Field, Geometry, Scheme, integer_format

_SORT_INDICES = "g_idx_sort_indices"


def _gptq(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    if config.desc_act:
        return schemes.gptq(config.weight_bits, config.group_size, Field("g_idx"), unused=(_SORT_INDICES,))
    return schemes.gptq(config.weight_bits, config.group_size, None, unused=(_SORT_INDICES, "g_idx"))


def _awq(method: Any, layer: Any) -> Scheme:
    return schemes.awq(method.quant_config.group_size)


def _wna16(method: Any, layer: Any) -> Scheme:
    return schemes.wna16(method.quant_config.weight_bits, layer.group_size, method.quant_config.has_zp)


def _compressed_integers(method: Any, layer: Any) -> Scheme:
    scheme = layer.scheme
    if not scheme.sym:
        raise UnsupportedError("SGLang expects zero points in another layout than compressed-tensors writes")
    ordered = scheme.actorder == "group"
    return Scheme(
        format=integer_format(scheme.num_bits),
        group_size=scheme.group_size,
        codes=Field("weight_packed", packings.WORDS_OF_INPUTS),
        scales=Field("weight_scale", packings.TRANSPOSED),
        group_index=Field("weight_g_idx") if ordered else None,
        unused=(_SORT_INDICES, *(() if ordered else ("weight_g_idx",))),
    )


def _compressed_mxfp4(method: Any, layer: Any) -> Scheme:
    return schemes.mxfp4("weight_packed")


def _compressed_nvfp4(method: Any, layer: Any) -> Scheme:
    return schemes.nvfp4(16, "weight_packed", schemes.COMPRESSED_GLOBAL_SCALE)


def _mxfp4(method: Any, layer: Any) -> Scheme:
    only_padding = getattr(layer, "loaded_intermediate_size", None) == 0  # the last of gpt-oss's 16 ranks
    if get_model().load_format != "dummy" and not only_padding and not layer.w2_weight.any():
        # No refusal, since SGLang would go on to serve these zeros.
        raise BadFileError("SGLang has loaded none of the MXFP4 experts: this model's code does not know their names")
    return schemes.mxfp4("weight", bias="weight_bias" if method.with_bias else None)


def _modelopt_nvfp4(method: Any, layer: Any) -> Scheme:
    if not method.quant_config.is_checkpoint_nvfp4_serialized:
        raise UnsupportedError("SGLang quantises these weights as it loads them")
    return schemes.nvfp4(method.quant_config.group_size, "weight", schemes.MODELOPT_GLOBAL_SCALE)


_QUANTIZATION = "sglang.srt.layers.quantization"
METHODS = (
    f"{_QUANTIZATION}.gptq.gptq.GPTQMarlinMoEMethod",
    f"{_QUANTIZATION}.awq.awq.AWQMoEMethod",
    f"{_QUANTIZATION}.moe_wna16.MoeWNA16Method",
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors.CompressedTensorsFusedMoEMethod",
    f"{_QUANTIZATION}.mxfp4.Mxfp4MoEMethod",
    f"{_QUANTIZATION}.modelopt_quant.ModelOptNvFp4FusedMoEMethod",
)
# By the class of the layer's scheme, or else of its method. Subclasses have layouts of their own.
_SCHEMES: dict[str, Callable[[Any, Any], Scheme]] = {
    "GPTQMarlinMoEScheme": _gptq,
    "AWQMoEScheme": _awq,
    "MoeWNA16Method": _wna16,
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "CompressedTensorsW4A16Mxfp4MoE": _compressed_mxfp4,
    "CompressedTensorsW4A16Nvfp4MoE": _compressed_nvfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
}


def _kind_of(layer: Any) -> str:
    return type(layer.scheme or layer.quant_method).__name__


def has_scheme(layer: Any) -> bool:
    return _kind_of(layer) in _SCHEMES


def scheme_of(layer: Any) -> Scheme:
    if getattr(layer.quant_method, "load_up_proj_weight_first", False) or hasattr(
        layer, "inference_moe_w13_interleaved"
    ):
        raise UnsupportedError("the model or its runner has its own order of gate and up")
    return _SCHEMES[_kind_of(layer)](layer.quant_method, layer)


def geometry_of(layer: Any) -> Geometry:
    config, width = layer.moe_runner_config, layer.intermediate_size_per_partition
    is_mxfp4 = _kind_of(layer) == "Mxfp4MoEMethod"
    if is_mxfp4:  # gpt-oss gives each rank whole groups, and the last rank what is left
        width = getattr(layer, "loaded_intermediate_size", 0) or -(-width // 32) * 32
    # Marlin reads halves, and only this method first sorts alternate rows into them.
    may_alternate = is_mxfp4 or layer.runner_backend.is_triton()
    return Geometry(
        hidden=layer.hidden_size,
        width=width,
        dtype=config.params_dtype,
        gated=config.is_gated,
        interleaved=may_alternate and config.gemm1_alpha is not None and config.gate_up_interleaved,
    )
