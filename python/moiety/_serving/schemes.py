"""The layouts that SGLang and vLLM have in common."""

from __future__ import annotations

from . import packings
from .stored import Field, Scheme, integer_format

COMPRESSED_GLOBAL_SCALE = Field("weight_global_scale", packings.RECIPROCAL)
MODELOPT_GLOBAL_SCALE = Field("weight_scale_2")


def gptq(bits: int, group_size: int, group_index: Field | None, unused: tuple[str, ...] = ()) -> Scheme:
    """Both engines hold only symmetric checkpoints in this way."""
    return Scheme(
        format=integer_format(bits),
        group_size=group_size,
        codes=Field("qweight", packings.WORDS_OF_INPUTS),
        scales=Field("scales", packings.TRANSPOSED),
        group_index=group_index,
        unused=("qzeros", *unused),
    )


def awq(group_size: int) -> Scheme:
    return Scheme(
        format="int4",
        group_size=group_size,
        codes=Field("qweight", packings.AWQ_CODES),
        scales=Field("scales", packings.TRANSPOSED),
        zeros=Field("qzeros", packings.AWQ_ZEROS),
    )


def wna16(bits: int, group_size: int, has_zeros: bool) -> Scheme:
    """GPTQ and AWQ where Marlin cannot run them, or with `--quantization moe_wna16`."""
    zeros = Field("qzeros", packings.PAIRS_OF_OUTPUTS if bits == 4 else packings.AS_IT_IS)
    return Scheme(
        format=integer_format(bits),
        group_size=group_size,
        codes=Field("qweight"),
        scales=Field("scales"),
        zeros=zeros if has_zeros else None,
    )


def mxfp4(codes: str, bias: str | None = None) -> Scheme:
    return Scheme(format="fp4", group_size=32, codes=Field(codes), scales=Field("weight_scale"), bias=bias)


def nvfp4(group_size: int, codes: str, global_scale: Field) -> Scheme:
    return Scheme(
        format="fp4", group_size=group_size, codes=Field(codes), scales=Field("weight_scale"), global_scale=global_scale
    )
