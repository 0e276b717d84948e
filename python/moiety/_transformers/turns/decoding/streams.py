"""The streams on which a model's steps are captured, and the cuBLAS workspaces that come with them.

torch gives cuBLAS one workspace for each stream, and a graph fixes its address. Two things follow. Graphs that may run
at once must have been captured on different streams. And the workspace must stay valid, though torch frees it whenever
`torch.compile` records a graph, or in some versions when any graph of that stream is destroyed.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

import torch


class Streams:
    def __init__(self, device: Any) -> None:
        self.main, self.second = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def make_workspaces(self) -> None:
        """From a pool that is never released and serves nothing else, so that a freed one remains as it is."""
        device = self.main.device
        for stream in (self.main, self.second):
            with torch.cuda.stream(stream):
                x = torch.zeros(8, 8, dtype=torch.float16, device=device)
                output = torch.empty_like(x)
                torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, self._pool)
                try:
                    torch.mm(x, x, out=output)
                    torch.addmm(x[0], x, x, out=output)  # a bias takes cuBLASLt, which has its own
                finally:
                    torch._C._cuda_endAllocateToPool(device.index, self._pool)


_spare: defaultdict[Any, list[Streams]] = defaultdict(list)


def lend_streams(owner: object, device: Any) -> Streams:
    """When the owner is gone they serve the next, so the workspaces do not add up."""
    try:
        streams = _spare[device].pop()
    except IndexError:
        streams = Streams(device)
    weakref.finalize(owner, _spare[device].append, streams)
    return streams
