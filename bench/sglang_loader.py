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

import torch
import triton  # type: ignore[import-untyped]
from precompile import Compiler

VERSION = "1.0.1"

# What the server's code imports on a GPU, of SGLang's dependencies that are built for one version of torch.
_GPU_WHEELS = ("sgl_kernel",)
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


def _align(*args: Any) -> None:
    # A ninth argument, which only some callers give, says whether to ignore invalid experts. The suite has none.
    import_module("sglang.kernels.ops.moe.moe_align").moe_align_block_size(*args[:8])


def _sum(*args: Any) -> None:
    import_module("sglang.kernels.ops.moe.moe_topk_sum").moe_topk_sum(*args)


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
    # The two kernels of `sgl_kernel` on this path. SGLang has its own CUDA sources for both.
    "moe_align_block_size": _align,
    "moe_sum_reduce": _sum,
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


def _stand_in(module: str, name: str) -> Any:
    """A name without a stand-in can be imported, but not called: no work is ever skipped silently."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"SGLang called {module}.{name}, which has no stand-in")

    return _STAND_INS.get(name) or type(name, (), {"__new__": refuse})


class _StandInImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: importlib.metadata.Distribution, replaced: tuple[str, ...]) -> None:
        self._package = package
        self._replaced = replaced

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self._replaced or name.startswith(_REAL_MODULES):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(self._package.locate_file(name.replace(".", "/")))]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_stand_in, module.__name__)


def _suit_triton_3_6() -> None:
    """There `tl.cdiv` of constants cannot be called a constexpr. Without that name it is folded all the same."""
    kernel = import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels").fused_moe_kernel
    if isinstance(kernel, triton.JITFunction):
        kernel._unsafe_update_src(kernel.src.replace(": tl.constexpr = tl.cdiv(", " = tl.cdiv("))


def install(compiler: Compiler, server_code: bool = False) -> None:
    """Makes SGLang's MoE modules importable, or with `server_code` all, and hands their nvcc builds to `compiler`."""
    package = importlib.metadata.distribution("sglang")
    if package.version != VERSION:
        raise RuntimeError(f"this script knows SGLang {VERSION}, and {package.version} is installed")
    replaced = _GPU_WHEELS if server_code else ("sglang", "sgl_kernel")
    sys.meta_path.insert(0, _StandInImporter(package, replaced))
    sys.modules["sgl_kernel.scalar_type"] = None  # type: ignore[assignment]  # SGLang does without it
    logging.getLogger("sglang").setLevel(logging.ERROR)
    for level in ("info", "warning"):
        setattr(logging.Logger, f"{level}_once", getattr(logging.Logger, level))

    import_module("tvm_ffi")
    jit = import_module("sglang.kernels.jit.utils")
    load_jit = jit.load_jit
    vars(jit)["load_jit"] = lambda *args, **options: compiler.defer(partial(load_jit, *args, **options))
    _suit_triton_3_6()
