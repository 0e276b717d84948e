"""For a model from `load_model`: the parts of adapters that lie outside the MoE blocks, which PEFT runs."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from .._errors import BadFileError, UnsupportedError
from .adapter_files import TOWER, AdapterFiles
from .names import BASE
from .selection import Selection
from .weights import changing_weights


class DenseAdapters:
    def __init__(self, model: Any, selection: Selection) -> None:
        self._model = model
        self._selection = selection
        self._numbers = itertools.count()
        self._keys: dict[str, str] = {}  # PEFT's name for each adapter, which is new whenever it is replaced
        self._lora_layers: set[Any] = set()

    def stage(self, files: AdapterFiles) -> str | None:
        """Loads the adapter's part under a key that no call uses yet. None if it has no such part."""
        if not files.dense_tensors:
            return None
        key = f"moiety{next(self._numbers)}"
        try:
            with changing_weights():
                self._inject(key, files)
        except BaseException:
            self.discard(key)
            raise
        return key

    def _inject(self, key: str, files: AdapterFiles) -> None:
        import peft

        # Without the model's config, PEFT does not take a dense layer's gate_proj for the experts'.
        holder = torch.nn.Module()
        holder._modules = self._model._modules
        try:
            peft.inject_adapter_in_model(files.dense_config, holder, key)
            result = peft.set_peft_model_state_dict(holder, files.dense_tensors, key)
        except (RuntimeError, ValueError) as error:
            raise BadFileError(f"{files.path}: PEFT cannot load it: {error}") from error
        finally:
            self._hook_new_layers()
        if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if key in name.split("."))]:
            raise BadFileError(f"{files.path}: tensor '{wrong[0].replace(f'.{key}', '')}' is missing, or has no use")

    def _hook_new_layers(self) -> None:
        self._model.requires_grad_(False).train(self._model.training)
        for path, module in self._model.named_modules():
            if "lora_A" in module._modules and module not in self._lora_layers:
                module.register_forward_pre_hook(partial(self._choose, bool(TOWER.search(path))), with_kwargs=True)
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
