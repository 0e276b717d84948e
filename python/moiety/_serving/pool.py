"""One layer's part of an engine's LoRA pool, which moiety reads in place. The engine overwrites its slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._block import Options
from .._config import Lora
from .._errors import UnsupportedError
from .._experts import Experts
from .refusals import refuse_during_capture

RANK_STEP = 8  # a GPU reads B's rows in pieces of 16 bytes


@dataclass(frozen=True)
class Pool:
    """For S slots of R ranks. An expert axis of 1 serves every expert, and the adapters' scales are in B."""

    factors: dict[str, tuple[Any, Any]]  # for each target, A [S, E, R, in] and B [S, E, out, R]

    @property
    def options(self) -> Options:
        slots, _, rank, _ = self.factors["down"][0].shape
        return {"max_adapters": slots, "max_rank": rank}

    def attach_to(self, experts: Experts) -> None:
        down_a = self.factors["down"][0]
        if down_a.is_cuda and (rank := down_a.shape[2]) % RANK_STEP:
            raise UnsupportedError(f"the LoRA pool has rank {rank}; make --max-lora-rank a multiple of 8")
        refuse_during_capture(down_a)
        for slot in range(len(down_a)):
            targets = {target: Lora(a[slot], b[slot]) for target, (a, b) in self.factors.items()}
            experts.attach_adapter(slot, targets, check_finite=False)
