"""The torch operator `moiety::forward`: a call of a `Layer`, of `Experts` or of a `Linear` in a compiled graph."""

from __future__ import annotations

from typing import Any

import torch

from . import _handles

WRITTEN = ("output", "updated.", "logits", "record.", "workspace")  # how their names start


def _run(handle: int, names: str, read: list[torch.Tensor], written: list[torch.Tensor], numbers: list[int]) -> None:
    _handles.find(handle)._run_forward(dict(zip(names.split(), (*read, *written, *numbers), strict=True)))


def _run_fake(*arguments: object) -> None:
    """The operator only writes to its arguments."""


# `names` has a word for each entry of the three lists.
torch.library.define(
    "moiety::forward", "(SymInt handle, str names, Tensor[] read, Tensor(a!)[] written, SymInt[] numbers) -> ()"
)
torch.library.impl("moiety::forward", "CompositeExplicitAutograd", _run)
torch.library.register_fake("moiety::forward", _run_fake)


def operands(handle: int, arrays: dict[str, Any]) -> tuple[Any, ...]:
    """The operator's arguments for a call with these arrays."""
    written = [name for name in arrays if name.startswith(WRITTEN)]
    numbers = [name for name in arrays if isinstance(arrays[name], (int, torch.SymInt))]
    read = [name for name in arrays if name not in written + numbers]
    lists = [[arrays[name] for name in names] for names in (read, written, numbers)]
    return handle, " ".join(read + written + numbers), *lists


def forward(handle: int, arrays: dict[str, Any]) -> None:
    torch.ops.moiety.forward(*operands(handle, arrays))
