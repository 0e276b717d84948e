"""Checks and times SGLang's Marlin layer, which has no adapters, beside moiety with and without them, in int4."""

from __future__ import annotations

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path

import moiety_contender
import sglang_loader
import torch
from int4 import Int4
from precompile import Compiler
from saving import save_report
from timing import CheckedGraph, interleaved_medians
from torch import Tensor
from workload import ADAPTERS, SHAPES, TOKEN_COUNTS, Batch, Case, Contender, Model

GROUP = 128
ROUNDS = 7
COMPILE_SECONDS = 600


def _repacked(weight: Int4) -> tuple[Tensor, Tensor]:
    """By SGLang's own functions, from GPTQ's layout: eight inputs in a word, and the outputs on the last axis."""
    repack = import_module("sglang.srt.hardware_backend.gpu.quantization.gptq_kernels").gptq_marlin_moe_repack
    permute = import_module("sglang.srt.layers.quantization.marlin_utils").marlin_moe_permute_scales
    words = weight.codes.view(torch.int32).mT.contiguous()
    experts, inputs, outputs = len(words), 8 * words.shape[1], words.shape[2]
    no_order = words.new_empty((experts, 0))
    return repack(words, no_order, inputs, outputs, 4), permute(weight.scales.mT.contiguous(), inputs, outputs, GROUP)


def marlin(gate_up: Int4, down: Int4) -> Contender:
    """Called as SGLang's method for compressed-tensors calls it."""
    layer = import_module("sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe").fused_marlin_moe
    utilities = import_module("sglang.srt.layers.quantization.marlin_utils")
    workspace = utilities.marlin_make_workspace(down.codes.device, 4)
    (w1, w1_scales), (w2, w2_scales) = _repacked(gate_up), _repacked(down)

    def forward(batch: Batch) -> Tensor:
        routing = (batch.weights, batch.weights, batch.expert_ids)  # of the first, the logits, it reads only the length
        output: Tensor = layer(batch.x, w1, w2, w1_scales, w2_scales, *routing, workspace=workspace, num_bits=4)
        return output

    return Contender("marlin", lambda: forward)


def measure(shape: str, token_counts: list[int], compiler: Compiler) -> list[dict[str, object]]:
    model = Model(SHAPES[shape], torch.device("cuda"))
    gate_up, down = Int4(model.gate_up, GROUP), Int4(model.down, GROUP)
    model.gate_up, model.down = gate_up, down  # type: ignore[assignment]
    peer, cases = marlin(gate_up, down), [Case(model, tokens) for tokens in token_counts]
    with compiler.rehearsal():
        for case in cases:
            peer.make()(case.batches[0])
    with compiler.compiling(time.monotonic() + COMPILE_SECONDS):
        pass
    rows: list[dict[str, object]] = []
    for case in cases:
        graphs = [CheckedGraph(case, contender) for contender in (peer, *moiety_contender.contenders(case))]
        theirs, plain, adapted = interleaved_medians(graphs, ROUNDS)
        print(f"{case}: marlin={theirs:.1f} moiety={plain:.1f}, with adapters {adapted:.1f}", flush=True)
        name = {"shape": shape, "weights": "int4", "tokens": case.tokens}
        for adapters, ours in ((0, plain), (ADAPTERS, adapted)):
            rows.append(name | {"adapters": adapters, "time_us": {"moiety": ours, "marlin": theirs}})
    moiety_contender.forget_layers()
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = [name for name, shape in SHAPES.items() if shape.hidden % GROUP == shape.width % GROUP == 0]
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKEN_COUNTS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    compiler = Compiler()
    sglang_loader.install(compiler, server_code=True)
    print(f"{torch.cuda.get_device_name()}, times in µs")
    rows = []
    for shape in options.shapes:
        rows += measure(shape, options.tokens, compiler)
        save_report(options.json, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
