"""Settings that belong to a thread or an asyncio task, and pass to the threads and the pools' jobs that it starts.

A streamer or `generate_batch` calls the model from a new thread. If that thread did not inherit its starter's settings,
it would run with another tenant's adapter, or wait for a lock that its starter holds. Context variables cover a thread
or task itself, but Python hands them to no new thread and no job of a pool. So `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped. A job gets the settings of its submitter, not of whoever started its worker.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from . import claims

# A scope is a list that holds its setting until the block ends, and is empty from then on. Threads that inherited
# it share the list, so it ends for them at the same moment.
_scopes: ContextVar[tuple[list[object], ...]] = ContextVar("moiety_scopes", default=())


def settings() -> list[object]:
    return [setting for scope in _scopes.get() for setting in scope]


def open_scope(setting: object) -> list[object]:
    """The setting holds until the result is cleared."""
    pass_settings_on()
    scope = [setting]
    _scopes.set((*filter(None, _scopes.get()), scope))
    return scope


@contextmanager
def scope_of(setting: object) -> Iterator[None]:
    scope = open_scope(None)
    try:
        scope[0] = setting  # only now, so that Ctrl-C cannot leave it open
        yield
    finally:
        scope.clear()


def _inherit(thread: threading.Thread) -> None:
    scopes, handed = tuple(filter(None, _scopes.get())), claims.to_hand_on()
    if not (scopes or handed):
        return
    own_run = vars(thread).get("run")

    def run() -> None:
        del thread.run  # a cycle, which would keep the thread's arguments alive
        _scopes.set(scopes)
        claims.begin_thread(handed)
        (own_run or thread.run)()

    vars(thread)["run"] = run


def _as_job(function: Callable[..., Any], one_worker: bool) -> Callable[..., Any]:
    scopes, handed = _scopes.get(), claims.to_hand_on()

    def job(*arguments: Any, **keywords: Any) -> Any:
        _scopes.set(scopes)
        with claims.in_job(handed, one_worker):
            return function(*arguments, **keywords)

    return job


@functools.cache
def pass_settings_on() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_with_settings(thread: threading.Thread) -> None:
        _inherit(thread)
        start(thread)

    @functools.wraps(submit)
    def submit_with_settings(pool: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return submit(pool, _as_job(function, pool._max_workers == 1), *arguments, **keywords)

    threading.Thread.start = start_with_settings  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_with_settings  # type: ignore[method-assign]
