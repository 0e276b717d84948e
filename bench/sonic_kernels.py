"""Compiles and tunes the kernels of SonicMoE, whose products are QuACK's."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from precompile import Compiler
from timing import tuning_us
from workload import DTYPE

FORWARD = ("up", "down")
TRAINING = ("kept up", "down's input", "up's input", "up's weights", "down's weights", "down")
_TUNERS = ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned")


def _candidates(tuner: Any, args: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """All that QuACK's own tuner would try."""
    named = dict(zip(tuner.arg_names, args, strict=False))
    return [each.kwargs["config"] for each in tuner.early_config_prune(tuner.configs, named, **options)]


def _tuned_in_bursts(tuner: Any) -> Callable[..., Any]:
    best: dict[str, Any] = {}

    def time_us(run: Callable[..., Any], config: Any) -> float:
        """QuACK's own tuner also passes over a kernel that fails."""
        try:
            return tuning_us(partial(run, config=config))
        except Exception as error:
            print(f"QuACK cannot run {config}: {error!r:.200}", file=sys.stderr)
            return math.inf

    def call(*args: Any, **options: Any) -> Any:
        run = partial(tuner.fn, *args, **options)
        if Compiler.rehearsing:
            return torch.zeros(len(args[2]), device=args[2].device) if "dgated" in tuner.fn.__name__ else None
        key = str([(each.shape, each.stride()) for each in (*args, *options.values()) if torch.is_tensor(each)])
        if key not in best:
            best[key] = min(_candidates(tuner, args, options), key=partial(time_us, run))
        return run(config=best[key])

    return call


@cache
def functions() -> Any:
    """SonicMoE's module of functions."""
    products = import_module("quack.gemm_interface")
    for name in _TUNERS:
        setattr(products, name, _tuned_in_bursts(getattr(products, name)))
    summing = import_module("sonicmoe.functional.reduction_over_k_gather").token_gather_sum_kernel
    summing.configs = [each for each in summing.configs if each.kwargs["BLOCK_H"] >= 1024]
    return import_module("sonicmoe.functional")


def compile_share(kinds: Sequence[str], share: int, shares: int) -> None:
    """A kernel depends on its operands' layouts and not on their sizes, so small ones on the host will do."""
    os.environ.update(QUACK_ARCH="sm_90", CUTE_DSL_ARCH="sm_90a")  # host tensors do not tell it
    products = import_module("quack.gemm_interface")
    plain, gated, gated_back = (getattr(products, name) for name in _TUNERS)
    experts, tokens, rows, hidden, width = 4, 256, 512, 1024, 512
    empty = partial(torch.empty, dtype=DTYPE)
    x, before, after, y = empty(tokens, hidden), empty(rows, 2 * width), empty(rows, width), empty(rows, hidden)
    gate_up, down = empty(experts, 2 * width, hidden), empty(experts, hidden, width)
    offsets, index = torch.empty(experts + 1, dtype=torch.int32), torch.empty(rows, dtype=torch.int32)
    ragged = {"cu_seqlens_m": offsets}
    gathered, summed = {**ragged, "A_idx": index}, {"cu_seqlens_k": offsets, "A_idx": index}
    scaled = {"colvec_scale": torch.empty(rows), "colvec_reduce": True, "dynamic_scheduler": False}
    calls: dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {
        "up": (gated, (x, gate_up.mT, None, after), gathered),
        "kept up": (gated, (x, gate_up.mT, before, after), gathered),
        "down": (plain, (after, down.mT, y), ragged),
        "down's input": (gated_back, (x, down, before, before, after), gathered | scaled),
        "up's input": (plain, (before, gate_up, y), ragged),
        "up's weights": (plain, (x.T, before, gate_up.mT), summed),
        "down's weights": (plain, (x.T, after, down), summed),
    }
    jobs = [
        partial(tuner.fn, *args, **options, config=config)
        for tuner, args, options in (calls[kind] for kind in kinds)
        for config in _candidates(tuner, args, options)
    ]
    with mock.patch("quack.cache_utils.COMPILE_ONLY", True):
        for job in jobs[share::shares]:
            with contextlib.suppress(Exception):  # it fails again when it is tuned
                job()


def start_compiling(compiler: Compiler, kinds: Sequence[str]) -> None:
    shares = max(len(os.sched_getaffinity(0)) * 3 // 4, 1)
    for share in range(shares):
        compiler.start(compile_share, kinds, share, shares)
