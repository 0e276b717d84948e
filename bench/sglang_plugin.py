"""Times one of SGLang's MoE layers with the plug-in and without it. docs/sglang.md says what it needs."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
import traceback
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import sglang_loader
import torch
from precompile import Compiler
from saving import save_report
from timing import CheckedGraph, interleaved_medians
from torch import Tensor
from workload import ADAPTERS, DTYPE, RANK, SHAPES, TOKEN_COUNTS, Batch, Case, Contender, Forward, Model, Shape

ROUNDS = 7
COMPILE_SECONDS = 120
TOLERANCES = {"plain": 0.03, "fp8": 0.1}  # both sides round the activations for FP8


class Served:
    """The suite's model in SGLang's classes, with its adapters in SGLang's pool."""

    def __init__(self, shape: Shape, format: str, token_counts: list[int]) -> None:
        self.format = format
        self.sglang = import_module("sglang_model").OneLayer(shape, format, DTYPE, "cuda", inplace=False)
        self.model = Model(shape, torch.device("cuda"))
        self.model.gate_up, self.model.down = self.sglang.gate_up, self.sglang.down
        self.sglang.enable_lora(ADAPTERS, RANK)
        factors = self.model.factors
        for slot in range(ADAPTERS):
            gate, up = zip(
                factors.gate_up_a[slot].chunk(2, dim=1), factors.gate_up_b[slot].chunk(2, dim=1), strict=True
            )
            down = (factors.down_a[slot], factors.down_b[slot])
            self.sglang.load_adapter(str(slot), {"gate": gate, "up": up, "down": down})
        self.sglang.adapters.fetch_new_loras({str(slot) for slot in range(ADAPTERS)})  # so that no batch evicts one
        self.sglang.adapters.init_cuda_graph_moe_buffers(max(token_counts), ADAPTERS, DTYPE, self.sglang.experts)
        self.sglang.finish_loading()
        self.cases = [Case(self.model, tokens) for tokens in token_counts]
        self.scheduled = {batch: self._schedule(batch) for case in self.cases for batch in case.batches}

    def _schedule(self, batch: Batch) -> Any:
        self.sglang.schedule([str(slot) for slot in batch.req_to_lora.tolist()], batch.seg_indptr.diff().tolist())
        return self.sglang.adapters.lora_backend.batch_info

    def _forward(self, column: str, with_adapters: bool) -> Forward:
        def forward(batch: Batch) -> Tensor:
            self.sglang.adapters.lora_backend.batch_info = self.scheduled[batch] if with_adapters else None
            self.sglang.experts.lora_use_virtual_experts = column == "virtual"
            with contextlib.nullcontext() if column == "moiety" else import_module("sglang_model").without_plugin():
                output: Tensor = self.sglang(batch.x, batch.expert_ids, batch.weights)
            return output

        return forward

    def contenders(self, with_adapters: bool) -> list[Contender]:
        factors = self.model.factors if with_adapters else None
        return [
            Contender(column, partial(self._forward, column, with_adapters), factors, tolerance=TOLERANCES[self.format])
            for column in (("moiety", "sglang", "virtual") if with_adapters else ("moiety", "sglang"))
        ]


def rows(layers: list[Served]) -> Iterator[tuple[dict[str, object], Case, list[Contender]]]:
    for layer in layers:
        for adapters in (ADAPTERS, 0):
            for case in layer.cases:
                name = {"weights": layer.format, "tokens": case.tokens, "adapters": adapters}
                yield name, case, layer.contenders(adapters > 0)


def compare(layers: list[Served], compiler: Compiler, path: Path | None) -> bool:
    """Prints each row, and returns whether every contender was right."""
    failures: set[str] = set()

    @contextlib.contextmanager
    def surviving(step: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"{step}: {error!r:.200}", file=sys.stderr)
            if repr(error) not in failures:
                traceback.print_exc(limit=-3)
            failures.add(repr(error))

    with compiler.rehearsal():
        for name, case, contenders in rows(layers):
            for contender in contenders:
                with surviving(f"rehearsing {contender.name} on {name}"):
                    contender.make()(case.batches[0])
    with compiler.compiling(time.monotonic() + COMPILE_SECONDS) as kernels:
        print(f"compiling {kernels} kernels", file=sys.stderr)
    results = []
    for name, case, contenders in rows(layers):
        graphs = []
        for contender in contenders:
            with surviving(f"{contender.name} on {name}"):
                graphs.append(CheckedGraph(case, contender))
        medians = zip(graphs, interleaved_medians(graphs, ROUNDS), strict=True)
        times = {graph.contender.name: us for graph, us in medians}
        print(
            *(f"{key}={value}" for key, value in name.items()),
            *(f"{key}={us:.1f}" for key, us in times.items()),
            flush=True,
        )
        results.append(name | {"time_us": times})
    if not failures:
        save_report(path, results, shape=layers[0].model.shape.name)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    parser.add_argument("--weights", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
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
    import_module("sglang_model").start("cuda")
    print(f"{torch.cuda.get_device_name()}, times in µs")
    layers = [Served(SHAPES[options.shape], format, options.tokens) for format in options.weights]
    with import_module("sglang.srt.model_executor.runner_utils.capture_mode").model_capture_mode():
        return 0 if compare(layers, compiler, options.json) else 1


if __name__ == "__main__":
    sys.exit(main())
