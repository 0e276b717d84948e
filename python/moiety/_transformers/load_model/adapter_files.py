"""Reads and checks an adapter's files for a model from `load_model`. It changes nothing in the model."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._block import Adapter
from ..._errors import BadFileError, UnsupportedError
from .dense_lora import DenseLora, merged
from .outline import Outline
from .packed_linear import PackedWeight
from .raw_tensors import to_torch
from .replacements import Replacement
from .row_slices import RowSlices

_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_MLX_EMBEDDINGS = ("embed_tokens.lora_a", "embed_tokens.lora_b")
# It ends the refusal of an adapter that has more than plain LoRA for the router or the shared expert of a `Layer`.
ADVICE_ON_BLOCKS = "; give the adapter's folder to load_model, or load the model with whole_blocks=False"
TRAINING_SETTINGS = ("lora_dropout", "task_type")
_TOKENS = "trainable_tokens_delta"
# What PEFT's wrappers put between a module and its tensor.
_WRAPPING = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")


@dataclass
class AdapterFiles:
    path: Path  # for messages
    use_dora: bool
    lora_bias: bool
    parts: Sequence[Adapter]  # one for each MoE layer, in order
    # What lies outside those, by the paths of the model's modules.
    loras: dict[str, DenseLora] = field(default_factory=dict)
    replacements: dict[str, dict[str, Replacement]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    training: dict[str, Any] | None = None  # for an adapter that is to train, its config's `TRAINING_SETTINGS`
    made_from: Any = None  # for one from `add_adapter`, its `LoraConfig`


class DenseReader:
    def __init__(self, files: Any, outline: Outline, result: AdapterFiles, are_finite: bool = False) -> None:
        """`files` are the library's `AdapterFiles`, or give torch's tensors as those give their own."""
        self._files, self._outline, self._result = files, outline, result
        self._path_of, self._are_finite = outline.path_of, are_finite

    def read(self) -> None:
        tokens, slices = {}, RowSlices(self._outline.modules)
        whole: dict[str, tuple[Any, str]] = {}
        overwritten = set()  # PEFT loads these into the model's own tensors, and modules_to_save into copies
        has_copies = bool(saved_modules := json.loads(self._files.setting("modules_to_save")))
        self._refuse_nested(saved_modules or ())
        for stored in self._files.read_dense():
            name = self._outline.present_name(self._name_in_model(stored))
            is_raw = isinstance(stored.values, tuple)
            tensor = to_torch(stored.values, stored.key, self._result.path) if is_raw else stored.values
            where = f"{self._result.path}: tensor '{stored.key}'"
            if stored.rank > 0:
                if not slices.take(name, tensor, stored.scale):
                    self._add_factor(name, tensor, DenseLora(stored.rank, stored.scale), where)
                # mlx-lm, whose names end so, has no module for a tied head, and so adapts it with the embeddings.
                if self._outline.is_head_tied and stored.key.endswith(_MLX_EMBEDDINGS):
                    head = f"{self._path_of[self._outline.head]}.lora_{'B' if name.endswith('A') else 'A'}.weight"
                    self._add_factor(head, tensor.T, DenseLora(stored.rank, stored.scale), where)
            elif (name := _WRAPPING.sub("", name).removesuffix(".default")).endswith(f".{_TOKENS}"):
                tokens[name.rpartition(".")[0]] = tensor, where
            elif ".original_module." not in name:  # which early versions of PEFT saved beside the trained one
                self._add_replacement(name, tensor, where)
                whole[name] = tensor, where
                if not has_copies or ".base_layer." in stored.key:
                    overwritten.add(name)
        if self._outline.is_head_tied:
            ends = [f"{self._path_of[it]}.weight" for it in (self._outline.embeddings, self._outline.head)]
            for saved, other in (ends, ends[::-1]):
                if saved in overwritten and other not in whole:
                    self._add_replacement(other, *whole[saved])
        for path, *pair in slices.joined(self._result.path):
            for side, factor in zip("AB", pair, strict=True):
                where = f"{self._result.path}: the adapter of {path}"
                self._add_factor(f"{path}.lora_{side}.weight", factor, DenseLora(len(pair[0]), 1.0), where)
        if self._outline.is_head_tied and (tied := tokens.get(self._path_of[self._outline.embeddings])):
            tokens.setdefault(self._path_of[self._outline.head], tied)
        for path, (tensor, where) in tokens.items():
            self._add_tokens(path, tensor, where)
        for path in list(self._result.loras) if self._result.training is None else ():
            self._finish_lora(path)

    def _refuse_nested(self, saved_modules: Sequence[str]) -> None:
        """PEFT then trains the inner module twice, saves the copy that it did not run, and cannot load the file."""
        tails = tuple(f".{name}" for name in saved_modules)
        saved = {path for path in self._outline.modules if f".{path}".endswith(tails)}
        for path in sorted(saved):
            if outer := next((path[:at] for at, it in enumerate(path) if it == "." and path[:at] in saved), None):
                raise BadFileError(
                    f"{self._result.path}: modules_to_save has both {outer} and {path} within it, whose trained values "
                    "PEFT does not save"
                )

    def _name_in_model(self, stored: _native.DenseAdapterTensor) -> str:
        """An adapter may have been trained on the text model alone, or on a whole one that holds it."""
        if stored.layer is not None:
            return f"{self._outline.layers}.{stored.layer}.{stored.name}"
        head = re.fullmatch(r"(?:(?:model|language_model|backbone)\.)*lm_head(\..*)", stored.name)
        if head and self._outline.head is not None:
            return self._path_of[self._outline.head] + head[1]
        beside_layers = re.fullmatch(r"(?:(?:model|language_model|backbone)\.)*((embed_tokens|norm)\..*)", stored.name)
        decoder = self._outline.layers.rpartition(".")[0]
        return f"{decoder}.{beside_layers[1]}".lstrip(".") if beside_layers else stored.name

    def _base(self, name: str, tensor: Any, where: str) -> Any:
        base = self._outline.tensor(name)
        if base is None:
            raise BadFileError(f"{where} is for a module that the model lacks")
        if not self._are_finite and not tensor.to(base.dtype).isfinite().all():
            raise BadFileError(f"{where} has values that are not finite in the model's dtype")
        return base

    def _add_factor(self, name: str, tensor: Any, new: DenseLora, where: str) -> None:
        path, _, part = name.partition(".lora_")
        if path.removesuffix(".base_layer") in self._outline.modules and self._outline.tensor(f"{path}.weight") is None:
            raise UnsupportedError(f"{where} adapts a parameter other than a module's weight, which is not supported")
        self._base(f"{path}.weight", tensor, where)
        lora = self._result.loras.setdefault(path, new)
        if lora.tensors.setdefault(f"lora_{part}", tensor) is not tensor:
            raise BadFileError(f"{where} adapts a matrix that another tensor adapts too")

    def _replace(self, name: str, replacement: Replacement, where: str) -> None:
        path, _, leaf = name.rpartition(".")
        module = self._outline.modules[path]
        children = (self._outline.modules.get(f"{path}.{child}") for child in module._modules)  # without PEFT's layers
        # Such a module keeps a cache, or its parent reads its weights, so it cannot simply be run with others.
        if isinstance(module, _CONVOLUTIONS) or any(isinstance(it, torch.nn.Linear) for it in children):
            raise UnsupportedError(f"{where} replaces a tensor of a {type(module).__name__}, which is not supported")
        if self._outline.is_read_by_parent(name):
            raise UnsupportedError(f"{where} replaces a tensor that the model reads directly, which is not supported")
        self._result.replacements.setdefault(path, {})[leaf] = replacement

    def _replaced(self, name: str) -> Replacement | None:
        path, _, leaf = name.rpartition(".")
        return self._result.replacements.get(path, {}).get(leaf)

    def _add_replacement(self, name: str, tensor: Any, where: str) -> None:
        base, outline = self._base(name, tensor, where), self._outline
        first = 1 if outline.modules[name.rpartition(".")[0]] in (outline.embeddings, outline.head) else 0
        if tensor.shape[first:] != base.shape[first:] or tensor.ndim != base.ndim:
            raise BadFileError(f"{where} has shape {list(tensor.shape)}, and the model's has {list(base.shape)}")
        earlier = self._replaced(name)  # PEFT saves resized embeddings twice
        if earlier is not None and not torch.equal(earlier.values, tensor):
            raise BadFileError(f"{where} replaces what another tensor replaces with other values")
        # PEFT saves the embeddings beside an adapter on them, changed or not.
        if base.is_meta or not torch.equal(tensor.to(base), base):
            self._replace(name, Replacement(tensor), where)

    def _add_tokens(self, path: str, tensor: Any, where: str) -> None:
        base, whole = self._base(f"{path}.weight", tensor, where), self._replaced(f"{path}.weight")
        rows = json.loads(self._files.setting("trainable_token_indices"))
        if isinstance(rows, dict):
            paths = (path, self._path_of.get(self._outline.embeddings, path))  # a tied head has the embeddings' tokens
            rows = next((own for it in paths for tail, own in rows.items() if it.endswith(tail)), None)
        size = len(base if whole is None else whole.values)
        if not isinstance(rows, list) or not all(type(row) is int and 0 <= row < size for row in rows):
            raise BadFileError(f"{where} needs trainable_token_indices from 0 to {size - 1}, and the config has {rows}")
        if tensor.shape != (len(set(rows)), *base.shape[1:]) or len(rows) != len(tensor):
            raise BadFileError(f"{where} has shape {list(tensor.shape)}, for {len(set(rows))} tokens")
        tokens = Replacement(tensor, torch.tensor(rows, dtype=torch.long, device="cpu"))
        if whole is not None or isinstance(base, PackedWeight):
            under = base if whole is None else whole.values
            tokens = Replacement(tokens.like(under).over(under).to(tensor.device))
        self._replace(f"{path}.weight", tokens, where)

    def _finish_lora(self, path: str) -> None:
        """Merges the update into a replacement, where PEFT's layer could not run it."""
        module, lora = self._outline.modules[path], self._result.loras[path]
        where, replaced = f"{self._result.path}: the adapter of {path}", self._replaced(f"{path}.weight")
        base, use_dora = module.weight, self._result.use_dora
        if replaced is not None:
            base = replaced.values if replaced.rows is None else replaced.like(base).over(base)
        if isinstance(module, (torch.nn.Linear, torch.nn.Embedding, *_CONVOLUTIONS)):
            # That layer has the sizes of the model's own tensors, and its DoRA reads their values.
            if base.shape == module.weight.shape and not (use_dora and path in self._result.replacements):
                return
            can_merge = not module._modules  # PEFT adds the update after an embedding's own norm
        else:  # a router, whose weight PEFT adds the update to in every call
            can_merge, use_dora = replaced is None, False
        if not can_merge or base.ndim != 2:
            raise UnsupportedError(f"{where}, a {type(module).__name__}, is not supported")
        weight = merged(base, lora, where, is_embedding=isinstance(module, torch.nn.Embedding), use_dora=use_dora)
        self._replace(f"{path}.weight", Replacement(weight), where)
        del self._result.loras[path]


def _lost_modules(files: _native.AdapterFiles, outline: Outline, adapted: AdapterFiles) -> list[str]:
    """Those that the config targets and the file lacks, though it has the same module of another layer."""

    def in_any_layer(module: str) -> str:
        return re.sub(r"\.\d+\.", ".*.", module)

    kinds = set(map(in_any_layer, adapted.loras))
    others = (it for it in outline.modules if it not in adapted.loras and outline.tensor(f"{it}.weight") is not None)
    return [it for it in others if in_any_layer(it) in kinds and files.targets(it)]


def read_adapter(
    outline: Outline, layers: Sequence[Any], folder: Path, layout: _native.Layout, is_trainable: bool = False
) -> AdapterFiles:
    """For the model's `Layer`s or `Experts`. Everything comes from one version of the files."""
    files = _native.AdapterFiles(outline.sets[0][0], folder, layout)
    parts: list[_native.HostAdapter] = []
    notes = []
    for number, (native, count) in enumerate(outline.sets):
        if number > 0:
            files.turn_to(native)
        try:
            parts += [files.read(layer._native) for layer in layers[len(parts) :][:count]]
        except UnsupportedError as error:
            advice = ADVICE_ON_BLOCKS if files.exceeds_lora_beside_experts() and not is_trainable else ""
            raise UnsupportedError(f"{error}{advice}") from None
        notes += files.notes()
    result = AdapterFiles(folder, files.flag("use_dora"), files.flag("lora_bias"), parts)
    if is_trainable:
        result.training = {key: json.loads(files.setting(key)) for key in TRAINING_SETTINGS}
    DenseReader(files, outline, result).read()

    notes += [note for part in parts for note in part.notes]
    if lost := _lost_modules(files, outline, result):
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        notes.append(f"{folder}: assumed no update of {lost[0]}{others}, which the config targets and the file lacks")
    result.notes = list(dict.fromkeys(notes))
    return result
