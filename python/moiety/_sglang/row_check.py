"""Proves that rows came from the tokens that DeepEP's handle is taken to name. It waits for all ranks."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_parallel

from .._errors import UnsupportedError
from .handles import look_up

_COLUMNS = 128  # those compared, which in FP8 share a scale
_FP8_ERROR = 1 / 15  # of their largest value; E4M3 rounds by up to 1/16
_PROBE_TOKENS = 16


def _rows_in_use(batch: Any) -> tuple[Any, Any]:
    """A mask of them, and their first columns."""
    rows, scales = batch.hidden_states[..., :_COLUMNS], batch.hidden_states_scale
    if scales is not None and (rows.dtype, scales.dtype) != (torch.float8_e4m3fn, torch.float32):
        raise UnsupportedError(f"moiety does not read DeepEP's rows of {rows.dtype} with scales of {scales.dtype}")
    counts = batch.masked_m[:, None] if rows.ndim == 3 else len(rows)
    used = torch.arange(rows.shape[-2], device=rows.device) < counts
    return used, (rows.float() if scales is None else rows.float() * scales[..., :1])[used].cpu()


def check_rows(mode: Any, x: Any, batch: Any) -> None:
    """`batch` is what this rank received when it sent `x`. If any rank has a wrong row, all of them raise."""
    group = get_parallel().tp_group
    sent = group.all_gather_object(x[:, :_COLUMNS].float().cpu())
    stride = max(map(len, sent)) + 1  # so that the table's last entry names no token
    tokens = torch.cat([*sent, torch.zeros(1, sent[0].shape[1])])
    table = torch.full((len(sent), stride), -1, dtype=torch.int32)
    for rank, indices in enumerate(torch.arange(len(tokens) - 1).split([len(each) for each in sent])):
        table[rank, : len(indices)] = indices

    used, rows = _rows_in_use(batch)
    sources = look_up(mode, table.flatten().to(x.device), stride, unused=-1)
    wrong = len(rows)
    if sources.shape == used.shape:
        sources = sources[used].cpu()
        named = tokens[sources]
        bound = 0 if batch.hidden_states_scale is None else _FP8_ERROR * named.abs().amax(1, keepdim=True) + 1e-6
        # Padding may hold values that are not finite.
        alike = ((rows - named).abs() <= bound).all(1) | ~named.isfinite().all(1)
        wrong = int((~alike | (sources < 0)).sum())
    if wrong := sum(group.all_gather_object(wrong)):
        raise UnsupportedError(
            f"{wrong} rows of a {mode.dispatch_mode.value} dispatch did not come from the tokens that DeepEP's handle "
            "names. This DeepEP's handles have another layout than moiety reads, so rows would get the wrong adapters"
        )


def check_probe(dispatcher: Any, like: Any) -> None:
    """Sends rows that all differ, since SGLang's first batch may be empty, or a warm-up whose tokens are all alike."""
    mode = dispatcher._get_impl()
    rank = mode.group.rank()
    generator = torch.Generator().manual_seed(rank)  # leaves the sampler's seed alone
    tokens = min(_PROBE_TOKENS + rank, mode.num_max_dispatch_tokens_per_rank)
    x = torch.randn(tokens, like.shape[1], generator=generator, device="cpu").to(like)
    weights, ids = torch.rand(tokens, mode.num_experts, generator=generator, device="cpu").topk(mode.router_topk)
    dispatcher.dispatch_a(x, StandardTopKOutput(weights.to(x.device), ids.to(x.device), None))
    batch = dispatcher.dispatch_b()
    check_rows(mode, x, batch)
    dispatcher.combine((x.new_zeros(batch.hidden_states.shape), batch.topk_ids, batch.topk_weights))
