"""Where the plug-in enters vLLM."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.math_utils import round_up

from .. import __version__
from .._errors import UnsupportedError
from .._serving.packed import close_open_layer
from .._serving.pool import RANK_STEP
from .._serving.refusals import REFUSALS
from . import LOG, SWITCH
from .limits import check_layer, model_type
from .takeover import Takeover
from .updates import finish_updates, note_update
from .versions import installed


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


def _precede(owner: Any, name: str, step: Callable[[], None]) -> None:
    def preceded(original: Any, *arguments: Any, **keywords: Any) -> Any:
        step()
        return original(*arguments, **keywords)

    _wrap(owner, name, preceded)


@contextlib.contextmanager
def _marlin_takes_any_format() -> Iterator[None]:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    MarlinExperts._supports_quant_scheme = staticmethod(lambda weights, activations: True)
    try:
        yield
    finally:
        del MarlinExperts._supports_quant_scheme  # its base class has the real one


def _choose_method(choose: Any, layer: Any, *arguments: Any) -> Any:
    no_kernel = None
    try:
        method = choose(layer, *arguments)
    except installed().no_kernel_errors as error:  # vLLM can load int8 with zero points, say, but has no kernel for it
        no_kernel = error
        with _marlin_takes_any_format():
            method = choose(layer, *arguments)
    try:
        check_layer(layer, method)
    except REFUSALS as error:
        LOG.fallback(str(error))
        if no_kernel is not None:
            raise no_kernel from error
    else:
        _register_worker_hooks()
        if model_type() == "gpt_oss":
            _register_gpt_oss_hook()
        Takeover(method, layer, vllm_has_a_kernel=no_kernel is None)
    return method


def _make_pool(make: Any, wrapper: Any, max_loras: int, lora_config: Any, model_config: Any = None) -> None:
    """The ranks that are added hold zeros, as do any that an adapter lacks."""
    if Takeover.of(wrapper):
        lora_config = copy.copy(lora_config)
        for name in installed().pool_rank_fields:
            if rank := getattr(lora_config, name):
                setattr(lora_config, name, round_up(rank, RANK_STEP))
    make(wrapper, max_loras, lora_config, model_config)


def _add_adapter(add: Any, manager: Any, adapter: Any) -> Any:
    """PEFT's "all-linear" adapts the routers. vLLM takes that, but its MoE runner calls the router without its LoRA."""
    layers = {name: getattr(wrapper, "base_layer", wrapper) for name, wrapper in manager.modules.items()}
    bypassed = {getattr(layer, "gate", None) for layer in layers.values()}
    for name, layer in layers.items():
        weights = manager._get_lora_layer_weights(adapter, name) if layer in bypassed else None
        if weights is not None and weights.lora_b.any():  # vLLM warms up with adapters of zeros on every module
            raise UnsupportedError(f"{name}: vLLM cannot apply LoRA to this router; train with other targets")
    return add(manager, adapter)


def _load_wrapped_layer(wrapper: Any, weights: Iterable[tuple[str, Any]]) -> list[str]:
    """Takes the checkpoint's names, or those with the wrapper's `base_layer` in them."""
    from vllm.model_executor.models.utils import AutoWeightsLoader

    layer = wrapper.base_layer
    if hasattr(layer, "routed_experts"):
        layer.routed_experts.lora_base_layer_prefix = ""
    loader = layer if hasattr(layer, "load_weights") else AutoWeightsLoader(layer)
    loaded = loader.load_weights((name.replace("base_layer.", ""), tensor) for name, tensor in weights)
    return [f"base_layer.{name}" for name in loaded]


def _load_by_unwrapped_names(load: Any, model: Any, weights: Iterable[tuple[str, Any]]) -> Any:
    """gpt-oss looks parameters up by their full names. Behind a LoRA wrapper it would skip some, and fail on others."""
    parameters = [(name.replace(".base_layer.", "."), each) for name, each in model.named_parameters()]
    model.named_parameters = lambda: iter(parameters)
    try:
        return load(model, weights)
    finally:
        del model.named_parameters


def _refuse_direct_reload(refusal: Any, model: Any) -> Any:
    """A direct reload needs room for the checkpoint's layout in each parameter. vLLM then reloads layer by layer."""
    if any(takeover and takeover.repacks for takeover in map(Takeover.of, model.modules())):
        return "experts that moiety has repacked"
    return refusal(model)


@functools.cache
def _register_worker_hooks() -> None:
    """Only a process that holds a model imports these."""
    from vllm.lora.layers.base import BaseLayerWithLoRA
    from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.v1.worker.gpu_worker import Worker

    for wrapper in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
        _wrap(wrapper, "create_lora_weights", _make_pool)
    _wrap(LoRAModelManager, "_add_adapter", _add_adapter)
    for name in ("execute_model", "execute_dummy_batch"):
        _precede(Worker, name, finish_updates)
    for name in ("reload_weights", "start_weight_update", "save_sharded_state", "sleep"):
        _precede(Worker, name, close_open_layer)
    _precede(Worker, "wake_up", note_update)
    if not installed().loads_through_wrappers:
        BaseLayerWithLoRA.load_weights = _load_wrapped_layer
    if installed().reloads_directly:
        from vllm.model_executor.model_loader.reload import direct

        _wrap(direct, "_module_refusal", _refuse_direct_reload)
    if installed().balances_by_kernel:
        from vllm.distributed.eplb import rebalance_execute

        _precede(rebalance_execute, "copy_rows", note_update)


@functools.cache
def _register_gpt_oss_hook() -> None:
    from vllm.model_executor.models.gpt_oss import GptOssModel

    _wrap(GptOssModel, "load_weights", _load_by_unwrapped_names)


@functools.cache
def register_hooks() -> None:
    _wrap(RoutedExperts, "_get_quant_method", _choose_method)
    _precede(RoutedExperts, "weight_loader", note_update)
    # These key vLLM's cache of compiled models, and a model that was compiled for its own kernels may pad differently.
    envs.environment_variables[SWITCH] = lambda: __version__
