"""Records or replays the routing of every MoE layer of a model, by each token's place in its sequence.

So the many short calls of `generate` and one call over the whole sequences agree on which routing is whose.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..._config import Routing
from ..._errors import InvalidArgumentError, UnsupportedError
from ..._graphs import is_capturing


class Tape:
    """The layers give it their own routing, and run with what it returns."""

    def __init__(self, numbers: Mapping[Any, int]) -> None:
        self._numbers = numbers  # of the decoder's layer, for each of moiety's
        self._start = 0  # the tokens that the cache had when the present call began
        self._shape: tuple[int, ...] | None = None  # that call's sequences and tokens

    @contextmanager
    def following(self, decoder: Any) -> Iterator[None]:
        hook = decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True)
        try:
            yield
        finally:
            hook.remove()

    @torch.compiler.disable
    def _before_decoder(self, decoder: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
        # The cache's argument has another name in each version of transformers.
        cache = next((it for it in (*arguments, *keywords.values()) if hasattr(it, "get_seq_length")), None)
        self._shape = next((tuple(it.shape[:2]) for it in inputs if it is not None), None)
        self._start = 0 if cache is None else int(cache.get_seq_length())

    def __call__(self, layer: Any, ids: Any, weights: Any) -> Routing:
        if is_capturing():
            raise UnsupportedError("a CUDA graph cannot capture a call whose routing is recorded or replayed")
        if self._shape is None or self._shape[0] * self._shape[1] != ids.numel() // ids.shape[-1]:
            raise UnsupportedError("routing is recorded or replayed only in whole calls of the model or its decoder")
        own = Routing(ids.reshape(*self._shape, -1), weights.reshape(*self._shape, -1))
        chosen = self._choose(self._numbers[layer], own)
        return Routing(chosen.ids.reshape(ids.shape), chosen.weights.reshape(weights.shape))

    def _choose(self, number: int, own: Routing) -> Routing:
        return own

    def for_backward(self) -> Tape:
        """What the layers of the present call are to find, if gradient checkpointing repeats them."""
        return copy.copy(self)


class Recording(Tape):
    def __init__(self, numbers: Mapping[Any, int]) -> None:
        super().__init__(numbers)
        self._pieces: dict[int, list[tuple[int, Routing]]] = {}  # each with the place of its first token

    def _choose(self, number: int, own: Routing) -> Routing:
        pieces = self._pieces.setdefault(number, [])
        # A call may go over tokens again, as without a cache, or after assisted decoding has taken some back.
        while pieces and pieces[-1][0] >= self._start:
            pieces.pop()
        if pieces:
            start, last = pieces.pop()
            pieces.append((start, Routing(*(part[:, : self._start - start] for part in last))))
        end = pieces[-1][0] + pieces[-1][1].ids.shape[1] if pieces else 0
        if end != self._start or (pieces and len(pieces[0][1].ids) != len(own.ids)):
            raise InvalidArgumentError("record_routing: this call continues a cache whose tokens were not recorded")
        kept = Routing(own.ids.to(torch.int32, copy=True), own.weights.detach().to(torch.float32, copy=True))
        pieces.append((self._start, kept))
        return own

    def for_backward(self) -> Tape:
        tape = Tape(self._numbers)  # which records nothing
        tape._shape = self._shape
        return tape

    def result(self) -> dict[int, Routing]:
        return {
            number: Routing(*(torch.cat([piece[part] for _, piece in pieces], dim=1) for part in range(2)))
            for number, pieces in sorted(self._pieces.items())
        }


class Replaying(Tape):
    def __init__(self, routing: object, numbers: Mapping[Any, int], experts: int) -> None:
        super().__init__(numbers)
        if not isinstance(routing, Mapping) or routing.keys() != set(numbers.values()):
            got = list(routing) if isinstance(routing, Mapping) else type(routing).__name__
            raise InvalidArgumentError(f"routing: expected one for each layer of {sorted(numbers.values())}, got {got}")
        self._routing = {number: Routing(*map(torch.as_tensor, pair)) for number, pair in routing.items()}
        for number, (ids, weights) in self._routing.items():
            if ids.ndim != 3 or ids.shape != weights.shape or ids.is_floating_point():
                raise InvalidArgumentError(f"routing[{number}]: expected ids and weights of [sequences, tokens, top_k]")
            if not ((ids >= 0) & (ids < experts)).all():
                raise InvalidArgumentError(f"routing[{number}]: expected ids from 0 to {experts - 1}")

    def _choose(self, number: int, own: Routing) -> Routing:
        """Tokens beyond the record keep their own. `generate` never runs its last one, so a record lacks that."""
        recorded, (sequences, tokens, top_k) = self._routing[number], own.ids.shape
        if (len(recorded.ids), recorded.ids.shape[2]) != (sequences, top_k):
            raise InvalidArgumentError(
                f"routing[{number}]: it has the shape {list(recorded.ids.shape)}, for a call with {sequences} "
                f"sequences and a top_k of {top_k}"
            )

        def spliced(given: Any, own: Any) -> Any:
            given = given[:, self._start : self._start + tokens].to(own)
            return torch.cat([given, own[:, given.shape[1] :]], dim=1)

        return Routing(*map(spliced, recorded, own))
