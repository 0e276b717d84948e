"""Measures how long the device is busy for an engine, which leaves out its waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .engine import Engine

_running: list[profile] = []


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Kernels that overlap count once."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _start() -> None:
    _running.append(profile(activities=[ProfilerActivity.CUDA]))
    _running[0].start()


def _stop(path: Path) -> None:
    torch.cuda.synchronize()
    profiler = _running.pop()
    profiler.stop()
    kernels = [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]
    path.write_text(str(_covered((each.start, each.end) for each in kernels) / 1000))


def busy_ms(engine: Engine, work: Callable[[], object], scratch: Path) -> float:
    """For an engine of one rank. The profiler slows every later launch, so time all else first."""
    path = scratch / "busy.txt"  # SGLang's calls to its workers return nothing
    engine.call_in_workers(_start)
    work()
    engine.call_in_workers(partial(_stop, path))
    return float(path.read_text())
