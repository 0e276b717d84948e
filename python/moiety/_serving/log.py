"""A plug-in's messages. Each is logged once in a process, however many layers and calls it concerns."""

import logging


class Log:
    def __init__(self, engine: str, logger: str) -> None:
        self.logger = logging.getLogger(logger)
        self.said: set[str] = set()
        self._engine = engine

    def _once(self, level: int, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            self.logger.log(level, message)

    def takeover(self, weights: str, batch: str, with_adapters: bool) -> None:
        adapters = f", with {self._engine}'s LoRA pool read in place" if with_adapters else ""
        self._once(logging.INFO, f"moiety runs the experts for {batch}: {weights}{adapters}")

    def fallback(self, reason: str) -> None:
        self._once(logging.WARNING, f"moiety leaves experts to {self._engine}: {reason}")
