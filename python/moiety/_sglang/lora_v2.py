"""Runs the experts under SGLang's LoRA back end `triton_v2`, which has runners of its own in place of `MoeRunner`."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.lora.lora_moe_runners import LoRAInfo
from sglang.srt.plugins.hook_registry import HookType

from .._serving.refusals import REFUSALS
from . import LOG
from .load import quant_info_of, try_layer
from .serve import serve
from .takeover import Takeover

Original = Callable[..., Any]

_RANK_CHUNK = 16  # the ranks that a GPU multiplies at a time


class _Runner:
    """Stands where a `MoeLoraRunner` would."""

    derived_base_weights = None

    def __init__(self, layer: Any) -> None:
        self.backend: Any = None
        self._layer = layer
        Takeover.of(layer.moe_runner_config).replaces_v2_runner = True
        self._runner = MoeRunner(MoeRunnerBackend.TRITON, layer.moe_runner_config, lora_enabled=True)

    def reserve_stage_slab(self, **sizes: Any) -> None:
        """moiety takes its workspace at each call."""

    def run_base_only(self, dispatch_output: Any, **phase: Any) -> Any:
        return serve(self._runner, dispatch_output, quant_info_of(self._layer), None)

    def run(self, dispatch_output: Any, batch: Any) -> Any:
        # The pool's spare ranks hold zeros, so looking the ranks up only pays where whole chunks can be skipped.
        skips_ranks = batch.down_lora_a.shape[2] > _RANK_CHUNK
        lora = LoRAInfo(
            *(batch.gate_up_lora_a, batch.gate_up_lora_b, batch.down_lora_a, batch.down_lora_b),
            token_lora_mapping=batch.token_lora_mapping,
            lora_ranks=self.backend.batch_info.lora_ranks if skips_ranks else None,
            **dict.fromkeys(("seg_indptr", "req_to_lora", "adapter_enabled", "max_lora_rank", "num_experts")),
        )
        return serve(self._runner, dispatch_output, quant_info_of(self._layer), lora)


def takes(layer: Any) -> bool:
    try:
        try_layer(layer)
    except REFUSALS as error:
        LOG.fallback(str(error))
        return False
    return True


def _make_runner(original: Original, cls: Any, layer: Any, **options: Any) -> Any:
    return _Runner(layer) if takes(layer) else original(cls, layer, **options)


def _wrap_layer(original: Original, wrapper: Any, layer: Any, backend: Any, **options: Any) -> None:
    """SGLang pairs this back end only with a layer whose runner is one of `lora_*`."""
    if backend.name != "triton_v2" or not takes(layer):
        original(wrapper, layer, backend, **options)
        return
    own, layer.runner = layer.runner, SimpleNamespace(runner_backend=MoeRunnerBackend.LORA_TRITON)
    try:
        original(wrapper, layer, backend, **options)
    finally:
        layer.runner = own
    wrapper._moe_lora_runner.backend = backend


HOOKS: dict[str, tuple[Original, Any]] = {
    "sglang.srt.lora.moe.runner.MoeLoraRunner.from_layer": (_make_runner, HookType.AROUND),
    "sglang.srt.lora.layers.FusedMoEWithLoRA.__init__": (_wrap_layer, HookType.AROUND),
}
