"""Random int4 weights that can stand in a `Model` for its bf16 ones."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from workload import DTYPE, windows


class Int4:
    def __init__(self, like: Tensor, group_size: int) -> None:
        experts, rows, columns = like.shape
        self.group_size = group_size
        bytes_of = partial(torch.randint, 256, dtype=torch.uint8, device=like.device)
        self.codes = windows((experts, rows, columns // 2), lambda size: bytes_of((size,)))
        typical = 1 / (4.6 * columns**0.5)  # uniform codes have a deviation of 4.6
        self.scales = ((torch.rand(experts, rows, columns // group_size, device=like.device) + 0.5) * typical).to(DTYPE)

    def __getitem__(self, expert: int) -> Tensor:
        codes = torch.stack((self.codes[expert] & 15, self.codes[expert] >> 4), dim=-1).flatten(-2)
        return (codes.float() - 8) * self.scales[expert].repeat_interleave(self.group_size, dim=-1)
