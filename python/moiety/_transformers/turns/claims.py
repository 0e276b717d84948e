"""Who has a claim on a choice of adapters: the thread or asyncio task that made it, and what that has started since.

The maker keeps its choice until it chooses again. The threads, jobs and tasks that it starts share the choice, until
one of them or the maker chooses again. If they shared it for ever, a server that chose at start-up could never switch.
A job keeps it to its end, and a new thread for its first call, so the maker may choose for the next one at once.
"""

from __future__ import annotations

import asyncio
import enum
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace


@dataclass(eq=False)
class Choice:
    """What calls without `adapter_names` get."""

    model: weakref.ref[object]  # weak, since a thread's claims would otherwise keep every model alive
    names: tuple[str, ...]
    enabled: bool = True
    deleted: str | None = None  # the last of its adapters, once all of them are deleted
    replaced: bool = False  # whether anyone with a claim on it has chosen again


class Until(enum.Enum):
    """How long a holder keeps a choice even though it is replaced."""

    FIRST_CALL = enum.auto()
    END_OF_JOB = enum.auto()
    OWN_NEXT_CHOICE = enum.auto()


@dataclass(frozen=True)
class Claim:
    choice: Choice
    holder: weakref.ref[object] | None  # a task's variables are copied to the tasks that it starts, which only share
    until: Until


_claims: ContextVar[tuple[Claim, ...]] = ContextVar("moiety_claims", default=())


def _holder() -> weakref.ref[object]:
    loop = asyncio._get_running_loop()
    return weakref.ref((loop and asyncio.current_task(loop)) or threading.current_thread())


def _first(model: object) -> Claim | None:
    return next((claim for claim in _claims.get() if claim.choice.model() is model), None)


def find(model: object) -> Choice | None:
    """The choice on which this thread or task has a claim."""
    claim = _first(model)
    return claim.choice if claim and (not claim.choice.replaced or claim.holder == _holder()) else None


def hold(choice: Choice) -> None:
    """Takes the place of this thread's or task's claims for that model."""
    others = [claim for claim in _claims.get() if claim.choice.model() not in (None, choice.model())]
    _claims.set((Claim(choice, _holder(), Until.OWN_NEXT_CHOICE), *others))


def mark_replaced(model: object) -> None:
    if claim := _first(model):
        claim.choice.replaced = True


def note_call(model: object) -> None:
    claim = _first(model)
    if claim and claim.holder and claim.until is Until.FIRST_CALL:
        _claims.set(tuple(replace(it, holder=None) if it is claim else it for it in _claims.get()))


def to_hand_on() -> list[Choice]:
    return [it.choice for it in _claims.get() if it is _first(it.choice.model()) and not it.choice.replaced]


def begin_thread(handed: list[Choice]) -> None:
    _claims.set(tuple(Claim(choice, _holder(), Until.FIRST_CALL) for choice in handed))


def _own() -> tuple[Claim, ...]:
    holder = _holder()
    return tuple(claim for claim in _claims.get() if claim.until is Until.OWN_NEXT_CHOICE and claim.holder == holder)


@contextmanager
def in_job(handed: list[Choice], one_worker: bool) -> Iterator[None]:
    """A worker's own choice, as from the pool's initializer, comes before the submitter's.

    What a job chooses ends with it, since the next job may be another tenant's. A pool of one worker stands for a
    thread, so there it lasts.
    """
    own, holder = _own(), _holder()
    try:
        _claims.set((*own, *(Claim(choice, holder, Until.END_OF_JOB) for choice in handed)))
        yield
    finally:
        _claims.set(_own() if one_worker else own)
