"""Runs PEFT's trainable tokens. Its own code copies the whole matrix, and sends the indices from the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import embedding, linear

from ..common.names import token_ids
from ..common.token_rows import with_own_tokens
from ..turns.entries import Entry


def forward_tokens(entry: Entry, method: Any, /, x: Any, names: Sequence[str], *others: Any, **keywords: Any) -> Any:
    """Replaces `forward_adapters` of a `TrainableTokensLayer`."""
    layer, base = entry.module, entry.module.base_layer
    own = [name for name in names if name in layer.trainable_tokens_delta]
    is_plain = type(base) is torch.nn.Linear or (isinstance(base, torch.nn.Embedding) and base.max_norm is None)
    is_usual = len(own) == 1 and not (layer.disable_adapters or layer.merged or others or keywords)
    if torch.compiler.is_compiling() or not (is_plain and is_usual):
        return method(x, names, *others, **keywords)
    indices, weight = tuple(layer.token_indices[own[0]]), base.weight
    if not indices or type(weight) is not torch.nn.Parameter or weight.device != x.device:
        return method(x, names)
    rows, values = token_ids(indices, len(indices), x.device).long(), layer.trainable_tokens_delta[own[0]].to(weight)
    if isinstance(base, torch.nn.Linear):
        bias = None if base.bias is None else base.bias[rows]
        return linear(x, weight, base.bias).index_copy_(-1, rows, linear(x, values, bias))
    result = with_own_tokens(embedding(x, weight), x, rows, len(weight), lambda at: embedding(at, values))
    scale = layer._get_embed_scale()
    return result if scale is None else result * scale.to(result.dtype)


def merged_weights(entry: Entry, method: Any, /, names: Sequence[str]) -> Any:
    """Replaces its `get_merged_weights`, which runs whenever a model reads the weight, if only for its device."""
    layer, weight = entry.module, entry.module.base_layer.weight
    if entry.turn.local.usage is None and entry.turn.local.id_rows is None:  # no graph is at stake
        return method(names)
    for name in names:
        if name in layer.trainable_tokens_delta and (indices := tuple(layer.token_indices[name])):
            rows = token_ids(indices, len(indices), weight.device).long()
            weight = weight.index_copy(0, rows, layer.trainable_tokens_delta[name].to(weight))
    return weight
