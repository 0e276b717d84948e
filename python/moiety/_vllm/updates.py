"""Keeps moiety in step with updates of the weights.

A step may only replay a graph, and then runs none of a layer's Python. So whatever an update has left undone is
finished before the step starts.
"""

from __future__ import annotations

import weakref
from typing import ClassVar

from .._serving.packed import close_open_layer


class Follower:
    """What must act between an update and the next step."""

    _every: ClassVar[weakref.WeakSet[Follower]] = weakref.WeakSet()
    _is_due: ClassVar[bool] = False

    def __init__(self) -> None:
        self._every.add(self)

    def follow_update(self) -> None:
        raise NotImplementedError


def note_update() -> None:
    Follower._is_due = True


def finish_updates() -> None:
    close_open_layer()
    if Follower._is_due:
        for follower in list(Follower._every):
            follower.follow_update()
        Follower._is_due = False
