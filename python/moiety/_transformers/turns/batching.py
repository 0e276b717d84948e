"""Handlers for transformers' continuous batching, which runs a model's steps on a thread of its own.

Its manager keeps CUDA graphs and the KV cache of prompts' prefixes, and knows nothing of adapters. So a manager serves
the adapters that its maker had chosen, and no others, and shares no prefix from before a change of the model.
"""

from __future__ import annotations

import contextvars
from typing import Any

from ..._errors import InvalidArgumentError, UnsupportedError
from . import claims
from .entries import Entry
from .scopes import open_scope, pass_settings_on
from .turn import Turn, Use


def _refuse_names(keywords: dict[str, Any]) -> None:
    if keywords.get("adapter_names") is not None:
        raise UnsupportedError("adapter_names: continuous batching cannot mix adapters; use generate, or set_adapter")


def generate_batch(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    def run() -> Any:
        with entry.turn.lent():
            return method(*arguments, **keywords)

    _refuse_names(keywords)
    return entry.turn.run(Use.CALL, run)


def _adapters_of_caller(turn: Turn) -> tuple[str, ...]:
    choice = turn.choices.wanted()
    return choice.names if choice and choice.enabled and turn.choices.block() is None else ()


class _Managed:
    """Replaces the methods of one manager that begin work. It is made within the turn."""

    def __init__(self, manager: Any, turn: Turn) -> None:
        self._manager, self._turn = manager, turn
        self._choice, self._block = turn.choices.kept(), turn.choices.block()
        self._adapters, self._changes = _adapters_of_caller(turn), turn.changes
        manager._moiety, manager.start, manager.warmup = self, self.start, self.warmup
        manager.add_request = self.add_request

    @property
    def is_current(self) -> bool:
        return (self._adapters, self._changes) == (_adapters_of_caller(self._turn), self._turn.changes)

    def _check_caller(self) -> None:
        if (wanted := _adapters_of_caller(self._turn)) != self._adapters:
            raise InvalidArgumentError(
                f"this batching manager serves the adapters {list(self._adapters)}, but the caller has chosen "
                f"{list(wanted)}; make a manager for those"
            )

    def start(self) -> None:
        def start_with_its_choice() -> None:
            pass_settings_on()
            claims.hold(self._choice)
            if self._block is not None:
                open_scope(self._block)
            type(self._manager).start(self._manager)

        self._check_caller()
        contextvars.copy_context().run(start_with_its_choice)  # in a copy, so that only the new thread keeps it

    def warmup(self, *arguments: Any, **keywords: Any) -> None:
        def capture_graphs() -> None:
            self._check_caller()
            type(self._manager).warmup(self._manager, *arguments, **keywords)

        self._turn.run(Use.HOLD, capture_graphs)

    def add_request(self, *arguments: Any, **keywords: Any) -> Any:
        _refuse_names(keywords)
        self._check_caller()
        if self._changes != self._turn.changes and self._manager.batch_processor is not None:
            self._manager.batch_processor.cache.use_prefix_sharing = False
        return type(self._manager).add_request(self._manager, *arguments, **keywords)


def init_continuous_batching(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """transformers can keep a manager between calls. This drops it if it is of other adapters."""

    def make() -> Any:
        kept = vars(entry.module).get("_cached_continuous_batching_manager")
        if kept is not None and not (hasattr(kept, "_moiety") and kept._moiety.is_current):
            entry.module.destroy_cached_continuous_batching_manager()
        manager = method(*arguments, **keywords)
        if not hasattr(manager, "_moiety"):
            _Managed(manager, entry.turn)
        return manager

    return entry.turn.run(Use.HOLD, make)
