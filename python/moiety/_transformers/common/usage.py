"""How one CUDA graph of a decode step serves any adapters.

The prompt runs without a graph. Each of moiety's layers then finds its ids, brings its copies up to date, and notes the
ids in a `Usage`. In the graph a layer only reads its row of a table of ids, which every call of `generate` fills anew.
What torch's operators run of adapters, such as DoRA, reads one more row: each sequence's position among the call's
distinct names. That graph serves any assignment of those names.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._errors import UnsupportedError
from .names import token_ids


@dataclass
class Usage:
    # For each `Layer`, `Experts` or `Linear` that ran. Each id stands for an equal share of the sequences.
    ids: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    # What torch's own operators ran of adapters. A graph fixes that, and so serves only calls with the same.
    in_torch: list[Hashable] = field(default_factory=list)


@dataclass(frozen=True)
class _Positions:
    """It stands among the layers, for the row of positions."""

    device: Any


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """In an order that does not depend on which sequence has which."""
    return tuple(sorted(set(names)))


def _positions(names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(distinct_names(names).index, names))


def note_in_torch(local: Any, fixed: Hashable, device: Any) -> None:
    """For a module that runs adapters by torch's operators. `fixed` is what a graph then fixes."""
    if local.usage is not None:
        local.usage.in_torch.append(fixed)
        if local.names and _Positions(device) not in local.usage.ids:
            local.note_ids(_Positions(device), _positions(local.names))


def positions_of(local: Any, names: Sequence[str], device: Any) -> Any:
    """Of the call's names, among the distinct ones. Each entry stands for an equal share of the rows."""
    if local.id_rows is not None:
        return local.id_rows[_Positions(device)]
    return token_ids(_positions(names), len(names), device)


def for_rows(values: Any, rows: int) -> Any:
    """Repeats each for its share of the rows."""
    return values if len(values) == rows else values.repeat_interleave(rows // len(values))


def ids_from_row(row: Any, x: Any) -> Any:
    """From each sequence's id, each token's, in the shape of the tokens `x`. None stays None."""
    if row is None:
        return None
    each, rest = divmod(x.numel() // x.shape[-1], len(row))
    if rest:
        raise UnsupportedError("one of its adapted modules does not get equally many rows from each sequence")
    return (row if each == 1 else row[:, None].expand(-1, each).contiguous()).view(x.shape[:-1])
