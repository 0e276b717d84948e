"""How one CUDA graph of a decode step serves any adapters.

The prompt runs without a graph. Each of moiety's layers then finds its ids, brings its copies up to date, and notes the
ids in a `Usage`. In the graph a layer only reads its row of a table of ids, which every call of `generate` fills anew.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..._errors import UnsupportedError


@dataclass
class Usage:
    # For each `Layer`, `Experts` or `Linear` that ran. Each id stands for an equal share of the sequences.
    ids: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    # What torch's own operators ran of adapters. A graph fixes that, and so serves only calls with the same.
    in_torch: list[Hashable] = field(default_factory=list)


def ids_from_row(row: Any, x: Any) -> Any:
    """From each sequence's id, each token's, in the shape of the tokens `x`. None stays None."""
    if row is None:
        return None
    each, rest = divmod(x.numel() // x.shape[-1], len(row))
    if rest:
        raise UnsupportedError("one of its adapted modules does not get equally many rows from each sequence")
    return (row if each == 1 else row[:, None].expand(-1, each).contiguous()).view(x.shape[:-1])
