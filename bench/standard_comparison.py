"""The standard suite, beside SGLang, transformers and PEFT."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

import moiety_contender
import sglang_loader
import sglang_peer
import torch
import transformers_peer
from comparison import Comparison, fastest
from report import Row
from timing import CheckedGraph, interleaved_medians
from workload import ADAPTERS, TOKEN_COUNTS, Case, Contender

ROUNDS = 7


class StandardComparison(Comparison):
    TOKENS = TOKEN_COUNTS
    QUICK_TOKENS = (1, 256)
    PACKAGES = ("torch", "triton", "sglang", "transformers", "peft")

    def __init__(self, options: argparse.Namespace, device: torch.device, started: float) -> None:
        super().__init__(options, device, started)
        self.has_sglang = False
        self.tiles: dict[Case, sglang_peer.Tiles] = {}

    def prepare(self) -> None:
        with self.surviving("loading SGLang"):
            sglang_loader.install(self.compiler)
            self.has_sglang = True
        self.rehearse((case, each) for case in self.cases for each in self.sweep(case) + self.sglang(case))
        with self.compiler.compiling(self.deadline(0.6)) as kernels:
            self.progress(f"compiling {kernels} kernels")
            self.measure_rates()
            if not {"transformers", "peft"} <= set(self.options.skip):
                with self.surviving("loading transformers and PEFT"):
                    transformers_peer.import_libraries()
        for case in self.in_time("tuned", 0.7):
            self.tune(case)
        self.rehearse((case, each) for case in self.cases for each in self.sglang(case))
        with self.compiler.compiling(self.deadline(0.85)) as kernels:
            self.progress(f"compiling {kernels} kernels")

    def sweep(self, case: Case) -> list[Contender]:
        tiles = sglang_peer.base_tiles(case, self.tiles.get(case)) if self.has_sglang else []
        return self.wanted(sglang_peer.without_adapters(case, each) for each in tiles)

    def sglang(self, case: Case) -> list[Contender]:
        shipped = sglang_peer.as_shipped(case) if self.has_sglang else []
        return self.wanted(shipped + (sglang_peer.tuned(case, self.tiles[case]) if case in self.tiles else []))

    def rehearse(self, calls: Iterable[tuple[Case, Contender]]) -> None:
        with self.compiler.rehearsal():
            for case, contender in calls:
                with self.surviving(f"rehearsing {contender.name} on {case}", name=contender.name):
                    contender.make()(case.batches[0])

    def tune(self, case: Case) -> None:
        for _ in ("both projections", "the down projection"):
            by_settings = {str(tiles): tiles for tiles in sglang_peer.base_tiles(case, self.tiles.get(case))}
            if graphs := self.checked(case, self.sweep(case), {}, CheckedGraph):
                self.tiles[case] = by_settings[fastest(graphs).contender.settings]
        del graphs
        torch.cuda.empty_cache()
        self.progress(f"{case}: SGLang's best tiles are {self.tiles.get(case)}")

    def measure(self, case: Case) -> None:
        ours = moiety_contender.contenders(case, self.options.backend)
        contenders = self.wanted(ours + self.sglang(case) + transformers_peer.contenders(case.model))
        for adapters in (0, ADAPTERS):
            floor = case.floor_us(self.report.rates, adapters > 0) if self.report.rates else None
            row = Row(case.model.shape.name, case.tokens, adapters, floor)
            self.fill(row, case, [each for each in contenders if (each.factors is not None) == (adapters > 0)])
            torch.cuda.empty_cache()
            self.add(row)

    def fill(self, row: Row, case: Case, contenders: list[Contender]) -> None:
        finalists = self.finalists(case, contenders, row.errors, CheckedGraph)
        for graph, median in zip(finalists, interleaved_medians(finalists, ROUNDS), strict=True):
            row.time_us[graph.contender.name] = median
            row.settings[graph.contender.name] = graph.contender.settings
