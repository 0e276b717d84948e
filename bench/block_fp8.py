"""Weights in FP8 with a scale for each square block, as DeepSeek's checkpoints have them."""

from __future__ import annotations

import torch
from torch import Tensor

FP8_BLOCK = 128
FP8 = torch.float8_e4m3fn
FP8_TOLERANCE = 0.16  # for one token, against the weights before they were rounded


def blocks_in(size: int) -> int:
    return -(-size // FP8_BLOCK)


def to_block_fp8(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of [E, out, in] weights."""
    experts, rows, columns = weights.shape
    codes = weights.new_empty(weights.shape, dtype=FP8)
    scales = weights.new_empty((experts, blocks_in(rows), blocks_in(columns)), dtype=torch.float32)
    step = max(1, 2**26 // (rows * columns))  # bounds the copies in float32
    for first in range(0, experts, step):
        some = slice(first, first + step)
        padded = torch.nn.functional.pad(weights[some].float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
        blocks = padded.view(len(padded), blocks_in(rows), FP8_BLOCK, blocks_in(columns), FP8_BLOCK)
        scale = blocks.abs().amax((2, 4), keepdim=True) / torch.finfo(FP8).max
        codes[some] = (blocks / scale).view(padded.shape)[:, :rows, :columns].to(FP8)
        scales[some] = scale[:, :, 0, :, 0]
    return codes, scales
