"""Where the plug-in enters SGLang."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._errors import InvalidArgumentError, UnsupportedError
from .._serving.packed import close_open_layer
from .._serving.refusals import REFUSALS
from . import LOG, dispatch, lora_manager, lora_v2, packing, peft_adapters, ranks
from .load import prepare_model
from .serve import serve
from .takeover import Takeover

Original = Callable[..., Any]


def _run(original: Original, runner: Any, dispatch_output: Any, quant_info: Any, lora_info: Any = None) -> Any:
    try:
        return serve(runner, dispatch_output, quant_info, lora_info if runner.lora_enabled else None)
    except REFUSALS as error:
        dispatch.check_fallback(dispatch_output, lora_info, error)
        if not Takeover.of(runner.config).engine_has_weights:
            raise UnsupportedError(f"{error}; SGLang cannot run it, since only moiety has the weights") from error
        LOG.fallback(str(error))
    return original(runner, dispatch_output, quant_info, lora_info)


def _after_load(result: None, model_runner: Any) -> None:
    prepare_model(model_runner)


def _update_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
    for takeover in Takeover.every:
        takeover.expect_update()
    try:
        return original(*args, **kwargs)
    finally:  # a failed update may have written some of them
        close_open_layer()
        for takeover in Takeover.every:
            takeover.follow_update()


def _show_parameters(wrapper: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Models look their experts up by name to update them, and silently skip those that LoRA's wrapper has renamed."""
    if isinstance(layer, FusedMoE):
        wrapper._parameters = layer._parameters
        for name in ("moe_tp_rank", "moe_tp_size", "moe_ep_rank", "moe_ep_size"):
            setattr(wrapper, name, getattr(layer, name))


def _check_adapter(result: None, adapter: Any, *args: Any, **kwargs: Any) -> None:
    """A value that is not finite would make every answer of that adapter NaN. SGLang reports this as a failed load."""
    dtypes = (each.params_dtype for each in adapter.base_model.modules() if isinstance(each, FusedMoE))
    largest = torch.finfo(next(dtypes, torch.float32)).max
    for layer in adapter.layers:
        for name, weight in layer.weights.items():
            scale = abs(adapter.scaling) if "lora_B" in name else 1
            if "experts" in name and weight.numel() and not float(weight.abs().max()) * scale <= largest:
                raise InvalidArgumentError(f"{name}: it has values that are not finite in the model's dtype")


_MODEL_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES = (
    f"{_UPDATER}.update_weights_from_disk",
    f"{_UPDATER}.update_weights_from_tensor",
    f"{_UPDATER}.update_weights_from_ipc",
    f"{_UPDATER}.load_weights_from_distributed",
    f"{_UPDATER}.end_weight_update",
    f"{_MODEL_RUNNER}.finalize_startup_weight_load",
    "sglang.srt.eplb.expert_location_updater.ExpertLocationUpdater.update",
    "sglang.srt.elastic_ep.expert_backup_client.ExpertBackupClient.update_weights",
)
_HOOKS: dict[str, tuple[Original, Any]] = {
    "sglang.srt.layers.moe.moe_runner.runner.MoeRunner.run": (torch.compiler.disable(_run), HookType.AROUND),
    f"{_MODEL_RUNNER}.initialize": (_after_load, HookType.AFTER),
    "sglang.srt.lora.layers.get_lora_layer": (_show_parameters, HookType.AFTER),
    "sglang.srt.lora.lora.LoRAAdapter.initialize_weights": (_check_adapter, HookType.AFTER),
    "sglang.srt.lora.lora.LoRAAdapter.initialize_weights_from_tensors": (_check_adapter, HookType.AFTER),
    **dict.fromkeys(_UPDATES, (_update_weights, HookType.AROUND)),
    **packing.HOOKS,
    **lora_v2.HOOKS,
    **lora_manager.HOOKS,
    **peft_adapters.HOOKS,
    **ranks.HOOKS,
}


def register_hooks() -> None:
    # SGLang would skip a missing target and apply the rest, and a missed update would leave stale weights.
    for target in _HOOKS:
        try:
            pkgutil.resolve_name(target)
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(f"moiety's plug-in stays off, as it cannot find {target}") from error
    for target, (hook, kind) in _HOOKS.items():
        HookRegistry.register(target, hook, kind)
