"""The cases that make_cases.py writes: a model's config, and adapters for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import rewrites

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
PROJ = ["gate_proj", "up_proj", "down_proj"]
COMMON = {
    "vocab_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass
class Adapter:
    config: dict
    split: bool  # the experts are one nn.Linear each
    dtype: str
    rewrite: Callable[[Path], None] | None  # into another writer's layout, once the expected output is known
    shared_outer: bool = False  # all experts have the same factor on the hidden state's side


@dataclass
class Case:
    model_type: str
    config: dict
    adapters: dict[str, Adapter]
    layer: int = 1
    block: str = "mlp"  # empty where the router and the experts hang on the layer itself
    disk_block: str | None = None
    proj: list[str] = field(default_factory=PROJ.copy)
    gain: float = 1.0
    vision: dict | None = None  # makes it a multimodal model, with `config` as its text_config
    save: dict = field(default_factory=dict)  # for save_pretrained
    prepare: Callable[[str, Path], None] | None = None  # changes the saved model, before anything reads it
    rewrite: Callable[[Path], None] | None = None


def fused(r, alpha, parameters=(GATE_UP, DOWN), dtype="float32", rewrite=None, **options):
    """An adapter on the 3-D expert parameters."""
    config = {"r": r, "lora_alpha": alpha, "target_modules": [], "target_parameters": list(parameters) or None}
    return Adapter(config | options, False, dtype, rewrite)


def per_expert(r, alpha, modules, dtype="float32", rewrite=None, shared_outer=False, **options):
    """An adapter with one A and B per expert and projection."""
    return Adapter(
        {"r": r, "lora_alpha": alpha, "target_modules": modules} | options, True, dtype, rewrite, shared_outer
    )


def routed(*names):
    """A target_modules regex that leaves out dense layers and shared experts."""
    return r".*\.experts\.\d+\.(" + "|".join(names) + ")"


def qwen3(hidden, inter, experts, k):
    return {
        "hidden_size": hidden,
        "moe_intermediate_size": inter,
        "intermediate_size": 56,
        "head_dim": 8,
        "num_experts": experts,
        "num_experts_per_tok": k,
        "norm_topk_prob": True,
    }


QWEN2 = {
    "hidden_size": 48,
    "moe_intermediate_size": 40,
    "intermediate_size": 56,
    "num_experts": 6,
    "shared_expert_intermediate_size": 72,
    "num_experts_per_tok": 2,
    "norm_topk_prob": False,
}

SMALL = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 4, "num_experts_per_tok": 2}
QWEN_SHARED = SMALL | {
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "num_experts": 4,
    "layer_types": ["full_attention"] * 2,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "spatial_merge_size": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
LATENT_ATTENTION = {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
DEEPSEEK = SMALL | LATENT_ATTENTION | {"moe_intermediate_size": 12, "first_k_dense_replace": 1}
INDEXER = {"q_lora_rank": 8, "index_head_dim": 8, "index_n_heads": 1, "index_topk": 4}
KIMI = DEEPSEEK | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
NEMOTRON = SMALL | {
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 56,
    "n_routed_experts": 4,
    "layers_block_type": ["full_attention", "moe"],
    "routed_scaling_factor": 1.5,
}
UNGATED = ["experts.up_proj", DOWN]


def qwen3_vl(inter, adapters, **options):
    config = SMALL | {"moe_intermediate_size": inter, "num_experts": 4}
    return Case("qwen3_vl_moe", config, adapters, vision=QWEN_VISION | {"deepstack_visual_indexes": []}, **options)


CASES = {
    "qwen3_moe": Case(
        "qwen3_moe",
        qwen3(64, 24, 8, 3),
        {
            "fused_r4": fused(4, 8, target_modules=["q_proj"]),
            "fused_rslora_r3": fused(3, 5, use_rslora=True),
            # PEFT rewrites these module names to parameters, doubling rank and alpha of gate_up_proj.
            "fused_from_modules_r2": fused(2, 6, (), target_modules=PROJ),
            "per_expert_r5": per_expert(5, 10, PROJ, dtype="bfloat16"),
        },
    ),
    # Square matrices: shapes do not reveal which factor is the input side.
    "qwen3_moe_h_eq_i": Case(
        "qwen3_moe",
        qwen3(32, 32, 4, 2),
        {
            "both_r4": fused(4, 8),
            "down_only_r2": fused(2, 4, [DOWN]),
        },
    ),
    "qwen3_moe_h_eq_2i": Case(
        "qwen3_moe",
        qwen3(64, 32, 4, 2),
        {
            "both_r4": fused(4, 8),
            "gate_up_only_r2": fused(2, 4, [GATE_UP]),
        },
    ),
    "qwen3_moe_router_lora": Case(
        "qwen3_moe",
        qwen3(48, 32, 6, 2),
        {
            "router_and_experts_r2": fused(2, 4, ["mlp.gate.weight", GATE_UP, DOWN]),
        },
    ),
    "mixtral": Case(
        "mixtral",
        {"hidden_size": 48, "intermediate_size": 80, "num_local_experts": 4, "num_experts_per_tok": 2},
        {
            "fused_r3": fused(3, 6),
            "per_expert_r8": per_expert(8, 16, ["w1", "w2", "w3", "q_proj"], dtype="float16"),
            "per_expert_w3_only_r1": per_expert(1, 2, ["w3"], layers_to_transform=[1], layers_pattern="layers"),
        },
        disk_block="block_sparse_moe",
        proj=["w1", "w3", "w2"],
    ),
    # The gain pushes a good share of the pre-activations past the clamp at 7.
    "gpt_oss": Case(
        "gpt_oss",
        {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_local_experts": 6,
            "num_experts_per_tok": 4,
            "head_dim": 8,
            "swiglu_limit": 7.0,
            "max_position_embeddings": 131072,
        },
        {
            "both_r4": fused(4, 8),
            "down_only_r2": fused(2, 4, [DOWN], dtype="bfloat16", rewrite=rewrites.standard_orientation),
            "gate_up_only_rslora_r3": fused(3, 4, [GATE_UP], use_rslora=True),
        },
        gain=4.0,
    ),
    "deepseek_v3": Case(
        "deepseek_v3",
        {
            "hidden_size": 48,
            "moe_intermediate_size": 16,
            "intermediate_size": 56,
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "first_k_dense_replace": 1,
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 4,
            "v_head_dim": 4,
        },
        {
            "fused_patterns": fused(2, 4, rank_pattern={DOWN: 6}, alpha_pattern={GATE_UP: 7}),
            "per_expert_rslora_r4": per_expert(4, 6, routed(*PROJ), use_rslora=True),
        },
    ),
    # No size here is a multiple of 4.
    "olmoe": Case(
        "olmoe",
        {
            "hidden_size": 38,
            "intermediate_size": 23,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "norm_topk_prob": False,
        },
        {
            "fused_r7": fused(7, 11),
            "per_expert_patterns": per_expert(
                3, 6, PROJ, rank_pattern={"up_proj": 5, r"experts\.2\.down_proj": 1}, alpha_pattern={"gate_proj": 2.5}
            ),
            "per_expert_down_only_r2": per_expert(2, 4, ["down_proj"]),
        },
    ),
    "qwen2_moe": Case(
        "qwen2_moe",
        QWEN2,
        {
            "fused_r4": fused(4, 8),
            "per_expert_gate_only_r6": per_expert(6, 12, routed("gate_proj")),
        },
    ),
    # Bare projection names also catch the shared expert.
    "qwen2_moe_shared_lora": Case(
        "qwen2_moe",
        QWEN2,
        {
            "all_mlp_r4": per_expert(4, 8, PROJ),
            "shared_only_r2": per_expert(2, 4, r".*\.shared_expert\.(gate|up|down)_proj"),
        },
    ),
    "llama4": Case(
        "llama4_text",
        {
            "hidden_size": 48,
            "intermediate_size": 40,
            "intermediate_size_mlp": 56,
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 2,
            "head_dim": 8,
        },
        {"both_r4": fused(4, 8), "down_only_r3": fused(3, 9, [DOWN])},
        block="feed_forward",
    ),
    "granitemoe": Case(
        "granitemoe",
        SMALL | {"intermediate_size": 24, "num_local_experts": 5},
        {
            "router_and_experts_r2": fused(2, 4, ["router.weight", GATE_UP, DOWN], rank_pattern={"router.weight": 3}),
            "transformers4_r3": fused(3, 6, ["router.weight", GATE_UP, DOWN], rewrite=rewrites.granite_transformers4),
        },
        block="block_sparse_moe",
    ),
    # A large epsilon makes SparseMixer's weights differ from 1.
    "phimoe": Case(
        "phimoe",
        SMALL | {"intermediate_size": 24, "num_local_experts": 4, "router_jitter_noise": 0.3},
        {"fused_r2": fused(2, 4)},
    ),
    "mixtral_in_memory_names": Case(
        "mixtral",
        SMALL | {"intermediate_size": 24, "num_local_experts": 4, "hidden_act": "gelu"},
        {"stacked_r2": per_expert(2, 4, ["w1", "w2", "w3"], rewrite=rewrites.stacked)},
        disk_block="block_sparse_moe",
        proj=["w1", "w3", "w2"],
        save={"save_original_format": False},
    ),
    "qwen3_next_sharded": Case(
        "qwen3_next",
        QWEN_SHARED | {"mlp_only_layers": [0]},
        {
            "shared_gate_r2": fused(2, 16, (), target_modules=["shared_expert_gate"]),
            "all_r2": per_expert(2, 4, [*PROJ, "shared_expert_gate", "q_proj"]),
        },
        save={"max_shard_size": "12KB"},
    ),
    "qwen3_5_moe": Case("qwen3_5_moe", QWEN_SHARED, {"fused_r2": fused(2, 4)}, vision=QWEN_VISION),
    "qwen3_5_moe_text": Case(
        "qwen3_5_moe_text",
        QWEN_SHARED | {"hidden_act": "gelu_pytorch_tanh"},
        {"fused_r2": fused(2, 4)},
        layer=0,
        save={"save_original_format": False},
    ),
    "qwen3_vl_moe": qwen3_vl(24, {"fused_r2": fused(2, 4)}),
    # Each has one square matrix, whose orientation only the other one shows.
    "qwen3_vl_moe_transposed_h_eq_i": qwen3_vl(32, {"fused_r2": fused(2, 4)}, rewrite=rewrites.transposed_experts),
    "qwen3_vl_moe_transposed_h_eq_2i": qwen3_vl(16, {"fused_r2": fused(2, 4)}, rewrite=rewrites.transposed_experts),
    "llama4_multimodal": Case(
        "llama4",
        SMALL
        | {
            "intermediate_size": 32,
            "intermediate_size_mlp": 8,
            "num_local_experts": 3,
            "num_experts_per_tok": 1,
            "moe_layers": [1],
        },
        {
            "down_only_square_r2": fused(2, 8, [DOWN]),
            "shared_and_experts_r2": fused(2, 4, target_modules=r".*shared_expert\.(gate|up|down)_proj"),
        },
        block="feed_forward",
        vision={
            "hidden_size": 8,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 4,
            "patch_size": 2,
            "vision_output_dim": 8,
            "projector_input_dim": 8,
            "projector_output_dim": 8,
        },
    ),
    # norm_topk_prob is set to show that it is ignored.
    "deepseek_v2": Case(
        "deepseek_v2",
        DEEPSEEK
        | {
            "n_routed_experts": 8,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 2.0,
            "norm_topk_prob": True,
            "mlp_bias": True,
        },
        {"all_r2": per_expert(2, 4, PROJ)},
    ),
    "deepseek_v2_greedy": Case(
        "deepseek_v2",
        DEEPSEEK | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 2, "topk_group": 1},
        {"fused_r2": fused(2, 4)},
    ),
    "deepseek_v32": Case("deepseek_v32", KIMI | INDEXER | {"n_group": 2, "topk_group": 1}, {"fused_r2": fused(2, 4)}),
    "glm_moe_dsa": Case("glm_moe_dsa", KIMI | INDEXER, {"fused_r2": fused(2, 4)}),
    "glm4_moe": Case(
        "glm4_moe",
        SMALL | {"moe_intermediate_size": 12, "n_routed_experts": 6, "norm_topk_prob": False},
        {"router_and_experts_r2": fused(2, 4, ["mlp.gate.weight", GATE_UP, DOWN])},
    ),
    "kimi_k2": Case("deepseek_v3", KIMI, {"fused_r2": fused(2, 4)}, rewrite=rewrites.kimi_k2),
    "kimi_k25": Case(
        "kimi_k25",
        KIMI,
        {"fused_r2": fused(2, 4)},
        rewrite=rewrites.kimi_k2,
        vision={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "patch_size": 2,
            "pos_emb_height": 2,
            "pos_emb_width": 2,
        },
    ),
    "nemotron_h": Case(
        "nemotron_h",
        NEMOTRON,
        {
            "fused_r2": fused(2, 4, UNGATED),
            "per_expert_r2": per_expert(2, 4, PROJ[1:]),
            "stacked_w1_r2": per_expert(2, 4, routed(*PROJ[1:]), rewrite=rewrites.stacked_ungated),
        },
        block="mixer",
        proj=PROJ[1:],
        rewrite=rewrites.hybrid_override_pattern,
    ),
    "nemotron_h_latent": Case(
        "nemotron_h",
        NEMOTRON | {"moe_latent_size": 24, "mlp_bias": True},
        {
            "latent_r3": fused(3, 6, (), target_modules=["fc1_latent_proj", "fc2_latent_proj"]),
            "up_only_r2": fused(2, 4, UNGATED[:1]),
            "all_r2": per_expert(2, 4, [*PROJ[1:], "fc1_latent_proj", "fc2_latent_proj"]),
        },
        block="mixer",
        proj=PROJ[1:],
    ),
    # Other writers' layouts, in one batch. Down is square.
    "deepseek_v4": Case(
        "deepseek_v4",
        SMALL
        | INDEXER
        | {"moe_intermediate_size": 24, "intermediate_size": 24, "n_routed_experts": 4, "swiglu_limit": 2.0}
        | {"mlp_layer_types": ["hash_moe", "moe"], "num_key_value_heads": 1, "head_dim": 16}
        | {"o_groups": 1, "o_lora_rank": 4, "hc_mult": 2},
        {"fused_r2": fused(2, 4)},
        gain=2.0,
    ),
    "ernie4_5_moe": Case(
        "ernie4_5_moe", SMALL | {"moe_intermediate_size": 24, "moe_num_experts": 4}, {"fused_r2": fused(2, 4)}
    ),
    "gemma4": Case(
        "gemma4_text",
        {"hidden_size": 32, "intermediate_size": 8, "head_dim": 4, "global_head_dim": 4, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24, "hidden_size_per_layer_input": 0},
        {"router_and_experts_r2": fused(2, 4, target_modules=["router.proj"])},
        block="",
    ),
    "glm4_moe_lite": Case("glm4_moe_lite", DEEPSEEK | {"n_routed_experts": 4}, {"fused_r2": fused(2, 4)}),
    "granitemoehybrid": Case(
        "granitemoehybrid",
        SMALL
        | {"intermediate_size": 24, "shared_intermediate_size": 8, "num_local_experts": 4, "mamba_n_heads": 2}
        | {"layer_types": ["attention"] * 2},
        {"beside_the_block_r2": fused(2, 4, target_modules=["shared_mlp.input_linear"])},
        block="block_sparse_moe",
    ),
    "hunyuan_v1_moe": Case(
        "hunyuan_v1_moe",
        SMALL | {"intermediate_size": 24, "num_experts": 4},
        {"all_r2": fused(2, 4, target_modules=["gate.wg", "shared_mlp.down_proj"])},
    ),
    "hy_v3": Case("hy_v3", SMALL | {"moe_intermediate_size": 24, "num_experts": 4}, {"fused_r2": fused(2, 4)}),
    "kimi_linear": Case(
        "kimi_linear",
        DEEPSEEK | {"num_experts": 4, "layer_types": ["full_attention"] * 2},
        {"fused_r2": fused(2, 4)},
    ),
    "lfm2_moe": Case(
        "lfm2_moe",
        SMALL
        | {"moe_intermediate_size": 24, "num_experts": 4, "num_dense_layers": 1, "routed_scaling_factor": 1.5}
        | {"layer_types": ["conv", "full_attention"]},
        {"fused_r2": fused(2, 4)},
        block="feed_forward",
    ),
    "minimax_m2": Case(
        "minimax_m2", SMALL | {"intermediate_size": 24, "num_local_experts": 4}, {"fused_r2": fused(2, 4)}
    ),
    "mistral4": Case(
        "mistral4",
        DEEPSEEK | {"head_dim": 8, "n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5},
        {"fused_r2": fused(2, 4)},
    ),
    "qwen4_moe": Case(
        "qwen4_moe_text",
        QWEN_SHARED
        | {"hc_lowrank": 4, "indexer_head_dim": 4, "layer_types": ["linear_attention", "full_attention"]}
        | {
            "linear_key_head_dim": 4,
            "linear_value_head_dim": 4,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
        },
        {"fused_r2": fused(2, 4)},
    ),
    "qwen3_moe_layouts": Case(
        "qwen3_moe",
        qwen3(32, 32, 4, 2) | {"mlp_only_layers": [0]},
        {
            "megatron_r2": fused(2, 4, rewrite=rewrites.megatron),
            "shared_outer_numbered_r2": per_expert(
                2, 4, routed(*PROJ), shared_outer=True, rewrite=rewrites.shared_outer_numbered
            ),
            "shared_outer_r3": per_expert(3, 6, routed(*PROJ), shared_outer=True, rewrite=rewrites.stacked),
            "stacked_gate_up_r2": fused(2, 4, rewrite=rewrites.stacked_gate_up),
            "swapped_down_only_r2": fused(2, 4, [DOWN], rewrite=rewrites.peft_0_18),
            "swapped_r3": fused(3, 6, rewrite=rewrites.peft_0_18),
            "unsloth_declared_r2": fused(2, 4, rewrite=rewrites.unsloth_declared),
            "unsloth_undeclared_r2": fused(2, 4, rewrite=rewrites.unsloth_undeclared),
        },
    ),
    # Gate and up are interleaved in the base, and not in the first two adapters. The limit is not the default,
    # which older releases of transformers fix at 7.
    "gpt_oss_layouts": Case(
        "gpt_oss",
        SMALL
        | {"intermediate_size": 32, "num_local_experts": 3, "swiglu_limit": 5.0, "max_position_embeddings": 131072},
        {
            "megatron_r2": fused(2, 4, rewrite=rewrites.megatron_gpt_oss),
            "stacked_gate_up_r2": fused(2, 4, rewrite=rewrites.stacked_gpt_oss),
            "router_r2": fused(2, 4, ["router.weight"]),
            "swapped_down_only_r2": fused(2, 4, [DOWN], rewrite=rewrites.peft_0_19_0),
        },
        gain=2.0,
    ),
}
