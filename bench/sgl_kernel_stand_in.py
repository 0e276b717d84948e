"""Stands in for `sgl_kernel`, SGLang's compiled wheel, which is large and built for one version of torch.

SGLang has CUDA sources of its own for the few kernels that an MoE model needs from that wheel, and builds them at their
first call. Any other name can be imported, but not called: no work is ever skipped silently.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton  # type: ignore[import-untyped]
from torch import Tensor


@dataclass(frozen=True)
class ScalarType:
    """A type of Marlin's codes. The fields are those of SGLang's `scalar_type.hpp`, which reads them from `id`."""

    exponent: int
    mantissa: int
    signed: bool = False
    bias: int = 0
    finite_values_only: bool = False
    nan_repr: int = 1  # 0: there is no NaN; 1: as in IEEE 754; 2: the code of all ones

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + self.signed

    @property
    def id(self) -> int:
        sizes = self.exponent | self.mantissa << 8 | self.signed << 16
        return sizes | self.bias << 17 | self.finite_values_only << 49 | self.nan_repr << 50

    @staticmethod
    def from_id(id: int) -> ScalarType:
        return next(each for each in _SCALAR_TYPES.values() if each.id == id)


_SCALAR_TYPES = {
    "uint4": ScalarType(0, 4),
    "uint8": ScalarType(0, 8),
    "uint4b8": ScalarType(0, 4, bias=8),
    "uint8b128": ScalarType(0, 8, bias=128),
    "float4_e2m1f": ScalarType(2, 1, signed=True, finite_values_only=True, nan_repr=0),
    "float8_e4m3fn": ScalarType(4, 3, signed=True, finite_values_only=True, nan_repr=2),
}


def _kernels(module: str) -> Any:
    return import_module(f"sglang.kernels.ops.{module}")


def _rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    out = torch.empty_like(x)
    _kernels("layernorm.norm").rmsnorm(x, weight, out, eps)
    return out


def _align(*args: Any) -> None:
    # A ninth argument lets the kernel drop the routes to other ranks' experts, which the GEMMs skip in any case.
    _kernels("moe.moe_align").moe_align_block_size(*args[:8])


def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from a graph's pool."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


NAMES: dict[str, Any] = {
    "rmsnorm": _rmsnorm,
    "fused_add_rmsnorm": lambda *args: _kernels("layernorm.norm").fused_add_rmsnorm(*args),
    "moe_align_block_size": _align,
    "moe_sum_reduce": lambda *args: _kernels("moe.moe_topk_sum").moe_topk_sum(*args),
    "weak_ref_tensor": _weak_ref_tensor,
    "is_arch_support_pdl": lambda: torch.cuda.get_device_capability() >= (9, 0),
    "ScalarType": ScalarType,
    "scalar_types": SimpleNamespace(**_SCALAR_TYPES),
}


def look_up(names: Mapping[str, Any], module: str, name: str) -> Any:
    """Serves as a replaced module's `__getattr__`."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"SGLang called {module}.{name}, which has no stand-in")

    return names.get(name) or type(name, (), {"__new__": refuse})


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "sgl_kernel":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(look_up, NAMES, module.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Importer())


def suit_triton_3_6() -> None:
    """There `tl.cdiv` of constants cannot be called a constexpr. Without that name it is folded all the same."""
    kernel = _kernels("moe.fused_moe_triton_kernels").fused_moe_kernel
    if isinstance(kernel, triton.JITFunction):
        kernel._unsafe_update_src(kernel.src.replace(": tl.constexpr = tl.cdiv(", " = tl.cdiv("))
