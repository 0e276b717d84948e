"""Imports SGLang's code from its installed package, without its compiled `sgl_kernel` wheel."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import sgl_kernel_stand_in
import torch
import triton  # type: ignore[import-untyped]
from precompile import Compiler

VERSION = "1.0.1"

# Without the server's code, modules whose names start so run as they are. Every other one is replaced by stand-ins.
_REAL_MODULES = (
    "sglang.kernels.arch",
    "sglang.kernels.jit",
    "sglang.kernels.numerics",
    "sglang.kernels.ops.activation.activation",
    "sglang.kernels.ops.lora.",
    "sglang.kernels.ops.moe.",
    "sglang.kernels.ops.quantization.fp8_utils",
    "sglang.kernels.spec",
    "sglang.srt.environ",
    "sglang.srt.layers.moe.moe_runner.triton_utils",
    "sglang.srt.lora.lora_config",
    "sglang.srt.lora.lora_moe_runners",
    "sglang.srt.lora.moe",
    "sglang.srt.lora.utils",
    "sglang.srt.lora.workspace",
)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


_SWITCHED_OFF = (
    "cpu_has_amx_support",
    "is_allocation_symmetric",
    "is_batch_invariant_mode_enabled",
    "is_cpu",
    "is_gfx95_supported",
    "is_hip",
    "is_musa",
    "is_sail",
    "is_xpu",
    "use_aiter",
)

_STAND_INS: dict[str, Any] = {
    **sgl_kernel_stand_in.NAMES,  # SGLang's own modules pass some of them on
    # A server with default arguments on one GPU, capturing a graph.
    **dict.fromkeys(_SWITCHED_OFF, _always(False)),
    **dict.fromkeys(("is_cuda", "is_sm90_supported", "get_is_capture_mode"), _always(True)),
    "get_device_name": lambda: torch.cuda.get_device_name(),
    "get_moe_padding_size": _always(0),
    "get_parallel": _always(SimpleNamespace(tp_group=None)),
    "get_exec": _always(
        SimpleNamespace(
            moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
            deterministic=SimpleNamespace(enable_deterministic_inference=False),
        )
    ),
    "use_symmetric_memory": _always(contextlib.nullcontext()),
    "MoeRunnerConfig": SimpleNamespace,
    "StandardCombineInput": SimpleNamespace,
    "TopKOutputChecker": SimpleNamespace(format_is_standard=_always(True)),
    # Operators are called as plain functions, which a graph's replay cannot tell.
    "register_custom_op": lambda function=None, **options: function or (lambda decorated: decorated),
    "direct_register_custom_op": _always(None),
    "ceil_div": triton.cdiv,
    "next_power_of_2": triton.next_power_of_2,
}


class _StandInImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: importlib.metadata.Distribution) -> None:
        self._package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "sglang" or name.startswith(_REAL_MODULES):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(self._package.locate_file(name.replace(".", "/")))]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(sgl_kernel_stand_in.look_up, _STAND_INS, module.__name__)


def install(compiler: Compiler, server_code: bool = False) -> None:
    """Makes SGLang's MoE modules importable, or with `server_code` all, and hands their nvcc builds to `compiler`."""
    package = importlib.metadata.distribution("sglang")
    if package.version != VERSION:
        raise RuntimeError(f"this script knows SGLang {VERSION}, and {package.version} is installed")
    sgl_kernel_stand_in.install()
    if not server_code:
        sys.meta_path.insert(0, _StandInImporter(package))
    logging.getLogger("sglang").setLevel(logging.ERROR)
    for level in ("info", "warning"):
        setattr(logging.Logger, f"{level}_once", getattr(logging.Logger, level))

    import_module("tvm_ffi")
    jit = import_module("sglang.kernels.jit.utils")
    load_jit = jit.load_jit
    vars(jit)["load_jit"] = lambda *args, **options: compiler.defer(partial(load_jit, *args, **options))
    sgl_kernel_stand_in.suit_triton_3_6()
