"""Tinker adapts some projections as slices of their rows. This joins those factors into one pair for the module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._errors import BadFileError


@dataclass(frozen=True)
class _Sliced:
    module: str
    slices: tuple[str, ...]  # from the first row on
    covers_all: bool


_SLICED = (
    _Sliced("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v"), covers_all=True),  # Qwen3.5's linear attention
    _Sliced("in_proj", ("gate_proj", "x_proj"), covers_all=False),  # Nemotron's Mamba
)


class RowSlices:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        self._factors: dict[tuple[str, _Sliced], dict[str, Any]] = {}  # by names such as "x_proj.lora_A.weight"

    def take(self, name: str, tensor: Any, scale: float) -> bool:
        """Keeps the factor if it is a slice's, and says whether it is."""
        path = name.partition(".lora_")[0]
        owner, _, leaf = path.rpartition(".")
        for sliced in _SLICED:
            whole = f"{owner}.{sliced.module}"
            if leaf in sliced.slices and path not in self._modules and whole in self._modules:
                factors = self._factors.setdefault((whole, sliced), {})
                factors[name.removeprefix(f"{owner}.")] = tensor.float() * (scale if ".lora_B." in name else 1)
                return True
        return False

    def joined(self, source: object) -> Iterator[tuple[str, Any, Any]]:
        """Each module's path, its A, and its B with the scales in it. The ranks of the slices add up."""
        for (path, sliced), factors in self._factors.items():
            names = [[f"{it}.lora_{side}.weight" for it in sliced.slices] for side in "AB"]
            where = f"{source}: the slices of {path}"
            if factors.keys() != {*names[0], *names[1]} or any(it.ndim != 2 for it in factors.values()):
                raise BadFileError(f"{where} must be a pair of matrices for each of {', '.join(sliced.slices)}")
            first, second = ([factors[name] for name in side] for side in names)
            out, inputs = self._modules[path].weight.shape
            spare = out - sum(map(len, second))
            if spare < 0 or (spare and sliced.covers_all) or any(it.shape[1] != inputs for it in first):
                raise BadFileError(f"{where} do not fit its shape [{out}, {inputs}]")
            yield path, torch.cat(first), torch.nn.functional.pad(torch.block_diag(*second), (0, 0, 0, spare))
