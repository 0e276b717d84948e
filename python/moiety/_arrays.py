"""All that differs between NumPy and torch. torch is imported only when the caller uses it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from . import _native
from ._errors import InvalidArgumentError, UnsupportedError


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...


ArrayT = TypeVar("ArrayT", bound=Array)
Ids = Array | Sequence[int] | Sequence[Sequence[int]]
KindName = Literal["numpy", "torch"]
# The types that NumPy lacks, by their names in ml_dtypes and in torch.
_LACKING = {"bf16": "bfloat16", "f8_e4m3": "float8_e4m3fn", "f8_e8m0": "float8_e8m0fnu"}


def no_gradient(name: str, what: str) -> str:
    return (
        f"{name}: a gradient is required, and there is none for {what}; "
        "call it under torch.no_grad(), or detach the tensors that require one"
    )


class NumPy:
    def is_tracing(self) -> bool:
        """Whether a compiler is following the call, with arrays that have no memory."""
        return False

    def is_grad_enabled(self) -> bool:
        return False

    def floats(self, array: Any, name: str) -> Any:
        """An input, with its tokens evenly spaced."""
        return array if array.ndim < 3 else np.ascontiguousarray(array)

    def ids(self, values: Any, name: str) -> Any:
        """As int32 or int64, with its tokens evenly spaced."""
        array = np.asarray(values, order="C")
        if array.dtype.char in "ilq" and array.dtype.isnative:
            return array
        if array.size and (
            not np.can_cast(array.dtype, np.int64) or (array.dtype == bool and name != "adapter_enabled")
        ):
            raise InvalidArgumentError(f"{name}: expected integers, got {array.dtype}")
        return array.astype(np.int64)

    def written(self, array: Any, name: str) -> Any:
        if not array.flags.writeable:
            raise InvalidArgumentError(f"{name}: it is read-only")
        return array

    updated = written

    def spread(self, array: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(array, shape).copy()

    def empty_like(self, array: Any) -> Any:
        return np.empty(array.shape, array.dtype)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return np.empty(shape, dtype or like.dtype)

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return np.zeros(shape, dtype or like.dtype)

    def wrap(self, view: _native.View) -> Any:
        if view.on_gpu:
            raise UnsupportedError("NumPy cannot hold a GPU's memory; use torch")
        if view.dtype not in _LACKING:
            return view.numpy()
        name = _LACKING[view.dtype]
        try:
            return view.numpy().view(getattr(importlib.import_module("ml_dtypes"), name))
        except ImportError:
            raise UnsupportedError(
                f"this array is {name}, which NumPy lacks: install ml_dtypes, or use torch"
            ) from None


class Torch:
    def __init__(self) -> None:
        import torch  # a statement, which torch.compile can follow

        self.torch = torch
        self.is_tracing = torch.compiler.is_compiling
        self.is_grad_enabled = torch.is_grad_enabled
        self.empty_like = torch.empty_like
        self.id_types = (torch.int32, torch.int64)

    def floats(self, tensor: Any, name: str) -> Any:
        return tensor if tensor.ndim < 3 else tensor.contiguous()

    def ids(self, tensor: Any, name: str) -> Any:
        dtype = tensor.dtype
        if tensor.ndim > 1:
            tensor = tensor.contiguous()
        if dtype in self.id_types:
            return tensor
        if dtype.is_floating_point or dtype.is_complex or (dtype == self.torch.bool and name != "adapter_enabled"):
            raise InvalidArgumentError(f"{name}: expected integers, got {dtype}")
        return tensor.long()

    def written(self, tensor: Any, name: str) -> Any:
        if tensor.requires_grad and self.is_grad_enabled():
            raise UnsupportedError(no_gradient(name, "a tensor that a call overwrites"))
        return self.updated(tensor, name)

    def updated(self, tensor: Any, name: str) -> Any:
        """A tensor that a call adds to."""
        if not self.is_tracing():
            self.torch.autograd.graph.increment_version(tensor)  # so that autograd notices, had it saved the old values
        return tensor

    def spread(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        return tensor.expand(shape).contiguous()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return like.new_empty(shape, dtype=getattr(self.torch, dtype) if dtype else None)

    def zeros(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return like.new_zeros(shape, dtype=getattr(self.torch, dtype) if dtype else None)

    def wrap(self, view: _native.View) -> Any:
        tensor = view.torch()
        return tensor.view(getattr(self.torch, _LACKING[view.dtype])) if view.dtype.startswith("f8") else tensor


Kind = NumPy | Torch
NUMPY = NumPy()
_KINDS: dict[type, Kind] = {np.ndarray: NUMPY}


def _find_kind(value: object) -> Kind | None:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        _KINDS[type(value)] = NUMPY
    elif torch is not None and isinstance(value, torch.Tensor):
        _KINDS[type(value)] = Torch()
    return _KINDS.get(type(value))


def kind_of(value: object, name: str) -> Kind:
    kind = _KINDS.get(type(value)) or _find_kind(value)
    if kind is None:
        raise InvalidArgumentError(f"{name}: expected a NumPy array or a torch tensor, got {type(value).__name__}")
    return kind


def kind_named(name: KindName) -> Kind:
    if name not in ("numpy", "torch"):
        raise InvalidArgumentError(f"kind: expected 'numpy' or 'torch', got {name!r}")
    try:
        return NUMPY if name == "numpy" else Torch()
    except ImportError as error:
        raise UnsupportedError(f"kind: torch cannot be imported ({error}); install it, or pass 'numpy'") from error


def as_floats(value: Any, name: str, x: object = None) -> Any:
    """It may require a gradient only if the call's input `x` is a torch tensor, since only then can the output."""
    kind = kind_of(value, name)
    if kind is not NUMPY and value.requires_grad and not hasattr(x, "requires_grad") and kind.is_grad_enabled():
        raise UnsupportedError(no_gradient(name, "this call" if x is None else "a call on a NumPy array"))
    return kind.floats(value, name)


def as_ids(values: object, name: str) -> Any:
    kind = _KINDS.get(type(values)) or _find_kind(values) or NUMPY
    return kind.ids(values, name)


def as_written(value: object, name: str) -> Any:
    return kind_of(value, name).written(value, name)


def as_array(value: object, name: str) -> Any:
    kind_of(value, name)
    return value


def torch_using_gpu() -> Any:
    """The module torch, if the program has used it on a GPU, or else None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def device_name(device: object) -> str:
    """Without an index, "cuda" is torch's current GPU."""
    torch = torch_using_gpu()
    return f"cuda:{torch.cuda.current_device()}" if torch and str(device) == "cuda" else str(device)


_raw_stream: Callable[[int], int] | None = None


def current_stream(gpu: int) -> int:
    global _raw_stream
    if _raw_stream is None:
        if (torch := torch_using_gpu()) is None:
            return 0
        # The public way, `torch.cuda.current_stream`, takes ten times as long.
        _raw_stream = torch._C._cuda_getCurrentRawStream
    return _raw_stream(gpu)


class Tensors(Mapping[str, Any]):
    """moiety's memory by name, as NumPy arrays or torch tensors. Nothing is copied."""

    def __init__(self, views: Mapping[str, _native.View], kind: Kind) -> None:
        self._views = views
        self._kind = kind

    def __getitem__(self, name: str) -> Any:
        return self._kind.wrap(self._views[name])

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return f"Tensors({', '.join(self)})"
