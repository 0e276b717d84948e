"""A checkpoint's weights outside moiety's layers: which of them stay packed, and what transformers is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ... import _native
from ..._config import dtype_to_native
from ..._errors import BadFileError, UnsupportedError
from .direct_reads import reads_directly
from .packed_linear import pack
from .raw_tensors import to_torch


def _end_of(name: str) -> str:
    return ".".join(name.split(".")[-3:])


def _without_idle_biases(tensors: Mapping[str, Any], skeleton: Any) -> dict[str, Any]:
    """AutoGPTQ writes a bias of zeros for a module that has none. Prefixes differ, so the names' ends are compared."""
    known = {_end_of(name) for name, _ in skeleton.named_parameters(remove_duplicate=False)}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (
            name.endswith(".bias")
            and _end_of(name.removesuffix("bias") + "weight") in known
            and _end_of(name) not in known
            and not tensor.any()
        )
    }


def _packable(skeleton: Any, shapes: Mapping[str, tuple[int, int]]) -> dict[str, str]:
    """The path of the module for each matrix that transformers would load as it is, and use by calling that module."""
    transforms, known = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [it for it in transforms if isinstance(it, WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, WeightConverter)]
    tied = {name for pair in skeleton.all_tied_weights_keys.items() for name in pair}
    paths = {}
    for name, shape in shapes.items():
        target, conversion = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, known)
        if target not in known and name in known:
            target, conversion = name, None
        if conversion is not None or target not in known or target in tied or known[target].shape != shape:
            continue
        path, _, leaf = target.rpartition(".")
        parent, _, child = path.rpartition(".")
        is_linear = type(skeleton.get_submodule(path)) is torch.nn.Linear
        if is_linear and not reads_directly(skeleton.get_submodule(parent), child, leaf):
            paths[name] = path
    return paths


class DenseWeights:
    def __init__(self, files: _native.Checkpoint, folder: Path, skeleton: Any, dtype: str, dequantize: bool) -> None:
        self._folder, self._dtype = folder, getattr(torch, dtype)
        plain, matrices = files.read_dense(dtype_to_native(dtype), torch.get_num_threads())
        tensors = {name: to_torch(raw, name, folder) for name, raw in plain.items()}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.element_size() == 1:
                raise BadFileError(f"{folder}: tensor '{name}' is {tensor.dtype}, and has no scales")
        shapes = {name: (it.arrays["codes"].torch().shape[1], it.numbers["inputs"]) for name, it in matrices.items()}
        paths = _packable(skeleton, shapes) if shapes and not dequantize else {}
        self._packed = {path: matrices[name] for name, path in paths.items()}
        for name, shape in shapes.items():
            matrix = matrices.pop(name)
            stand_in = torch.full((), torch.nan, dtype=self._dtype, device="cpu").expand(shape)
            tensors[name] = stand_in if name in paths else self._values(matrix, name)
        self._tensors = _without_idle_biases(tensors, skeleton)

    def _values(self, matrix: _native.PackedMatrix, name: str) -> Any:
        return to_torch(matrix.dequantized(torch.get_num_threads()), name, self._folder)

    def take_state_dict(self) -> dict[str, Any]:
        """For transformers. A packed matrix has a stand-in without memory there, which `install` replaces."""
        tensors, self._tensors = self._tensors, {}
        return tensors

    def packed_bytes(self) -> dict[str, int]:
        """By the modules' paths."""
        return {path: sum(view.torch().nbytes for view in it.arrays.values()) for path, it in self._packed.items()}

    def install(self, model: Any, device_of: Callable[[str], Any], threads: int) -> None:
        while self._packed:  # so the host lets go of each matrix that has gone to a GPU
            path, matrix = self._packed.popitem()
            module = model.get_submodule(path)
            if module.weight.dtype == self._dtype:  # transformers keeps a few modules in f32
                with suppress(UnsupportedError):  # as for groups that are too small for a GPU
                    pack(module, matrix, device_of(f"{path}.weight"), threads)
                    continue
            module.weight.data = self._values(matrix, path).to(module.weight.dtype)
