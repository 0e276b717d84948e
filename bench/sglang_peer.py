"""SGLang's Triton MoE, alone and with each of its three ways to apply adapters. `sglang_loader.install` comes first."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from workload import ADAPTERS, RANK, Batch, Case, Contender, Forward

_TRITON_UTILS = "sglang.srt.layers.moe.moe_runner.triton_utils"
_LONGEST_DECODE_BATCH = 256


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/g{self.group}w{self.warps}s{self.stages}"

    def config(self) -> dict[str, int]:
        keys = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
        return dict(zip(keys, self, strict=True))


@dataclass(frozen=True)
class Tiles:
    """For two products in a row. They share one sort of the tokens, and so their `m`."""

    first: Tile
    second: Tile

    def __str__(self) -> str:
        return f"{self.first} {self.second}"


_SWEEP = (
    Tile(16, 32, 256, 1, 4, 3),
    Tile(16, 64, 64, 1, 4, 5),
    Tile(16, 64, 128, 1, 4, 4),
    Tile(16, 64, 256, 1, 4, 3),
    Tile(16, 128, 128, 1, 4, 3),
    Tile(32, 64, 128, 1, 4, 3),
    Tile(32, 128, 128, 1, 4, 3),
    Tile(64, 64, 64, 1, 4, 4),
    Tile(64, 128, 64, 1, 4, 4),
    Tile(64, 256, 64, 1, 8, 4),
    Tile(128, 128, 64, 16, 8, 3),
    Tile(128, 256, 64, 1, 8, 4),
    Tile(128, 256, 64, 16, 8, 4),
)


def _rows_per_expert(case: Case) -> float:
    return case.tokens * case.model.shape.top_k / case.model.shape.experts


def base_tiles(case: Case, best: Tiles | None = None) -> list[Tiles]:
    """First one tile for both projections; then, given the best of those, another for the down projection."""
    if best:
        return [Tiles(best.first, tile) for tile in _SWEEP if tile.m == best.first.m]
    rows = _rows_per_expert(case)
    return [Tiles(tile, tile) for tile in _SWEEP if min(rows, 64) <= tile.m <= max(4 * rows, 16)]


def _shrink_and_expand_tiles(case: Case) -> list[Tiles]:
    heights = (32, 64) if _rows_per_expert(case) / ADAPTERS > 16 else (16,)
    return [
        Tiles(Tile(m, 32, k, 1, 4, 3), Tile(m, n, RANK, 1, 4, 2)) for m in heights for k, n in ((128, 128), (256, 256))
    ]


def _override(tiles: Tiles | None) -> Any:
    configs = (tiles.first.config(), tiles.second.config()) if tiles else (None,)
    return import_module(_TRITON_UTILS).override_config(*configs)


def _override_virtual_experts(tiles: Tiles | None) -> Any:
    """Does what tile files for the shapes of A and B would."""
    if tiles is None:
        return contextlib.nullcontext()
    return mock.patch.object(
        import_module(f"{_TRITON_UTILS}.fused_moe_triton_config"),
        "try_get_optimal_moe_config",
        lambda shape, *rest: (tiles.second if shape[2] == RANK else tiles.first).config(),
    )


def _run_experts(case: Case, tiles: Tiles | None, batch: Batch, hooks: Any = None) -> Tensor:
    """The two calls that SGLang's Triton runner makes."""
    moe = import_module(f"{_TRITON_UTILS}.fused_moe")
    tensors = (batch.x, case.model.gate_up, case.model.down)
    formats = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant")
    unquantised = {**dict.fromkeys(formats, False), "block_shape": None}
    with _override(tiles):
        config, down_config, down_tma, up_tma, *order = moe._prepare_fused_moe_run(
            *tensors, batch.expert_ids, **unquantised
        )
    output: Tensor = moe._fused_moe_kernel_sequence(
        *tensors,
        batch.weights,
        batch.expert_ids,
        *order,
        config,
        down_config,
        down_tma,
        up_tma,
        **unquantised,
        **dict.fromkeys(("b1", "b2", "w1_scale", "w2_scale", "w1_zp", "w2_zp", "a1_scale", "a2_scale")),
        **dict.fromkeys(("routed_scaling_factor", "gemm1_alpha", "gemm1_limit")),
        **dict.fromkeys(("no_combine", "inplace", "apply_router_weight_on_input", "filter_expert"), False),
        activation="silu",
        is_gated=True,
        hooks=hooks,
    )
    return output


def _with_hooks(case: Case, tiles: Tiles | None, virtual: bool, lora_tiles: Tiles | None = None) -> Forward:
    lora = import_module("sglang.srt.lora.lora_moe_runners")
    shape, factors = case.model.shape, case.model.factors
    integers = partial(torch.zeros, dtype=torch.int32, device=case.model.down.device)
    padded_pairs = case.tokens * shape.top_k + 64 * (shape.experts + 1)
    graph_buffers = {
        "sorted_token_ids_lora": integers(ADAPTERS * padded_pairs),
        "expert_ids_lora": integers(ADAPTERS * padded_pairs),
        "num_tokens_post_padded_lora": integers(ADAPTERS),
        "lora_ids": torch.arange(ADAPTERS, out=integers(ADAPTERS)),
        "cumsum_buffer": integers(ADAPTERS * (shape.experts + 1)),
        "token_mask": integers(ADAPTERS * padded_pairs),
    }
    ranks = integers(ADAPTERS) + RANK

    def forward(batch: Batch) -> Tensor:
        info = lora.LoRAInfo(
            gate_up_lora_a_weights=factors.gate_up_a,
            gate_up_lora_b_weights=factors.gate_up_b,
            down_lora_a_weights=factors.down_a,
            down_lora_b_weights=factors.down_b,
            seg_indptr=batch.seg_indptr,
            req_to_lora=batch.req_to_lora,
            lora_ranks=ranks,
            adapter_enabled=batch.enabled,
            token_lora_mapping=batch.adapter_ids,
            max_lora_rank=RANK,
            num_experts=shape.experts,
            cg_buffers=graph_buffers,
            lora_use_virtual_experts=virtual,
        )
        with _override_virtual_experts(lora_tiles):
            return _run_experts(case, tiles, batch, lora.build_lora_hooks(batch.x, info, batch.expert_ids))

    return forward


def _with_lora_runner(case: Case, tiles: Tiles | None, prefill: bool) -> Forward:
    """What `--moe-runner-backend lora_triton` runs, with the plans that SGLang ships for Hopper."""
    lora = import_module("sglang.srt.lora.moe.runner")
    shape, factors = case.model.shape, case.model.factors
    plans = lora.resolve_plans(
        architecture=lora.architecture_for_capability(9),
        is_shared_outer=False,
        physical_rank=RANK,
        activation=lora.ActivationFn.SILU,
        hidden_size=shape.hidden,
        num_local_experts=shape.experts,
        quant_family="bf16",
        vendor="triton",
    )
    provider_class = lora.select_provider_cls("route_major", "bf16", "triton")
    layer = SimpleNamespace(w13_weight=case.model.gate_up, w2_weight=case.model.down, num_local_experts=shape.experts)
    provider = provider_class(provider_class.contract.quant_info_cls.from_layer(layer))
    providers = {plan.base_gemm_rows: provider for plan in plans.values()}
    runner = lora.MoeLoraRunner(providers=providers, top_k=shape.top_k, routed_scaling_factor=None)
    runner.plans, runner.physical_rank = plans, RANK

    def forward(batch: Batch) -> Tensor:
        routing = SimpleNamespace(topk_ids=batch.expert_ids, topk_weights=batch.weights)
        adapters = lora.MoeLoraBatch(
            gate_up_lora_a=factors.gate_up_a,
            gate_up_lora_b=factors.gate_up_b,
            down_lora_a=factors.down_a,
            down_lora_b=factors.down_b,
            token_lora_mapping=batch.adapter_ids,
            use_cuda_graph=True,
            is_prefill=prefill,
        )
        with _override(tiles):
            result = runner.run(SimpleNamespace(hidden_states=batch.x, topk_output=routing), adapters)
        output: Tensor = result.hidden_states
        return output

    return forward


def without_adapters(case: Case, tiles: Tiles | None) -> Contender:
    name = "sglang+tuned" if tiles else "sglang"
    return Contender(name, lambda: partial(_run_experts, case, tiles), settings=str(tiles or ""))


def as_shipped(case: Case) -> list[Contender]:
    factors = case.model.factors
    return [
        without_adapters(case, None),
        Contender("hooks", partial(_with_hooks, case, None, False), factors),
        Contender("virtual", partial(_with_hooks, case, None, True), factors),
        Contender("runner", partial(_with_lora_runner, case, None, case.tokens > _LONGEST_DECODE_BATCH), factors),
    ]


def tuned(case: Case, tiles: Tiles) -> list[Contender]:
    """With the best tiles for the experts' own weights, and each choice that is left."""
    factors = case.model.factors
    return [
        without_adapters(case, tiles),
        Contender("hooks+tuned", partial(_with_hooks, case, tiles, False), factors, str(tiles)),
        *(
            Contender("virtual+tuned", partial(_with_hooks, case, tiles, True, lora), factors, f"{tiles}, {lora}")
            for lora in _shrink_and_expand_tiles(case)
        ),
        *(
            Contender(
                "runner+tuned", partial(_with_lora_runner, case, tiles, plan == "prefill"), factors, f"{tiles}, {plan}"
            )
            for plan in ("decode", "prefill")
        ),
    ]
