"""Handlers for transformers' continuous batching, which runs a model's steps on a thread of its own.

Its manager knows nothing of adapters. Here a request takes an adapter's name, which stepping.py then honours. One
without a name gets the adapters that the manager's maker had chosen, since the manager's thread holds that choice.
"""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...._errors import Error, InvalidArgumentError, UnsupportedError
from ...._graphs import wait_for_gpu
from ...common.names import BASE, check_count, check_list
from .. import claims
from ..entries import Entry
from ..scopes import open_scope, pass_settings_on
from ..turn import Turn, Use
from .catalog import Catalog, PeftCatalog
from .stepping import NAME, Stepper


class _NamedPrompt(list[int]):
    """Carries a name through the methods that pass on prompts alone."""

    adapter_name: str


def _catalog_of(model: Any, turn: Turn) -> Catalog:
    catalog: Catalog = model._store if turn.is_loaded else PeftCatalog(model, turn)
    return catalog


def _check(catalog: Catalog, names: Sequence[str], argument: str) -> None:
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{argument}: expected an adapter's name for each request, got {list(names)!r}")
    try:
        for name in dict.fromkeys(names):
            catalog.check(name)
    except Error as error:
        raise type(error)(f"{argument}: {error}") from None


def _named(prompts: Sequence[Sequence[int]], names: Sequence[str], catalog: Catalog) -> list[_NamedPrompt]:
    if prompts or names:
        check_list(names)
    check_count(len(names), len(prompts))
    _check(catalog, names, "adapter_names")
    named = list(map(_NamedPrompt, prompts))
    for prompt, name in zip(named, names, strict=True):
        prompt.adapter_name = name
    return named


def generate_batch(entry: Entry, method: Any, /, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
    turn, names = entry.turn, keywords.pop("adapter_names", None)
    if keywords.get(NAME) is not None:
        raise InvalidArgumentError(f"{NAME}: generate_batch takes adapter_names, with a name for each prompt")

    def run() -> Any:
        if turn.tape is not None:
            raise UnsupportedError("generate_batch: its routing cannot be recorded or replayed; use generate")
        prompts = inputs
        if names is not None:  # checked here, since transformers would only log an error
            catalog = _catalog_of(entry.module, turn)
            prompts = _named(inputs, names, catalog)
            catalog.check_mixable()
            _check_one_default(_adapters_of_caller(turn))
        with turn.lent():
            return method(prompts, *arguments, **keywords)

    return turn.run(Use.CALL, run, named=names is not None)


def _adapters_of_caller(turn: Turn) -> tuple[str, ...]:
    choice = turn.choices.wanted()
    return choice.names if choice and choice.enabled and turn.choices.block() is None else ()


def _check_one_default(adapters: tuple[str, ...]) -> None:
    if len(adapters) > 1:
        raise UnsupportedError(f"requests cannot name adapters while several are active, as {list(adapters)} are")


def _without_name(check: Any, keywords: dict[str, Any]) -> None:
    check({key: value for key, value in keywords.items() if key != NAME})


class _Managed:
    """Replaces the methods of one manager that begin work. It is made within the turn."""

    def __init__(self, manager: Any, turn: Turn) -> None:
        self._manager, self._turn, self._catalog = manager, turn, _catalog_of(manager.model, turn)
        self._choice, self._block = turn.choices.kept(), turn.choices.block()
        self._adapters, self._weight_changes = _adapters_of_caller(turn), turn.weight_changes
        self._has_stepped = False  # since the manager was last started
        manager._moiety, manager.start, manager.warmup = self, self.start, self.warmup
        manager.add_request, manager.add_requests = self.add_request, self.add_requests
        manager._generation_loop_body = self._loop_body
        manager.logit_processor.check_kwargs = partial(_without_name, manager.logit_processor.check_kwargs)

    @property
    def is_current(self) -> bool:
        present = _adapters_of_caller(self._turn), self._turn.weight_changes
        return present == (self._adapters, self._weight_changes) and not self._choice.deleted

    def _check_caller(self) -> None:
        if (wanted := _adapters_of_caller(self._turn)) != self._adapters:
            raise InvalidArgumentError(
                f"this batching manager serves the adapters {list(self._adapters)}, but the caller has chosen "
                f"{list(wanted)}; pass {NAME}, or make a manager for those"
            )

    def start(self) -> None:
        def start_with_its_choice() -> None:
            pass_settings_on()
            claims.hold(self._choice)
            if self._block is not None:
                open_scope(self._block)
            type(self._manager).start(self._manager)

        self._check_caller()
        self._has_stepped = False
        if hasattr(self._manager.batch_processor, "_moiety"):
            self._manager.batch_processor._moiety.forget_versions()
        contextvars.copy_context().run(start_with_its_choice)  # in a copy, so that only the new thread keeps it

    def warmup(self, *arguments: Any, **keywords: Any) -> None:
        def capture_graphs() -> None:
            self._check_caller()
            self._catalog.bring_in(self._adapters)
            type(self._manager).warmup(self._manager, *arguments, **keywords)
            self._take_over(self._manager.batch_processor)

        self._turn.run(Use.HOLD, capture_graphs)

    def _take_over(self, processor: Any) -> None:
        if not hasattr(processor, "_moiety"):
            Stepper(processor, self._manager.model, self._turn, self._catalog, self._adapters)

    def _loop_body(self, processor: Any, *arguments: Any, **keywords: Any) -> Any:
        self._take_over(processor)
        # transformers has just cleared its input tensors on one stream, and will copy to them on another without a
        # wait. On a busy GPU, the first step's inputs could then be cleared after their copy.
        if not self._has_stepped and (device := self._manager.model.device).type == "cuda":
            wait_for_gpu(device.index)
        self._has_stepped = True
        return type(self._manager)._generation_loop_body(self._manager, processor, *arguments, **keywords)

    def add_requests(self, inputs: Any, *arguments: Any, adapter_names: Any = None, **keywords: Any) -> Any:
        prompts = inputs if adapter_names is None else _named(inputs, adapter_names, self._catalog)
        return type(self._manager).add_requests(self._manager, prompts, *arguments, **keywords)

    def add_request(self, input_ids: Any, *arguments: Any, adapter_name: Any = None, **keywords: Any) -> Any:
        """It does not take the turn, so it need not wait for a step. The step checks the name again."""
        if keywords.pop("adapter_names", None) is not None:
            raise InvalidArgumentError(f"adapter_names: add_request takes one {NAME}")
        if (name := getattr(input_ids, NAME, adapter_name)) is None:
            self._check_caller()
        else:
            _check_one_default(self._adapters)
            _check(self._catalog, [name], NAME)
            keywords[NAME] = name if self._turn.choices.allows_names() else BASE
        return type(self._manager).add_request(self._manager, input_ids, *arguments, **keywords)


def init_continuous_batching(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """transformers can keep a manager between calls. This drops it if it is of another choice, or other weights."""

    def make() -> Any:
        kept = vars(entry.module).get("_cached_continuous_batching_manager")
        if kept is not None and not (hasattr(kept, "_moiety") and kept._moiety.is_current):
            entry.module.destroy_cached_continuous_batching_manager()
        manager = method(*arguments, **keywords)
        if not hasattr(manager, "_moiety"):
            _Managed(manager, entry.turn)
        return manager

    return entry.turn.run(Use.HOLD, make)
