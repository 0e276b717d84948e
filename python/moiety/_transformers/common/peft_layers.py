"""Recognises PEFT's modules without importing it, and tells whether a graph that captured one is still right."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import torch

from ..._errors import InvalidArgumentError


@functools.lru_cache(maxsize=256)
def _peft_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.startswith("peft."))


def is_peft(module: Any, *classes: str) -> bool:
    return not _peft_bases(module.__class__).isdisjoint(classes)


def is_peft_layer(module: Any) -> bool:
    return is_peft(module, "BaseTunerLayer", "AuxiliaryTrainingWrapper")


def children_of(module: Any) -> list[Any]:
    """Without LoRA's factors, of which a model may have very many."""
    return [child for name, child in module._modules.items() if child is not None and not name.startswith("lora_")]


def modules_under(module: Any) -> Iterator[Any]:
    yield module
    for child in children_of(module):
        yield from modules_under(child)


class OutdatedGraphError(InvalidArgumentError):
    """A replay was refused before it launched anything, so whoever owns the graph can capture it again."""


def refuse_replay(cause: str) -> NoReturn:
    raise OutdatedGraphError(f"this CUDA graph is out of date: {cause}; capture it again")


class CapturedLayer:
    """Records the tensors and scales that a CUDA graph has captured of one of PEFT's layers.

    A replay reads their addresses whatever has happened since. So this keeps their memory alive, and `check` raises if
    the layer now has other tensors, which the replay would ignore.
    """

    def __init__(self, layer: Any, names: Collection[str]) -> None:
        self._layer = layer
        self._merged = list(vars(layer).get("merged_adapters", ()))
        self._scales = [(name, scale) for name, scale in vars(layer).get("scaling", {}).items() if name in names]
        self._entries: list[tuple[str, dict[str, Any], str, Any]] = []
        self._tensors: list[tuple[str, Any, int, Any]] = []
        for table in layer._modules.values():
            if isinstance(table, torch.nn.ModuleDict | torch.nn.ParameterDict):
                for name in names:
                    self._note(name, table._modules, name)
                    self._note(name, table._parameters, name)

    def _note(self, adapter: str, table: dict[str, Any], key: str) -> None:
        if (value := table.get(key)) is None:
            return
        self._entries.append((adapter, table, key, value))
        if isinstance(value, torch.Tensor):
            self._tensors.append((adapter, value, value.data_ptr(), value.detach()))
            return
        for inner in (value._parameters, value._modules):
            for inner_key in inner:
                self._note(adapter, inner, inner_key)

    def check(self) -> None:
        members = vars(self._layer)
        if members.get("merged_adapters", []) != self._merged:
            refuse_replay("an adapter was merged or unmerged")
        for adapter, table, key, value in self._entries:
            if table.get(key) is not value:
                refuse_replay(f"adapter {adapter!r} was deleted, or got new parameters")
        for adapter, tensor, address, _ in self._tensors:
            if tensor.data_ptr() != address:
                refuse_replay(f"the weights of adapter {adapter!r} have moved")
        for adapter, scale in self._scales:
            present = members["scaling"].get(adapter)
            if present is not scale and (torch.is_tensor(scale) or torch.is_tensor(present) or present != scale):
                refuse_replay(f"adapter {adapter!r} has another scale")
