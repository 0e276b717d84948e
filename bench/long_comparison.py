"""Long batches: moiety without adapters and with, beside the fastest known kernels with none."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import deepgemm_peer
import moiety_contender
import ogs_peer
import sonic_kernels
import sonic_peer
import torch
from comparison import COMPILING_SHARE, Comparison
from report import MIXED, OURS, Row
from timing import LONG_REST, CheckedGraph, interleaved_medians
from workload import ADAPTERS, Case, Contender

ROUNDS = 9


class LongComparison(Comparison):
    TOKENS = (4096, 16384)
    QUICK_TOKENS = (4096,)
    PACKAGES = ("torch", "triton", "sonic-moe", "quack-kernels", "vllm")

    def peers(self, case: Case, fp8: bool) -> list[Contender]:
        others = [] if fp8 else [sonic_peer.contender(case), *ogs_peer.contenders(case)]
        return self.wanted([*others, deepgemm_peer.contender(case, fp8)])

    def prepare(self) -> None:
        if "deepgemm" not in self.options.skip:
            deepgemm_peer.start_compiling(self.compiler, self.cases)
        if "sonic" not in self.options.skip:
            sonic_kernels.start_compiling(self.compiler, sonic_kernels.FORWARD)
        with self.compiler.rehearsal():
            for case in self.cases:
                for peer in self.peers(case, False) + self.peers(case, True):
                    with self.surviving(f"rehearsing {peer.name} on {case}", name=peer.name):
                        peer.make()(case.batches[0])
                torch.cuda.empty_cache()
        with self.compiler.compiling(self.deadline(COMPILING_SHARE)) as kernels:
            self.progress(f"compiling {kernels} kernels of Triton's")

    def measure(self, case: Case) -> None:
        if case.tokens == self.options.tokens[0]:
            moiety_contender.forget_layers()  # those of the last model
        for fp8 in (False, True):
            plain, mixed = (moiety_contender.in_fp8 if fp8 else moiety_contender.contenders)(case, self.options.backend)
            row = Row(case.model.shape.name, case.tokens, 0, None, weights="fp8" if fp8 else "bf16")
            self.fill(row, case, [*self.wanted([plain, replace(mixed, name=MIXED)]), *self.peers(case, fp8)])
            torch.cuda.empty_cache()
            for ours, adapters in ((OURS, 0), (MIXED, ADAPTERS)):
                floor = case.floor_us(self.report.rates, adapters > 0) if self.report.rates and not fp8 else None
                self.add(row.with_ours(ours, adapters=adapters, floor_us=floor))

    def fill(self, row: Row, case: Case, contenders: list[Contender]) -> None:
        # Longer bursts would meet the power limit.
        brief = [replace(each, most_batches=2 if case.tokens <= 4096 else 1) for each in contenders]
        finalists = self.finalists(case, brief, row.errors, partial(CheckedGraph, rest=LONG_REST))
        for graph, median in zip(finalists, interleaved_medians(finalists, ROUNDS), strict=True):
            row.time_us[graph.contender.name] = median
            row.settings[graph.contender.name] = graph.contender.settings
