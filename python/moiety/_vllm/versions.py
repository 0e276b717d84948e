"""The versions of vLLM that the plug-in knows, and all that differs between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import vllm


@dataclass(frozen=True, kw_only=True)
class Version:
    fp8_block: Callable[[Any], Any]
    """From an `Fp8MoEMethod`, the rows and inputs that share a scale in its parameters."""
    has_loaded_biases: Callable[[Any], bool]
    """From a layer, whether its checkpoint had biases that the model did not ask for."""
    shares_weights: Callable[[Any], bool]
    """From a `VllmConfig`, whether weights pass between engines in a kernel's layout."""
    pool_rank_fields: tuple[str, ...]
    """Those of `LoRAConfig` that can set the rank of the experts' pool."""
    no_kernel_errors: tuple[type[Exception], ...]
    """What the choice of a kernel raises if there is none for a format."""
    gathers_slots: bool
    """Whether data-parallel ranks agree on each token's slot."""
    loads_through_wrappers: bool
    """Whether the loader still finds a layer by its name once a LoRA wrapper is around it."""
    reloads_directly: bool
    """Whether a reload may write into the kernels' own tensors, and not into new ones."""
    balances_by_kernel: bool
    """Whether the load balancer moves experts with a kernel of its own, whose writes torch does not count."""


VERSIONS = {
    "0.26.0": Version(
        fp8_block=lambda method: method.weight_block_size,
        has_loaded_biases=lambda layer: False,
        shares_weights=lambda config: False,
        pool_rank_fields=("max_lora_rank",),
        no_kernel_errors=(NotImplementedError, KeyError),  # the second as it writes the first's message
        gathers_slots=False,
        loads_through_wrappers=False,
        reloads_directly=False,
        balances_by_kernel=False,
    ),
    "0.36.0": Version(
        fp8_block=lambda method: method.scale_block_size,
        has_loaded_biases=lambda layer: bool(layer._loaded_expert_biases),
        shares_weights=lambda config: (
            config.model_share_config is not None or config.load_config.load_format in ("ipc_cache", "model_share")
        ),
        pool_rank_fields=("max_lora_rank", "max_expert_lora_rank"),
        no_kernel_errors=(NotImplementedError,),
        gathers_slots=True,
        loads_through_wrappers=True,
        reloads_directly=True,
        balances_by_kernel=True,
    ),
}


def installed_number() -> str:
    """Without the suffix of a build for another CUDA, such as `+cu129`."""
    return str(vllm.__version__).partition("+")[0]


def installed() -> Version:
    return VERSIONS[installed_number()]
