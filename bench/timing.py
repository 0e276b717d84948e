"""Checks a contender's output, then times replays of its CUDA graph."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from workload import Case, Contender

LONG_REST = 2  # after long matrix work, as a multiple of its time
_CYCLES_PER_US = 1900


class WrongResult(Exception):
    pass


def refuse_waiting(work: Callable[[], object]) -> None:
    """Work that waits for the GPU would spoil a capture, and with it torch's allocator for every later contender."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(work: Callable[[], list[Tensor]]) -> tuple[Callable[[], float], list[Tensor]]:
    """A function that replays `work` on the current stream and returns its time in µs, and the tensors it fills."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        outputs = work()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]

    def replay() -> float:
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3

    return replay, outputs


def check(case: Case, contender: Contender, outputs: Sequence[Tensor]) -> None:
    if not all(output.isfinite().all() for output in outputs):
        raise WrongResult("the output has values that are not finite, or were never written")
    for index, token in {(0, 0), (0, case.tokens // 2), (len(outputs) - 1, case.tokens - 1)}:
        expected = case.expected(index, token, contender.factors)
        scale = torch.dist(expected, torch.zeros_like(expected))
        if contender.factors:
            scale = min(scale, torch.dist(expected, case.expected(index, token, None)), key=float)
        error = float(torch.dist(outputs[index][token].float(), expected) / scale)
        if not error <= contender.tolerance:
            raise WrongResult(f"token {token} is off by {error:.3f} of its norm")


class CheckedGraph:
    """A contender's calls for a case's batches, known to give the right output."""

    def __init__(self, case: Case, contender: Contender, rest: float = 1) -> None:
        """After a replay it rests for `rest` times as long, so that the next does not meet the power limit."""
        self.contender = contender
        self._rest = rest
        self._forward = contender.make()  # owns memory that the graph uses
        batches = case.batches[: contender.most_batches]
        self._forward(batches[0])  # loads kernels and sizes workspaces, which a capture cannot
        refuse_waiting(lambda: self._forward(batches[0]))
        torch.cuda.synchronize()
        self._replay, self._outputs = capture(lambda: [self._forward(batch) for batch in batches])
        for output in self._outputs:
            output.fill_(torch.nan)
        self._replay()
        check(case, contender, self._outputs)

    def time_us(self) -> float:
        """For one batch."""
        total = self._replay()
        time.sleep(self._rest * total / 1e6)
        return total / len(self._outputs)


def burst_us(work: Callable[[], object], lead_us: float = 500) -> float:
    """Times work that is not captured. The GPU first spins for about `lead_us`, so that the host gets ahead of it."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(int(lead_us * _CYCLES_PER_US))
    start.record()
    work()
    stop.record()
    stop.synchronize()
    elapsed_us = float(start.elapsed_time(stop)) * 1e3
    time.sleep(LONG_REST * elapsed_us / 1e6)
    return elapsed_us


def tuning_us(kernel: Callable[[], object]) -> float:
    """For peers' tuners. Their own long loops would take minutes, and rank the kernels at the power limit."""
    kernel()
    return statistics.median(burst_us(kernel) for _ in range(3))


class Timed(Protocol):
    def time_us(self) -> float: ...


def interleaved_medians(graphs: Sequence[Timed], rounds: int) -> list[float]:
    """The graphs take turns, forwards and then backwards, so that a drift of the clock rate treats them alike."""
    times: dict[Timed, list[float]] = {graph: [] for graph in graphs}
    for index in range(rounds):
        for graph in reversed(graphs) if index % 2 else graphs:
            times[graph].append(graph.time_us())
    return [statistics.median(times[graph]) for graph in graphs]
