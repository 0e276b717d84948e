"""Views of the tensors in which engines keep gate's and up's rows together."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._config import ExpertWeights, Quantized
from .._errors import UnsupportedError


def halves(tensor: Any, interleaved: bool, axis: int = 1) -> Any:
    """Gate's and up's part of a tensor in which `axis` runs over the rows of both."""
    if tensor is None:
        return None, None
    return tensor.unflatten(axis, (-1, 2)).unbind(axis + 1) if interleaved else tensor.chunk(2, axis)


def _split(both: Any, interleaved: bool) -> Any:
    if not isinstance(both, Quantized):
        return halves(both, interleaved)
    rows, block_rows = both.codes.shape[1], both.block_rows
    if block_rows == rows:
        scales, block_rows = (both.scales, both.scales), rows // 2
    elif block_rows > 1 and (interleaved or rows // 2 % block_rows):
        raise UnsupportedError(f"a block of {block_rows} rows with one scale spans both gate and up")
    else:
        scales = halves(both.scales, interleaved)
    parts = zip(halves(both.codes, interleaved), scales, strict=True)
    return [dataclasses.replace(both, codes=codes, scales=scales, block_rows=block_rows) for codes, scales in parts]


def expert_weights(
    first: Any, down: Any, first_bias: Any, down_bias: Any, gated: bool, interleaved: bool
) -> ExpertWeights:
    """Plain or FP8. `first` has the rows of gate and up, or of up alone."""
    gate, up = _split(first, interleaved) if gated else (None, first)
    gate_bias, up_bias = halves(first_bias, interleaved) if gated else (None, first_bias)
    return ExpertWeights(gate=gate, up=up, down=down, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias)
