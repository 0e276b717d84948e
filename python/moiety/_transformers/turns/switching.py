"""Handlers for the methods that alter which adapters apply, such as `set_adapter` and `disable_adapter`.

PEFT's own act on all threads at once. These run them within the turn, and record in the model's `Choices` which thread
asked for what, so that each thread's later calls get their own choice.
"""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..common.peft_layers import is_peft, is_peft_layer, modules_under
from .choices import Disabling
from .entries import Entry
from .scopes import scope_of
from .turn import Turn, Use


@torch.compiler.disable
def within(use: Use, entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return entry.turn.run(use, partial(method, *arguments, **keywords))


def _switch(turn: Turn, record: Callable[[Callable[[], object]], None], switch: Callable[[], object]) -> None:
    if turn.local.changing:  # the model's own methods call each other
        switch()
    else:
        turn.run(Use.SWITCH, partial(record, switch))


@torch.compiler.disable
def set_adapter(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> None:
    _switch(entry.turn, entry.turn.choices.set_adapter, partial(method, *arguments, **keywords))


@torch.compiler.disable
def set_enabled(enabled: bool, entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> None:
    _switch(entry.turn, partial(entry.turn.choices.set_enabled, enabled), partial(method, *arguments, **keywords))


@torch.compiler.disable
def _disabling(entry: Entry, method: Any) -> Disabling:
    return Disabling(entry.turn.choices, method, threading.get_ident())


@torch.compiler.disable
def _note_generator(block: Disabling) -> None:
    """Notes the innermost generator among the callers of the `with` statement, within its own task."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            return
        if frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_globals is not globals():
            block.choices.blocks_of_generators[block] = frame
            return


@contextmanager
def disable_adapter(entry: Entry, method: Any) -> Iterator[None]:
    """Only marks this thread's block. `Choices` enters PEFT's context whenever such a thread has the turn."""
    choices, block = entry.turn.choices, _disabling(entry, method)
    apply = partial(within, Use.SWITCH, entry, choices.apply)
    try:
        with scope_of(block):
            _note_generator(block)
            apply()
            yield
    finally:
        block.ended = True
        choices.blocks_of_generators.pop(block, None)
        apply()


@contextmanager
def following_adapters(model: Any, turn: Turn, method: str) -> Iterator[None]:
    """Goes around a change, and tells `Choices` which adapters it has deleted or activated."""
    choices = turn.choices
    choices.catch_up()
    known, active = set(getattr(model, "peft_config", ())), set(choices.switches.names())
    layers = set(filter(is_peft_layer, modules_under(model)))
    try:
        yield
    finally:
        remaining, is_peft_model = getattr(model, "peft_config", ()), is_peft(model, "PeftModel")
        deleted, remaining_layers = known - set(remaining), set(filter(is_peft_layer, modules_under(model)))
        turn.modules -= layers - remaining_layers
        for name in deleted:
            choices.lose(name)
        # Deleting the last adapter from transformers' own `load_adapter` gives the caller a plain model again.
        activates = not (remaining or is_peft_model) if deleted else bool(set(choices.switches.names()) - active)
        if layers and not remaining_layers:
            choices.lose_all()
        elif activates and method != "inject_adapter":  # which PEFT calls as it wraps the model, and is no choice
            choices.activated()
        if is_peft_model and remaining and str(model.active_adapter) not in remaining:
            model.active_adapter = next(iter(remaining))  # PEFT looks up its config even in a call with names
