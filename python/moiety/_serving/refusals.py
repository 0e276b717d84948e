"""Reasons to leave a layer to the engine, whichever engine it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Set
from typing import Any

import torch

from .._errors import InvalidArgumentError, UnsupportedError

# What moiety raises before it has written anything, so that the engine can still run the call.
REFUSALS = (UnsupportedError, InvalidArgumentError)


def refuse_other_fields(record: Any, known: Set[str]) -> None:
    """So that a field which a later version of the engine adds is never ignored."""
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if field.name in known or value is field.default:
            continue
        if not isinstance(value, int | float | str) or value != field.default:
            raise UnsupportedError(f"{type(record).__name__}.{field.name} is set, and moiety does not follow it")


def refuse_during_capture(tensor: Any) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("the layer's first call came during a graph's capture, where moiety cannot set it up")
