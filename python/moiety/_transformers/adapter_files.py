"""Reads and checks an adapter's files for a model from `load_model`. It changes nothing in the model."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .. import _native
from .._errors import AssumptionWarning, BadFileError, UnsupportedError
from .._files import Source, adapter_folder
from .._layer import Layer

BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.((\w+).*)")
TOWER = re.compile(r"visual|vision|projector")
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def _renamed_pattern(settings: dict[str, Any], field: str, modules: dict[str, str]) -> dict[str, Any]:
    """A pattern of ranks or alphas names what was trained, which may have another path here, or be a parameter."""
    from peft.utils.other import get_pattern_key

    pattern = settings.get(field) or {}
    parameters = tuple(f".{name}" for name in settings.get("target_parameters") or ())
    renamed = {}
    for stored, ours in modules.items():
        suffix = ".weight" if f".{stored}.weight".endswith(parameters) else ""
        for name in (ours, stored):  # the second wins
            if (key := get_pattern_key(pattern, name + suffix)) in pattern:
                renamed[re.escape(ours)] = pattern[key]
    return renamed


@dataclass(frozen=True)
class AdapterFiles:
    path: Path  # for messages
    parts: list[_native.HostAdapter]  # one for each MoE layer, in order
    dense_tensors: dict[str, Any]  # the factors outside the MoE blocks, by their names in the model
    dense_config: Any  # the peft.LoraConfig for those, or None if there are none


def _name_in_model(name: str, layers_path: str, layer_count: int, moe_layers: Collection[int]) -> str | None:
    """None for what is not ours: the MoE blocks, and multi-token prediction, which the model lacks."""
    if "mtp" in name.split("."):
        return None
    place = _IN_LAYER.search(name)
    if place is None or TOWER.search(name):
        return name
    layer = int(place[1])
    if layer >= layer_count or (layer in moe_layers and place[3] in BLOCK_NAMES):
        return None
    return f"{layers_path}.{layer}.{place[2]}"


def _read_dense(
    file: Path, model: Any, layers_path: str, moe_layers: Collection[int]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors by their names in the model, and that name for each module that the file adapts."""
    tensors, modules = {}, {}
    layer_count = len(model.get_submodule(layers_path))
    with safe_open(file, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118 (it is no mapping)
            name = key.removeprefix("base_model.model.").replace(".default.", ".")
            if ours := _name_in_model(name, layers_path, layer_count, moe_layers):
                tensors[ours] = stored.get_tensor(key)
                if ".lora_" in name:
                    modules[name.partition(".lora_")[0]] = ours.partition(".lora_")[0]
    weights = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    for name in [name for name in tensors if ".lora_" not in name]:
        # PEFT saves the embeddings beside an adapter on them, changed or not.
        saved, own = tensors.pop(name), weights.get(name.replace(".base_layer", ""))
        if own is None or not torch.equal(saved.to(own), own):
            raise UnsupportedError(f"{file}: tensor '{name}' replaces a base tensor, which load_model cannot do")
    for name, tensor in tensors.items():
        if f"{name.partition('.lora_')[0]}.weight" not in weights:
            raise BadFileError(f"{file}: tensor '{name}' is for a module that the model lacks")
        if not tensor.to(model.dtype).isfinite().all():
            raise BadFileError(f"{file}: tensor '{name}' has values that are not finite in the model's dtype")
    return tensors, modules


def _dense_config(file: Path, modules: dict[str, str]) -> Any:
    try:
        import peft
    except ImportError as error:
        raise UnsupportedError(f"{file}: it adapts modules outside the MoE blocks, which needs PEFT") from error

    settings = json.loads(file.with_name("adapter_config.json").read_text("utf-8-sig"))
    if str(settings.get("init_lora_weights") or True).lower() not in _PLAIN_INITS:
        raise UnsupportedError(f"{file}: with its init_lora_weights, it is for changed base weights")
    kept = ("r", "lora_alpha", "use_rslora", "use_dora", "lora_bias")
    return peft.LoraConfig(
        target_modules=sorted(modules.values()),
        rank_pattern=_renamed_pattern(settings, "rank_pattern", modules),
        alpha_pattern=_renamed_pattern(settings, "alpha_pattern", modules),
        inference_mode=True,
        **{name: settings[name] for name in kept if settings.get(name) is not None},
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
    """`layers` has the model's MoE layers by their places in the list at `layers_path`. Warnings name our caller's."""
    folder = adapter_folder(source, revision, subfolder)
    parts = [layer._native.read_adapter(folder, layout) for layer in layers.values()]
    for note in dict.fromkeys(note for part in parts for note in part.notes if "has nothing for" not in note):
        warnings.warn(note, AssumptionWarning, stacklevel=3)
    file = folder / "adapter_model.safetensors"
    tensors, modules = _read_dense(file, model, layers_path, layers)
    return AdapterFiles(file, parts, tensors, _dense_config(file, modules) if tensors else None)
