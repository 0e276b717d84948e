"""Reads and checks an adapter's files for a model from `load_model`. It changes nothing in the model."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._errors import AssumptionWarning, BadFileError, UnsupportedError
from ..._files import Source, adapter_folder
from ..._layer import Layer
from .raw_tensors import to_torch

_RankAndScale = tuple[int, float]


@dataclass(frozen=True)
class AdapterFiles:
    path: Path  # for messages
    parts: list[_native.HostAdapter]  # one for each MoE layer, in order
    dense_tensors: dict[str, Any]  # the factors outside the MoE blocks, by their names in the model
    dense_config: Any  # the peft.LoraConfig for those, or None if there are none


def _base_weights(module: Any, prefix: str = "") -> dict[str, Any]:
    """The model's parameters and buffers, by the names that they had before PEFT wrapped any module.

    This runs outside the turn, so another thread may be adding an adapter's modules. `state_dict` would iterate over
    those as they change, so this walks only the base layers.
    """
    module = module._modules.get("base_layer", module)
    weights = {prefix + name: it for name, it in (module._parameters | module._buffers).items() if it is not None}
    for name, child in list(module._modules.items()):
        weights |= _base_weights(child, f"{prefix}{name}.") if child is not None else {}
    return weights


def _read_dense(
    files: _native.AdapterFiles, folder: Path, weights: Mapping[str, Any], dtype: Any, layers_path: str
) -> tuple[dict[str, Any], dict[str, _RankAndScale]]:
    """The factors and the adapted modules, by their names in the model."""
    tensors, modules = {}, {}
    for stored in files.read_dense():
        name = stored.name if stored.layer is None else f"{layers_path}.{stored.layer}.{stored.name}"
        tensor, where = to_torch(stored.values, stored.key, folder), f"{folder}: tensor '{stored.key}'"
        if stored.rank == 0:
            # PEFT saves the embeddings beside an adapter on them, changed or not.
            own = weights.get(name.replace(".base_layer", ""))
            if own is None or not torch.equal(tensor.to(own), own):
                raise UnsupportedError(f"{where} replaces a base tensor, which load_model cannot do")
            continue
        module = name.partition(".lora_")[0]
        if f"{module}.weight" not in weights:
            raise BadFileError(f"{where} is for a module that the model lacks")
        if name in tensors:
            raise BadFileError(f"{where} adapts a matrix that another tensor adapts too")
        if not tensor.to(dtype).isfinite().all():
            raise BadFileError(f"{where} has values that are not finite in the model's dtype")
        tensors[name], modules[module] = tensor, (stored.rank, stored.scale)
    return tensors, modules


def _lost_modules(files: _native.AdapterFiles, weights: Collection[str], adapted: Collection[str]) -> list[str]:
    """Those that the config targets and the file lacks, though it has the same module of another layer."""

    def in_any_layer(module: str) -> str:
        return re.sub(r"\.\d+\.", ".*.", module)

    kinds = set(map(in_any_layer, adapted))
    modules = (name.removesuffix(".weight") for name in weights if name.endswith(".weight"))
    return [it for it in modules if it not in adapted and in_any_layer(it) in kinds and files.targets(it)]


def _dense_config(files: _native.AdapterFiles, folder: Path, modules: Mapping[str, _RankAndScale]) -> Any:
    try:
        import peft
    except ImportError as error:
        raise UnsupportedError(f"{folder}: it adapts modules outside the MoE blocks, which needs PEFT") from error

    # The file's own patterns are for its own names, so PEFT gets exact ones for the model's.
    [(usual, _)] = Counter(modules.values()).most_common(1)
    unusual = {f"^{re.escape(module)}": own for module, own in modules.items() if own != usual}
    return peft.LoraConfig(
        target_modules=sorted(modules),
        r=usual[0],
        lora_alpha=usual[0] * usual[1],
        rank_pattern={pattern: rank for pattern, (rank, _) in unusual.items()},
        alpha_pattern={pattern: rank * scale for pattern, (rank, scale) in unusual.items()},
        use_dora=files.flag("use_dora"),
        lora_bias=files.flag("lora_bias"),
        inference_mode=True,
    )


def read_adapter(
    model: Any,
    layers_path: str,
    layers: Mapping[int, Layer],
    source: Source,
    revision: str | None,
    subfolder: str,
    layout: _native.Layout,
) -> AdapterFiles:
    """`layers` has the model's MoE layers by their places in the list at `layers_path`.

    Everything comes from one version of the files. Warnings point at the caller of this function's caller.
    """
    folder = adapter_folder(source, revision, subfolder)
    files = _native.AdapterFiles.open(next(iter(layers.values()))._native, folder, layout)
    parts = [files.read(layer._native) for layer in layers.values()]
    weights = _base_weights(model)
    tensors, modules = _read_dense(files, folder, weights, model.dtype, layers_path)

    notes = [*files.notes(), *(note for part in parts for note in part.notes)]
    if lost := _lost_modules(files, weights, modules):
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        notes.append(f"{folder}: assumed no update of {lost[0]}{others}, which the config targets and the file lacks")
    for note in dict.fromkeys(notes):
        warnings.warn(note, AssumptionWarning, stacklevel=3)
    return AdapterFiles(folder, parts, tensors, _dense_config(files, folder, modules) if modules else None)
