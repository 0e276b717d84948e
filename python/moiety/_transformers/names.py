"""From the adapter's name for each sequence to its id for each token."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._errors import InvalidArgumentError

BASE = "__base__"


def check_count(names: int, sequences: int) -> None:
    if names != sequences:
        raise InvalidArgumentError(f"adapter_names: expected a name for each of {sequences} sequences, got {names}")


@functools.lru_cache(maxsize=32)
def _on_device(ids: tuple[int, ...], tokens: int, device: Any) -> Any:
    return torch.tensor(ids, dtype=torch.int32, device="cpu").repeat_interleave(tokens // len(ids)).to(device)


_captured: dict[int, Any] = {}  # graphs read these for as long as the process lives


def token_ids(ids: tuple[int, ...], tokens: int, device: Any) -> Any:
    """Every layer and every step of decoding gets the same tensor, so none but the first waits for a copy."""
    result = _on_device(ids, tokens, device)
    if result.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(result)] = result
    return result
