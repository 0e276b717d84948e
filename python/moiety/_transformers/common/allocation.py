"""Memory that must outlast a call of compiled code."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def lasting_empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """Call it while the GPU is idle, since the memory is not of the current stream.

    While `torch.compile` warms up or records a CUDA graph, all that its thread allocates belongs to the graphs, which
    reuse it. So another thread allocates this.
    """
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.empty, shape, dtype=dtype, device=device).result()
