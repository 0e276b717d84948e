"""Training: the time of a forward and its backward, and the memory that is held between them."""

from __future__ import annotations

import sonic_kernels
import torch
import training_contenders
import transformers_peer
from comparison import COMPILING_SHARE, Comparison
from report import MIXED, OURS, Row
from timing import interleaved_medians
from training_steps import CheckedStep, output_gradient
from workload import ADAPTERS, Case

ROUNDS = 7


class TrainingComparison(Comparison):
    SHAPES = ("qwen3", "gpt-oss")
    TOKENS = (4096, 16384)
    QUICK_TOKENS = (4096,)
    PACKAGES = ("torch", "triton", "transformers", "peft", "axolotl", "sonic-moe", "quack-kernels")

    def prepare(self) -> None:
        if "sonic" not in self.options.skip:
            sonic_kernels.start_compiling(self.compiler, sonic_kernels.TRAINING)
        with self.compiler.rehearsal():
            for case in self.cases:
                for peer in self.wanted(each for each in training_contenders.peers(case) if each.name != "peft"):
                    with self.surviving(f"rehearsing {peer.name} on {case}", name=peer.name):
                        step = peer.make()
                        step.finish(step.begin(), output_gradient(case.batches[0]))
        torch.cuda.empty_cache()
        with self.compiler.compiling(self.deadline(COMPILING_SHARE)) as kernels:
            self.progress(f"compiling {kernels} kernels of Triton's")
            if "peft" not in self.options.skip:
                with self.surviving("loading transformers and PEFT"):
                    transformers_peer.import_libraries()

    def measure(self, case: Case) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True  # for the expected results
        floor = 2 * case.floor_us(self.report.rates, False) if self.report.rates else None
        row = Row(case.model.shape.name, case.tokens, 1, floor)
        contenders = training_contenders.ours(case, self.options.backend) + training_contenders.peers(case)
        steps = self.finalists(case, self.wanted(contenders), row.errors, CheckedStep)
        for step, median in zip(steps, interleaved_medians(steps, ROUNDS), strict=True):
            name = step.contender.name
            row.time_us[name], row.held_mib[name], row.settings[name] = median, step.held_mib, step.contender.settings
        self.add(row.with_ours(OURS, adapters=1))
        self.add(row.with_ours(MIXED, adapters=ADAPTERS))
