"""Compiles a peer's kernels on all cores. Left alone, each would be compiled at its first call, one after another."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton  # type: ignore[import-untyped]
from triton.runtime.autotuner import Autotuner  # type: ignore[import-untyped]
from triton.runtime.jit import JITFunction  # type: ignore[import-untyped]

# Forked workers inherit these, so nothing needs to be pickled.
_jobs: list[Callable[[], None]] = []


def _run_job(index: int) -> None:
    # A kernel that fails here fails again at its first call, where the error is reported with the peer's name.
    with contextlib.suppress(Exception):
        _jobs[index]()


def _compile_into_cache(source: Any, target: Any, options: dict[str, Any], launcher: Any) -> None:
    launcher(source, triton.compile(source, target=target, options=options).metadata)


def _call_every_config(tuner: Any, *args: Any, **options: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in tuner.prune_configs(options):
        tuner.fn.run(*args, **options, **config.all_kwargs())


def _zeroed(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def zeroed(*args: Any, **options: Any) -> torch.Tensor:
        tensor = allocate(*args, **options)
        return tensor if tensor.is_floating_point() else tensor.zero_()

    return zeroed


class DeferredModule:
    """Stands for a module that nvcc builds. During a rehearsal its functions do nothing."""

    def __init__(self, compiler: Compiler, build: Callable[[], Any]) -> None:
        self._compiler = compiler
        self._build = build
        self._future: Future[Any] | None = None

    def start(self) -> Future[Any]:
        if self._future is None:
            self._future = self._compiler.threads.submit(self._build)
        return self._future

    def __getattr__(self, name: str) -> Any:
        if self._compiler.rehearsing:
            return lambda *args: None
        return getattr(self.start().result(), name)


class Compiler:
    rehearsing = False  # a rehearsal patches Triton for the whole process

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._modules: list[DeferredModule] = []
        self._kernels: dict[tuple[int, str], Callable[[], None]] = {}

    def defer(self, build: Callable[[], Any]) -> DeferredModule:
        self._modules.append(DeferredModule(self, build))
        return self._modules[-1]

    def start(self, function: Callable[..., None], *args: object) -> None:
        """Calls a function that fills a cache on disk, in a new process: a forked one could not use CUDA."""
        code = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import {function.__module__} as module"
        self._processes.append(
            subprocess.Popen([sys.executable, "-c", f"{code}; module.{function.__name__}(*{args!r})"])
        )

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Notes the kernels that are called, and runs none of them: one that ran would read unwritten indices.

        Operations of torch do run, and find zeros in those.
        """
        run = JITFunction.run

        def run_nothing(kernel: Any, *args: Any, **options: Any) -> Any:
            return run(kernel, *args, **{**options, "warmup": True})

        def note(
            kernel: Any, key: str, signature: Any, device: int, constants: Any, options: Any, attrs: Any, warmup: bool
        ) -> None:
            driver = triton.runtime.driver.active
            source = triton.compiler.ASTSource(kernel, signature, constants, attrs)
            self._kernels[id(kernel), key] = partial(
                _compile_into_cache, source, driver.get_current_target(), vars(options), driver.launcher_cls
            )

        with (
            mock.patch.multiple(JITFunction, run=run_nothing, _do_compile=note),
            mock.patch.object(Autotuner, "run", _call_every_config),
            mock.patch.multiple(torch, empty=_zeroed(torch.empty), empty_like=_zeroed(torch.empty_like)),
        ):
            Compiler.rehearsing = True
            try:
                yield
            finally:
                Compiler.rehearsing = False

    @contextlib.contextmanager
    def compiling(self, deadline: float) -> Iterator[int]:
        """Compiles what was noted while the body runs, then waits for it until `deadline`. Gives the kernels' count."""
        _jobs[:] = self._kernels.values()
        self._kernels.clear()
        workers = len(os.sched_getaffinity(0))
        # The workers must never call CUDA, as the collector would if it freed a graph.
        with multiprocessing.get_context("fork").Pool(workers, initializer=gc.disable) as pool:
            kernels = pool.map_async(_run_job, range(len(_jobs)), chunksize=1)
            modules = [module.start() for module in self._modules]
            yield len(_jobs)
            kernels.wait(max(deadline - time.monotonic(), 0))
            wait(modules, max(deadline - time.monotonic(), 0))
        while self._processes:
            process = self._processes.pop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
