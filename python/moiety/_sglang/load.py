"""Sets a model's layers up as soon as it is loaded, so that SGLang sizes its KV cache around any repacked copies."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.runtime_context import get_exec, get_parallel

from .._errors import OutOfMemoryError, UnsupportedError
from .._experts import Experts
from .._serving import switched_on
from .._serving.refusals import REFUSALS
from . import LOG
from .config import check_runner, uses_all_to_all
from .takeover import FREE_WEIGHTS, Takeover
from .weights import PoolTensors


def _runner_of(layer: Any) -> str:
    """The runner whose record of the weights moiety reads. Those of `lora_*` leave the weights as Triton's does."""
    if Takeover.of(layer.moe_runner_config).packed or get_moe_runner_backend().is_lora():
        return "triton"
    if layer.runner_backend is None:
        raise UnsupportedError(f"{type(layer.quant_method).__name__} runs the experts without a MoeRunner")
    return str(layer.runner_backend.value)


def quant_info_of(layer: Any) -> Any:
    """None where the layer's method shows its weights only in a call."""
    getter = getattr(layer.quant_method, f"get_{_runner_of(layer)}_quant_info", None)
    try:
        return None if getter is None else getter(layer)
    except (NotImplementedError, AttributeError):  # the second from a scheme of compressed-tensors
        return None


def weights_travel() -> bool:
    offload = get_exec().offload
    return bool(offload.cpu_offload_gb > 0 or offload.offload_group_size > 0 or get_parallel().dwdp_size > 1)


def try_layer(layer: Any) -> None:
    """Raises unless moiety can run every call of the layer, with or without adapters."""
    config = layer.moe_runner_config
    check_runner(_runner_of(layer), config)
    info = quant_info_of(layer)
    if info is None or uses_all_to_all(layer) or weights_travel():
        raise UnsupportedError(f"under triton_v2, moiety cannot stand in for this {type(layer.quant_method).__name__}")
    Takeover.of(config).try_weights(config, info)


def _prepare(layer: Any, wrapper: Any, device: str) -> Experts | None:
    config = layer.moe_runner_config
    check_runner(_runner_of(layer), config)
    all_to_all = uses_all_to_all(layer)
    info = wrapper._quant_info if all_to_all and wrapper is not None else quant_info_of(layer)
    if info is None or info.w13_weight.device.type != device:
        return None
    pool = PoolTensors.of(wrapper) if wrapper is not None and wrapper.set_lora else None
    return Takeover.of(config).experts(config, info, pool, all_to_all)


def _may_free(model_runner: Any) -> bool:
    if not switched_on(FREE_WEIGHTS):
        return False
    if model_runner.startup_weight_load is not None or get_exec().moe.enable_eplb:
        raise UnsupportedError(f"{FREE_WEIGHTS}: SGLang needs its weights, to load them later or to move experts")
    return True


def prepare_model(model_runner: Any) -> None:
    modules = list(model_runner.model.modules())
    wrappers = {each.base_layer: each for each in modules if isinstance(each, FusedMoEWithLoRA)}
    layers = [each for each in modules if isinstance(each, FusedMoE)]
    free = _may_free(model_runner)
    ready, refused, copied_bytes = 0, 0, 0
    for layer in layers:
        try:
            experts = _prepare(layer, wrappers.get(layer), model_runner.device)
        except REFUSALS as error:
            takeover = Takeover.of(layer.moe_runner_config)
            if takeover.replaces_v2_runner or not takeover.engine_has_weights:
                raise
            LOG.fallback(str(error))
            refused += 1
            continue
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}; {FREE_WEIGHTS}=1 keeps the repacked weights alone") from error
        if experts is not None:
            takeover = Takeover.of(layer.moe_runner_config)
            if free:
                takeover.free_originals(layer)
            ready += 1
            copied_bytes += 0 if takeover.freed else experts.copied_bytes
    LOG.logger.info(
        f"moiety: of {len(layers)} MoE layers, {ready} are set up, {refused} stay with SGLang, and "
        f"{len(layers) - ready - refused} wait for their first call. Second copies take {copied_bytes / 2**30:.2f} GiB"
    )
