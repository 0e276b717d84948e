"""How each of vLLM's quantisation methods holds a layer's weights, once its loader has filled them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from .._errors import UnsupportedError
from .._serving import packings, schemes
from .._serving.stored import Field, Scheme, integer_format
from .in_place import InPlace
from .versions import installed

Reader = Callable[[Any, Any], InPlace | Scheme]  # from a method and its layer

# These calibrate activations, which moiety scales on the fly or leaves in 16 bits; or repeat what is known already.
_IGNORED = {"input_scale", "input_global_scale", "weight_shape", "g_idx", "weight_g_idx", "g_idx_sort_indices"}
_IGNORED |= {"qzeros", "bias"}  # made whether or not the checkpoint has them


def _group_index(layer: Any, name: str, act_order: bool) -> Field | None:
    if not act_order:
        return None
    if not hasattr(layer, f"w2_{name}"):
        raise UnsupportedError("the weights are in act-order, and vLLM has not loaded their order")
    if layer.moe_config.tp_size > 1:
        raise UnsupportedError("with act-order a tensor-parallel rank has no whole groups; expert parallelism has")
    return Field(name)


def _fp8(method: Any, layer: Any) -> InPlace:
    return InPlace(scales=method.weight_scale_name, block=installed().fp8_block(method))


def _gptq(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    return schemes.gptq(config.quant_type.size_bits, config.group_size, _group_index(layer, "g_idx", config.desc_act))


def _awq(method: Any, layer: Any) -> Scheme:
    if not method.quant_config.zero_point:
        raise UnsupportedError("the AWQ checkpoint has no zero points")
    return schemes.awq(method.quant_config.group_size)


def _wna16(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    if config.full_config.get("desc_act"):
        raise UnsupportedError("the weights are in act-order, and vLLM has not loaded their order")
    return schemes.wna16(config.weight_bits, layer.group_size, config.has_zp)


def _compressed_integers(method: Any, layer: Any) -> Scheme:
    args, transposed = method.weight_quant, layer.w2_weight_packed.is_transposed
    zeros = packings.words_of_outputs(args.num_bits, transposed)
    return Scheme(
        format=integer_format(args.num_bits),
        group_size=method.group_size,
        codes=Field("weight_packed", packings.WORDS_OF_INPUTS if transposed else packings.BYTES),
        scales=Field("weight_scale", packings.TRANSPOSED if transposed else packings.AS_IT_IS),
        zeros=None if args.symmetric else Field("weight_zero_point", zeros),
        group_index=_group_index(layer, "weight_g_idx", args.actorder in ("group", "dynamic")),
    )


def _mxfp4(codes: str) -> Reader:
    return lambda method, layer: schemes.mxfp4(codes)


def _nvfp4(layer: Any, group_size: int, codes: str, global_scale: Field) -> Scheme:
    """Gate and up keep a global scale each, where vLLM's kernels use gate's for both."""
    if layer.activation.value == "swigluoai":
        raise UnsupportedError("vLLM loads no global scale for up where its rows alternate with gate's")
    return schemes.nvfp4(group_size, codes, global_scale)


def _modelopt_nvfp4(method: Any, layer: Any) -> Scheme:
    if vars(method).get("csf_scales"):
        raise UnsupportedError("the scales are kept compressed")
    return _nvfp4(layer, method.quant_config.group_size, "weight", schemes.MODELOPT_GLOBAL_SCALE)


def _compressed_nvfp4(method: Any, layer: Any) -> Scheme:
    return _nvfp4(layer, method.group_size, "weight_packed", schemes.COMPRESSED_GLOBAL_SCALE)


GPT_OSS = "GptOssMxfp4MoEMethod"
REPACKED: dict[str, Reader] = {
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _wna16,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_integers,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4("weight_packed"),
    "PackedMxfp4MoEMethod": _mxfp4("weight_packed"),
    GPT_OSS: _mxfp4("weight"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
}
READERS: dict[str, Reader] = REPACKED | {
    "UnquantizedFusedMoEMethod": lambda method, layer: InPlace(),
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method, layer: InPlace(
        scales="weight_scale", block=method.weight_block_size
    ),
    "ModelOptFp8MoEMethod": lambda method, layer: InPlace(scales="weight_scale"),
}


def scheme_of(method: Any, layer: Any) -> InPlace | Scheme:
    scheme = READERS[type(method).__name__](method, layer)
    if hasattr(layer, "w2_bias") and (layer.moe_config.has_bias or installed().has_loaded_biases(layer)):
        scheme = dataclasses.replace(scheme, bias="bias")
    known = scheme.names if isinstance(scheme, InPlace) else scheme.packed | scheme.kept
    for name, _ in layer.named_parameters(recurse=False):
        stack, _, field = name.partition("_")
        if stack in ("w13", "w2") and name not in known and field not in _IGNORED:
            raise UnsupportedError(f"the layer has a parameter {name}, and moiety does not follow it")
    return scheme
