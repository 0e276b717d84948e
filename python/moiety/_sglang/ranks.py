"""Adapters on experts that are spread over ranks: takes them through DeepEP, and refuses what would lose them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_local_dp_buffer_len
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, is_sbo_enabled, is_tbo_enabled
from sglang.srt.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_parallel

from .._errors import UnsupportedError
from .._serving.refusals import refuse_during_capture
from . import LOG
from .dispatch import RowAdapters
from .handles import look_up
from .row_check import check_probe, check_rows
from .schemes import geometry_of
from .step import Step
from .takeover import Takeover
from .weights import PoolTensors


class _DeepEPLayer:
    """Runs a `FusedMoEWithLoRA` through its base layer's forward, which keeps a normal dispatch out of graphs.

    The wrapper's own forward also skips the adapters on an idle rank, whose experts still serve the others' tokens.
    """

    def __init__(self, wrapper: Any, step: Step, checked_modes: set[Any]) -> None:
        self._wrapper, self._step, self._checked_modes = wrapper, step, checked_modes
        layer = wrapper.base_layer
        (self._dispatcher,) = layer.dispatcher._inners
        self._sent: Any = None
        wrapper.forward, layer.run_moe_core = self._forward, self._run_experts
        layer.dispatcher.register_pre_dispatch_hook(self._before_dispatch)
        weights = getattr(wrapper._quant_info, "w13_weight", None)
        if weights is not None and weights.dtype != torch.float8_e4m3fn:
            # SGLang would round the rows to FP8 for any weights, unless its runner is DeepGEMM.
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"} | layer.dispatcher.quant_config)

    def _forward(self, hidden_states: Any, topk_output: Any, **options: Any) -> Any:
        parts = get_parallel().attn_tp_size
        if len(hidden_states) * parts != (tokens := get_local_dp_buffer_len()):
            raise UnsupportedError(
                f"this model sends {len(hidden_states)} of a batch's {tokens} tokens from one of {parts} ranks, and "
                "moiety finds their adapters only if the ranks send equal parts"
            )
        return self._wrapper.base_layer.forward(hidden_states, topk_output, **options)

    def _before_dispatch(self, dispatcher: Any, hidden_states: Any, topk_output: Any) -> None:
        self._sent = hidden_states
        if self._dispatcher._get_impl().dispatch_mode not in self._checked_modes:
            refuse_during_capture(hidden_states)
            check_probe(self._dispatcher, hidden_states)

    def _run_experts(self, dispatch_output: Any) -> Any:
        mode, wrapper, step = self._dispatcher._get_impl(), self._wrapper, self._step
        sent, self._sent = self._sent, None
        if mode.dispatch_mode not in self._checked_modes:
            check_rows(mode, sent, dispatch_output)
            self._checked_modes.add(mode.dispatch_mode)
            LOG.logger.info(
                f"moiety takes adapters through DeepEP's {mode.dispatch_mode.value} dispatch. This has not been tested "
                "with DeepEP itself, so the first call was checked: each row came from the token that its handle names"
            )
        slots = look_up(mode, step.slots, step.stride(len(sent)))
        adapters = RowAdapters(*PoolTensors.of(wrapper), slots=slots, lora_ranks=step.lora_ranks)
        return wrapper._lora_runner.run(dispatch_output, wrapper._quant_info, lora_info=adapters)


def _has_adapted_neighbours(model: Any, name: str) -> bool:
    block = model.get_submodule(name.rpartition(".")[0])
    return any(isinstance(each, BaseLayerWithLoRA) and type(each) is not FusedMoEWithLoRA for each in block.modules())


def _is_split_unevenly(layer: Any) -> bool:
    is_packed = Takeover.of(layer.moe_runner_config).packed is not None
    return is_packed and geometry_of(layer).width != layer.intermediate_size_per_partition


def _obstacles(manager: Any, wrappers: dict[str, Any]) -> Iterator[str]:
    moe, parallel, backend = get_exec().moe, get_parallel(), get_moe_a2a_backend()
    stays = "SGLang's LoRA pool does not follow the experts to other places"
    if moe.enable_eplb:
        yield f"--enable-eplb: {stays}"
    if moe.ep_num_redundant_experts:
        yield f"--ep-num-redundant-experts: {stays}"
    if moe.init_expert_location != "trivial":
        yield f"--init-expert-location: {stays}"
    if moe.elastic_ep_backend is not None:
        yield f"--elastic-ep-backend: {stays}"
    if any(each.moe_runner_config.num_fused_shared_experts for each in wrappers.values()):
        yield "shared experts that are fused with the routed ones: SGLang's LoRA pool has no place for them"
    if any(_is_split_unevenly(each.base_layer) for each in wrappers.values()):
        yield (
            f"MXFP4 experts split over {parallel.moe_tp_size} ranks: SGLang splits them into whole groups, and their "
            "adapters into equal parts. Make --ep-size equal to --tp-size"
        )
    if backend.is_none():
        return
    if not backend.is_deepep():
        yield f"--moe-a2a-backend {backend.value}: moiety finds a row's adapter only after deepep"
    if is_tbo_enabled():
        yield "--enable-two-batch-overlap: SGLang does not split a batch's adapters with its tokens"
    if is_sbo_enabled():
        yield "--enable-single-batch-overlap: its combine waits for signals from SGLang's own kernels"
    if parallel.attn_cp_size > 1:
        yield "--attn-cp-size: it deals the tokens to the ranks in an order of its own"
    if parallel.disable_attn_tp_gather and not manager.attn_dp_enabled:
        yield "--disable-attn-tp-gather: the ranks would not send equal parts of a batch"
    if manager.speculative_algorithm == "UNO":
        yield "--speculative-algorithm UNO: it assigns adapters to tokens by itself"
    if parallel.attn_tp_size > 1 and any(_has_adapted_neighbours(manager.base_model, name) for name in wrappers):
        yield (
            "adapters on a shared expert or a router, unless --attn-dp-size equals --tp-size: SGLang would apply the "
            "whole batch's adapters to one rank's part of it"
        )


def _after_wrapping(result: None, manager: Any) -> None:
    wrappers = {name: each for name, each in manager.base_model.named_modules() if isinstance(each, FusedMoEWithLoRA)}
    if not wrappers:
        return
    if obstacles := list(_obstacles(manager, wrappers)):
        raise UnsupportedError(f"adapters on experts cannot be served with {'; nor with '.join(obstacles)}")
    if get_moe_a2a_backend().is_deepep():
        manager.moiety = Step(manager, envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get())
        checked_modes: set[Any] = set()
        for wrapper in wrappers.values():
            _DeepEPLayer(wrapper, manager.moiety, checked_modes)


def _after_preparing(result: None, manager: Any, forward_batch: Any) -> None:
    if "moiety" in vars(manager):
        manager.moiety.prepare(forward_batch)


def _quant_info(original: Callable[..., Any], method: Any, layer: Any, runner_backend: Any) -> Any:
    """SGLang has none for adapters under DeepGEMM. Triton's describes the same tensors, and only moiety reads it."""
    if runner_backend.is_deep_gemm() and not get_moe_a2a_backend().is_none():
        return method.get_triton_quant_info(layer)
    return original(method, layer, runner_backend)


_MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"
HOOKS: dict[str, tuple[Callable[..., Any], Any]] = {
    f"{_MANAGER}.init_lora_modules": (_after_wrapping, HookType.AFTER),
    f"{_MANAGER}.prepare_lora_batch": (_after_preparing, HookType.AFTER),
    "sglang.srt.layers.quantization.base_config.FusedMoEMethodBase.get_moe_quant_info": (_quant_info, HookType.AROUND),
}
