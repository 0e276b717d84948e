"""Who has a claim on a choice of adapters: the thread or asyncio task that made it, and what that has started since.

The maker keeps its choice until it chooses again. The threads and tasks that it starts share the choice, until one of
them or the maker chooses again. If they shared it for ever, a server that chose at start-up could never switch. A job
(see scopes.py) keeps the choice to its end, so the maker may choose for the next one at once.
"""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

Holder = weakref.ref[object]


@dataclass(eq=False)
class Choice:
    """What calls without `adapter_names` get."""

    model: weakref.ref[object]  # weak, since a thread's claims would otherwise keep every model alive
    names: tuple[str, ...]
    enabled: bool = True
    deleted: str | None = None  # an adapter of it that was deleted, so that its calls must raise
    maker: Holder | None = None  # None once the maker has chosen again
    replaced: bool = False  # whether anyone with a claim on it has chosen again

    @property
    def is_own(self) -> bool:
        return self.maker == _holder()


@dataclass(frozen=True)
class _Claim:
    choice: Choice
    job: Holder | None = None  # the job that keeps it. The job's variables are copied to its tasks, which only share

    @property
    def holds(self) -> bool:
        return not self.choice.replaced or _holder() in (self.choice.maker, self.job)


@dataclass
class Returned:
    """What a task's jobs have chosen. A task calls `set_adapter` in a job only so as not to block."""

    task: Holder
    choices: list[Choice] = field(default_factory=list)


_claims: ContextVar[tuple[_Claim, ...]] = ContextVar("moiety_claims", default=())
_returned: ContextVar[Returned | None] = ContextVar("moiety_returned", default=None)


def _task() -> object:
    loop = asyncio._get_running_loop()
    return loop and asyncio.current_task(loop)


def _holder() -> Holder:
    return weakref.ref(_task() or threading.current_thread())


def _present() -> dict[object, _Claim]:
    """The claim for each model."""
    returned = _returned.get()
    while returned and returned.choices and returned.task == _holder():
        hold(returned.choices.pop(0))
    return {claim.choice.model(): claim for claim in reversed(_claims.get())}


def find(model: object) -> Choice | None:
    """The choice on which this thread or task has a claim."""
    claim = _present().get(model)
    return claim.choice if claim and claim.holds else None


def hold(choice: Choice) -> None:
    """Makes it this thread's or task's own, in place of its claims for that model."""
    choice.maker = _holder()
    others = [claim for claim in _claims.get() if claim.choice.model() not in (None, choice.model())]
    _claims.set((_Claim(choice), *others))


def give_up(model: object) -> None:
    """For one who is about to choose again. A thread does nothing while its tasks run, so they choose for it too."""
    if claim := _present().get(model):
        claim.choice.replaced = True
        if claim.choice.maker in (_holder(), weakref.ref(threading.current_thread())):
            claim.choice.maker = None


def to_hand_on() -> list[Choice]:
    return [claim.choice for claim in _present().values() if not claim.choice.replaced or claim.job == _holder()]


def share(handed: list[Choice]) -> None:
    _claims.set(tuple(map(_Claim, handed)))


def place_for_returns() -> Returned | None:
    if not _task():
        return None
    returned = _returned.get()
    if returned is None or returned.task != _holder():
        _returned.set(returned := Returned(_holder()))
    return returned


def _own() -> tuple[_Claim, ...]:
    return tuple(claim for claim in _claims.get() if claim.choice.is_own and claim.job is None)


@contextmanager
def in_job(handed: list[Choice], returned: Returned | None, one_worker: bool) -> Iterator[None]:
    """A worker's own choice, as from the pool's initializer, comes before the submitter's.

    What a job chooses does not stay with its worker, since the next job may be another tenant's. But a pool of one
    worker stands for a thread.
    """
    own = _own()
    try:
        _claims.set((*own, *(_Claim(choice, _holder()) for choice in handed)))
        yield
    finally:
        made = [claim.choice for claim in _own() if claim not in own]
        if one_worker and returned is None:
            own = _own()
        else:
            for choice in made:
                choice.maker = None
        _claims.set(own)
        if returned is not None:
            returned.choices += made
