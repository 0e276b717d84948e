"""What the plug-in decides for SGLang's adapters: a back end, the pool's rank, and where shared experts run."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.lora_hook import _targets_routed_experts
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

from .._serving.pool import RANK_STEP
from . import LOG
from .lora_v2 import takes

Original = Callable[..., Any]

_DEFAULT = "csgmv"
_FASTEST = "triton_v2"
_OWN_LORA_CODE = ("inkling", "beam")  # these models are built for the back end that the arguments name


def _why_not_the_fastest(model: Any, layers: list[Any]) -> str | None:
    settings, parallel = get_exec(), get_parallel()
    reasons = {
        "an all-to-all": not get_moe_a2a_backend().is_none(),
        "context parallelism": parallel.attn_cp_size > 1,
        "two-batch overlap": settings.overlap.enable_two_batch_overlap,
        "deterministic inference": settings.deterministic.enable_deterministic_inference,
        "SGLANG_EXPERIMENTAL_LORA_OPTI": envs.SGLANG_EXPERIMENTAL_LORA_OPTI.get(),
        "this model's own LoRA code": any(name in type(model).__module__ for name in _OWN_LORA_CODE),
        "experts that stay with SGLang": not all(map(takes, layers)),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose_backend(model: Any) -> str:
    layers = [each for each in model.modules() if isinstance(each, FusedMoE)]
    if not layers:
        return _DEFAULT
    if get_parallel().attn_dp_enabled:
        name, why = "triton", "the only one for data-parallel attention"
    elif not next(model.parameters()).is_cuda:
        name, why = _DEFAULT, f"since {_FASTEST} is for GPUs"
    elif reason := _why_not_the_fastest(model, layers):
        name, why = _DEFAULT, f"since {_FASTEST} does not suit {reason}"
    else:
        name, why = _FASTEST, "the fastest"
    LOG.logger.info(f"moiety chose the LoRA back end {name} for dense adapters, {why}; --lora-backend names another")
    return name


def _make_manager(original: Original, manager: Any, *arguments: Any, **options: Any) -> None:
    """Only the command line, or the call that made the engine, tells the default from a choice of it."""
    if options.get("lora_backend") == _DEFAULT and not re.search(
        r"\blora[-_]backend\b", options["server_args"].launch_command or ""
    ):
        options["lora_backend"] = choose_backend(options["base_model"])
    original(manager, *arguments, **options)


def _round_rank(result: None, manager: Any, *arguments: Any, **options: Any) -> None:
    if manager.device.type == "cuda":
        manager.max_lora_rank += -manager.max_lora_rank % RANK_STEP


def _place_shared_experts(original: Original, *arguments: Any, **options: Any) -> Any:
    """GLM and DeepSeek add their shared expert to the routed ones, where the LoRA pool has no place for it."""
    layout, lora = original(*arguments, **options), get_lora()
    insists = layout.use_waterfill or get_exec().moe.enforce_shared_experts_fusion
    if not layout.num_fused_shared_experts or insists or not lora.enable_lora or not _targets_routed_experts(lora):
        return layout
    LOG.logger.info("moiety keeps the shared experts apart from the routed ones, which have adapters")
    return SharedExpertsConfig(fusion_disabled=True, appended_by_layer=layout.appended_by_layer)


_MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"
HOOKS: dict[str, tuple[Original, Any]] = {
    f"{_MANAGER}.__init__": (_make_manager, HookType.AROUND),
    f"{_MANAGER}.init_lora_shapes": (_round_rank, HookType.AFTER),
    "sglang.srt.layers.moe.utils.resolve_shared_experts_config": (_place_shared_experts, HookType.AROUND),
}
