"""Settings that belong to a thread or an asyncio task, and pass to the threads and the pools' jobs that it starts.

A streamer or `generate_batch` calls the model from a new thread. If that thread did not inherit its starter's settings,
it would run with another tenant's adapter, or wait for a lock that its starter holds. Context variables cover a thread
or task itself, but Python hands them to no new thread and no job of a pool. So `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped.

A job is what a pool runs, or a thread whose target is a model's method. It keeps its starter's settings to its end. Any
other thread may be a worker that waits for requests, so it has them only while its starter does.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

import torch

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


class Lasting:
    """A setting that a job keeps even if its block ends first."""


def _as_job(function: Callable[..., Any], one_worker: bool = False) -> Callable[..., Any]:
    if isinstance(function, functools.partial) and isinstance(getattr(function.func, "__self__", None), Context):
        # `asyncio.to_thread` runs its function with a copy of the task's variables, which would hide the job's.
        return functools.partial(function.func, _as_job(function.args[0]), *function.args[1:], **function.keywords)
    scopes = tuple(list(scope) if any(isinstance(it, Lasting) for it in scope) else scope for scope in _scopes.get())
    handed, returned = claims.to_hand_on(), claims.place_for_returns()

    def job(*arguments: Any, **keywords: Any) -> Any:
        _scopes.set(scopes)
        with claims.in_job(handed, returned, one_worker):
            return function(*arguments, **keywords)

    return job


def _is_of_a_model(target: object) -> bool:
    while isinstance(target, functools.partial):
        target = target.func
    return isinstance(getattr(target, "__self__", target), torch.nn.Module)


def _inherit(thread: threading.Thread) -> None:
    scopes, handed = tuple(filter(None, _scopes.get())), claims.to_hand_on()
    if not (scopes or handed):
        return
    if _is_of_a_model(vars(thread).get("_target")):
        vars(thread)["_target"] = _as_job(vars(thread)["_target"])
        return
    own_run = vars(thread).get("run")

    def run() -> None:
        del thread.run  # a cycle, which would keep the thread's arguments alive
        _scopes.set(scopes)
        claims.share(handed)
        (own_run or thread.run)()

    vars(thread)["run"] = run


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
        if not type(pool).__module__.endswith(".interpreter"):  # that pool pickles its jobs, and shares no model
            function = _as_job(function, pool._max_workers == 1)
        return submit(pool, function, *arguments, **keywords)

    threading.Thread.start = start_with_settings  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_with_settings  # type: ignore[method-assign]
