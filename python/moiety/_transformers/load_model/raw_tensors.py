"""From the tensors that moiety's own reader gives to torch's."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._errors import BadFileError, UnsupportedError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def to_torch(raw: _native.RawTensor, name: str, source: Path) -> Any:
    """It owns its memory, so nothing that later happens to the file can reach it."""
    spelling, shape, view = raw
    # transformers and PEFT log unknown names without escaping them, so control characters must not reach them.
    if not name.isprintable():
        raise BadFileError(f"{source}: tensor '{name}' has no use")
    if spelling not in _DTYPES:
        raise UnsupportedError(f"{source}: tensor '{name}' has dtype '{spelling}', which is not supported")
    dtype, memory = _DTYPES[spelling], view.torch()
    if len(memory) != math.prod(shape) * dtype.itemsize:
        raise BadFileError(f"{source}: the offsets of tensor '{name}' do not fit its shape and dtype")
    return memory.view(dtype).view(shape) if len(memory) else torch.empty(shape, dtype=dtype, device="cpu")
