"""`record_routing` and `replay_routing`: puts a tape (see common/routing.py) on a model's turn."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._errors import InvalidArgumentError, UnsupportedError
from .accelerate.block import AcceleratedBlock
from .common.routing import Tape
from .load_model.blocks import LoadedModule
from .turns.adoption import turn_of

TapeT = TypeVar("TapeT", bound=Tape)


@contextmanager
def taped(model: Any, paths: Iterable[str], make: Callable[[dict[Any, int], int], TapeT]) -> Iterator[TapeT]:
    """For the holder of the turn. `paths` are those of moiety's layers.

    `make` gets the layers' numbers, and the number of experts.
    """
    turn, numbers, decoders, experts = turn_of(model), {}, set(), 0
    assert turn is not None
    for path in paths:
        if found := re.fullmatch(r"(?:(.+?)\.)??\w+\.(\d+)\..+", path):
            layer = model.get_submodule(path)
            if not isinstance(layer, LoadedModule):
                block = AcceleratedBlock.of(model.get_submodule(path.rpartition(".")[0]))
                assert block is not None
                layer = block.experts
            numbers[layer], experts = int(found[2]), layer.num_experts
            decoders.add(found[1] or "")
    if len(decoders) != 1 or len(set(numbers.values())) != len(numbers):
        raise UnsupportedError("model: routing needs one decoder, with at most one of moiety's layers in each layer")
    if turn.tape is not None:
        raise InvalidArgumentError("model: its routing is being recorded or replayed already")
    tape = make(numbers, experts)
    try:
        turn.tape = tape
        with tape.following(model.get_submodule(decoders.pop())):
            yield tape
    finally:
        turn.tape = None
