"""Reasons to leave a layer to vLLM that are known before its weights are made."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.platforms import current_platform

from .._config import ExpertWeights
from .._errors import UnsupportedError
from .._experts import Experts
from .config import LORA_FIELDS, experts_config
from .formats import READERS
from .versions import installed

# These change how the weights are loaded, or how tokens are routed, and nothing that the experts compute.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts", "DbrxExperts")
_KERNEL_VARIABLES = ("VLLM_MOE_USE_DEEP_GEMM", "VLLM_USE_FLASHINFER_MOE_INT4", "VLLM_MARLIN_INPUT_DTYPE")
_MODELS_LEFT = {
    "ergo": "the model works on each expert's output before their sum",
    "flint": "the model has kernels of its own, which need the weights in vLLM's layout",
}


def model_type() -> str | None:
    model = get_current_vllm_config().model_config
    return model.hf_text_config.model_type if model else None


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


def _check_choices(moe: Any, config: Any) -> None:
    _refuse_if(moe.moe_backend not in ("auto", "triton"), f"--moe-backend names {moe.moe_backend}")
    for name in _KERNEL_VARIABLES:
        _refuse_if(name in envs.environment_variables and envs.is_set(name) and getattr(envs, name), f"{name} is set")
    offload = config.offload_config
    _refuse_if(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "the weights are offloaded")
    _refuse_if(installed().shares_weights(config), "the weights are shared with another engine")


def _check_ranks(parallel: Any, config: Any) -> None:
    backend = parallel.all2all_backend
    exchanges = parallel.use_all2all_kernels or backend == "passthrough"
    _refuse_if(exchanges and backend != "allgather_reducescatter", f"the plug-in does not follow {backend}'s dispatch")
    _refuse_if(config.parallel_config.enable_elastic_ep, "elastic expert parallelism replaces the kernels")


def _check_adapters(moe: Any, lora: Any) -> None:
    for field in dataclasses.fields(MoELoRAContext):
        _refuse_if(field.name not in LORA_FIELDS, f"moiety does not follow MoELoRAContext.{field.name}")
    _refuse_if(lora.fully_sharded_loras, "--fully-sharded-loras needs a collective between an adapter's two factors")
    _refuse_if(lora.lora_dtype != moe.in_dtype, "--lora-dtype is not the model's dtype")
    gathered = moe.pcp_size > 1 or (moe.dp_size > 1 and not installed().gathers_slots)
    _refuse_if(gathered, "vLLM gathers other ranks' tokens, and not reliably their adapters")


def _check_device(moe: Any) -> None:
    """The smallest of layers shows whether this build of moiety runs on this device, in this dtype."""
    _refuse_if(not current_platform.is_cuda() and not current_platform.is_cpu(), "moiety needs CUDA or a CPU")
    matrix = torch.zeros(moe.experts_per_token, 8, 8, dtype=moe.in_dtype, device=moe.device)
    gate = matrix if moe.activation.is_gated else None
    Experts(experts_config(moe), ExpertWeights(gate=gate, up=matrix, down=matrix), max_adapters=0)


def check_layer(layer: Any, method: Any) -> None:
    """Classes are known by their exact names, since a subclass may compute something else."""
    moe, config = layer.moe_config, get_current_vllm_config()
    _refuse_if(type(method).__name__ not in READERS, f"the plug-in does not read {type(method).__name__}'s weights")
    _refuse_if(type(layer).__name__ not in _LAYERS, f"the plug-in does not know {type(layer).__name__}")
    _refuse_if(layer.expert_map_manager.num_fused_shared_experts, "the shared experts are among the routed ones")
    for name, reason in _MODELS_LEFT.items():
        _refuse_if(model_type() == name, reason)
    _check_choices(moe, config)
    _check_ranks(moe.moe_parallel_config, config)
    if config.lora_config is not None:
        _check_adapters(moe, config.lora_config)
    _check_device(moe)
