"""A KV cache of a fixed length at fixed addresses, and its exchange with transformers' growing one."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import cache_utils

from ...._errors import UnsupportedError

_SHORTEST = 128
_HEADROOM = 128  # tokens that a new cache has room for, if the call may need them

_ATTENDING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_RECURRENT = ("LinearAttentionLayer", "DummyLayer")  # transformers updates their states in place

States = list[list[Any]]
"""For each layer its recurrent states, or its keys and values as [sequences, heads, tokens, size].

A sliding window may have only the last tokens.
"""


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
        is_recurrent = type(layer).__name__ in _RECURRENT and not getattr(layer, "record_past", False)
        if type(layer) not in _ATTENDING and not is_recurrent:
            return f"its cache has a {type(layer).__name__}, which cannot be given a fixed length"
    return None if _attending(cache) else "its cache has no layer of attention"


def _attending(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if type(layer) in _ATTENDING]


def is_even(cache: Any) -> bool:
    return len({layer.get_seq_length() for layer in _attending(cache)}) == 1


def _recurrent_states(layer: Any) -> list[Any]:
    members = (it for member in vars(layer).values() for it in (member.values() if type(member) is dict else [member]))
    return list(filter(torch.is_tensor, members))


def states_of(cache: Any) -> States:
    return [[it.keys, it.values] if type(it) in _ATTENDING else _recurrent_states(it) for it in cache.layers]


def form_of(cache: Any) -> tuple[object, ...]:
    """All that a fixed cache takes over from it, but for the number of tokens."""
    return tuple(
        (type(layer), it.dtype, (*it.shape[:2], it.shape[3]) if type(layer) in _ATTENDING else it.shape)
        for layer, states in zip(cache.layers, states_of(cache), strict=True)
        for it in states
    )


def drop_tokens(cache: Any) -> None:
    for layer in _attending(cache):
        layer.keys, layer.values, layer.is_initialized = None, None, False
        if layer.is_sliding:
            layer.cumulative_length = 0


def refill(cache: Any, states: States) -> None:
    """Copies all tokens' states to transformers' cache, and lets go of each as it does."""
    drop_tokens(cache)
    for layer in cache.layers:
        if type(layer) in _ATTENDING:
            layer.update(*states.pop(0))
        else:
            _copy(_recurrent_states(layer), states.pop(0))


def _copy(targets: list[Any], sources: list[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class _FixedLayer(cache_utils.StaticLayer):
    """All layers share one position. A sliding window keeps every token too, and is left to the mask."""

    def __init__(self, length: int, position: Any, is_sliding: bool) -> None:
        super().__init__(length)
        self._position, self.is_sliding, self.is_initialized = position, is_sliding, True
        self.is_written = False  # in the present step

    def update(self, key_states: Any, value_states: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        self.is_written = True
        return self.keys.index_copy_(2, self._position, key_states), self.values.index_copy_(
            2, self._position, value_states
        )

    def get_seq_length(self) -> Any:
        return self._position[0] + 1 if self.is_written else self._position[0]


class FixedCache:
    def __init__(self, length: int, like: Any, device: Any) -> None:
        """`like` is one of transformers' caches, in which a prompt has run."""
        self.length = length
        self.position = torch.zeros(1, dtype=torch.long, device=device)  # of the token that the next step runs
        self._layers: list[Any] = [
            _FixedLayer(length, self.position, it.is_sliding) if type(it) in _ATTENDING else copy.deepcopy(it)
            for it in like.layers
        ]
        self._recurrent = {it: _recurrent_states(it) for it in self._layers if type(it) is not _FixedLayer}

    @property
    def bytes(self) -> int:
        return sum(it.nbytes for states in self.states(self.length) for it in states)

    @property
    def can_step_back(self) -> bool:
        return not self._recurrent

    def for_a_step(self) -> Any:
        for layer in self._layers:
            layer.is_written = False
        return cache_utils.Cache(layers=self._layers)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Takes back the step within it. The keys and values that it has written are written again by the next."""
        own = [self.position, *(it for states in self._recurrent.values() for it in states)]
        saved = [it.clone() for it in own]
        try:
            yield
        finally:
            _copy(own, saved)
        for layer, states in self._recurrent.items():
            if list(map(id, _recurrent_states(layer))) != list(map(id, states)):
                raise UnsupportedError("it does not update its recurrent states in place")

    def fill(self, states: States, filled: int) -> None:
        """It lets go of each of the states once it is copied, so that two whole caches are never held."""
        for layer in self._layers:
            given = states.pop(0)
            for tensor in given:
                if tensor.is_cuda:  # a call on another stream may have made it
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            if layer in self._recurrent:
                _copy(self._recurrent[layer], given)
                continue
            if layer.keys is None:
                layer.keys, layer.values = (it.new_empty(*it.shape[:2], self.length, it.shape[3]) for it in given)
            for own, tensor in zip((layer.keys, layer.values), given, strict=True):
                own.zero_()  # a NaN from an earlier call would get through the mask
                own[:, :, filled - tensor.shape[2] : filled] = tensor

    def states(self, filled: int) -> States:
        return [
            self._recurrent[it] if it in self._recurrent else [it.keys[:, :, :filled], it.values[:, :, :filled]]
            for it in self._layers
        ]
