"""Finds the token that each received row came from, in the handle that DeepEP keeps from a dispatch to its combine."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPConfig

from .._errors import UnsupportedError

# A handle is a plain tuple, and only its length tells which kind of dispatch made it.
_LOW_LATENCY, _WITHIN_A_NODE, _ACROSS_NODES = 5, 6, 10
_WORDS_PER_MESSAGE = 64  # as long as a row of 128 values in bf16, a size that every kernel of DeepEP takes


@triton.jit(do_not_specialize=["last", "stride"])  # type: ignore[untyped-decorator]
def _look_up_range(out, tokens, ranges, table, last, stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program for each local expert and source rank, whose rows are adjacent in that expert's slab."""
    expert, source = tl.program_id(0), tl.program_id(1)
    packed = tl.load(ranges + expert * tl.num_programs(1) + source)
    first, count = packed >> 32, packed.to(tl.int32)
    rows = first + tl.arange(0, BLOCK)
    # The bounds keep a handle of another layout from faulting before the first call's check has refused it.
    used = (rows < first + count) & (rows >= 0) & (rows < ROWS)
    place = source * stride + tl.load(tokens + expert * ROWS + rows, mask=used, other=0)
    value = tl.load(table + tl.minimum(tl.maximum(place, 0), last), mask=used)
    tl.store(out + expert * ROWS + rows, value, mask=used)


def _in_slabs(handle: Any, table: Any, stride: int, unused: int | None) -> Any:
    tokens, ranges, capacity = handle[:3]
    out = table.new_empty(tokens.shape) if unused is None else table.new_full(tokens.shape, unused)
    block = triton.next_power_of_2(capacity)
    _look_up_range[tuple(ranges.shape)](out, tokens, ranges, table, len(table) - 1, stride, tokens.shape[1], block)
    return out


def _places_within_a_node(handle: Any, rank: int, stride: int) -> Any:
    """Rows lie in the order of their sources. Entry [s, r] of the matrix counts those that r got from ranks 0 to s."""
    ends, tokens = handle[0][:, rank].contiguous(), handle[3]
    rows = torch.arange(len(tokens), dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, rows, right=True) * stride + tokens


def _places_across_nodes(mode: Any, stride: int) -> Any:
    """This handle does not name a row's token. A second dispatch with it takes each token's place to the same rows."""
    is_token_in_rank = mode.handle[0]
    places = torch.arange(len(is_token_in_rank), dtype=torch.int32, device=is_token_in_rank.device)
    messages = (places + mode.group.rank() * stride)[:, None].repeat(1, _WORDS_PER_MESSAGE)
    config = DeepEPConfig.get_instance().normal_dispatch_config
    received, *_ = mode._get_buffer().dispatch(messages.view(torch.bfloat16), handle=mode.handle, config=config)
    return received.view(torch.int32)[:, 0]


def look_up(mode: Any, table: Any, stride: int, unused: int | None = None) -> Any:
    """For each row, `table[rank * stride + token]` of the rank and token that sent it, or the last entry if past that.

    `mode` is the normal or the low-latency half of SGLang's dispatcher. A slab's unused rows get `unused`, if given.
    """
    kind = len(mode.handle) if isinstance(mode.handle, tuple) else None
    if mode.dispatch_mode.is_low_latency():
        if kind == _LOW_LATENCY:
            return _in_slabs(mode.handle, table, stride, unused)
    elif kind == _WITHIN_A_NODE:
        return table[_places_within_a_node(mode.handle, mode.group.rank(), stride).clamp(0, len(table) - 1)]
    elif kind == _ACROSS_NODES:
        return table[_places_across_nodes(mode, stride).clamp(0, len(table) - 1)]
    raise UnsupportedError(
        f"moiety does not know this DeepEP's handle of a {mode.dispatch_mode.value} dispatch, so it cannot find the "
        "rows' adapters"
    )
