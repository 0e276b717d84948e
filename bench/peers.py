"""Times moiety and its peers on the standard suite, in one process and on the same inputs.

docs/performance.md says what it needs and how each peer is run.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

STARTED = time.monotonic()  # the imports below take seconds, which count against the budget

import moiety_contender  # noqa: E402
import sglang_loader  # noqa: E402
import sglang_peer  # noqa: E402
import torch  # noqa: E402
import transformers_peer  # noqa: E402
from precompile import Compiler  # noqa: E402
from report import Report, Row  # noqa: E402
from saving import versions  # noqa: E402
from timing import CheckedGraph, interleaved_medians  # noqa: E402
from workload import ADAPTERS, SHAPES, TOKEN_COUNTS, Case, Contender, Model, Rates  # noqa: E402

TUNING_ROUNDS = 3
ROUNDS = 7


class GpuLost(Exception):
    """A kernel faulted. CUDA then fails every later call of the process."""


def progress(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def measure_rates() -> Rates:
    """The command measures them, so that its floor and this script's are the same."""
    command = "-m moiety bench --device cuda --shape 8x2x256x256 --tokens 1 --json"
    run = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=30, check=False)
    if not run.stdout:
        raise RuntimeError(f"moiety bench failed: {run.stderr.strip()}")
    result = json.loads(run.stdout)
    return Rates(result["read_gb_per_s"], result["matrix_tflop_per_s"])


class Comparison:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options = options
        self.compiler = Compiler()
        self.has_sglang = False
        self.tiles: dict[Case, sglang_peer.Tiles] = {}
        models = [Model(SHAPES[name], device) for name in options.shape]
        self.cases = [Case(model, tokens) for model in models for tokens in options.tokens]
        self.report = Report(torch.cuda.get_device_name(), len(self.cases), versions())
        self.known_errors: set[str] = set()

    def run(self) -> None:
        with self.surviving("loading SGLang"):
            sglang_loader.install(self.compiler)
            self.has_sglang = True
        self.rehearse((case, each) for case in self.cases for each in self.sweep(case) + self.sglang(case))
        with self.compiler.compiling(self.deadline(0.6)) as kernels:
            progress(f"compiling {kernels} kernels")
            with self.surviving("measuring the floor's rates"):
                self.report.rates = measure_rates()
            if not {"transformers", "peft"} <= set(self.options.skip):
                with self.surviving("loading transformers and PEFT"):
                    transformers_peer.import_libraries()
        for case in self.in_time("tuned", 0.7):
            self.tune(case)
        self.rehearse((case, each) for case in self.cases for each in self.sglang(case))
        with self.compiler.compiling(self.deadline(0.85)) as kernels:
            progress(f"compiling {kernels} kernels")
        for case in self.in_time("measured", 1):
            self.measure(case)

    def deadline(self, share: float) -> float:
        return STARTED + share * float(self.options.budget_seconds)

    def in_time(self, action: str, share: float) -> Iterator[Case]:
        for index, case in enumerate(self.cases):
            if time.monotonic() > self.deadline(share):
                self.report.problems.append(
                    f"out of time: {len(self.cases) - index} cases from {case} on were not {action}"
                )
                return
            yield case

    @contextlib.contextmanager
    def surviving(self, step: str, errors: dict[str, str] | None = None, name: str = "") -> Iterator[None]:
        """Reports a failure and goes on, unless the GPU is lost. Each kind of failure is printed once."""
        try:
            yield
        except Exception as error:
            lines = str(error).strip().splitlines() or [""]
            message = f"{type(error).__name__}: {lines[0][:200]}"
            if errors is not None:
                errors[name] = message
            if (kind := f"{name or step} {type(error)}") not in self.known_errors:
                self.known_errors.add(kind)
                self.report.problems.append(f"{step}: {message}")
                progress(f"FAILED: {step}\n{traceback.format_exc(limit=-5)[-2000:]}")
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise GpuLost(f"{step} left the GPU unusable; --skip leaves a contender out") from error

    def wanted(self, contenders: Iterable[Contender]) -> list[Contender]:
        return [each for each in contenders if not {each.name, *each.name.split("+")} & set(self.options.skip)]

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

    def checked(self, case: Case, contenders: list[Contender], errors: dict[str, str]) -> list[CheckedGraph]:
        graphs = []
        for contender in contenders:
            with self.surviving(f"{contender.name} {contender.settings} on {case}", errors, contender.name):
                graphs.append(CheckedGraph(case, contender))
        return graphs

    def tune(self, case: Case) -> None:
        for _ in ("both projections", "the down projection"):
            by_settings = {str(tiles): tiles for tiles in sglang_peer.base_tiles(case, self.tiles.get(case))}
            if graphs := self.checked(case, self.sweep(case), {}):
                self.tiles[case] = by_settings[fastest(graphs).contender.settings]
        del graphs
        torch.cuda.empty_cache()
        progress(f"{case}: SGLang's best tiles are {self.tiles.get(case)}")

    def measure(self, case: Case) -> None:
        ours = moiety_contender.contenders(case, self.options.backend)
        contenders = self.wanted(ours + self.sglang(case) + transformers_peer.contenders(case.model))
        for adapters in (0, ADAPTERS):
            floor = case.floor_us(self.report.rates, adapters > 0) if self.report.rates else None
            row = Row(case.model.shape.name, case.tokens, adapters, floor)
            self.fill(row, case, [each for each in contenders if (each.factors is not None) == (adapters > 0)])
            torch.cuda.empty_cache()
            self.report.rows.append(row)
            progress(
                f"{case} A={adapters}: " + " ".join(f"{name}={row.cell(name)}" for name in row.time_us | row.errors)
            )
            self.save()

    def fill(self, row: Row, case: Case, contenders: list[Contender]) -> None:
        finalists = []
        for name in dict.fromkeys(each.name for each in contenders):
            if graphs := self.checked(case, [each for each in contenders if each.name == name], row.errors):
                finalists.append(fastest(graphs))
        for graph, median in zip(finalists, interleaved_medians(finalists, ROUNDS), strict=True):
            row.time_us[graph.contender.name] = median
            row.settings[graph.contender.name] = graph.contender.settings

    def save(self) -> None:
        if self.options.json:
            self.report.write_json(self.options.json)


def fastest(graphs: list[CheckedGraph]) -> CheckedGraph:
    if len(graphs) == 1:
        return graphs[0]
    times = interleaved_medians(graphs, TUNING_ROUNDS)
    return graphs[times.index(min(times))]


def parse_options() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    def counts(text: str) -> list[int]:
        return [int(count) for count in names(text)]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=names, metavar="NAME,...", help=f"of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--tokens", type=counts, metavar="N,...")
    parser.add_argument("--backend", default="auto", help="moiety's, such as cuda-sm80")
    parser.add_argument("--quick", action="store_true", help="qwen3 at 1 and 256 tokens, to try the set-up")
    parser.add_argument("--skip", type=names, default=[], metavar="NAME,...", help="columns to leave out, or 'tuned'")
    parser.add_argument("--budget-seconds", type=float, default=180, help="cases past it are left out, and named")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each case")
    options = parser.parse_args()
    options.shape = options.shape or (["qwen3"] if options.quick else list(SHAPES))
    options.tokens = options.tokens or ([1, 256] if options.quick else TOKEN_COUNTS)
    if unknown := set(options.shape) - set(SHAPES):
        parser.error(f"--shape: expected {', '.join(SHAPES)}, got {', '.join(sorted(unknown))}")
    if min(options.tokens) < 1:
        parser.error(f"--tokens: expected 1 or more, got {min(options.tokens)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return options


def main() -> int:
    options = parse_options()
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.budget_seconds + 20, exit=True)  # says where a kernel hangs
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    progress("drawing weights")
    comparison = Comparison(options, torch.device("cuda", torch.cuda.current_device()))
    try:
        comparison.run()
    except Exception as error:
        traceback.print_exc(limit=-5)
        comparison.report.problems.append(f"stopped early: {error}")
    comparison.save()
    progress("done")
    print(comparison.report.text(), flush=True)
    return 1 if comparison.report.problems else 0


if __name__ == "__main__":
    sys.exit(main())
