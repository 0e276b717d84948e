"""Times a whole SGLang or vLLM engine with moiety's plug-in, and on each of its own paths.

The model has Qwen3-30B-A3B's shape and random weights, with 8 adapters of rank 16 on its experts and attention. As many
engines as fit the GPU load side by side, and then take turns to be timed.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from saving import save_report
from serving import random_model
from serving.engine import ENGINES
from serving.job import Job
from serving.paths import PATHS
from serving.processes import EngineFailed, EngineProcess

# Beside the experts and adapters: the other weights, the KV cache, activations, graphs and a CUDA context.
OTHER_BYTES = 7e9
ROUNDS = 5
START = time.monotonic()


def say(message: str) -> None:
    print(f"[{time.monotonic() - START:3.0f} s] {message}", flush=True)


class Results:
    """Written whenever they grow, so that nothing is lost with a later engine."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._file: Path | None = options.json
        self._settings = {"engine": options.engine, "layers": options.layers}
        self._rows: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}
        if options.resume and self._file and self._file.exists():
            earlier = json.loads(self._file.read_text())
            if {name: earlier[name] for name in self._settings} != self._settings:
                sys.exit(f"{self._file} is of {earlier['engine']} with {earlier['layers']} layers")
            if earlier["gpu"] != torch.cuda.get_device_name():
                sys.exit(f"{self._file} was measured on another GPU, {earlier['gpu']}")
            self._rows = earlier["rows"]

    def holds(self, job: Job) -> bool:
        return any((row["weights"], row["path"]) == (job.weights, job.name) for row in self._rows)

    def add(self, job: Job, rows: list[dict[str, float]]) -> None:
        def each(key: str, digits: int = 0) -> str:
            return " / ".join(f"{row[key]:.{digits}f}" for row in rows)

        rates = f"decode {each('decode_tokens_per_s')}, prefill {each('prefill_tokens_per_s')} tokens/s"
        on_device = f"on the device, step {each('step_ms', 2)}, prefill {each('prefill_ms', 1)} ms"
        say(f"{job} at batch {each('batch')}: {rates}; {on_device}")
        self._rows += [{"weights": job.weights, "path": job.name, **row} for row in rows]
        self._save()

    def fail(self, job: Job, reason: object) -> None:
        say(f"{job} FAILED: {reason}")
        self.failures[str(job)] = str(reason)
        self._save()

    def _save(self) -> None:
        save_report(self._file, self._rows, **self._settings, failures=self.failures)


def waves_of(jobs: list[Job], layers: int, free_bytes: float) -> list[list[Job]]:
    """Engines of one format are compared with each other, so they share a wave if any can hold them all."""

    def fit(wave: list[Job]) -> bool:
        sizes = (random_model.gpu_bytes(job.weights, layers, job.path.with_adapters) + OTHER_BYTES for job in wave)
        return sum(sizes) <= free_bytes

    waves: list[list[Job]] = []
    for _, group in itertools.groupby(jobs, lambda job: job.weights):
        first, *others = group
        if waves and fit([*waves[-1], first, *others]):
            waves[-1].append(first)
        else:
            waves.append([first])
        for job in others:
            if fit([*waves[-1], job]):
                waves[-1].append(job)
            else:
                waves.append([job])
    return waves


def write_adapters(jobs: list[Job], layers: int) -> None:
    def write(seed: int, folder: Path) -> None:
        random_model.write_adapter(folder, layers, seed, stacked=jobs[0].engine == "sglang")

    folders = max((job.adapters for job in jobs), key=len)
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(len(folders)), folders))


def time_wave(wave: list[EngineProcess], results: Results, deadline: float) -> None:
    """A host's speed drifts by tens of percent within seconds, so each engine is timed a little in every round."""
    alive = list(wave)

    def with_each(action: Callable[[EngineProcess], None]) -> None:
        for process in list(alive):
            try:
                action(process)
            except EngineFailed as error:
                results.fail(process.job, error)
                process.stop()
                alive.remove(process)

    with_each(EngineProcess.wait_until_ready)
    say(f"{len(alive)} of {len(wave)} engines are ready")
    for done in range(1, ROUNDS + 1):
        began = time.monotonic()
        with_each(EngineProcess.take_turn)
        now = time.monotonic()
        if done < ROUNDS and deadline - now < 4 * (now - began):
            say(f"the time allows only {done} of {ROUNDS} rounds")
            break
    with_each(lambda process: results.add(process.job, process.finish()))
    with_each(EngineProcess.stop)


def wait_for_memory(free_bytes: float) -> None:
    """An ended process's memory comes back a little later."""
    deadline = time.monotonic() + 10
    while torch.cuda.mem_get_info()[0] < 0.9 * free_bytes and time.monotonic() < deadline:
        time.sleep(0.1)


def run(jobs: list[Job], options: argparse.Namespace, results: Results) -> None:
    deadline, free_bytes = START + options.seconds, torch.cuda.mem_get_info()[0]
    waves = waves_of(jobs, options.layers, free_bytes)
    started: dict[Job, EngineProcess] = {}

    def start(wave: list[Job]) -> None:
        for job in wave:
            random_model.write_config(job.model, job.weights, options.layers, beside_fp8=job.name == "lora_marlin")
            started[job] = EngineProcess(job, options.logs, deadline)

    try:
        start(waves[0])
        write_adapters(jobs, options.layers)
        for wave, following in zip(waves, [*waves[1:], []], strict=True):
            if time.monotonic() > deadline:
                for job in wave:
                    results.fail(job, "the time ran out before it was loaded")
                continue
            wait_for_memory(free_bytes)
            for job in wave:
                job.announce("load")
            start(following)  # they import their engine meanwhile
            time_wave([started[job] for job in wave], results, deadline)
    finally:
        for process in started.values():
            process.stop()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="sglang")
    parser.add_argument("--layers", type=int, default=12, help="the real model has 48")
    parser.add_argument("--weights", nargs="+", choices=random_model.WEIGHT_BITS, default=["bf16", "int4", "mxfp4"])
    parser.add_argument("--paths", nargs="+", choices=PATHS["sglang"], help='by default all; "base" has no adapters')
    parser.add_argument("--seconds", type=float, default=3600, help="the limit for the whole run")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="for the engines' logs; by default a new one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--resume", action="store_true", help="keep the results in that file, and time only the others")
    options = parser.parse_args()
    if unknown := set(options.paths or ()) - set(PATHS[options.engine]):
        parser.error(f"{options.engine} has no path {min(unknown)}; it has {', '.join(PATHS[options.engine])}")
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    try:
        importlib.metadata.version(options.engine)
    except importlib.metadata.PackageNotFoundError:
        parser.error(f"{options.engine} is not installed")
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="engine-logs-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    return options


def main() -> int:
    options = parse_options()
    results = Results(options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines end too
    say(f"{torch.cuda.get_device_name()}, {options.layers} layers; the logs are in {options.logs}")
    with tempfile.TemporaryDirectory() as work:
        jobs = []
        for weights in dict.fromkeys(options.weights):
            names = dict.fromkeys(options.paths or PATHS[options.engine])
            jobs += [Job(options.engine, weights, name, Path(work)) for name in names]
        if jobs := [job for job in jobs if job.weights in job.path.weights and not results.holds(job)]:
            run(jobs, options, results)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
