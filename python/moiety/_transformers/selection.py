from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .names import BASE, check_count


@dataclass
class Selection:
    """Which adapters a model from `load_model` has, and which its present call uses."""

    ids: dict[str, int] = field(default_factory=lambda: {BASE: -1})
    active: str = BASE
    enabled: bool = True
    names: Sequence[str] | None = None
    generating: bool = False  # which repeats each sequence for beams and samples

    @torch.compiler.disable
    def change(self, **fields: object) -> None:
        """The layers read these while a graph runs, and the compiler would put off a write until the graph ends."""
        vars(self).update(fields)

    def for_all(self) -> str | None:
        """The one adapter of the whole batch, or None if it is mixed."""
        if not self.enabled:
            return BASE
        if self.names is None:
            return self.active
        return self.names[0] if len(set(self.names)) == 1 else None

    def for_each(self, sequences: int) -> Sequence[str]:
        names = self.names or ()
        copies = max(sequences // len(names), 1) if self.generating else 1
        names = names if copies == 1 else [name for name in names for _ in range(copies)]
        check_count(len(names), sequences)
        return names
