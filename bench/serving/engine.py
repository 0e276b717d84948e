"""What the two engines look like to a script. An engine's process must call `engine_class` at its top level."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

ENGINES = ("sglang", "vllm")
TOOK_OVER, FELL_BACK = "moiety runs the experts", "leaves experts"  # in the plug-ins' logs

Prompts = Sequence[list[int]]
Adapters = Sequence[Path | None]


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: Path
    scratch: Path
    """A folder for this engine alone."""
    adapters: Sequence[Path] = ()
    """Those that the engine starts with. It has a slot for each."""
    rank: int = 16
    decode_graphs: Sequence[int]
    prefill_graphs: Sequence[int]
    kv_tokens: int
    ranks: int = 1
    """They all share the first GPU."""
    expert_parallel: bool = False
    fill_weights: Callable[[Any], None] | None = None
    """If given, it writes the model's parameters, and no checkpoint is read."""
    before_loading: Callable[[], None] | None = None
    """Called before such a model takes its memory."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """More arguments of the engine's own."""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    """The prompt, and then what was generated."""
    logprobs: list[float]
    """Of each token but the first."""


class Engine(abc.ABC):
    """It generates greedily, and never stops early."""

    @abc.abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @abc.abstractmethod
    def generate(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> None: ...

    @abc.abstractmethod
    def generate_with_logprobs(self, prompts: Prompts, adapters: Adapters, new_tokens: int) -> list[Reply]: ...

    @abc.abstractmethod
    def call_in_workers(self, function: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def update_weights(self, model: Path) -> None: ...


def environment(engine: str, with_moiety: bool) -> dict[str, str]:
    """Engines would report their usage, and find their own address by aiming a socket outside."""
    local = dict.fromkeys(("SGLANG_HOST_IP", "VLLM_HOST_IP"), "127.0.0.1")
    local |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    on = ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "NCCL_IB_DISABLE", "PYTHONUNBUFFERED")
    return local | dict.fromkeys(on, "1") | {f"MOIETY_{engine.upper()}": str(int(with_moiety))}


def engine_class(engine: str) -> type[Engine]:
    """Also prepares this process. The engines spawn their workers, which run the script's top level again."""
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL lets ranks share a GPU only if it takes them for two hosts
    found: type[Engine] = import_module(f"serving.{engine}_engine").ENGINE
    return found
