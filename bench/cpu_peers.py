"""Times moiety, transformers, PEFT and llama.cpp's ggml on the CPU, in one process and on the same inputs.

docs/cpu.md says what it needs and how each peer is run.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import moiety_contender
import torch
import transformers_peer
from ggml_peer import Ggml
from int4 import Int4
from saving import save_report
from timing import check, interleaved_medians
from torch import Tensor
from workload import SHAPES, Case, Contender, Forward, Model

GROUP_SIZES = {"bf16": None, "int4": 128, "int4-g32": 32}
ADAPTED = "moiety, 8 adapters"
SLOW_US = 200_000  # a contender that takes longer is timed once


@cache
def filler() -> Tensor:
    """Reading it empties even a server's caches, as a model's other layers would."""
    return torch.ones(160 << 20)


class CheckedCalls:
    """A contender's calls for a case's batches, known to give the right output."""

    def __init__(self, case: Case, contender: Contender) -> None:
        self._forward = contender.make()
        self._batches = case.batches[: contender.most_batches]
        self._last_us = 0.0
        outputs = [self._forward(batch) for batch in self._batches]
        if outputs[0].ndim == 3:
            outputs = [(y * batch.weights[..., None]).sum(1) for y, batch in zip(outputs, self._batches, strict=True)]
        check(case, contender, outputs)

    def time_us(self) -> float:
        """For one batch."""
        if self._last_us < SLOW_US:
            filler().sum()
            start = time.perf_counter()
            for batch in self._batches:
                self._forward(batch)
            self._last_us = (time.perf_counter() - start) * 1e6 / len(self._batches)
        return self._last_us


def in_format(plain: Model, weights: str) -> Model:
    model = copy.copy(plain)
    if group_size := GROUP_SIZES[weights]:
        model.gate_up, model.down = Int4(plain.gate_up, group_size), Int4(plain.down, group_size)
    return model


def ours(case: Case) -> list[Contender]:
    without, adapted = moiety_contender.contenders(case)
    return [without, replace(adapted, name=ADAPTED)]


def ours_with(case: Case, isa: str) -> Contender:
    """With no adapter, in a layer that may use no wider an instruction set."""

    def make() -> Forward:
        moiety_contender.forget_layers()
        with mock.patch.dict(os.environ, MOIETY_CPU_ISA=isa):
            forward: Forward = ours(case)[0].make()
        moiety_contender.forget_layers()
        return forward

    return Contender(f"moiety {isa}", make)


def measure(case: Case, contenders: list[Contender], rounds: int) -> dict[str, float]:
    """The time of each name's fastest settings, in µs."""
    batches = max(8 // case.tokens, 1)  # as in `moiety bench`
    contenders = [replace(each, most_batches=min(batches, each.most_batches or batches)) for each in contenders]
    times: dict[str, float] = {}
    medians = interleaved_medians([CheckedCalls(case, each) for each in contenders], rounds)
    for contender, median in zip(contenders, medians, strict=True):
        times[contender.name] = min(median, times.get(contender.name, median))
    return times


def row(name: str, times: list[float]) -> dict[str, object]:
    """Prints it too."""
    print(f"{name:24}" + "".join(f"{each:11.0f}" for each in [*times, statistics.geometric_mean(times)]), flush=True)
    return {"contender": name, "time_us": times}


def compare(cases: list[Case], isas: list[str], peers: list[Contender], rounds: int) -> list[dict[str, object]]:
    results = [measure(case, [*ours(case), *(ours_with(case, isa) for isa in isas), *peers], rounds) for case in cases]
    return [row(name, [times[name] for times in results]) for name in results[0]]


def scale(cases: list[Case], threads: int, rounds: int) -> dict[str, object]:
    """A new layer takes as many threads as torch has."""
    all_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    moiety_contender.forget_layers()
    times = [measure(case, ours(case)[1:], rounds).popitem()[1] for case in cases]
    torch.set_num_threads(all_threads)
    moiety_contender.forget_layers()
    return row(f"8 adapters, threads={threads}", times) | {"contender": ADAPTED, "threads": threads}


def list_of(kind: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: [kind(each) for each in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    parser.add_argument("--tokens", type=list_of(int), default=[1, 16, 256])
    parser.add_argument("--weights", choices=GROUP_SIZES, nargs="+", default=list(GROUP_SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ggml", type=Path, nargs="+", default=[], help="folders that hold libggml-cpu.so")
    parser.add_argument("--isa", type=list_of(str), default=[], help="narrower instruction sets for moiety")
    parser.add_argument("--scaling", type=list_of(int), default=[], help="other thread counts for moiety")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    options = parser.parse_args()

    libraries = [Ggml(folder) for folder in options.ggml]
    plain = Model(SHAPES[options.shape], torch.device("cpu"))
    print(f"{options.shape}, {torch.get_num_threads()} threads; times in µs")
    rows = []
    for weights in options.weights:
        model = in_format(plain, weights)
        peers = [contender for library in libraries for contender in library.contenders(model)]
        if weights == "bf16" and not options.no_transformers:
            peers += transformers_peer.contenders(model)
        cases = [Case(model, tokens) for tokens in options.tokens]
        print(f"\n{weights:24}" + "".join(f"{f'T={tokens}':>11}" for tokens in options.tokens) + "  geo. mean")
        measured = compare(cases, options.isa, peers, options.rounds)
        measured += [scale(cases, threads, options.rounds) for threads in options.scaling]
        rows += [{"weights": weights, "threads": torch.get_num_threads()} | each for each in measured]
    builds = [f"{library.version().decode()} with {library.isa}" for library in libraries]
    settings = {"shape": options.shape, "tokens": options.tokens, "threads": torch.get_num_threads(), "ggml": builds}
    save_report(options.json, rows, **settings)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
