"""The steps around the products, for peers that have only those. The sort is SonicMoE's, and the rest is ours."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from peer_imports import import_alone
from torch import Tensor
from workload import Model

PADDED_ROWS = 128  # DeepGEMM wants each expert's rows to start at a multiple of it


class Sorted(NamedTuple):
    """A batch's pairs of token and expert, as rows in the order of their experts."""

    counts: Tensor  # [E]
    offsets: Tensor  # [E + 1]
    token_of_row: Tensor
    pair_of_row: Tensor
    row_of_pair: Tensor


def sort(expert_ids: Tensor, experts: int) -> Sorted:
    sizes = (experts, experts + 1, *[expert_ids.numel()] * 3)
    rows = Sorted(*(torch.empty(size, dtype=torch.int32, device=expert_ids.device) for size in sizes))
    import_alone("sonicmoe.functional.triton_kernels").TC_topk_router_metadata_triton(expert_ids, experts, *rows)
    return rows


def interleaved(gate_up: Tensor) -> Tensor:
    """[E, 2I, ...] with the rows of gate and up in turn."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


@lru_cache(maxsize=1)
def interleaved_gate_up(model: Model) -> Tensor:
    return interleaved(model.gate_up)


@triton.jit
def _pad(
    counts: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    experts_of_rows: tl.tensor,
    E: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    experts = tl.arange(0, E)
    start = tl.sum(tl.where(experts < expert, (tl.load(counts + experts) + ROWS - 1) // ROWS * ROWS, 0))
    count = tl.load(counts + expert)
    tl.store(shifts + expert, start - tl.load(offsets + expert))
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)
        tl.store(experts_of_rows + start + rows, tl.where(rows < count, expert, -1))


def pad(rows: Sorted, padded_rows: int) -> tuple[Tensor, Tensor]:
    """How far padding moves each expert's rows, and each padded row's expert, or -1."""
    shifts = torch.empty_like(rows.counts)
    experts_of_rows = torch.empty(padded_rows, dtype=torch.int32, device=shifts.device)
    _pad[(len(shifts),)](rows.counts, rows.offsets, shifts, experts_of_rows, len(shifts), PADDED_ROWS)
    return shifts, experts_of_rows


@triton.jit
def _scatter(
    x: tl.tensor,
    expert_ids: tl.tensor,
    row_of_pair: tl.tensor,
    shifts: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * 8 + tl.arange(0, 8)
    columns = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + token * H + columns, columns < H, 0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values.to(tl.float32)), 1), 1e-4) / 448
        values = (values.to(tl.float32) * (1 / scale)[:, None]).to(out.dtype.element_ty)
    for choice in tl.static_range(K):
        pair = token * K + choice
        row = tl.load(row_of_pair + pair) + tl.load(shifts + tl.load(expert_ids + pair))
        if tl.program_id(1) == 0:
            tl.store(places + pair, row)
        tl.store(out + row.to(tl.int64) * H + columns, values, columns < H)
        if scales is not None:
            tl.store(scales + groups * rows + row, scale, groups * 128 < H)


def scatter(x: Tensor, expert_ids: Tensor, rows: Sorted, shifts: Tensor, out: Tensor, scales: Tensor | None) -> Tensor:
    """Copies each token to its padded rows, in FP8 if there are `scales`. Returns each pair's row."""
    tokens, hidden = x.shape
    places = torch.empty_like(rows.row_of_pair)
    _scatter[(tokens, triton.cdiv(hidden, 1024))](
        x, expert_ids, rows.row_of_pair, shifts, places, out, scales, len(out), hidden, expert_ids.shape[1]
    )
    return places


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor, total_rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    rows = (tl.program_id(0) // tl.cdiv(WIDTH, 128) * 16 + tl.arange(0, 16)).to(tl.int64)
    group = tl.program_id(0) % tl.cdiv(WIDTH, 128)
    columns = group * 128 + tl.arange(0, 128)[None, :]
    gates = gate_up + rows[:, None] * 2 * WIDTH + columns
    gate = tl.load(gates, columns < WIDTH, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * tl.load(gates + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-4) / 448
        values = values * (1 / scale)[:, None]
        tl.store(scales + group * total_rows + rows, scale)
    tl.store(out + rows[:, None] * WIDTH + columns, values.to(out.dtype.element_ty), columns < WIDTH)


def swiglu(gate_up: Tensor, out: Tensor, scales: Tensor | None) -> None:
    """Of padded rows."""
    rows, width = out.shape
    _swiglu[(rows // 16 * triton.cdiv(width, 128),)](gate_up, out, scales, rows, width)


@triton.jit
def _combine(
    y: tl.tensor, row_of_pair: tl.tensor, weights: tl.tensor, out: tl.tensor, H: tl.constexpr, K: tl.constexpr
) -> None:
    token = (tl.program_id(0) // tl.cdiv(H, 1024)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(H, 1024) * 1024 + tl.arange(0, 1024)
    sums = tl.zeros([1024], tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(row_of_pair + token * K + choice).to(tl.int64)
        sums += tl.load(y + row * H + columns, columns < H, 0.0).to(tl.float32) * tl.load(weights + token * K + choice)
    tl.store(out + token * H + columns, sums, columns < H)


def combine(y: Tensor, row_of_pair: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), hidden = weights.shape, y.shape[1]
    out = y.new_empty(tokens, hidden)
    _combine[(tokens * triton.cdiv(hidden, 1024),)](y, row_of_pair, weights, out, hidden, top_k)
    return out
