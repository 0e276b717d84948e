"""Trainable tokens: an adapter's own rows of the embeddings. PEFT would copy the whole matrix in each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def with_own_tokens(embedded: Any, tokens: Any, rows: Any, vocabulary: int, embed_own: Callable[[Any], Any]) -> Any:
    """Replaces what was `embedded` of the `tokens` among `rows`. `embed_own` gets positions among those."""
    positions = rows.new_full((vocabulary,), -1).index_copy_(0, rows, torch.arange(len(rows), device=rows.device))[
        tokens
    ]
    return torch.where(positions[..., None] >= 0, embed_own(positions.clamp(min=0)), embedded)
