"""The plug-in's messages. Each is logged once in a process, however many layers and calls it concerns."""

import logging
from functools import cache

LOGGER = logging.getLogger("moiety.sglang")


@cache
def log_takeover(weights: str, batch: str, with_adapters: bool) -> None:
    adapters = ", with SGLang's LoRA pool read in place" if with_adapters else ""
    LOGGER.info(f"moiety runs the experts for {batch}: {weights}{adapters}")


@cache
def log_fallback(reason: str) -> None:
    LOGGER.warning(f"moiety leaves experts to SGLang: {reason}")
