from __future__ import annotations

from typing import Literal, get_args

from . import _native
from ._arrays import Array, as_array, kind_of
from ._block import wait_for
from ._config import Quantized
from ._errors import InvalidArgumentError

RoundedFormat = Literal["int4", "int8", "fp8"]


def rounding_to_native(argument: str, format: RoundedFormat, group_size: int | None) -> dict[str, object]:
    if format not in (formats := get_args(RoundedFormat)):
        raise InvalidArgumentError(f"{argument}: expected one of {', '.join(formats)}, got {format!r}")
    return {"format": format, "group_size": -1 if group_size is None else group_size}


def quantize(weight: Array, format: RoundedFormat = "int4", *, group_size: int | None = None) -> Quantized:
    """Rounds `weight` [E, out, in] to the nearest codes, in arrays of its kind and device.

    For int4 it searches for each group's scale and zero point. The other formats are symmetric.
    `group_size` inputs share a scale: a multiple of 32, or 0 for a whole row. FP8 has square blocks of that size.
    By default it is 32 for int4, and 128 for the others.
    """
    kind = kind_of(weight, "weight")
    wait_for({"weight": weight})
    codes, scales, zeros, numbers = _native.quantize(weight, rounding_to_native("format", format, group_size), 0)
    return Quantized(
        format,
        kind.wrap(codes),
        kind.wrap(scales),
        group_size=numbers["group_size"],
        dtype=as_array(weight, "weight").dtype,
        zeros=None if zeros is None else kind.wrap(zeros),
        inputs=numbers["inputs"],
        block_rows=numbers["block_rows"],
    )
