"""The handler for `generate`, which makes each of its calls one turn.

If each step took the turn by itself, another thread could swap the adapter in the middle of a sequence.
"""

from __future__ import annotations

from typing import Any

from .entries import Entry
from .turn import Use, runs_around_compiled_code


@runs_around_compiled_code
def generate(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    turn = entry.turn

    @runs_around_compiled_code
    def run() -> Any:
        turn.local.generation = turn.local.generation or object()
        return method(*arguments, **keywords)

    return turn.run(Use.CALL, run, entry.is_named(keywords))
