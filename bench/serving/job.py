"""One engine to be timed, as `bench/engines.py` and the engine's process both see it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from workload import ADAPTERS

from .paths import PATHS, EnginePath


@dataclass(frozen=True)
class Job:
    """The two tell each other their progress by files: "load", "ready", and for each turn "turn N" and "done N".

    The last turn, which follows "finish", writes the rows.
    """

    engine: str
    weights: str
    name: str
    work: Path

    def __str__(self) -> str:
        return f"{self.engine}-{self.weights}-{self.name}"

    @property
    def path(self) -> EnginePath:
        return PATHS[self.engine][self.name]

    @property
    def options(self) -> dict[str, object]:
        return {**self.path.options, **self.path.options_by_weights.get(self.weights, {})}

    @property
    def model(self) -> Path:
        return self.scratch / "model"

    @property
    def adapters(self) -> list[Path]:
        return [self.work / f"adapter{index}" for index in range(ADAPTERS if self.path.with_adapters else 0)]

    @property
    def scratch(self) -> Path:
        return self.work / str(self)

    @property
    def rows_file(self) -> Path:
        return self.scratch / "rows.json"

    def announce(self, step: str) -> None:
        (self.scratch / step).touch()

    def reached(self, step: str) -> bool:
        return (self.scratch / step).exists()

    def wait_for(self, step: str) -> None:
        while not self.reached(step):
            time.sleep(0.05)
