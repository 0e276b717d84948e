"""Installs and frees the adapters of a model from `load_model`, and keeps those that do not fit in host memory.

An adapter that is installed, in moiety's layers and in the modules outside them, is called resident. The first time
that one has to leave, it is copied to the host. That copy stays until the adapter is replaced. One that
trains never leaves.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..._block import commit_adapters
from ..._errors import Error, InvalidArgumentError, OutOfMemoryError
from ..common.names import BASE
from ..turns.turn import Use
from .adapter_files import AdapterFiles
from .dense_adapters import DenseAdapters
from .selection import LoadedAdapter, Selection
from .trainable import TrainableAdapter, show_parameters

_SHARE_OF_MEMORY = 0.75  # of what the model has left free on its GPUs; the rest is for its calls


@dataclass(frozen=True)
class Limits:
    """On the resident adapters; None for no limit."""

    max_resident_adapters: int | None
    max_resident_bytes: int | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and (type(limit) is not int or limit < 1):
                raise InvalidArgumentError(f"{name}: expected a whole number from 1 up, got {limit!r}")


@dataclass
class _Known:
    size: int = 0  # in bytes, while it is resident
    last_use: int = 0
    on_host: AdapterFiles | None = None
    copied: LoadedAdapter | None = None  # while it is resident, `on_host` is up to date only if it is this one


def _free_bytes(devices: Collection[Any]) -> float:
    gpus, cuda = {it for it in devices if it.type == "cuda"}, torch.cuda
    return (
        sum(cuda.mem_get_info(it)[0] + cuda.memory_reserved(it) - cuda.memory_allocated(it) for it in gpus) or math.inf
    )


class AdapterStore:
    def __init__(
        self, model: Any, selection: Selection, layers: Mapping[str, Any], dense: DenseAdapters, limits: Limits
    ) -> None:
        """`layers` are moiety's, by their paths."""
        self._model, self._paths = model, list(layers)
        self._selection, self._turn, self._layers, self._dense = selection, selection.turn, [*layers.values()], dense
        on_cpu = model.device.type == "cpu"
        self._sized = [on_cpu or it.device != "cpu" for it in self._layers]  # not those that `cpu_layers` has placed
        self._slots = min(self._layers[0].max_adapters, limits.max_resident_adapters or math.inf)
        self._most_bytes = limits.max_resident_bytes or math.inf
        # Idle adapters leave above this. It is only a guess unless the user has set it, so one call may use more.
        free = _free_bytes([torch.device(layer.device) for layer in self._layers])
        self._bytes = limits.max_resident_bytes or _SHARE_OF_MEMORY * free
        self._known: dict[str, _Known] = {}
        self._versions: dict[str, int] = {}
        self._clock = itertools.count()
        selection.hosted = self._known.keys()
        self._turn.before_call = self._bring_in_active

    def change(self, change: Callable[[], object]) -> None:
        """Runs a change within the turn. If it fails, whatever no name stands for is freed."""

        def change_or_tidy() -> None:
            try:
                change()
            except BaseException:
                self._free_unused()
                raise
            finally:
                self._list_trainable()

        self._turn.run(Use.LOAD, change_or_tidy)

    def _list_trainable(self) -> None:
        adapters = self._selection.adapters
        self._selection.trainable = {name: it.trainable for name, it in adapters.items() if it.trainable is not None}
        show_parameters(self._model, self._selection.trainable)

    def load(self, name: str, files: AdapterFiles) -> None:
        self.change(partial(self._load, name, files, self._size_of(files)))

    def _size_of(self, files: AdapterFiles) -> int:
        parts = itertools.compress(zip(self._layers, files.parts, strict=True), self._sized)
        return int(sum(layer.adapter_bytes(part) for layer, part in parts)) + self._dense.bytes_for(files)

    def _load(self, name: str, files: AdapterFiles, size: int) -> None:
        """It becomes resident even if no call is to use it soon, since the layers check it."""
        self._versions[name] = next(self._clock)
        self._make_room({name: size}, f"adapter {name!r}")
        if name in self._selection.adapters:
            self._known[name].on_host = None
        self._install(name, files, [name])
        self._known[name] = _Known(size, next(self._clock))

    def _install(self, name: str, files: AdapterFiles, wanted: Collection[str]) -> None:
        """Other programs share the GPU, so it may be full before any limit is reached."""
        while True:
            try:
                old = self._selection.adapters.get(name)
                if files.training is not None:
                    self._install_trainable(name, files)
                elif old is None or old.trainable is not None or not self._write_over(old, files):
                    self._stage_and_switch(name, files)
                return
            except (OutOfMemoryError, torch.OutOfMemoryError):
                if math.isinf(self._bytes) or not (idle := self._idle(wanted)):
                    raise
            self._free_unused()  # outside the handler, whose traceback holds what was staged
            self._evict(idle[0])

    def _install_trainable(self, name: str, files: AdapterFiles) -> None:
        """It gets a new id, which no call uses until the name is switched over to it."""
        new, old = TrainableAdapter(files, self._model._outline, self._layers), self._selection.adapters.get(name)
        if old is not None and old.trainable is not None and old.trainable.take_values_of(new):
            return
        id = commit_adapters([(layer, layer._stage_adapter({})) for layer in self._layers])
        for path, layer in zip(self._paths, self._layers, strict=True):
            if path in new.parts:
                new.parts[path].lend(layer, id)
        self._selection.adapters[name] = LoadedAdapter(id, self._dense.stage_trainable(files, new), new)
        self._free(old)

    def _write_over(self, old: LoadedAdapter, files: AdapterFiles) -> bool:
        """For an adapter from memory, whose values are checked. If it has the old one's form it needs no new memory."""
        is_from_memory = all(isinstance(part, dict) for part in files.parts)
        if not is_from_memory or (write_dense := self._dense.writer_over(old.key, files)) is None:
            return False

        def stage() -> list[tuple[Any, Any]]:
            return [(it, it._stage_over(old.id, part)) for it, part in zip(self._layers, files.parts, strict=True)]

        def write(staged: list[tuple[Any, Any]]) -> None:
            write_dense()
            commit_adapters(staged, old.id)

        staged = stage()
        try:
            write(staged)
        except BaseException:  # after Ctrl-C, only finishing leaves a whole adapter
            write(stage())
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
        fits = old.trainable is None and dense.fits_over(key, old.key)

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
            self._known.pop(name)
            self._versions.pop(name, None)
            self._unload(name)

        self.change(delete)

    def _evict(self, name: str) -> None:
        adapter, known = self._selection.adapters[name], self._known[name]
        if known.on_host is None or known.copied is not adapter:
            parts = [layer._copy_to_host(adapter.id) for layer in self._layers]
            known.on_host = self._dense.on_host(adapter.key, parts)
        self._unload(name)

    def _unload(self, name: str) -> None:
        self._free(self._selection.adapters.pop(name, None))

    def _free(self, adapter: LoadedAdapter | None) -> None:
        if adapter is not None:
            self._dense.drop(adapter.key)
            for layer in self._layers:
                layer.unload_adapter(adapter.id)

    def _free_unused(self) -> None:
        self._dense.take_new_layers()
        adapters = self._selection.adapters
        for name in adapters.keys() - self._known.keys() - {BASE}:
            del adapters[name]
        self._dense.drop_unused()
        used = {adapter.id for adapter in adapters.values()}
        for layer in self._layers:
            for id in set(layer.adapters) - used:
                layer.unload_adapter(id)

    def _sizes(self, names: Collection[str]) -> dict[str, int]:
        return {name: self._known[name].size for name in names if name in self._known}

    def _have_room_for(self, sizes: dict[str, int]) -> bool:
        return len(sizes) <= self._slots and sum(sizes.values()) <= self._bytes

    def _idle(self, wanted: Collection[str]) -> list[str]:
        """The least recently used comes first. Only this thread's call can use any, since others wait for the turn."""
        idle = self._selection.adapters.keys() - {BASE, *wanted, *self._turn.local.in_use, *self._selection.trainable}
        return sorted(idle, key=lambda name: self._known[name].last_use)

    def _make_room(self, wanted: dict[str, int], subject: str) -> None:
        kept = self._sizes([*self._selection.trainable, *self._turn.local.in_use]) | wanted
        if len(kept) > self._slots or sum(kept.values()) > self._most_bytes:
            limit = f"{self._slots} adapters" if len(kept) > self._slots else f"{self._most_bytes} bytes"
            raise InvalidArgumentError(
                f"{subject}: {list(kept)} would be resident at once, with {sum(kept.values())} bytes, and the limit is "
                f"{limit}; raise max_adapters, max_resident_adapters or max_resident_bytes"
            )
        while not self._have_room_for(self._sizes(self._selection.adapters) | kept) and (idle := self._idle(kept)):
            self._evict(idle[0])

    def _bring_in_active(self) -> None:
        if self._selection.enabled:
            self.bring_in([self._selection.active])

    # The rest is what continuous batching asks of a `Catalog`.

    def bring_in(self, names: Collection[str]) -> None:
        """They stay until the present use of the turn ends."""
        wanted, adapters = self._sizes(names), self._selection.adapters

        def install() -> None:
            self._make_room(wanted, "adapter_names")
            for name in wanted.keys() - adapters.keys():
                known = self._known[name]
                assert known.on_host is not None
                self._install(name, known.on_host, wanted)
                known.copied = adapters[name]

        if not wanted.keys() <= adapters.keys():
            self.change(install)
        for name in wanted:
            self._known[name].last_use = next(self._clock)
        self._turn.local.in_use |= wanted.keys()

    def check(self, name: str) -> None:
        self._selection.check(name, None)

    def check_mixable(self) -> None:
        """Nothing is ever merged."""

    def fit(self, names: Collection[str]) -> bool:
        return self._have_room_for(self._sizes([*self._selection.trainable, *names]))

    def version(self, name: str) -> Hashable:
        trainable = self._selection.trainable.get(name)
        return self._turn.weight_changes, self._versions.get(name), None if trainable is None else trainable.version()
