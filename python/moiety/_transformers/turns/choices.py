"""Which adapters a call without `adapter_names` gets, when threads use `set_adapter` and `disable_adapter`.

A model has one state for both. So each turn first puts the model in the state that its own thread has asked for.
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
    """The setting of a `disable_adapter` block."""

    choices: Choices
    context: Callable[[], AbstractContextManager[object]]  # the model's own, which acts on all threads


class _Next(threading.local):
    choose: Callable[[], object] | None = None  # repeats this thread's `set_adapter`, until it has made a call


class Choices:
    """Only the holder of the model's turn uses it."""

    def __init__(self) -> None:
        self.deleted: str | None = None  # the active adapter, if it was deleted and no other has been chosen since
        self.switches = 0  # how often it has put the model in another state
        self._disabled: Callable[[], object] | None = None  # enables the adapters again
        self._latest: Callable[[], object] | None = None
        self._next = _Next()

    def _disabling(self, named: bool) -> Disabling | None:
        # A pool's worker may start within someone's block by chance, so names count for more than what it inherits.
        settings = own_settings() if named else own_settings() + inherited_settings()
        return next((it for it in settings if isinstance(it, Disabling) and it.choices is self), None)

    @property
    def disabled_by_another_thread(self) -> bool:
        return self._disabled is not None and self._disabling(named=False) is None

    def mark_disabled(self, enable: Callable[[], object]) -> None:
        self._disabled = enable

    def enable_or_disable(self, named: bool) -> None:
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
        """`choose` has just set the active adapter. None if something else did, which cannot be repeated."""
        self._latest = self._next.choose = choose
        self.deleted = None

    def lose_active(self, name: str) -> None:
        self._latest, self.deleted = None, name

    def _repeat(self, choose: Callable[[], object] | None) -> None:
        self.switches += 1
        if choose is not None:
            choose()

    def begin_call(self, named: bool, whole: bool) -> Callable[[], object] | None:
        """A thread's call after its `set_adapter` gets that adapter. Returns what gives the others theirs back."""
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
