"""What the suites of `peers.py` share: they compile, then measure case by case, and outlive a peer that fails."""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, TypeVar

import torch
from precompile import Compiler
from report import Report, Row
from saving import versions
from timing import Timed, interleaved_medians, tuning_us
from triton.runtime.autotuner import Autotuner  # type: ignore[import-untyped]
from workload import SHAPES, Case, Contender, Model, Rates

TUNING_ROUNDS = 3
COMPILING_SHARE = 0.7  # of the budget, in the suites that compile only once

T = TypeVar("T", bound=Timed)


class GpuLost(Exception):
    """A kernel faulted. CUDA then fails every later call of the process."""


def measure_rates() -> Rates:
    """The command measures them, so that its floor and this script's are the same."""
    command = "-m moiety bench --device cuda --shape 8x2x256x256 --tokens 1 --json"
    run = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=30, check=False)
    if not run.stdout:
        raise RuntimeError(f"moiety bench failed: {run.stderr.strip()}")
    result = json.loads(run.stdout)
    return Rates(result["read_gb_per_s"], result["matrix_tflop_per_s"])


def fastest(ways: Sequence[T]) -> T:
    if len(ways) == 1:
        return ways[0]
    times = interleaved_medians(ways, TUNING_ROUNDS)
    return ways[times.index(min(times))]


class Comparison:
    SHAPES: ClassVar[Sequence[str]] = tuple(SHAPES)
    TOKENS: ClassVar[Sequence[int]]
    QUICK_TOKENS: ClassVar[Sequence[int]]
    PACKAGES: ClassVar[Sequence[str]]  # whose versions the report gives

    def __init__(self, options: argparse.Namespace, device: torch.device, started: float) -> None:
        self.options = options
        self.started = started
        self.compiler = Compiler()
        Autotuner.do_bench = staticmethod(lambda kernel, quantiles: [tuning_us(kernel)] * len(quantiles))
        models = [Model(SHAPES[name], device) for name in options.shape]
        self.cases = [Case(model, tokens) for model in models for tokens in options.tokens]
        self.report = Report(torch.cuda.get_device_name(), len(self.cases), versions(self.PACKAGES))
        self.known_errors: set[str] = set()

    def prepare(self) -> None:
        raise NotImplementedError

    def measure(self, case: Case) -> None:
        raise NotImplementedError

    def measure_all(self) -> None:
        if self.report.rates is None:
            self.measure_rates()
        for case in self.in_time("measured", 1):
            self.measure(case)

    def measure_rates(self) -> None:
        with self.surviving("measuring the floor's rates"):
            self.report.rates = measure_rates()

    def progress(self, message: str) -> None:
        print(f"[{time.monotonic() - self.started:5.1f} s] {message}", file=sys.stderr, flush=True)

    def deadline(self, share: float) -> float:
        return self.started + share * float(self.options.budget_seconds)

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
                self.progress(f"FAILED: {step}\n{traceback.format_exc(limit=-5)[-2000:]}")
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise GpuLost(f"{step} left the GPU unusable; --skip leaves a contender out") from error

    def wanted(self, contenders: Iterable[Contender]) -> list[Contender]:
        return [each for each in contenders if not {each.name, *each.name.split("+")} & set(self.options.skip)]

    def finalists(
        self, case: Case, contenders: Iterable[Contender], errors: dict[str, str], check: Callable[[Case, Contender], T]
    ) -> list[T]:
        """The fastest correct settings under each name."""
        by_name: dict[str, list[Contender]] = {}
        for contender in contenders:
            by_name.setdefault(contender.name, []).append(contender)
        return [fastest(ways) for named in by_name.values() if (ways := self.checked(case, named, errors, check))]

    def checked(
        self, case: Case, contenders: Iterable[Contender], errors: dict[str, str], check: Callable[[Case, Contender], T]
    ) -> list[T]:
        ways = []
        for contender in contenders:
            with self.surviving(f"{contender.name} {contender.settings} on {case}", errors, contender.name):
                ways.append(check(case, contender))
        return ways

    def add(self, row: Row) -> None:
        self.report.rows.append(row)
        cells = " ".join(f"{name}={row.cell(name)}" for name in row.time_us | row.errors)
        self.progress(f"{row.shape} T={row.tokens} {row.weights} A={row.adapters}: {cells}")
        self.save()

    def save(self) -> None:
        if self.options.json:
            self.report.write_json(self.options.json)
