"""Handlers for the methods that alter which adapters apply, such as `set_adapter` and `disable_adapter`.

PEFT's own act on all threads at once. These run them within the turn, and record in the model's `Choices` which thread
asked for what, so that each thread's later calls get their own choice.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..common.peft_layers import is_peft, modules_under
from .choices import Disabling
from .entries import Entry
from .scopes import scope_of
from .turn import Turn, Use


@torch.compiler.disable
def within(use: Use, entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return entry.turn.run(use, partial(method, *arguments, **keywords))


@torch.compiler.disable
def set_adapter(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    turn, choose = entry.turn, partial(method, *arguments, **keywords)
    if turn.local.changing:
        return choose()

    def switch() -> None:
        choose()
        turn.choices.chosen(choose)

    return turn.run(Use.SWITCH, switch)


@contextmanager
def disable_adapter(entry: Entry, method: Any) -> Iterator[None]:
    """Only marks this thread's block. `Choices` enters PEFT's context whenever such a thread has the turn."""
    apply = partial(within, Use.SWITCH, entry, entry.turn.choices.enable_or_disable, named=False)
    try:
        with scope_of(Disabling(entry.turn.choices, method)):
            apply()
            yield
    finally:
        apply()


def active_adapters(model: Any) -> set[str] | None:
    """The adapters that are active in any of PEFT's layers, or None if the model has no such layers."""
    layers = [module for module in modules_under(model) if is_peft(module, "BaseTunerLayer")]
    return {name for layer in layers for name in layer.active_adapters} if layers else None


def follow_active(model: Any, turn: Turn, before: set[str], deleting: bool) -> None:
    """Tells `Choices` what a change has done to the active adapters, which were `before`.

    When the active adapter is deleted, PEFT activates some other, which may be another tenant's. Calls without
    `adapter_names` must then raise until one is chosen.
    """
    after, known = active_adapters(model), getattr(model, "peft_config", ())
    is_peft_model = is_peft(model, "PeftModel")
    if after is None:
        turn.choices.chosen(None)
    elif deleting and before and not before & after and (known or is_peft_model):
        turn.choices.lose_active(turn.choices.deleted or min(before))
    elif after - before or (deleting and before - after):
        turn.choices.chosen(None)
    if is_peft_model and known and str(model.active_adapter) not in known:
        model.active_adapter = next(iter(known))  # PEFT looks up its config even in a call with names
