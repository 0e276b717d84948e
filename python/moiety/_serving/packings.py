"""The orders in which engines keep quantised tensors as they load them, to moiety's and back.

Each works on any run of experts. moiety's tensors are [E, out, ...], and its codes and zero points are bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Which of a word's eight outputs is in each of its nibbles.
_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]
_AWQ_NIBBLES = [_AWQ_OUTPUTS.index(output) for output in range(8)]


class Packing(NamedTuple):
    decode: Callable[[Any], Any]
    encode: Callable[[Any], Any]
    """Its result has the engine's bytes, perhaps under another dtype."""


def _same(tensor: Any) -> Any:
    return tensor


def _bytes(tensor: Any) -> Any:
    return tensor.view(torch.uint8)


def _transposed(tensor: Any) -> Any:
    return tensor.mT.clone(memory_format=torch.contiguous_format)


def _nibbles(packed: Any) -> Any:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def _pairs(nibbles: Any) -> Any:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _reordered(nibbles: Any, order: list[int]) -> Any:
    return nibbles.unflatten(-1, (-1, 8))[..., order].flatten(-2)


def _from_awq(words: Any) -> Any:
    return _transposed(_reordered(_nibbles(_bytes(words)), _AWQ_NIBBLES))


def _to_awq(values: Any) -> Any:
    return _pairs(_reordered(_transposed(values), _AWQ_OUTPUTS))


AS_IT_IS = Packing(_same, _same)
BYTES = Packing(_bytes, _same)
RECIPROCAL = Packing(torch.reciprocal, torch.reciprocal)
TRANSPOSED = Packing(_transposed, _transposed)
"""[E, groups, out]."""
WORDS_OF_INPUTS = Packing(lambda words: _bytes(_transposed(words)), lambda codes: _transposed(codes.view(torch.int32)))
"""GPTQ's codes: int32 [E, in * bits / 32, out]."""
AWQ_CODES = Packing(lambda words: _pairs(_from_awq(words)), lambda codes: _to_awq(_nibbles(codes)))
"""int32 [E, in, out / 8]."""
AWQ_ZEROS = Packing(_from_awq, _to_awq)
"""int32 [E, groups, out / 8]."""
PAIRS_OF_OUTPUTS = Packing(lambda packed: _transposed(_nibbles(packed.mT)), lambda zeros: _pairs(zeros.mT).mT)
"""4-bit zero points: uint8 [E, out / 2, groups]."""


def words_of_outputs(bits: int, transposed: bool) -> Packing:
    """compressed-tensors' zero points: int32 [E, out * bits / 32, groups], or its transpose."""
    split, join = (_nibbles, _pairs) if bits == 4 else (_same, _same)
    orient = _same if transposed else _transposed
    return Packing(
        lambda words: _transposed(split(_bytes(orient(words)))),
        lambda zeros: orient(join(_transposed(zeros)).view(torch.int32)),
    )
