"""Settings that hold within a `with` block: for its own thread or asyncio task, and for the threads that it starts.

A streamer or `generate_batch` calls the model from a new thread. If that thread did not inherit its starter's settings,
it would run with adapters inside `disable_adapter`, or wait for a lock that its starter holds. A context variable
covers the thread or task itself, and a wrapper around `Thread.start` hands the open scopes to a new thread.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A scope is a list that holds its setting until the block ends, and is empty from then on. Threads that inherited
# it share the list, so it ends for them at the same moment.
_own: ContextVar[tuple[list[object], ...]] = ContextVar("moiety_scopes", default=())
_INHERITED = "_moiety_scopes"


def own_settings() -> list[object]:
    return [setting for scope in _own.get() for setting in scope]


def inherited_settings() -> list[object]:
    return [setting for scope in getattr(threading.current_thread(), _INHERITED, ()) for setting in scope]


@functools.cache
def _pass_scopes_to_new_threads() -> None:
    """Python does not record which thread started another, and gives a new thread none of the context's variables."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_within_scopes(thread: threading.Thread) -> None:
        if scopes := tuple(filter(None, (*getattr(threading.current_thread(), _INHERITED, ()), *_own.get()))):
            setattr(thread, _INHERITED, scopes)
        start(thread)

    threading.Thread.start = start_within_scopes  # type: ignore[method-assign, assignment]


@contextmanager
def scope_of(setting: object) -> Iterator[None]:
    _pass_scopes_to_new_threads()
    scope = [setting]
    try:
        _own.set((*filter(None, _own.get()), scope))
        yield
    finally:
        scope.clear()
