"""DeepGEMM's grouped products, as vLLM's wheel has them, in bf16 and in FP8."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import glue
import torch
from block_fp8 import FP8, FP8_TOLERANCE, blocks_in, to_block_fp8
from peer_imports import import_alone
from precompile import Compiler
from torch import Tensor
from workload import DTYPE, SHAPES, Batch, Case, Contender, Forward, Model


@dataclass(frozen=True)
class Operand:
    values: Tensor
    scales: Tensor | None = None  # in FP8


def _rows(count: int, columns: int, fp8: bool, device: torch.device) -> Operand:
    values = torch.zeros(count, columns, dtype=FP8 if fp8 else DTYPE, device=device)
    return Operand(values, torch.ones(blocks_in(columns), count, device=device).T if fp8 else None)


def _multiply(rows: Operand, weights: Operand, experts_of_rows: Tensor) -> Tensor:
    library = import_alone("vllm.third_party.deep_gemm", "deep_gemm")
    out = torch.empty(len(rows.values), weights.values.shape[1], dtype=DTYPE, device=rows.values.device)
    if Compiler.rehearsing:
        return out
    if rows.scales is None:
        library.m_grouped_bf16_gemm_nt_contiguous(rows.values, weights.values, out, experts_of_rows)
    else:
        library.m_grouped_fp8_gemm_nt_contiguous(
            (rows.values, rows.scales), (weights.values, weights.scales), out, experts_of_rows
        )
    return out


def _padded_rows(batch: Batch) -> int:
    """Exact, which favours the peer: a server would wait for the GPU to learn it, or pad for the worst case."""
    counts = torch.bincount(batch.expert_ids.flatten().cpu())
    return int((counts + -counts % glue.PADDED_ROWS).sum())


def compile_products(name: str, fp8: bool, row_counts: list[int]) -> None:
    """DeepGEMM compiles a kernel only by running it."""
    shape, device = SHAPES[name], torch.device("cuda")
    for outputs, inputs in ((2 * shape.width, shape.hidden), (shape.hidden, shape.width)):
        weights = Operand(
            torch.empty(shape.experts, outputs, inputs, dtype=FP8 if fp8 else DTYPE, device=device),
            torch.ones(shape.experts, blocks_in(outputs), blocks_in(inputs), device=device) if fp8 else None,
        )
        for count in row_counts:
            _multiply(_rows(count, inputs, fp8, device), weights, torch.zeros(count, dtype=torch.int32, device=device))
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def start_compiling(compiler: Compiler, cases: list[Case]) -> None:
    for model in dict.fromkeys(case.model for case in cases):
        counts = sorted({_padded_rows(batch) for case in cases if case.model is model for batch in case.batches})
        for fp8 in (False, True):
            compiler.start(compile_products, model.shape.name, fp8, counts)


@lru_cache(maxsize=1)
def _weights(model: Model, fp8: bool) -> list[Operand]:
    return [Operand(*to_block_fp8(each)) if fp8 else Operand(each) for each in (model.gate_up, model.down)]


def _make(case: Case, fp8: bool) -> Forward:
    shape, device = case.model.shape, case.model.device
    gate_up, down = _weights(case.model, fp8)
    buffers = {
        batch: [_rows(_padded_rows(batch), columns, fp8, device) for columns in (shape.hidden, shape.width)]
        for batch in case.batches
    }

    def forward(batch: Batch) -> Tensor:
        inputs, hidden = buffers[batch]
        rows = glue.sort(batch.expert_ids, shape.experts)
        shifts, experts_of_rows = glue.pad(rows, len(inputs.values))
        places = glue.scatter(batch.x, batch.expert_ids, rows, shifts, inputs.values, inputs.scales)
        glue.swiglu(_multiply(inputs, gate_up, experts_of_rows), hidden.values, hidden.scales)
        return glue.combine(_multiply(hidden, down, experts_of_rows), places, batch.weights)

    return forward


def contender(case: Case, fp8: bool) -> Contender:
    tolerance = FP8_TOLERANCE if fp8 else Contender.tolerance
    return Contender("deepgemm", partial(_make, case, fp8), tolerance=tolerance)
