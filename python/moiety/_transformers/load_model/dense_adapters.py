"""For a model from `load_model`: the parts of adapters that lie outside the MoE blocks, which PEFT runs.

A failed load must leave the old adapter whole. So PEFT never sees the user's name: each load gets a new key, which no
call uses until the name is pointed at it, and keys without a name are freed afterwards.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from ... import _native
from ..._errors import BadFileError, InvalidArgumentError, UnsupportedError
from ..._graphs import is_capturing
from ..common.grad_mode import changing_weights
from ..common.names import BASE
from ..turns.adoption import adopt
from ..turns.entries import FINDS_NAMES
from .adapter_files import AdapterFiles
from .selection import Selection


class _FollowsSelection(torch.nn.Module):
    """A mixin for PEFT's layers. They then ask the `Selection` for this call's adapters, and keep no choice."""

    _selection: Selection
    _in_tower: bool

    @property
    def active_adapters(self) -> list[str]:
        adapter = self._selection.adapters.get(self._selection.for_all() or BASE)
        return [] if adapter is None or adapter.key is None else [adapter.key]

    def forward(self, x: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("adapter_names") is not None:
            raise InvalidArgumentError("adapter_names: only the model that moiety.load_model returned takes it")
        selection = self._selection
        name = selection.for_all()
        if name is None and self._in_tower:
            raise UnsupportedError("adapter_names: adapters on a vision tower cannot be mixed in one batch")
        names = selection.for_each(len(x)) if name is None else [name]
        keys = [selection.find(name).key or BASE for name in names]
        if not torch.compiler.is_dynamo_compiling() and is_capturing():
            selection.guard_graph(names)
        if name is None:
            keywords["adapter_names"] = keys
        return super().forward(x, *arguments, **keywords)


@functools.cache
def _following_selection(layer_class: Any) -> type:
    return type(layer_class.__name__, (_FollowsSelection, layer_class), {FINDS_NAMES: True})


def _parts(layer: Any, key: str | None) -> dict[str, Any]:
    """The layer's parameters for one adapter, by names that are the same for every adapter."""
    parts: dict[str, Any] = {}
    for name, table in layer._modules.items():
        if name.startswith("lora_") and key is not None and key in table:
            part = table[key]
            parts |= {name: part} if torch.is_tensor(part) else dict(part.named_parameters(name))
    return parts


def _form(layer: Any, key: str | None) -> object:
    """What a CUDA graph fixes of the layer's adapter: its scale, shapes and dtypes."""
    return layer.scaling.get(key), {name: (part.shape, part.dtype) for name, part in _parts(layer, key).items()}


class DenseAdapters:
    """Its methods may be called only during a change, within the model's turn."""

    def __init__(self, model: Any, selection: Selection) -> None:
        self._model = model
        self._selection = selection
        self._numbers = itertools.count()
        self._layers: list[Any] = []

    def stage(self, files: AdapterFiles) -> str | None:
        """Loads the adapter's part under a key that no call uses yet. None if it has no such part."""
        if not files.dense_tensors:
            return None
        import peft

        key = f"moiety{next(self._numbers)}"
        # Given an MoE model's config, PEFT would take a target such as gate_proj to mean the experts. So it gets a bare
        # module with the same children.
        holder = torch.nn.Module()
        holder._modules = self._model._modules
        try:
            with changing_weights():
                peft.inject_adapter_in_model(files.dense_config, holder, key)
                result = peft.set_peft_model_state_dict(holder, files.dense_tensors, key)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            raise BadFileError(f"{files.path}: PEFT cannot load it: {error}") from error
        if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if key in name.split("."))]:
            raise BadFileError(f"{files.path}: tensor '{wrong[0].replace(f'.{key}', '')}' is missing, or has no use")
        self.take_new_layers()
        return key

    def take_new_layers(self) -> None:
        """Adds the mixin to new layers of PEFT. Without it, such a layer would give its first adapter to every call."""
        self._model.requires_grad_(False).train(self._model.training)
        layers = {path: module for path, module in self._model.named_modules() if "lora_A" in module._modules}
        for path, layer in layers.items():
            if not isinstance(layer, _FollowsSelection):
                kind: Any = type(layer)
                vars(layer).update(_selection=self._selection, _in_tower=_native.is_in_other_tower(path))
                layer.__class__ = _following_selection(kind)
        self._layers = list(layers.values())
        adopt(self._model, self._selection.turn)

    def fits_over(self, new: str | None, old: str | None) -> bool:
        return all(_form(layer, new) == _form(layer, old) for layer in self._layers)

    def write_over(self, new: str | None, old: str | None) -> None:
        with changing_weights():
            for layer in self._layers:
                sources = _parts(layer, new)
                for name, part in _parts(layer, old).items():
                    part.copy_(sources[name])

    def drop_unused(self) -> None:
        """Frees what no name stands for."""
        used = {adapter.key for adapter in self._selection.adapters.values()}
        for layer in self._layers:
            for key in set(layer._all_available_adapter_names()) - used:
                layer.delete_adapter(key)
