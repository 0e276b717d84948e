"""Which adapters a call without `adapter_names` gets, when several threads use `set_adapter` and `disable_adapter`.

PEFT keeps both in the model, for all threads at once. So one thread's `with model.disable_adapter():` would disable
everyone's adapters, and another thread could choose its adapter between our `set_adapter` and our call.

To prevent that, this records what each thread has asked for. At the start of a turn, the model is put in the state that
the turn's thread wants: disabled only if that thread is in such a block, and with the adapter that it has just chosen.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from ..._errors import InvalidArgumentError
from .scopes import inherited_settings, own_settings


@dataclass(frozen=True, eq=False)
class Disabling:
    """Marks the scope (see scopes.py) of a `disable_adapter` block."""

    choices: Choices
    context: Callable[[], AbstractContextManager[object]]  # the model's own, which acts on all threads


class _Next(threading.local):
    choose: Callable[[], object] | None = None  # repeats this thread's `set_adapter`, until it has made a call


class Choices:
    """The state of one model. Only the holder of its turn uses it, so it needs no lock of its own."""

    def __init__(self) -> None:
        self.deleted: str | None = None  # the active adapter, if it was deleted and no other has been chosen since
        self.switches = 0  # how often it has put the model in another state
        self._disabled: Callable[[], object] | None = None  # while adapters are disabled, what enables them
        self._latest: Callable[[], object] | None = None  # repeats the last `set_adapter` of any thread
        self._next = _Next()

    def _disabling(self, named: bool) -> Disabling | None:
        # A thread pool may happen to start a worker during someone's block, and the worker then inherits the block. So
        # a call with `adapter_names` ignores inherited blocks.
        settings = own_settings() if named else own_settings() + inherited_settings()
        return next((it for it in settings if isinstance(it, Disabling) and it.choices is self), None)

    @property
    def disabled_by_another_thread(self) -> bool:
        return self._disabled is not None and self._disabling(named=False) is None

    def mark_disabled(self, enable: Callable[[], object]) -> None:
        self._disabled = enable

    def enable_or_disable(self, named: bool) -> None:
        """Disables the model's adapters if this thread is in a `disable_adapter` block, and enables them if not."""
        disabling = self._disabling(named)
        if disabling is not None and self._disabled is None:
            self.switches += 1
            with ExitStack() as stack:
                stack.enter_context(disabling.context())
                self._disabled = stack.pop_all().close
        elif disabling is None and self._disabled is not None:
            self.switches += 1
            self._disabled()
            self._disabled = None

    def chosen(self, choose: Callable[[], object] | None) -> None:
        """Records the call that has just set the active adapter, so that it can be repeated. None if it cannot be."""
        self._latest = self._next.choose = choose
        self.deleted = None

    def lose_active(self, name: str) -> None:
        self._latest, self.deleted = None, name

    def _repeat(self, choose: Callable[[], object] | None) -> None:
        self.switches += 1
        if choose is not None:
            choose()

    def begin_call(self, named: bool, whole: bool) -> Callable[[], object] | None:
        """Gives a thread's first call after its `set_adapter` that adapter, even if another thread has chosen since.

        It then returns a function that restores the other thread's choice. `whole` is false for a single layer, which
        must not switch in the middle of a call.
        """
        choose, self._next.choose = self._next.choose, None
        if named or self._disabled is not None:
            return None
        if whole and choose is not None and choose is not self._latest:
            self._repeat(choose)
            return partial(self._repeat, self._latest)
        if self.deleted is not None:
            raise InvalidArgumentError(
                f"the active adapter, {self.deleted!r}, was deleted; call set_adapter, or pass adapter_names"
            )
        return None
