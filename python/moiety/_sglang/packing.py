"""Packs integer and FP4 experts for moiety, where SGLang would repack them for its own kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_model

from .._errors import UnsupportedError
from .._serving.packed import PackedLayer
from .._serving.refusals import REFUSALS
from . import LOG
from .config import check_runner, experts_config, uses_all_to_all
from .load import weights_travel
from .schemes import METHODS, geometry_of, has_scheme, scheme_of
from .takeover import Takeover
from .weights import PackedInfo

Original = Callable[..., Any]

# Other runners pad or reorder the parameters as they make them.
_RUNNERS = ("marlin", "triton", "lora_marlin", "lora_triton")
# Other loaders read, write or share parameters that SGLang has already repacked.
_LOAD_FORMATS = (
    *("auto", "pt", "safetensors", "instanttensor", "npcache", "dummy", "mistral", "fastsafetensors", "runai_streamer"),
)


def _check_server() -> None:
    settings, model = get_exec(), get_model()
    reasons = {
        f"--load-format is {model.load_format}": model.load_format not in _LOAD_FORMATS,
        "a weight cache shares the weights": model.weight_cache_mode != "off",
        "the weights are offloaded, or fetched between calls": weights_travel(),
        "the experts have an elastic backup": settings.moe.enable_elastic_expert_backup,
        "single-batch overlap needs SGLang's own down projection": settings.overlap.enable_single_batch_overlap,
    }
    for reason, holds in reasons.items():
        if holds:
            raise UnsupportedError(reason)


def _pack(layer: Any) -> None:
    """SGLang cannot run the layer afterwards, so all that moiety might refuse is tried here."""
    config, runner = layer.moe_runner_config, getattr(layer.runner_backend, "value", None)
    if runner not in _RUNNERS:
        raise UnsupportedError(f"the runner is {runner}; for these weights moiety stands in for marlin and triton")
    _check_server()
    check_runner("triton", config)
    experts_config(config, uses_all_to_all(layer))
    scheme = scheme_of(layer)
    if scheme.bias and config.apply_router_weight_on_input:
        raise UnsupportedError("with apply_router_weight_on_input, SGLang weights the bias and moiety does not")
    Takeover.of(config).packed = PackedInfo.of(PackedLayer(layer, scheme, geometry_of(layer)))
    # SGLang's LoRA wrapper makes a runner like this one. The calls of both end in the hook on `MoeRunner.run`.
    layer.runner = MoeRunner(MoeRunnerBackend.TRITON, config)
    layer._weight_export_error = (
        "The experts are packed for moiety, which no loader reads. Start without MOIETY_SGLANG."
    )


def _info_of(layer: Any) -> PackedInfo | None:
    return Takeover.of(layer.moe_runner_config).packed


def _process(original: Original, method: Any, layer: Any) -> None:
    if info := _info_of(layer):
        info.layer.pack()
        return
    # A method that another wraps gets only some of the experts. One that SGLang has run is past packing.
    if method is layer.quant_method and has_scheme(layer) and not vars(method).get("moiety_left_it"):
        try:
            return _pack(layer)
        except REFUSALS as error:
            LOG.fallback(str(error))
            method.moiety_left_it = True
    original(method, layer)


def _restore(original: Original, method: Any, layer: Any) -> None:
    if not _info_of(layer):
        original(method, layer)


def _quant_info(original: Original, method: Any, layer: Any) -> Any:
    return _info_of(layer) or original(method, layer)


def _apply(original: Original, method: Any, layer: Any, dispatch_output: Any) -> Any:
    info = _info_of(layer)
    return layer.runner.run(dispatch_output, info) if info else original(method, layer, dispatch_output)


def _load_directly(original: Original, model: Any, named_tensors: Any) -> None:
    """This kind of update writes whole parameters, without their loaders."""
    owners = [model.get_submodule(name.rpartition(".")[0]) for name, _ in named_tensors]
    infos = [_info_of(owner) if hasattr(owner, "moe_runner_config") else None for owner in owners]
    original(model, [pair for pair, info in zip(named_tensors, infos, strict=True) if info is None])
    for pair, info in zip(named_tensors, infos, strict=True):
        if info is not None:
            with info.layer.opened():
                original(model, [pair])


_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"
_BY_NAME: dict[str, Original] = {
    "process_weights_after_loading": _process,
    "restore_weights_before_loading": _restore,
    "get_triton_quant_info": _quant_info,
    "apply": _apply,
}
HOOKS: dict[str, tuple[Original, Any]] = {
    **{f"{method}.{name}": (hook, HookType.AROUND) for method in METHODS for name, hook in _BY_NAME.items()},
    f"{_UPDATER}._model_load_weights_direct": (_load_directly, HookType.AROUND),
}
