"""Which adapters a call without `adapter_names` gets, when several threads switch them.

PEFT keeps the active adapters, and whether they are disabled, in the model, for all threads at once. So one thread's
`with model.disable_adapter():` would disable everyone's adapters, and another thread could choose its adapter between
our `set_adapter` and our call.

To prevent that, this records what each has asked for. At the start of a turn, the model is put in the state that the
turn's thread wants: the choice on which it has a claim (see claims.py), or else the latest of any thread, and disabled
within a `disable_adapter` block.
"""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import FrameType

from ..._errors import InvalidArgumentError
from . import claims
from .claims import Choice
from .forwards import Forwards
from .scopes import Lasting, pass_settings_on, settings
from .switches import Switches


@dataclass(eq=False)
class Disabling(Lasting):
    """Marks the scope (see scopes.py) of a `disable_adapter` block."""

    choices: Choices
    context: Callable[[], AbstractContextManager[object]]  # the model's own, which acts on all threads
    thread: int
    ended: bool = False  # for its own thread; a job may still have it


State = tuple[tuple[str, ...] | None, bool, Disabling | None]
"""The active adapters, whether they are enabled, and any block that disables them."""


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
        self.forwards = Forwards()
        self._block: Disabling | None = None
        # The open blocks that a generator has entered. A server may resume it on any thread, with other variables.
        self.blocks_of_generators: dict[Disabling, FrameType] = {}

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
        found = next((it for it in blocks if not named or it.thread == threading.get_ident()), None)
        if found is None and self.blocks_of_generators:
            callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
            found = next((it for it, frame in list(self.blocks_of_generators.items()) if frame in callers), None)
        return found

    def _lift_block(self) -> None:
        if self._end_block is not None:
            with self.switches.keeping_trainable():
                self._end_block()
            self._end_block = self._block = None

    @property
    def is_in_ended_block(self) -> bool:
        return self._block is not None and self._block.ended

    def leave_block(self) -> bool:
        self._lift_block()
        return True

    def apply(self, named: bool = False) -> bool:
        """Puts the model in the state that this thread wants, and returns whether it was in another."""
        choice = self.wanted()
        names = self._names if named or choice is None or choice.deleted else choice.names
        enabled = choice is None or choice.enabled or (named and not choice.is_own)
        return self._set(names, enabled, self.block(named))

    def allows_names(self) -> bool:
        """Whether `adapter_names` from this thread would apply, and not be disabled."""
        choice = self.wanted()
        return (choice is None or choice.enabled or not choice.is_own) and self.block(named=True) is None

    def for_backward(self) -> State:
        if self._latest is None:
            self.catch_up()
        return self._names, bool(self._enabled), self._block

    def apply_for_backward(self, state: State) -> bool:
        return self._set(*state)

    def _set(self, names: tuple[str, ...] | None, enabled: bool, block: Disabling | None) -> bool:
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
            with ExitStack() as stack, self.switches.keeping_trainable():
                stack.enter_context(block.context())
                self._end_block, self._block = stack.pop_all().close, block
        return True

    def check_not_deleted(self) -> None:
        choice = self.wanted()
        if choice is not None and choice.deleted and choice.enabled and self._end_block is None:
            raise InvalidArgumentError(
                f"the active adapter, {choice.deleted!r}, was deleted; call set_adapter, or pass adapter_names"
            )

    def _sparing_others(self) -> AbstractContextManager[None]:
        """PEFT's switches freeze every adapter that they do not activate, but another thread may be training one."""
        me = threading.current_thread()
        others = [it for it in self._all if it.maker and it.maker() not in (None, me) and not it.is_own]
        return self.switches.keeping_trainable({name for choice in others for name in choice.names})

    def _record(self, choice: Choice) -> None:
        pass_settings_on()
        claims.give_up(self)
        claims.hold(choice)
        self._latest = choice

    def set_adapter(self, switch: Callable[[], object]) -> None:
        """Runs the model's own method, and records its result as this thread's choice."""
        self.catch_up()
        self._lift_block()
        self._names = None
        try:
            with self._sparing_others():
                switch()
        finally:
            self._names = self.switches.names()
        self.activated()
        self.apply()

    def set_enabled(self, enabled: bool, switch: Callable[[], object]) -> None:
        choice = self.kept()
        self._lift_block()
        self._enabled = None
        with self._sparing_others():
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
        """Whoever had chosen this adapter must choose again, but for a deleter who had chosen others with it."""
        deleters = self.wanted()
        for choice in self._all:
            if name in choice.names:
                choice.names = tuple(other for other in choice.names if other != name)
                choice.deleted = choice.deleted if choice is deleters and choice.names else name
        self._names = self.switches.names()

    def lose_all(self) -> None:
        """The model has no adapters any more, as after `merge_and_unload`, so everyone gets its weights."""
        for choice in self._all:
            choice.names, choice.deleted = (), None
        self._names, self.forwards = (), Forwards()
