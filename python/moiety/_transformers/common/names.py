"""From the adapter's name for each sequence to its id for each token."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ..._errors import InvalidArgumentError, UnsupportedError
from ..._graphs import guard_replays, is_capturing

BASE = "__base__"


def check_list(names: Sequence[str]) -> None:
    if isinstance(names, str) or len(names) == 0:
        raise InvalidArgumentError(f"adapter_names: expected a list with a name for each sequence, got {names!r}")


def check_count(names: int, sequences: int) -> None:
    if names != sequences:
        raise InvalidArgumentError(f"adapter_names: expected a name for each of {sequences} sequences, got {names}")


def check_whole_batch(block_input: Sequence[int], x: Any) -> None:
    """Names can be mapped to the tokens `x` only if those are the block's whole input, which has this shape."""
    if len(block_input) != 3 or block_input[0] * block_input[1] != x.numel() // x.shape[-1]:
        raise UnsupportedError("adapter_names: this model gives its experts only some of each sequence's tokens")


@functools.lru_cache(maxsize=32)
def _on_device(ids: tuple[int, ...], tokens: int, device: Any) -> Any:
    return torch.tensor(ids, dtype=torch.int32, device="cpu").repeat_interleave(tokens // len(ids)).to(device)


def token_ids(ids: tuple[int, ...], tokens: int, device: Any) -> Any:
    """Repeats each sequence's id for its tokens. The tensor is cached, so only the first layer waits for a copy."""
    result = _on_device(ids, tokens, device)
    if result.is_cuda and is_capturing():
        guard_replays(("ids", id(result)), functools.partial(nullcontext, result))  # so the graph holds the tensor
    elif result.is_cuda:
        # Another stream may have made it. torch must not reuse its memory while this one still reads it.
        result.record_stream(torch.cuda.current_stream(device))
    return result


def shaped_ids(ids: tuple[int, ...], x: Any) -> Any:
    """`token_ids` in the shape of the tokens `x`."""
    return token_ids(ids, x.numel() // x.shape[-1], x.device).view(x.shape[:-1])
