"""For a model from `load_model`: the parts of adapters that lie outside the MoE blocks, which PEFT runs."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .._errors import BadFileError, UnsupportedError
from .names import BASE
from .selection import Selection
from .weights import changing_weights

BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.((\w+).*)")
_TOWER = re.compile(r"visual|vision|projector")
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


class DenseAdapters:
    def __init__(self, model: Any, layers_path: str, moe_layers: Collection[int], selection: Selection) -> None:
        self._model = model
        self._layers_path = layers_path
        self._layer_count = len(model.get_submodule(layers_path))
        self._moe_layers = moe_layers
        self._selection = selection
        self._numbers = itertools.count()
        self._keys: dict[str, str] = {}  # PEFT's name for each adapter, which is new whenever it is replaced
        self._lora_layers: set[Any] = set()

    def _name_in_model(self, name: str) -> str | None:
        """None for what is not ours: the MoE blocks, and multi-token prediction, which the model lacks."""
        if "mtp" in name.split("."):
            return None
        place = _IN_LAYER.search(name)
        if place is None or _TOWER.search(name):
            return name
        layer = int(place[1])
        if layer >= self._layer_count or (layer in self._moe_layers and place[3] in BLOCK_NAMES):
            return None
        return f"{self._layers_path}.{layer}.{place[2]}"

    def _read(self, file: Path) -> tuple[dict[str, Any], dict[str, str]]:
        """The tensors by their names in the model, and that name for each module that the file adapts."""
        tensors, modules = {}, {}
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is no mapping)
                name = key.removeprefix("base_model.model.").replace(".default.", ".")
                if ours := self._name_in_model(name):
                    tensors[ours] = stored.get_tensor(key)
                    if ".lora_" in name:
                        modules[name.partition(".lora_")[0]] = ours.partition(".lora_")[0]
        weights = {name.replace(".base_layer", ""): weight for name, weight in self._model.state_dict().items()}
        for name in [name for name in tensors if ".lora_" not in name]:
            # PEFT saves the embeddings beside an adapter on them, changed or not.
            saved, own = tensors.pop(name), weights.get(name.replace(".base_layer", ""))
            if own is None or not torch.equal(saved.to(own), own):
                raise UnsupportedError(f"{file}: tensor '{name}' replaces a base tensor, which load_model cannot do")
        for name, tensor in tensors.items():
            if f"{name.partition('.lora_')[0]}.weight" not in weights:
                raise BadFileError(f"{file}: tensor '{name}' is for a module that the model lacks")
            if not tensor.to(self._model.dtype).isfinite().all():
                raise BadFileError(f"{file}: tensor '{name}' has values that are not finite in the model's dtype")
        return tensors, modules

    def stage(self, folder: Path) -> str | None:
        """Loads the adapter's part under a key that no call uses yet. None if it has no such part."""
        file = folder / "adapter_model.safetensors"
        tensors, modules = self._read(file)
        if not tensors:
            return None
        key = f"moiety{next(self._numbers)}"
        try:
            with changing_weights():
                self._inject(key, tensors, modules, file)
        except BaseException:
            self.discard(key)
            raise
        return key

    def _inject(self, key: str, tensors: dict[str, Any], modules: dict[str, str], file: Path) -> None:
        try:
            import peft
        except ImportError as error:
            raise UnsupportedError(f"{file}: it adapts modules outside the MoE blocks, which needs PEFT") from error

        settings = json.loads(file.with_name("adapter_config.json").read_text("utf-8-sig"))
        if str(settings.get("init_lora_weights") or True).lower() not in _PLAIN_INITS:
            raise UnsupportedError(f"{file}: with its init_lora_weights, it is for changed base weights")
        kept = ("r", "lora_alpha", "use_rslora", "use_dora", "lora_bias")
        config = peft.LoraConfig(
            target_modules=sorted(modules.values()),
            rank_pattern=_renamed_pattern(settings, "rank_pattern", modules),
            alpha_pattern=_renamed_pattern(settings, "alpha_pattern", modules),
            inference_mode=True,
            **{name: settings[name] for name in kept if settings.get(name) is not None},
        )
        # Without the model's config, PEFT does not take a dense layer's gate_proj for the experts'.
        holder = torch.nn.Module()
        holder._modules = self._model._modules
        try:
            peft.inject_adapter_in_model(config, holder, key)
            result = peft.set_peft_model_state_dict(holder, tensors, key)
        except (RuntimeError, ValueError) as error:
            raise BadFileError(f"{file}: PEFT cannot load it: {error}") from error
        finally:
            self._hook_new_layers()
        if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if key in name.split("."))]:
            raise BadFileError(f"{file}: tensor '{wrong[0].replace(f'.{key}', '')}' is missing, or has no use")

    def _hook_new_layers(self) -> None:
        self._model.requires_grad_(False).train(self._model.training)
        for path, module in self._model.named_modules():
            if "lora_A" in module._modules and module not in self._lora_layers:
                module.register_forward_pre_hook(partial(self._choose, bool(_TOWER.search(path))), with_kwargs=True)
                self._lora_layers.add(module)

    def _choose(self, in_tower: bool, layer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = self._selection.for_all()
        if name is not None:
            layer._active_adapter = [self._keys[name]] if name in self._keys else []
            return None
        if in_tower:
            raise UnsupportedError("adapter_names: adapters on a vision tower cannot be mixed in one batch")
        names = [self._keys.get(name, BASE) for name in self._selection.for_each(len(arguments[0]))]
        return arguments, keywords | {"adapter_names": names}

    def discard(self, key: str | None) -> None:
        for layer in self._lora_layers if key is not None else ():
            layer._active_adapter = []
            layer.delete_adapter(key)

    def discard_foreign(self, keys: Collection[str]) -> None:
        """Takes out what the user's own call of PEFT has put into the model."""
        self._hook_new_layers()
        for key in keys:
            self.discard(key)

    def assign(self, name: str, key: str | None) -> None:
        """Makes `name` stand for what was staged as `key`, or for nothing."""
        self.discard(self._keys.pop(name, None))
        if key is not None:
            self._keys[name] = key
