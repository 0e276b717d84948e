"""Handlers for the methods that generate, which make each of their calls one turn.

If each step took the turn by itself, another thread could swap the adapter in the middle of a sequence.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._errors import UnsupportedError
from .entries import Entry
from .turn import Use, runs_around_compiled_code


@runs_around_compiled_code
def generate(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    turn = entry.turn

    @runs_around_compiled_code
    def run() -> Any:
        turn.local.generation = turn.local.generation or object()
        return method(*arguments, **keywords)

    return turn.run(Use.CALL, run, entry.is_named(keywords))


def _refusing_names(method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("adapter_names") is not None:
        raise UnsupportedError("adapter_names: continuous batching cannot mix adapters; use generate, or set_adapter")
    return method(*arguments, **keywords)


def generate_batch(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    def run() -> Any:
        with entry.turn.lent():  # transformers runs the steps on a thread of its own
            return _refusing_names(method, *arguments, **keywords)

    return entry.turn.run(Use.CALL, run, keywords.get("adapter_names") is not None)


def init_continuous_batching(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """transformers keeps its batching manager between calls. This drops it if the adapters have changed since."""
    model, version = entry.module, entry.turn.version
    kept = vars(model).get("_cached_continuous_batching_manager")
    if kept is not None and vars(kept).get("_moiety_version") != version:
        model.destroy_cached_continuous_batching_manager()  # its graphs and cached prefixes are of other adapters
    manager = method(*arguments, **keywords)
    manager._moiety_version = version
    manager.add_request = partial(_refusing_names, type(manager).add_request, manager)
    return manager
