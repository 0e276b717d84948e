"""The torch operator `moiety::forward`, which stands for a call of a `Layer` or of `Experts` in a compiled graph."""

from __future__ import annotations

from typing import Any

import torch

from . import _handles

_WRITTEN = ("output", "record.ids", "record.weights", "workspace")


def _run(handle: int, names: str, read: list[torch.Tensor], written: list[torch.Tensor], adapter: int) -> None:
    arrays: dict[str, Any] = dict(zip(names.split(), (*read, *written), strict=True))
    if adapter != -1:
        arrays["adapter_ids"] = adapter
    block = _handles.find(handle)
    block._native.forward(arrays, block._stream())


def _run_fake(*arguments: object) -> None:
    """The operator only writes to its arguments."""


# `names` has a word for each tensor of `read` and then of `written`. `adapter` is one id for all tokens.
torch.library.define(
    "moiety::forward", "(SymInt handle, str names, Tensor[] read, Tensor(a!)[] written, SymInt adapter) -> ()"
)
torch.library.impl("moiety::forward", "CompositeExplicitAutograd", _run)
torch.library.register_fake("moiety::forward", _run_fake)


def operands(handle: int, arrays: dict[str, Any]) -> tuple[int, str, list[Any], list[Any], int]:
    """The operator's arguments for a call with these arrays."""
    adapter = arrays.get("adapter_ids", -1)
    read = [name for name, array in arrays.items() if name not in _WRITTEN and not isinstance(array, int)]
    written = [name for name in arrays if name in _WRITTEN]
    return (
        handle,
        " ".join(read + written),
        [arrays[name] for name in read],
        [arrays[name] for name in written],
        adapter if isinstance(adapter, int) else -1,
    )


def forward(handle: int, arrays: dict[str, Any]) -> None:
    torch.ops.moiety.forward(*operands(handle, arrays))
