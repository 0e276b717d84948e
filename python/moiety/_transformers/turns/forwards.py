"""Remembers a model's calls with gradients, for gradient checkpointing.

The backward pass then repeats layers, long after the call has ended and on a GPU on autograd's own thread. They must
find that call's adapters, its `adapter_names` and any replayed routing, even if other calls came between.

Autograd numbers the nodes that a thread makes. So each call notes the range of its nodes' numbers, and a repeated layer
looks up the number of the node that autograd is running.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._errors import UnsupportedError
from ..common.routing import Tape

_MAX_CALLS = 1024
_MAX_TAPES = 8  # each holds a routing for every token and layer


def _next_node() -> int:
    return int(torch.autograd._get_sequence_nr())


@dataclass
class Forward:
    """Two are equal if a repeated layer need not tell them apart."""

    choice: Any  # the state of `Choices`
    names: list[str] | None
    copies: int | None
    thread: int = field(default_factory=threading.get_ident)
    tape: Tape | None = None
    has_lost_tape: bool = False
    begin: int = field(default_factory=_next_node, compare=False)
    end: float = field(default=math.inf, compare=False)


class Forwards:
    """Only the holder of the model's turn uses it."""

    def __init__(self) -> None:
        self._calls: deque[Forward] = deque(maxlen=_MAX_CALLS)
        self._taped: deque[Forward] = deque()
        self._repeated: Forward | None = None  # the last one found since the last call

    def begin(self, choice: Any, names: list[str] | None, copies: int | None) -> Forward:
        self._calls.append(forward := Forward(choice, names, copies))
        self._repeated = None
        return forward

    def end(self, forward: Forward, tape: Tape | None) -> None:
        forward.end = _next_node()
        if tape is not None:
            forward.tape = tape.for_backward()
            self._taped.append(forward)
            if len(self._taped) > _MAX_TAPES:
                oldest = self._taped.popleft()
                oldest.tape, oldest.has_lost_tape = None, True
        calls = self._calls
        if len(calls) > 1 and calls[-1] is forward and calls[-2] == forward and calls[-2].end <= forward.begin:
            calls.pop()  # so that any number of equal calls can wait for one backward
            calls[-1].end = forward.end

    def being_repeated(self, threads: Collection[int | None]) -> Forward | None:
        """For a use within a backward pass. Each thread counts from 0, so a call from one of `threads` is preferred."""
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        calls = [call for call in reversed(self._calls) if call.begin <= number < call.end]
        found = next((call for call in calls if call.thread in threads), calls[0] if calls else None)
        is_forgotten = found is None and len(self._calls) == _MAX_CALLS and 0 <= number < self._calls[0].begin
        if is_forgotten or (found is not None and found.has_lost_tape):
            raise UnsupportedError(
                f"backward: with gradient checkpointing it must come within {_MAX_CALLS // 2} calls with other "
                f"adapters of its forward, and within {_MAX_TAPES // 2} with a recorded or replayed routing"
            )
        # A node of no call is a checkpoint within a repeated layer, or one of the user's around a call.
        self._repeated = found or self._repeated
        if self._repeated is None and self._calls:
            return replace(self._calls[-1], names=None, tape=None)
        return self._repeated
