"""Installs and frees the adapters of a model from `load_model`, and keeps those beyond a limit in host memory.

An adapter that is installed, in moiety's layers and in the modules outside them, is called resident. With a limit,
every adapter also keeps its source in host memory. So one can leave without a copy, and come back by a load.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..._block import commit_adapters
from ..._errors import Error, InvalidArgumentError
from ..common.names import BASE
from ..turns.turn import Use
from .adapter_files import AdapterFiles
from .dense_adapters import DenseAdapters
from .selection import LoadedAdapter, Selection


@dataclass(frozen=True)
class Limits:
    """On the resident adapters; None for no limit."""

    max_resident_adapters: int | None
    max_resident_bytes: int | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and (type(limit) is not int or limit < 1):
                raise InvalidArgumentError(f"{name}: expected a whole number from 1 up, got {limit!r}")


@dataclass(frozen=True)
class _Hosted:
    files: AdapterFiles
    size: int  # in bytes, while it is resident


class AdapterStore:
    def __init__(
        self, selection: Selection, layers: Sequence[Any], dense: DenseAdapters, limits: Limits, on_cpu: bool
    ) -> None:
        self._selection, self._turn, self._layers, self._dense = selection, selection.turn, layers, dense
        self.is_limited, self._on_cpu = limits != Limits(None, None), on_cpu
        self._slots = min(layers[0].max_adapters, limits.max_resident_adapters or math.inf)
        self._bytes = limits.max_resident_bytes or math.inf
        self._hosted: dict[str, _Hosted] = {}
        self._sizes: OrderedDict[str, int] = OrderedDict()  # of the resident, with the least recently used first
        self._versions: dict[str, int] = {}
        self._forms: dict[str, object] = {}
        self._devices = [torch.device(layer.device) for layer in layers]
        self._loads = itertools.count()
        selection.hosted = self._hosted.keys()
        if self.is_limited:
            self._turn.before_call = self._bring_in_active

    def change(self, change: Callable[[], object]) -> None:
        """Runs a change within the turn. If it fails, whatever no name stands for is freed."""

        def change_or_tidy() -> None:
            try:
                change()
            except BaseException:
                self._dense.take_new_layers()
                self._free_unused()
                raise

        self._turn.run(Use.LOAD, change_or_tidy)

    def load(self, name: str, files: AdapterFiles) -> None:
        hosted = _Hosted(files, self._size_of(files)) if self.is_limited else None
        self.change(partial(self._load, name, files, hosted))

    def _size_of(self, files: AdapterFiles) -> int:
        """Without its part in layers that `cpu_layers` keeps off the GPU."""
        parts = zip(self._layers, files.parts, strict=True)
        in_layers = sum(layer.adapter_bytes(part) for layer, part in parts if self._on_cpu or layer.device != "cpu")
        return int(in_layers) + self._dense.bytes_for(files)

    def _load(self, name: str, files: AdapterFiles, hosted: _Hosted | None) -> None:
        self._versions[name] = next(self._loads)
        if hosted is None:
            if name not in self._selection.adapters and len(self._selection.adapters) > self._slots:
                raise InvalidArgumentError(
                    f"all {self._slots} adapter slots are full: delete an adapter, raise max_adapters, or let adapters "
                    "wait in host memory with max_resident_adapters"
                )
            self._install(name, files)
            return
        self._make_room({name: hosted.size}, f"adapter {name!r}")
        try:
            self._install(name, files)  # even if no call is to use it soon, since the layers check it
            self._hosted[name], self._sizes[name] = hosted, hosted.size
            self._sizes.move_to_end(name)
        except Error:
            raise
        except BaseException:  # after Ctrl-C it may differ from the one in host memory, which is whole
            self._evict(name)
            raise

    def _install(self, name: str, files: AdapterFiles) -> None:
        old, form = self._selection.adapters.get(name), self._form_of(files)
        if old is not None and form is not None and form == self._forms.get(name) and self._write_over(old, files):
            return
        self._forms.pop(name, None)
        self._stage_and_switch(name, files)
        self._forms[name] = form

    def _form_of(self, files: AdapterFiles) -> object:
        """What sets its size in the layers. None unless their parts of it are checked tensors on their own devices."""
        form = []
        for device, part in zip(self._devices, files.parts, strict=True):
            if not isinstance(part, dict) or any(
                it.a.device != device or it.b.device != device for it in part.values()
            ):
                return None
            form.append(
                {
                    target: (lora.a.shape, lora.b.shape, 0 in (*lora.a.stride(), *lora.b.stride()))
                    for target, lora in part.items()
                }
            )
        return form

    def _write_over(self, old: LoadedAdapter, files: AdapterFiles) -> bool:
        """A replacement of the same form needs no new memory and cannot fail, so it is written without staging."""
        write_dense = self._dense.writer_over(old.key, files)
        if write_dense is None:
            return False

        def write() -> None:
            write_dense()
            for layer, part in zip(self._layers, files.parts, strict=True):
                layer.replace_adapter(old.id, part)

        try:
            write()
        except BaseException:  # after Ctrl-C, only finishing leaves a whole adapter
            write()
            raise
        return True

    def _stage_and_switch(self, name: str, files: AdapterFiles) -> None:
        """Stages the adapter in every layer, where no call sees it, and only then switches the name over to it."""
        adapters, dense = self._selection.adapters, self._dense
        old = adapters.get(name)

        def stage() -> list[tuple[Any, Any]]:
            return [(layer, layer._stage_adapter(part)) for layer, part in zip(self._layers, files.parts, strict=True)]

        staged, key = stage(), dense.stage(files)
        if old is None:
            adapters[name] = LoadedAdapter(commit_adapters(staged), key)
            return
        fits = dense.fits_over(key, old.key)

        def replace(staged: list[tuple[Any, Any]]) -> None:
            commit_adapters(staged, old.id)
            if fits:  # at the same addresses, so captured graphs get the new adapter
                dense.write_over(key, old.key)
            else:
                adapters[name] = LoadedAdapter(old.id, key)

        try:
            replace(staged)
        except Error:
            raise
        except BaseException:  # Ctrl-C may have come between the two steps, so do both again
            replace(stage())
            raise
        dense.drop(key if fits else old.key)

    def delete(self, name: str) -> None:
        def delete() -> None:
            selection = self._selection
            selection.check(name, "adapter_name")
            selection.turn.choices.lose(name)
            if selection.active == name:
                selection.active = BASE
            self._evict(name)
            self._hosted.pop(name, None)
            self._versions.pop(name, None)

        self.change(delete)

    def _evict(self, name: str) -> None:
        adapter = self._selection.adapters.pop(name, None)
        self._sizes.pop(name, None)
        self._forms.pop(name, None)
        if adapter is not None:
            self._dense.drop(adapter.key)
            for layer in self._layers:
                layer.unload_adapter(adapter.id)

    def _free_unused(self) -> None:
        adapters = self._selection.adapters
        self._sizes = OrderedDict(item for item in self._sizes.items() if item[0] in adapters)
        if self.is_limited:
            for name in adapters.keys() - self._sizes.keys() - {BASE}:
                del adapters[name]
        self._dense.drop_unused()
        used = {adapter.id for adapter in adapters.values()}
        for layer in self._layers:
            for id in set(layer.adapters) - used:
                layer.unload_adapter(id)

    def _have_room_for(self, sizes: Collection[int]) -> bool:
        return len(sizes) <= self._slots and sum(sizes) <= self._bytes

    def _make_room(self, wanted: dict[str, int], subject: str) -> None:
        """Evicts the least recently used, but none that the thread's call uses. Other threads wait for the turn."""
        kept = {name: self._sizes[name] for name in self._turn.local.in_use if name in self._sizes} | wanted
        if not self._have_room_for(kept.values()):
            limit = f"{self._slots} adapters" if len(kept) > self._slots else f"{self._bytes} bytes"
            raise InvalidArgumentError(
                f"{subject}: {list(kept)} would be resident at once, with {sum(kept.values())} bytes, and the limit is "
                f"{limit}; raise max_resident_adapters or max_resident_bytes"
            )
        while not self._have_room_for((self._sizes | kept).values()):
            self._evict(next(name for name in self._sizes if name not in kept))

    def _bring_in_active(self) -> None:
        if self._selection.enabled:
            self.bring_in([self._selection.active])

    # The rest is what continuous batching asks of a `Catalog`.

    def bring_in(self, names: Collection[str]) -> None:
        """They stay until the present use of the turn ends."""
        wanted = {name: self._hosted[name].size for name in names if name in self._hosted}

        def install() -> None:
            self._make_room(wanted, "adapter_names")
            for name in wanted.keys() - self._sizes.keys():
                self._install(name, self._hosted[name].files)
                self._sizes[name] = wanted[name]

        if not wanted.keys() <= self._sizes.keys():
            self.change(install)
        for name in wanted:
            self._sizes.move_to_end(name)
        self._turn.local.in_use |= wanted.keys()

    def check(self, name: str) -> None:
        self._selection.check(name, None)

    def check_mixable(self) -> None:
        """Nothing is ever merged."""

    def fit(self, names: Collection[str]) -> bool:
        return self._have_room_for([self._hosted[name].size for name in names if name in self._hosted])

    def version(self, name: str) -> Hashable:
        return self._turn.weight_changes, self._versions.get(name)
