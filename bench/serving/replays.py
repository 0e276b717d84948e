"""Times the CUDA graphs that an engine replays, on the device."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .engine import Engine

_events: list[tuple[Any, Any]] | None = None  # a list while replays are timed
_replay = torch.cuda.CUDAGraph.replay


def _timed_replay(graph: Any) -> None:
    if _events is None:
        _replay(graph)
        return
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    _replay(graph)
    stop.record()
    _events.append((start, stop))


# For good, and before moiety wraps the method at its first capture, so that its checks run before every replay.
torch.cuda.CUDAGraph.replay = _timed_replay  # type: ignore[assignment]


def _start() -> None:
    global _events
    _events = []


def _stop(path: Path) -> None:
    global _events
    events, _events = _events or [], None
    torch.cuda.synchronize()
    if torch.distributed.get_rank() == 0:
        path.write_text(json.dumps([start.elapsed_time(stop) for start, stop in events]))


def replay_times_ms(engine: Engine, work: Callable[[], object], scratch: Path) -> list[float]:
    """Of each graph that the first rank replays during `work`."""
    path = scratch / "replays.json"  # SGLang's calls to its workers return nothing
    engine.call_in_workers(_start)
    work()
    engine.call_in_workers(partial(_stop, path))
    times: list[float] = json.loads(path.read_text())
    return times
