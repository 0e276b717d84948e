"""One call of a layer's experts, on moiety."""

from __future__ import annotations

from typing import Any

import torch

from . import LOG, dispatch
from .takeover import Takeover
from .weights import PoolTensors


@torch.compiler.disable  # type: ignore[untyped-decorator]
def serve(runner: Any, batch: Any, info: Any, lora: Any) -> Any:
    """If moiety refuses the call, it raises before it has written anything."""
    takeover = Takeover.of(runner.config)
    dispatch.check_call(runner, batch, lora)
    pool = None if lora is None else PoolTensors.of(lora)
    experts = takeover.experts(runner.config, info, pool, dispatch.is_all_to_all(batch))
    result = dispatch.run(experts, runner, batch, lora)
    LOG.takeover(takeover.description, type(batch).__name__, lora is not None)
    return result
