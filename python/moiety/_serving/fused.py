"""Views of the weights that moiety reads in place. Engines keep gate's and up's rows together."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .._config import ExpertWeights, Quantized
from .._errors import UnsupportedError


def halves(tensor: Any, interleaved: bool, axis: int = 1) -> Any:
    """Gate's and up's part of a tensor in which `axis` runs over the rows of both."""
    if tensor is None:
        return None, None
    return tensor.unflatten(axis, (-1, 2)).unbind(axis + 1) if interleaved else tensor.chunk(2, axis)


def in_place(matrix: Any, scales: Any, block: Sequence[int] | None, dtype: Any) -> Any:
    """A stack of plain or FP8 matrices. Without `block`, whole rows share a scale: all of them, each, or each half."""
    if matrix.dtype in (torch.bfloat16, torch.float16, torch.float32):
        return matrix
    scale_type = getattr(scales, "dtype", None)
    if (matrix.dtype, scale_type) != (torch.float8_e4m3fn, torch.float32):
        raise UnsupportedError(f"moiety does not read weights of {matrix.dtype} with scales of {scale_type}")
    experts, rows, inputs = matrix.shape
    if not block:
        if scales.numel() not in (experts, 2 * experts, rows * experts):
            raise UnsupportedError(f"scales of shape {list(scales.shape)} are neither by matrix nor by row")
        scales = scales.view(experts, -1, 1)
    block_rows, group_size = block or (rows // scales.shape[1], inputs)
    return Quantized("fp8", matrix, scales, group_size=group_size, block_rows=block_rows, dtype=dtype)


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
