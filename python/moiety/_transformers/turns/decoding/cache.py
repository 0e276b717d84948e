"""A KV cache of a fixed length at fixed addresses, and its exchange with transformers' growing one."""

from __future__ import annotations

from typing import Any

import torch
from transformers import cache_utils

_SHORTEST = 128
_HEADROOM = 128  # tokens that a new cache has room for, if the call may need them

States = list[tuple[Any, Any]]
"""Each layer's keys and values, as [sequences, heads, tokens, size]. A sliding window may have only the last tokens."""


def rounded_length(filled: int, most: int) -> int:
    """One of 128, 192, 256, 384, 512 and so on. It follows the tokens so far, since most calls end before `most`."""
    needed, length = min(most, filled + _HEADROOM), _SHORTEST
    while length < needed:
        length += length // (2 if length.bit_count() == 1 else 3)
    return length


def why_not_fixed(cache: Any) -> str | None:
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return f"its cache is {'offloaded' if getattr(cache, 'offloading', False) else f'a {type(cache).__name__}'}"
    for layer in cache.layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}, which holds more than keys and values"
    return None


def states_of(cache: Any) -> States:
    return [(layer.keys, layer.values) for layer in cache.layers]


def empty(cache: Any) -> None:
    for layer in cache.layers:
        layer.keys, layer.values, layer.is_initialized = None, None, False
        if layer.is_sliding:
            layer.cumulative_length = 0


def refill(cache: Any, states: States) -> None:
    """Copies all tokens' states to transformers' cache, and lets go of each as it does."""
    empty(cache)
    for layer in cache.layers:
        layer.update(*states.pop(0))


class _FixedLayer(cache_utils.StaticLayer):
    """All layers share one position. A sliding window keeps every token too, and is left to the mask."""

    def __init__(self, length: int, position: Any, is_sliding: bool) -> None:
        super().__init__(length)
        self._position, self.is_sliding, self.is_initialized = position, is_sliding, True
        self.is_written = False  # in the present step

    def update(self, key_states: Any, value_states: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        self.is_written = True
        return self.keys.index_copy_(2, self._position, key_states), self.values.index_copy_(2, self._position, value_states)

    def get_seq_length(self) -> Any:
        return self._position[0] + 1 if self.is_written else self._position[0]


class FixedCache:
    def __init__(self, length: int, sliding: list[bool], device: Any) -> None:
        self.length = length
        self.position = torch.zeros(1, dtype=torch.long, device=device)  # of the token that the next step runs
        self._layers: list[Any] = [_FixedLayer(length, self.position, is_sliding) for is_sliding in sliding]

    @property
    def bytes(self) -> int:
        return sum(it.keys.nbytes + it.values.nbytes for it in self._layers if it.keys is not None)

    def for_a_step(self) -> Any:
        for layer in self._layers:
            layer.is_written = False
        return cache_utils.Cache(layers=self._layers)

    def fill(self, states: States, filled: int) -> None:
        """It lets go of each of the states once it is copied, so that two whole caches are never held."""
        for layer in self._layers:
            for name, given in zip(("keys", "values"), states.pop(0), strict=True):
                if (own := getattr(layer, name)) is None:
                    own = given.new_empty(*given.shape[:2], self.length, given.shape[3])
                    setattr(layer, name, own)
                own.zero_()  # a NaN from an earlier call would get through the mask
                own[:, :, filled - given.shape[2] : filled] = given
                if given.is_cuda:  # a call on another stream may have made it
                    given.record_stream(torch.cuda.current_stream(given.device))

    def states(self, filled: int) -> States:
        return [(layer.keys[:, :, :filled], layer.values[:, :, :filled]) for layer in self._layers]
