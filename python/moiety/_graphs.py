"""Stays in touch with the torch CUDA graphs that capture moiety's calls.

A replay runs no Python, so nothing would keep its layers alive, follow memory that has moved, or stop another thread
from changing an adapter under it. torch has no hook for that in every version that moiety supports. So the first
captured call wraps three methods of `torch.cuda.CUDAGraph`, which go on as before for a graph without moiety's calls.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._arrays import current_stream, torch_using_gpu

Guard = Callable[[], AbstractContextManager[object]]
_ATTRIBUTE = "_moiety_ties"
_FAILED_CAPTURE = 2**64 - 1

wait_for_gpu = _native.wait_for_gpu


@dataclass
class _Ties:
    """What one graph keeps alive, and runs for each replay."""

    thread: int = field(default_factory=threading.get_ident)
    guards: dict[Hashable, Guard] = field(default_factory=dict)
    checks: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    skipped: bool = False


_open_captures: dict[int, _Ties] = {}


def _current_capture() -> int:
    torch = torch_using_gpu()
    if torch is None or not torch.cuda.is_current_stream_capturing():
        return 0
    gpu = torch.cuda.current_device()
    return _native.capture_id(gpu, current_stream(gpu))


def is_capturing() -> bool:
    return _current_capture() != 0


def _ties_of(capture: int) -> _Ties:
    _wrap_methods(torch_using_gpu().cuda.CUDAGraph)
    return _open_captures.setdefault(capture, _Ties())


def guard_replays(key: Hashable, guard: Guard) -> None:
    """If the current stream is being captured, every replay of that graph runs inside `with guard():`."""
    if capture := _current_capture():
        _ties_of(capture).guards.setdefault(key, guard)


def check_replays(capture: int, key: Hashable, check: Callable[[], None]) -> None:
    """Every replay of that capture's graph calls `check` first, inside the guards."""
    _ties_of(capture).checks.setdefault(key, check)


def skip_checks(graph: Any, skipped: bool) -> None:
    """For an owner that has replayed the graph, and has since kept everyone from changing what it reads."""
    if (ties := vars(graph).get(_ATTRIBUTE)) is not None:
        ties.skipped = skipped


def _take_ties() -> _Ties | None:
    """Those of the capture that is about to end. One that has failed no longer has an id, and needs none."""
    capture = _current_capture()
    if capture != _FAILED_CAPTURE:
        return _open_captures.pop(capture, None)
    for other, ties in list(_open_captures.items()):
        if ties.thread == threading.get_ident():
            del _open_captures[other]
    return None


@functools.cache
def _wrap_methods(graph_class: Any) -> None:
    end_capture, launch, destroy = graph_class.capture_end, graph_class.replay, graph_class.reset

    @functools.wraps(end_capture)
    def capture_end(graph: Any) -> None:
        if ties := _take_ties():
            vars(graph)[_ATTRIBUTE] = ties
        end_capture(graph)

    @functools.wraps(launch)
    def replay(graph: Any) -> None:
        ties = vars(graph).get(_ATTRIBUTE)
        if ties is None:
            launch(graph)
        elif ties.skipped:
            _native.launch_graph(functools.partial(launch, graph))
        elif not ties.guards:  # an ExitStack would take longer than all the rest
            check_and_launch(graph, ties)
        else:
            with ExitStack() as guarded:
                for guard in ties.guards.values():
                    guarded.enter_context(guard())
                check_and_launch(graph, ties)

    def check_and_launch(graph: Any, ties: _Ties) -> None:
        for check in ties.checks.values():
            check()
        _native.launch_graph(functools.partial(launch, graph))

    @functools.wraps(destroy)
    def reset(graph: Any) -> None:
        destroy(graph)
        vars(graph).pop(_ATTRIBUTE, None)

    graph_class.capture_end, graph_class.replay, graph_class.reset = capture_end, replay, reset
