"""The handler for `generate`, which makes each of its calls one turn.

If each step took the turn by itself, another thread could swap the adapter in the middle of a sequence.
"""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin

from ..._errors import UnsupportedError
from .decoding.loop import with_graphs
from .entries import Entry
from .turn import Use, runs_around_compiled_code


def _refuse_beams(model: Any, keywords: dict[str, Any]) -> None:
    config = keywords.get("generation_config")
    asked = (keywords.get("num_beams"), getattr(config, "num_beams", None), model.generation_config.num_beams)
    if next(filter(None, asked), 1) > 1:
        raise UnsupportedError("num_beams: beams change places, so their routing cannot be recorded or replayed")


@runs_around_compiled_code
def generate(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    turn = entry.turn

    @runs_around_compiled_code
    def run() -> Any:
        if turn.tape is not None:
            _refuse_beams(entry.module, keywords)
        turn.local.generation = turn.local.generation or object()
        if not isinstance(entry.module, GenerationMixin):  # PEFT's models pass the call on
            return method(*arguments, **keywords)
        return method(*arguments, **with_graphs(entry, arguments, keywords))

    return turn.run(Use.CALL, run, entry.is_named(keywords))
