"""For a model from `load_model`: the parts of adapters that lie outside moiety's layers.

Plain LoRA on a linear module runs on moiety (pooled_lora.py). PEFT runs any other, such as DoRA or an embedding's.

A failed load must leave the old adapter whole. So PEFT never sees the user's name: each load gets a new key, which no
call uses until the name is pointed at it, and keys without a name are freed afterwards.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._errors import BadFileError, UnsupportedError, blamed_on
from ..common.dora import KeptGain, added_by_dora, dora_modules
from ..common.grad_mode import changing_weights
from ..common.names import BASE
from ..common.peft_layers import children_of, is_peft_layer
from ..common.steps import Step, holds
from ..common.updates import OUTPUT
from ..turns.adoption import adopt
from ..turns.entries import FINDS_NAMES, Entry
from .adapter_files import AdapterFiles
from .dense_lora import DenseLora
from .devices import copy_moves
from .outline import Outline
from .packed_linear import PackedLinear
from .pooled_lora import A, Pool, can_pool, pool_of
from .replacements import make_replaceable
from .selection import Follower, Selection, check_unnamed
from .trainable import PREFIX, Merging, TrainableAdapter

# Their rows are images or clips, and nothing tells which sequence each belongs to.
_TOWER = re.compile(r"\D*(audio|vision|visual)")
_MOST_SLOTS = 1024


class _FollowsSelection(Follower):
    """A mixin for PEFT's layers. They then ask the `Selection` for this call's adapters, and keep no choice."""

    @property
    def active_adapters(self) -> list[str]:
        adapter = self._selection.adapters.get(self._selection.for_all() or BASE)
        return [] if adapter is None or adapter.key is None else [adapter.key]

    def forward(self, x: Any, *arguments: Any, **keywords: Any) -> Any:
        check_unnamed(keywords)
        if self._in_mixed_step():
            return self._run_mixed(_FollowsSelection.forward, x, *arguments, **keywords)
        names = self._running_names(x)
        if len(names) == 1:
            return super().forward(x, *arguments, **keywords)
        # PEFT's own way to mix refuses DoRA, and indexes by lists, which no CUDA graph can capture.
        local = self._selection.turn.local
        try:
            is_adapted = any(holds(self, key) for key in self._keys_of(names))
            local.step = Step.of_rows(local, names, x.device) if is_adapted else Step((BASE,), is_of_rows=True)
            return _FollowsSelection.forward(self, x, *arguments, **keywords)
        finally:
            local.step = None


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


def _copied_to_host(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _unified(name: str) -> str:
    """DoRA's magnitude has another name in a file than in a layer."""
    return name.replace("vector.weight", "vector")


def _fill(layer: Any, key: str, lora: DenseLora, module: str) -> None:
    """`module` is for messages."""
    parts = {_unified(name): part for name, part in _parts(layer, key).items()}
    tensors = {_unified(name): tensor for name, tensor in lora.tensors.items()}
    for name in sorted(parts.keys() ^ tensors.keys()):
        raise BadFileError(f"{module}.{name}' {'is missing' if name in parts else 'has no use'}")
    for name, part in parts.items():
        if part.shape != tensors[name].shape:
            raise BadFileError(
                f"{module}.{name}' has shape {list(tensors[name].shape)}, but the model and the config's rank imply "
                f"{list(part.shape)}"
            )
        part.copy_(tensors[name])


def _shown_to_peft(module: Any) -> Any:
    """PEFT reads a module's weight as it makes a layer, for first values that `_fill` overwrites."""
    if not isinstance(module, PackedLinear):
        return module
    stand_in, weight = torch.nn.Linear(module.in_features, module.out_features, device="meta"), module.weight
    zeros = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
    stand_in._parameters.update(weight=torch.nn.Parameter(zeros, False), bias=module.bias)
    return stand_in


class _PackedDora(torch.nn.Module):
    """In place of PEFT's module, which would dequantise the weight in each call, for norms that cannot change."""

    def __init__(self, layer: Any, key: str) -> None:
        super().__init__()
        a, b = layer.lora_A[key].weight, layer.lora_B[key].weight.float() * layer.scaling[key]
        self.weight = layer.lora_magnitude_vector[key].weight  # as a parameter, so that a replacement writes it too
        self.gain = torch.nn.Parameter(self.weight / layer.base_layer.norms_with(a, b), False)
        self.eval()

    def forward(self, x: Any, **keywords: Any) -> Any:
        return added_by_dora(self.gain, x, **keywords)


def _is_pooled(files: AdapterFiles, outline: Outline, path: str) -> bool:
    return not (files.use_dora or files.lora_bias) and can_pool(outline.modules[path], files.loras[path])


def peft_layers(files: AdapterFiles, outline: Outline, key: str) -> dict[str, Any]:
    """A new layer of PEFT for each module that needs one, with this adapter alone. The model does not hold them.

    Within the model, PEFT would walk over all the adapters that are there, and take a target such as gate_proj to mean
    the experts.
    """
    loras = {path: lora for path, lora in files.loras.items() if not _is_pooled(files, outline, path)}
    if not loras:
        return {}
    with blamed_on(UnsupportedError, f"{files.path}: its LoRA on {next(iter(loras))} needs PEFT"):
        import peft

    alike = defaultdict(list)
    for path, lora in loras.items():
        alike[lora.rank, lora.scale].append(path)
    layers: dict[str, Any] = {}
    with changing_weights():
        for (rank, scale), paths in alike.items():
            holder = torch.nn.ModuleList(_shown_to_peft(outline.modules[path]) for path in paths)
            options = {"use_dora": files.use_dora, "lora_bias": files.lora_bias, "inference_mode": True}
            with blamed_on(BadFileError, f"{files.path}: PEFT cannot load it"):
                config = peft.LoraConfig(target_modules=r"\d+", r=rank, lora_alpha=rank * scale, **options)
                peft.inject_adapter_in_model(config, holder, key)
            layers |= dict(zip(paths, holder.requires_grad_(False).eval(), strict=True))
        for path, layer in layers.items():
            _fill(layer, key, files.loras[path], f"{files.path}: tensor '{path}")
            layer.base_layer = module = outline.modules[path]
            if files.use_dora and isinstance(module, PackedLinear):
                layer.lora_magnitude_vector[key] = _PackedDora(layer, key)
    return layers


def _move_adapter(key: str, source: Any, layer: Any) -> None:
    """PEFT keeps each of an adapter's settings and factors in a table by its key. `r` marks it as there."""
    for name, table in {"r": source.r, **vars(source), **source._modules}.items():
        if isinstance(table, dict | torch.nn.ModuleDict | torch.nn.ParameterDict) and key in table:
            getattr(layer, name)[key] = table[key]


class DenseAdapters:
    """Its methods may be called only within the model's turn, and those that alter it only during a change."""

    def __init__(self, model: Any, outline: Outline, selection: Selection, max_adapters: int, threads: int) -> None:
        self._model = model
        self._outline = outline
        self._selection = selection
        self._numbers = itertools.count()
        self._layers: dict[str, Any] = {}  # PEFT's
        self._pools: dict[str, Pool] = {}
        self._ids: dict[str, int] = {}  # of each key, in every pool that has a part of it
        self._pool_options = min(max_adapters + 1, _MOST_SLOTS), threads  # a replacement is staged beside the old one
        self._replaceable: dict[str, Any] = {}
        self._listed: dict[str | None, dict[tuple[str, str, int], Any]] = {}  # `_tensors`, of keys that were replaced

    def _members(self, path: str) -> dict[str, object]:
        return {
            "_selection": self._selection,
            "_in_tower": _native.is_in_other_tower(path) or _TOWER.match(path) is not None,
            "_in_block": self._outline.is_in_block(path),
        }

    def _follow_selection(self, path: str, layer: Any) -> None:
        """Without the mixin, a layer of PEFT would give its first adapter to every call."""
        if not isinstance(layer, _FollowsSelection):
            kind: Any = type(layer)
            vars(layer).update(self._members(path))
            layer.__class__ = _following_selection(kind)

    def _new_key(self) -> str:
        key = f"moiety{next(self._numbers)}"
        # The lowest free id is mostly the one that the MoE layers give, and then all layers share one tensor of ids.
        self._ids[key] = min(set(range(len(self._ids) + 1)) - set(self._ids.values()))
        return key

    def _pool_at(self, path: str) -> Pool:
        if path not in self._pools:
            module = self._outline.modules[path]
            self._pools[path] = pool_of(module, path, self._members(path), *self._pool_options)
            Entry.of(module, self._selection.turn)
        return self._pools[path]

    def _replaceable_at(self, path: str) -> Any:
        make_replaceable(self._outline.modules[path], self._members(path))
        return self._replaceable.setdefault(path, self._outline.modules[path])

    def stage_trainable(self, files: AdapterFiles, adapter: TrainableAdapter) -> str | None:
        """As `stage`, for the adapter that was made of these files."""
        if not files.loras:
            return None
        key = self._new_key()
        for path in files.loras:
            if not _is_pooled(files, self._outline, path):
                self._replaceable_at(path).replacements[key] = {"weight": Merging(adapter.parts[path].pairs[OUTPUT])}
                continue
            pool = self._pool_at(path)
            pool.ids[key] = self._ids[key]
            if adapter.dropout:
                pool.dropouts[key] = adapter.dropout
            adapter.parts[path].lend(pool.updates, self._ids[key])
        return key

    def stage(self, files: AdapterFiles) -> str | None:
        """Loads the adapter's part under a key that no call uses yet. None if it has no such part."""
        if not files.loras and not files.replacements:
            return None
        key, modules, known = self._new_key(), self._outline.modules, len(self._layers)
        for path, layer in peft_layers(files, self._outline, key).items():
            for dora in dora_modules(layer):
                Entry.of(dora, self._selection.turn).replace("forward", KeptGain())
            if path in self._layers:
                _move_adapter(key, layer, self._layers[path])
                continue
            parent, _, name = path.rpartition(".")
            self._follow_selection(path, layer)
            copy_moves(modules[path], layer)
            modules[parent]._modules[name] = self._layers[path] = layer
        for path, lora in files.loras.items():
            if _is_pooled(files, self._outline, path):
                pool = self._pool_at(path)
                with changing_weights():
                    pool.add(key, self._ids[key], lora)
        for path, replacements in files.replacements.items():
            module = self._replaceable_at(path)
            with changing_weights():
                module.replacements[key] = {name: it.like(getattr(module, name)) for name, it in replacements.items()}
        if len(self._layers) > known:
            adopt(self._model, self._selection.turn)
        return key

    def take_new_layers(self) -> None:
        """After a change has failed, or PEFT itself has added layers to the model."""
        self._model.train(self._model.training)
        for name, parameter in self._model.named_parameters():
            if not name.startswith(f"{PREFIX}."):
                parameter.requires_grad_(False)

        def walk(module: Any, path: str) -> None:
            if "lora_A" in module._modules and is_peft_layer(module):
                self._follow_selection(path, self._layers.setdefault(path, module))
            names = {child: name for name, child in module._modules.items()}
            for child in children_of(module):
                walk(child, f"{path}.{names[child]}".lstrip("."))

        self._layers = {}
        walk(self._model, "")
        adopt(self._model, self._selection.turn)

    def _tensors(self, key: str | None) -> dict[tuple[str, str, int], Any]:
        tensors = {
            (path, name, 0): it for path, layer in self._layers.items() for name, it in _parts(layer, key).items()
        }
        for path, pool in self._pools.items():
            tensors |= {(path, name, 0): it for name, it in pool.factors.get(key or BASE, {}).items()}
        for path, module in self._replaceable.items():
            for name, replacement in module.replacements.get(key, {}).items():
                tensors |= {(path, name, number): part for number, part in enumerate(replacement.parts)}
        return tensors

    def _scales(self, key: str | None) -> dict[str, float]:
        holders = [*self._layers.items(), *self._pools.items()]
        return {path: it.scaling[key or BASE] for path, it in holders if key in it.scaling}

    def _form(self, key: str | None) -> object:
        """What a CUDA graph fixes of an adapter: its scales, shapes and dtypes."""
        return self._scales(key), {name: (part.shape, part.dtype) for name, part in self._tensors(key).items()}

    def fits_over(self, new: str | None, old: str | None) -> bool:
        return self._form(new) == self._form(old)

    def write_over(self, new: str | None, old: str | None) -> None:
        sources = self._tensors(new)
        with changing_weights():
            for name, part in self._tensors(old).items():
                part.copy_(sources[name])

    def writer_over(self, key: str | None, files: AdapterFiles) -> Callable[[], None] | None:
        """What copies the files' part over that of the key, in a few launches. None if the two differ in form."""
        if key not in self._listed:
            self._listed[key] = {(path, _unified(name), at): it for (path, name, at), it in self._tensors(key).items()}
        old = self._listed[key]
        new = {(path, _unified(name), 0): it for path, lora in files.loras.items() for name, it in lora.tensors.items()}
        for path, replacements in files.replacements.items():
            new |= {(path, name, at): it for name, own in replacements.items() for at, it in enumerate(own.parts)}
        if new.keys() != old.keys() or any(it.shape != old[name].shape for name, it in new.items()):
            return None
        scales = self._scales(key)
        if not all(math.isclose(scales[path], lora.scale) for path, lora in files.loras.items()):
            return None

        alike = defaultdict(list)  # torch copies a list in one launch only if its tensors are of one kind
        for name, source in new.items():
            alike[source.dtype, source.device, old[name].dtype, old[name].device].append(name)

        def write() -> None:
            with torch.inference_mode():  # in which any tensor can be written
                for names in alike.values():
                    torch._foreach_copy_([old[name] for name in names], [new[name] for name in names])

        return write

    def on_host(self, key: str | None, parts: list[Any]) -> AdapterFiles:
        """What `stage` would make that key of. `parts` are the rest of the adapter."""
        files = AdapterFiles(Path("host memory"), False, False, parts)
        for path, layer in self._layers.items():
            if key in layer.r:
                tensors = _parts(layer, key)
                tensors.pop("lora_magnitude_vector.gain", None)  # which `_PackedDora` works out again
                files.loras[path] = DenseLora(layer.r[key], layer.scaling[key], _copied_to_host(tensors))
                files.use_dora |= layer.use_dora[key]
                files.lora_bias |= layer.lora_bias[key]
        for path, pool in self._pools.items():
            if key in pool.factors:
                factors = _copied_to_host(pool.factors[key])
                files.loras[path] = DenseLora(len(factors[A]), pool.scaling[key], factors)
        for path, module in self._replaceable.items():
            if key in module.replacements:
                own = module.replacements[key].items()
                files.replacements[path] = {name: it.like(it.values.new_empty(0, device="cpu")) for name, it in own}
        return files

    def head_size(self, key: str | None) -> int:
        """The number of tokens that the head has with this adapter."""
        head = self._outline.head
        own = vars(head).get("replacements", {}).get(key, {}).get("weight")
        return len(head.weight if own is None or own.rows is not None else own.values)

    def adapts_head(self, key: str | None) -> bool:
        path = self._outline.path_of.get(self._outline.head, "")
        return (
            (path in self._pools and key in self._pools[path].ids)
            or (path in self._layers and key in self._layers[path].r)
            or (path in self._replaceable and key in self._replaceable[path].replacements)
        )

    def bytes_for(self, files: AdapterFiles) -> int:
        """What staging them takes."""
        factors = [it for lora in files.loras.values() for it in lora.tensors.values()]
        replaced = [it.values for parts in files.replacements.values() for it in parts.values()]
        return int(sum(tensor.numel() for tensor in factors + replaced) * self._model.dtype.itemsize)

    def drop(self, key: str | None) -> None:
        self._listed.pop(key, None)
        for layer in self._layers.values():
            if key in layer.r:
                layer.delete_adapter(key)
        for module in self._replaceable.values():
            module.replacements.pop(key, None)
        for pool in self._pools.values():
            pool.drop(key)
        self._ids.pop(key or BASE, None)

    def drop_unused(self) -> None:
        """Frees what no name stands for."""
        self._listed.clear()
        used = {adapter.key for adapter in self._selection.adapters.values()}
        for key in self._ids.keys() - used:
            self.drop(key)
        for layer in self._layers.values():
            for key in layer.r.keys() - used:
                layer.delete_adapter(key)
        for module in self._replaceable.values():
            for key in module.replacements.keys() - used:
                del module.replacements[key]
