"""A linear module whose quantised weight stays packed, in a `Linear`. Its bias is torch's, and so are its adapters."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import _native
from ..._arrays import Torch
from ..._config import Quantized
from ..._errors import UnsupportedError
from ..._linear import Linear
from ..common.updates import OUTPUT, workspace_for

_INPUTS_AT_ONCE = 1024
_READ_ONLY = "the weight is packed, and cannot be written; pass dequantize_dense=True to moiety.load_model"


def _product(linear: Linear, x: Any) -> Any:
    return linear(x.contiguous(), workspace=None if torch.compiler.is_compiling() else workspace_for(linear, x))[0]


def _written_by(operator: Any, arguments: Any, keywords: Mapping[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((it.name for it in declared), arguments, strict=False)) | dict(keywords)
    return list(tree_leaves([given.get(it.name) for it in declared if it.alias_info and it.alias_info.is_write]))


class _ReadOnly(torch.Tensor):
    """An operator that reads it gets `dequantize()`, and one that would write to it, or to a view of it, raises."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(it, _ReadOnly) for it in _written_by(operator, args, kwargs or {})):
            raise UnsupportedError(_READ_ONLY)
        first = args[0]
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default) and type(first) is PackedWeight:
            with torch.inference_mode(first.is_inference()):  # torch requires a view to be of its base's kind
                return PackedWeight(first.linear, first.dtype)
        args, kwargs = tree_map_only(_ReadOnly, lambda it: it.dequantize(), (args, kwargs or {}))
        result = operator(*args, **kwargs)
        if not operator.is_view:
            return result
        memory = args[0].untyped_storage()
        with torch.inference_mode(first.is_inference()):
            return tree_map_only(torch.Tensor, lambda it: _View(it) if it.untyped_storage() is memory else it, result)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)


class _View(_ReadOnly):
    """Of a dequantised copy, to which a write would be lost."""

    copied: Any

    def __new__(cls, values: Any) -> Any:
        layout = {"strides": values.stride(), "dtype": values.dtype, "device": values.device}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout)
        self.copied = values
        return self

    def dequantize(self) -> Any:
        return self.copied

    def __repr__(self, **options: object) -> str:
        return repr(self.copied)


class PackedWeight(_ReadOnly):
    """Stands for the weight in others' code. It has no memory of its own."""

    linear: Linear

    def __new__(cls, linear: Linear, dtype: Any) -> Any:
        shape = linear.outputs[OUTPUT], linear.inputs
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(linear.device))
        self.linear = linear
        return self

    def columns(self, dtype: Any) -> Iterator[Any]:
        """A few at a time, as [inputs, out]. Only kernels know the codes' order, so this multiplies unit vectors."""
        for first in range(0, self.shape[1], _INPUTS_AT_ONCE):
            units = torch.zeros(
                min(_INPUTS_AT_ONCE, self.shape[1] - first), self.shape[1], dtype=dtype, device=self.device
            )
            units.diagonal(first).fill_(1)
            yield _product(self.linear, units)

    def dequantize(self) -> Any:
        return torch.cat([part.T for part in self.columns(self.dtype)], 1).contiguous()

    def __repr__(self, **options: object) -> str:
        return f"PackedWeight(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


class PackedLinear(torch.nn.Linear):
    """`weight` is no parameter, unless someone has put one in its place."""

    linear: Linear

    def forward(self, x: Any) -> Any:
        if self._parameters.get("weight") is not None:
            return super().forward(x)
        output = _product(self.linear, x)
        return output if self.bias is None else output.add_(self.bias)

    @functools.cached_property
    def _squared_norms(self) -> Any:
        return sum(part.square().sum(0) for part in self.weight.columns(torch.float32))

    def norms_with(self, a: Any, b: Any) -> Any:
        """Of the rows of W + b a, in f32. Only the first call reads all of W's columns one by one."""
        a, b = a.float(), b.float()
        return (self._squared_norms + (b * (2 * _product(self.linear, a).T + b @ (a @ a.T))).sum(1)).clamp(min=0).sqrt()

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if f"{prefix}weight" in state and "weight" not in self._parameters:
            raise UnsupportedError(f"{prefix}weight: {_READ_ONLY}")
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


def pack(module: Any, matrix: _native.PackedMatrix, device: Any, threads: int) -> None:
    """Makes a `torch.nn.Linear` a `PackedLinear`. It raises `UnsupportedError` if the device cannot run the matrix."""
    arrays = {name: Torch().wrap(view).to(device) for name, view in matrix.arrays.items()}
    linear = Linear({OUTPUT: Quantized(**matrix.numbers, **arrays)}, max_adapters=0, threads=threads)
    linear._release_packed()
    dtype = module._parameters.pop("weight").dtype
    vars(module).update(linear=linear, weight=PackedWeight(linear, dtype), format=matrix.numbers["format"])
    # A module's tensors tell where it runs.
    module.register_buffer("_place", torch.empty(0, dtype=dtype, device=device), persistent=False)
    module.__class__ = PackedLinear
