#!/usr/bin/env python3
"""Write tiny quantised MoE checkpoints, LoRA adapters and reference outputs, laid out as by make_cases.py.

    python tests/cases/make_quant_cases.py OUT_DIR [CASE ...]

`output` is the transformers and PEFT block in float32, on weights dequantised in float32. Activations are not
quantised: input scales are written where the format has them, and never applied.
"""

import json
import re
import sys

import make_cases
import rewrites
from case_list import DOWN, GATE_UP, PROJ, Case, fused, per_expert, qwen3, routed
from quant_formats import Awq, BlockFp8, CtFp8, CtInt, CtMxfp4, CtNvfp4, GptOssMxfp4, Gptq, ModelOptNvfp4
from safetensors.torch import load_file, save_file

# Which tensors a case quantises: regexes on the whole name.
ROUTED = r".*\.experts\.\d+\.\w+\.weight"
ROUTED_AND_SHARED = r".*\.(experts\.\d+|shared_experts?)\.\w+\.weight"
ALL_PROJECTIONS = r".*_proj(_with_mqa)?\.weight"
STACKED = r".*\.experts\.(gate_up|down)_proj"


def save_weights(tensors, folder):
    packed = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(packed, folder / "model.safetensors", metadata={"format": "pt"})


def case(model_type, config, form, adapters, tensors=ROUTED, **options):
    """A one-layer model whose tensors that match `tensors` are stored in the format `form`."""
    stored = {}

    def dequantise(name, path):
        """The adapters and the output come from an ordinary model that has the dequantised weights."""
        dense = {}
        for key, tensor in load_file(path / "model.safetensors").items():
            if re.fullmatch(tensors, key):
                packed, dense[key] = form.pack(f"{name}/{key}", key, tensor.float())
                stored.update(packed)
            else:
                stored[key] = tensor.to(form.dtype).clone()
                dense[key] = stored[key].float()
        save_weights(dense, path)

    def store(path):
        save_weights(stored, path)
        files = form.files()
        keys = json.loads((path / "config.json").read_text()) | {"dtype": str(form.dtype).removeprefix("torch.")}
        if "config.json" in files:
            keys["quantization_config"] = files["config.json"]
        for file, content in (files | {"config.json": keys}).items():
            (path / file).write_text(json.dumps(content, indent=2) + "\n")

    if model_type == "mixtral":
        options |= {"disk_block": "block_sparse_moe", "proj": ["w1", "w3", "w2"]}
    config = config | {"num_hidden_layers": 1}
    return Case(model_type, config, adapters, layer=0, prepare=dequantise, rewrite=store, **options)


def mixtral(hidden, inter, experts, k):
    return {
        "hidden_size": hidden,
        "intermediate_size": inter,
        "head_dim": 8,
        "num_local_experts": experts,
        "num_experts_per_tok": k,
    }


def qwen2(hidden, inter, experts, k, shared):
    return qwen3(hidden, inter, experts, k) | {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}


def deepseek(hidden, inter, experts, k):
    return {
        "hidden_size": hidden,
        "moe_intermediate_size": inter,
        "n_routed_experts": experts,
        "num_experts_per_tok": k,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    }


def gpt_oss(hidden, inter, experts, k):
    return mixtral(hidden, inter, experts, k) | {"swiglu_limit": 7.0, "max_position_embeddings": 131072}


def block_modules(block, names, experts):
    """A GPTQ modules_in_block_to_quantize that lists the routed experts."""
    return {"modules_in_block_to_quantize": [[f"{block}.experts.{e}.{name}" for e in range(experts)] for name in names]}


CT_IGNORE = ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]
CT_IGNORE_SHARED = [*CT_IGNORE, "re:.*shared_expert.*"]
NO_ATTENTION = {"-:.*attn.*": {}}

CASES = {
    "quant_gptq4_sym_g32": case(
        "qwen3_moe",
        qwen3(128, 96, 4, 2),
        Gptq(4, 32, extra={"dynamic": NO_ATTENTION}),
        {"fused_r4": fused(4, 8), "per_expert_r3": per_expert(3, 6, PROJ, "float16")},
    ),
    "quant_gptq4_act_order_asym": case(
        "mixtral",
        mixtral(96, 128, 4, 2),
        Gptq(4, 32, sym=False, desc_act=True, extra=block_modules("block_sparse_moe", ["w1", "w3", "w2"], 4)),
        {"fused_r2": fused(2, 4), "per_expert_r4": per_expert(4, 8, ["w1", "w2", "w3"])},
    ),
    # One group per row, zero points stored as they are, and a quantised shared expert.
    "quant_gptq8_v2_channel": case(
        "qwen2_moe",
        qwen2(96, 64, 4, 2, 128),
        Gptq(8, -1, sym=False, checkpoint_format="gptq_v2", extra={"dynamic": NO_ATTENTION}),
        {"fused_r4": fused(4, 8), "per_expert_r2": per_expert(2, 4, routed(*PROJ))},
        ROUTED_AND_SHARED,
    ),
    # Every row ends in a partial group, and down has its own width of codes and size of groups.
    "quant_gptq_dynamic_partial": case(
        "qwen3_moe",
        qwen3(80, 72, 3, 2),
        Gptq(4, 32, sym=False, desc_act=True, extra={"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}}}),
        {"fused_r2": fused(2, 4)},
    ),
    "quant_ct_int8_asym_g64": case(
        "qwen3_moe", qwen3(128, 64, 3, 2), CtInt(8, 64, CT_IGNORE, symmetric=False), {"fused_r2": fused(2, 4)}
    ),
    "quant_ct_fp8_tensor": case(
        "qwen3_moe", qwen3(48, 40, 3, 2), CtFp8("tensor", CT_IGNORE), {"fused_r2": fused(2, 4)}
    ),
    "quant_ct_fp8_block": case("qwen3_moe", qwen3(136, 24, 3, 2), CtFp8("block", CT_IGNORE), {"fused_r2": fused(2, 4)}),
    "quant_awq4_g64": case(
        "qwen3_moe",
        qwen3(192, 128, 3, 2),
        Awq(64, ["self_attn", "mlp.gate"]),
        {"fused_r4": fused(4, 8), "per_expert_down_r2": per_expert(2, 4, ["down_proj"], "float16")},
    ),
    # As in Kimi K2.5, the shared expert stays in bf16.
    "quant_ct_int4_sym_g32": case(
        "deepseek_v3",
        deepseek(128, 64, 4, 2),
        CtInt(4, 32, CT_IGNORE_SHARED),
        {"fused_r4": fused(4, 8), "per_expert_r2": per_expert(2, 4, routed(*PROJ))},
    ),
    "quant_ct_int4_asym_act_order": case(
        "qwen3_moe",
        qwen3(96, 128, 4, 2),
        CtInt(4, 32, CT_IGNORE, symmetric=False, actorder="group"),
        {"fused_r3": fused(3, 6), "per_expert_r4": per_expert(4, 8, PROJ, "bfloat16")},
    ),
    # Every matrix ends in partial blocks both ways. As in DeepSeek-V3, the config lists no exceptions.
    "quant_fp8_block": case(
        "deepseek_v3", deepseek(160, 144, 3, 2), BlockFp8(), {"fused_r3": fused(3, 6)}, ALL_PROJECTIONS
    ),
    "quant_ct_fp8_channel": case(
        "qwen3_moe",
        qwen3(96, 80, 4, 2),
        CtFp8("channel", CT_IGNORE),
        {"fused_r4": fused(4, 8), "per_expert_r5": per_expert(5, 10, PROJ)},
    ),
    # As in gpt-oss, down_proj is square, so shapes do not reveal that the blocks are transposed.
    "quant_mxfp4_gpt_oss": case(
        "gpt_oss",
        gpt_oss(96, 96, 4, 2),
        GptOssMxfp4(),
        {"both_r4": fused(4, 8), "down_only_r2": fused(2, 4, [DOWN], "bfloat16", rewrites.standard_orientation)},
        STACKED,
        gain=4.0,
    ),
    "quant_ct_mxfp4": case("qwen3_moe", qwen3(96, 64, 4, 2), CtMxfp4(CT_IGNORE), {"fused_r4": fused(4, 8)}),
    "quant_nvfp4_modelopt": case(
        "qwen3_moe",
        qwen3(128, 80, 4, 2),
        ModelOptNvfp4(["lm_head", "model.layers.0.mlp.gate", "model.layers.0.self_attn*"]),
        {"fused_r4": fused(4, 8), "per_expert_r2": per_expert(2, 4, PROJ)},
    ),
    "quant_ct_nvfp4": case(
        "mixtral",
        mixtral(80, 112, 4, 2),
        CtNvfp4(CT_IGNORE),
        {"gate_up_only_r4": fused(4, 8, [GATE_UP]), "per_expert_r3": per_expert(3, 6, ["w1", "w2", "w3"])},
    ),
}


if __name__ == "__main__":
    make_cases.main(sys.argv[1:], CASES, __doc__)
