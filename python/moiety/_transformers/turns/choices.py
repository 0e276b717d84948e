"""Which adapters a call without `adapter_names` gets, when several threads switch them.

PEFT keeps the active adapters, and whether they are disabled, in the model, for all threads at once. So one thread's
`with model.disable_adapter():` would disable everyone's adapters, and another thread could choose its adapter between
our `set_adapter` and our call.

To prevent that, this records what each has asked for. At the start of a turn, the model is put in the state that the
turn's thread wants: the choice on which it has a claim (see claims.py), or else the latest of any thread, and disabled
within a `disable_adapter` block.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from ..._errors import InvalidArgumentError
from . import claims
from .claims import Choice
from .scopes import pass_settings_on, settings
from .switches import Switches


@dataclass(frozen=True, eq=False)
class Disabling:
    """Marks the scope (see scopes.py) of a `disable_adapter` block."""

    choices: Choices
    context: Callable[[], AbstractContextManager[object]]  # the model's own, which acts on all threads
    thread: int


class Choices:
    """The state of one model. Only the holder of its turn changes it, so it needs no lock of its own."""

    def __init__(self, switches: Switches) -> None:
        self.switches = switches
        self._latest: Choice | None = None  # None until the first switch or change
        self._all: weakref.WeakSet[Choice] = weakref.WeakSet()
        # What the model is set to. Each is None during a switch, so that the next turn mends an interrupted one.
        self._names: tuple[str, ...] | None = None
        self._enabled: bool | None = True
        self._end_block: Callable[[], object] | None = None  # set while the model is in a `disable_adapter` block

    def for_a_copy(self) -> dict[str, object]:
        """The arguments of `begin_as_copy`. The copy starts with this thread's choice, whoever has the turn."""
        choice = self.wanted()
        return {
            "choice": choice and (choice.names, choice.enabled, choice.deleted),
            "present": (self._names, self._enabled),
            "in_anothers_block": self._end_block is not None and self.block() is None,
        }

    def begin_as_copy(
        self,
        choice: tuple[tuple[str, ...], bool, str | None] | None,
        present: tuple[tuple[str, ...] | None, bool | None],
        in_anothers_block: bool,
        end_block: Callable[[], object],
    ) -> None:
        self._latest = choice and self._new(*choice)
        self._names, self._enabled = present
        self._end_block = end_block if in_anothers_block else None

    def _new(self, names: tuple[str, ...], enabled: bool = True, deleted: str | None = None) -> Choice:
        choice = Choice(weakref.ref(self), names, enabled, deleted)
        self._all.add(choice)
        return choice

    def catch_up(self) -> None:
        """Adds to the present choice a switch that went round the model's methods, as when PEFT wraps the model."""
        names = self.switches.names()
        if self._latest is None:
            self._latest = self._new(names)
        elif self._names is None:
            return
        for choice in self._all:
            if choice.names == self._names and not choice.deleted:
                choice.names = names
        self._names = names

    def wanted(self) -> Choice | None:
        return claims.find(self) or self._latest

    def kept(self) -> Choice:
        """A copy of this thread's choice, which nobody's later choice replaces."""
        self.catch_up()
        choice = self.wanted()
        assert choice is not None
        return self._new(choice.names, choice.enabled, choice.deleted)

    def block(self, named: bool = False) -> Disabling | None:
        # A home-made pool may happen to start a worker during someone's block, and the worker then inherits the block.
        # So a call with `adapter_names` heeds only its own thread's.
        blocks = (it for it in settings() if isinstance(it, Disabling) and it.choices is self)
        return next((it for it in blocks if not named or it.thread == threading.get_ident()), None)

    def _lift_block(self) -> None:
        if self._end_block is not None:
            self._end_block()
            self._end_block = None

    def apply(self, named: bool = False) -> bool:
        """Puts the model in the state that this thread wants, and returns whether it was in another."""
        choice, block = claims.find(self) if named else self.wanted(), self.block(named)
        names = self._names if named or choice is None or choice.deleted else choice.names
        enabled = choice is None or choice.enabled
        if (names, enabled, block is None) == (self._names, self._enabled, self._end_block is None):
            return False
        self._lift_block()
        if names is not None and names != self._names:
            self.catch_up()
            self._names = None
            self.switches.activate(names)
            self._names = names
        if enabled != self._enabled:
            self._enabled = None
            self.switches.enable(enabled)
            self._enabled = enabled
        if block is not None:
            with ExitStack() as stack:
                stack.enter_context(block.context())
                self._end_block = stack.pop_all().close
        return True

    def begin_call(self, named: bool) -> None:
        choice = self.wanted()
        claims.note_call(self)
        if choice is not None and choice.deleted and choice.enabled and not named and self._end_block is None:
            raise InvalidArgumentError(
                f"the active adapter, {choice.deleted!r}, was deleted; call set_adapter, or pass adapter_names"
            )

    def _record(self, choice: Choice) -> None:
        pass_settings_on()
        claims.mark_replaced(self)
        claims.hold(choice)
        self._latest = choice

    def set_adapter(self, switch: Callable[[], object]) -> None:
        """Runs the model's own method, and records its result as this thread's choice."""
        self.catch_up()
        self._lift_block()
        self._names = None
        try:
            switch()
        finally:
            self._names = self.switches.names()
        self.activated()
        self.apply()

    def set_enabled(self, enabled: bool, switch: Callable[[], object]) -> None:
        choice = self.kept()
        self._lift_block()
        self._enabled = None
        switch()
        choice.enabled = self._enabled = enabled
        self._record(choice)
        self.apply()

    def activated(self) -> None:
        """Records the model's active adapters as this thread's choice."""
        own, names = claims.find(self), self.switches.names()
        self._record(self._new(names, own is None or own.enabled))
        self._names = names

    def lose(self, name: str) -> None:
        """Whoever had chosen only this adapter must choose again. PEFT would give them another tenant's."""
        for choice in self._all:
            if name in choice.names:
                choice.names = tuple(other for other in choice.names if other != name)
                choice.deleted = None if choice.names else name
        self._names = self.switches.names()

    def lose_all(self) -> None:
        """The model has no adapters any more, as after `merge_and_unload`, so everyone gets its weights."""
        for choice in self._all:
            choice.names, choice.deleted = (), None
        self._names = ()
