"""A tiny random model of every MoE family in the installed transformers."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

VOCABULARY = 48
_SIZES = {
    VOCABULARY: r"(unpadded_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base|mel_vocab_size",
    64: r"(\w+_)?hidden_size|ple_embed_dim|d_model|adapter_\w+_(dim|size)|\w*(in|out)put_dim|max_position_embeddings",
    32: r"(\w+_)?intermediate_size(_mlp)?|\w*ffn_(hidden_size|dim)|\w+_lora_rank|share_expert_dim|mlp_dim"
    r"|\w+_hidden_dim|hidden_size_per_layer_input|hc_lowrank|output_channels|position_embedding_size|\w*chunk_size",
    8: r"(n_routed|num|num_local|moe_num)_experts",
    4: r"num_hidden_layers",
    2: r"\w*heads|num_experts_per_tok|moe_topk|moe_k|top_k_experts|num_layers|o_groups",
    1: r"depth|encoder_layers|n_groups?|topk_group|first_k_dense_replace|num_dense_layers",
}
_GEMMA = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_SAM = {"downsample_channels": [8, 64], "image_size": 64}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


# Where the defaults give no model that runs, or one without the part that sets the family apart.
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", *["sparse"] * 3], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"vision_config": {"num_hidden_layers": 1, "hidden_size": 64, "position_embedding_size": 32}},
    "diffusion_gemma_text": _GEMMA,
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_kv_lora_rank": 32},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 2, 4]},
    "ernie4_5_vl_moe_text": _rope(6, 6, 4) | {"moe_intermediate_size": [32, 16]},
    "gemma4_text": _GEMMA | {"enable_moe_block": True},
    "glm4v_moe_text": _rope(2, 3, 3),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_d_head": 64},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 8, "moe_topk": 2},
    "inkling_vision": {"patch_size": 2, "num_hidden_layers": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "Qwen3OmniMoeCode2WavConfig": {"decoder_dim": 32, "codebook_size": 8},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 8, "swiglu_limits": [None, None, 0.5, 1.0]},
    "unlimited_ocr_sam_vision_model": _SAM,
}


def _smaller(config):
    keys = {}
    for field in dataclasses.fields(config):
        value = vars(config).get(field.name, field.default)
        if isinstance(value, transformers.PreTrainedConfig):
            keys[field.name] = {"model_type": value.model_type} | _smaller(value)
        elif field.name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            keys[field.name] = ["pad", "bos", "eos"].index(field.name[:3])
        elif type(value) is int:
            sizes = [size for size, names in _SIZES.items() if re.fullmatch(names, field.name) and size < value]
            keys |= {field.name: min(sizes)} if sizes else {}
    return keys | _SPECIAL.get(config.model_type or type(config).__name__, {})


def _model_types():
    models = Path(transformers.__file__).parent / "models"
    folders = {it.parent.name for it in models.glob("*/modeling_*.py") if b"\n@use_experts_impl" in it.read_bytes()}
    tables = (
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    found = {}
    for table in tables:
        for model_type, name in table.items():
            folder = configuration_auto.model_type_to_module_name(model_type)
            if folder in folders | {"llama4"}:
                found[folder] = model_type, name
    return dict(sorted(found.items()))


FAMILIES = _model_types()


@torch.no_grad()
def tiny(family, model_type=None, name=None):
    """No weight keeps a value, such as 0 or 1, that could hide its being ignored. The experts' are exact in FP8."""
    model_type, name = (model_type, name) if name else FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **_smaller(transformers.AutoConfig.for_model(model_type)))
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(config, experts_implementation="eager")
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point() and tensor.squeeze().ndim < 2:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
        elif tensor.is_floating_point():
            tensor.normal_(std=1 if "embed_tokens" in key else tensor.shape[-1] ** -0.5)
    for module in experts_of(model).values():
        for tensor in module.parameters():
            tensor.copy_(tensor.to(torch.float8_e4m3fn) if tensor.ndim == 3 else tensor)
    return model.eval()


def experts_of(model):
    """Those of the text model, by their paths."""
    modules = {
        path: it for path, it in model.named_modules() if hasattr(it, "is_concatenated") or path.endswith(".experts")
    }
    return {path: it for path, it in modules.items() if "vision" not in path.partition(".layers.")[0]}
