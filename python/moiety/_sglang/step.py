"""The adapters of every rank's tokens in one step, as slots of this rank's pool."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sglang.srt.lora.utils import get_batch_token_counts
from sglang.srt.runtime_context import get_parallel

_Requests = list[tuple[str | None, int]]  # each request's adapter, and its number of tokens


def _requests_of(batch: Any) -> _Requests:
    mode = batch.forward_mode
    if mode.is_extend() and not mode.is_target_verify():
        return list(zip(batch.lora_ids, batch.extend_seq_lens_cpu, strict=False))  # either may be padded
    _, tokens = get_batch_token_counts(batch)
    return [(adapter, tokens) for adapter in batch.lora_ids]


class Step:
    """Token t of rank r has the slot `slots[r * stride + t]`, or -1. So has the last entry, which serves all padding.

    Ranks tell each other their adapters' ids and never their slots, so their pools need not be in the same order.
    """

    def __init__(self, manager: Any, capacity: int) -> None:
        """`capacity` is the most tokens that a rank may send in a low-latency dispatch, the only kind in a graph."""
        self._manager, self._capacity, self._stride = manager, capacity, capacity
        self._pool_size = manager.max_device_loras
        # Graphs hold this buffer's address. It has the LoRA rank of each slot, and then the tokens' slots.
        size = self._pool_size + get_parallel().tp_size * capacity + 1
        self._fixed = self._table = torch.zeros(size, dtype=torch.int32, device=manager.device)
        self.slots.fill_(-1)

    @property
    def lora_ranks(self) -> Any:
        return self._table[: self._pool_size]

    @property
    def slots(self) -> Any:
        return self._table[self._pool_size :]

    def stride(self, tokens_sent: int) -> int:
        """Without data-parallel attention there is one batch, of which each rank sends an equal part."""
        return self._stride if self._manager.attn_dp_enabled else tokens_sent

    def prepare(self, batch: Any) -> None:
        """Runs on every rank, idle or not, outside any graph. It never waits for the device."""
        batches = [_requests_of(batch)]
        if self._manager.attn_dp_enabled:
            batches = get_parallel().tp_group.all_gather_object(batches[0])
        self._stride = max(self._capacity, *(sum(tokens for _, tokens in requests) for requests in batches))
        table = np.full(max(len(self._fixed), self._pool_size + len(batches) * self._stride + 1), -1, np.int32)
        table[: self._pool_size] = 0
        for rank, requests in enumerate(batches):
            start = self._pool_size + rank * self._stride
            for adapter, tokens in requests:
                if adapter is not None:
                    slot = self._manager.memory_pool.get_buffer_id(adapter)
                    table[slot] = self._manager.loras[adapter].config.r
                    table[start : start + tokens] = slot
                start += tokens
        self._table = self._fixed if len(table) == len(self._fixed) else self._fixed.new_empty(len(table))
        host = torch.from_numpy(table)
        self._table.copy_(host.pin_memory() if self._table.is_cuda else host, non_blocking=True)
