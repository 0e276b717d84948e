"""Qwen3-30B-A3B's shape with random weights, and adapters for it. Only the experts are ever quantised."""

from __future__ import annotations

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from workload import ADAPTERS, RANK, SHAPES

SHAPE = SHAPES["qwen3"]
VOCABULARY = 151936
WEIGHT_BITS = {"bf16": 16, "int4": 4.125, "mxfp4": 4.25, "nvfp4": 4.5, "fp8": 8}  # with the scales

# A projection's inputs and outputs.
_EXPERTS = {"gate": (SHAPE.hidden, SHAPE.width), "up": (SHAPE.hidden, SHAPE.width), "down": (SHAPE.width, SHAPE.hidden)}
_ATTENTION = {"q": (SHAPE.hidden, 4096), "k": (SHAPE.hidden, 512), "v": (SHAPE.hidden, 512), "o": (4096, SHAPE.hidden)}
_INT4_DEVIATION, _FP4_DEVIATION = 4.32, 2.93  # of the values of random codes


def _quantization(weights: str, layers: int, beside_fp8: bool) -> dict[str, Any]:
    modules = ["mlp.gate", "self_attn.qkv_proj", *(f"self_attn.{name}_proj" for name in _ATTENTION)]
    plain = ["lm_head", *(f"model.layers.{layer}.{module}" for layer in range(layers) for module in modules)]
    fp8 = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": plain,
    }
    if weights == "fp8":
        return fp8
    if weights == "mxfp4" and beside_fp8:
        return fp8 | {"routed_experts_quant_method": "mxfp4"}
    if weights == "nvfp4":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": plain}
    kind, size, layout = ("int", 128, "pack-quantized") if weights == "int4" else ("float", 32, "mxfp4-pack-quantized")
    codes = {"type": kind, "num_bits": 4, "strategy": "group", "group_size": size, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": codes}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": plain}


def write_config(folder: Path, weights: str, layers: int, beside_fp8: bool) -> None:
    """`beside_fp8` declares MXFP4 as the experts' format in an FP8 model, the only way that `lora_marlin` takes it."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": SHAPE.hidden,
        "intermediate_size": 6144,
        "moe_intermediate_size": SHAPE.width,
        "num_experts": SHAPE.experts,
        "num_experts_per_tok": SHAPE.top_k,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": VOCABULARY,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
    }
    if weights != "bf16":
        config["quantization_config"] = _quantization(weights, layers, beside_fp8)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))


def gpu_bytes(weights: str, layers: int, with_adapters: bool) -> float:
    """What an engine holds for the experts and their adapters."""
    experts = sum(map(math.prod, _EXPERTS.values())) * WEIGHT_BITS[weights] / 8
    factors = ADAPTERS * RANK * sum(map(sum, _EXPERTS.values())) * 2 if with_adapters else 0
    return layers * SHAPE.experts * (experts + factors)


def _fill_quantised(weights: str, name: str, tensor: Tensor, draw: torch.Generator) -> None:
    """`name` is the engine's, such as w13_weight_scale. The values come out about as large as the plain ones."""
    deviation = (SHAPE.hidden if name.startswith("w13") else SHAPE.width) ** -0.5
    if name.endswith(("_weight", "_weight_packed")):
        if weights == "fp8":
            tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(generator=draw))
        else:
            # The code 0 of int4 is -8. It would give the weights a mean, and in the end all tokens the same experts.
            low, least = tensor.view(torch.uint8), int(weights == "int4")
            low.random_(least, 16, generator=draw).add_(torch.empty_like(low).random_(least, 16, generator=draw) << 4)
    elif "_weight_scale" in name and weights == "mxfp4":
        exponent = round(math.log2(deviation / _FP4_DEVIATION))
        if tensor.itemsize == 1:
            tensor.view(torch.uint8).fill_(127 + exponent)
        else:
            tensor.fill_(2.0**exponent)
    elif name.endswith("_weight_scale"):
        tensor.fill_(64 if weights == "nvfp4" else deviation / _INT4_DEVIATION)
    elif name.endswith("_weight_scale_2"):
        tensor.fill_(deviation / _FP4_DEVIATION / 64)
    elif name.endswith("_weight_scale_inv"):
        tensor.fill_(deviation)
    elif name.endswith("_input_scale"):
        tensor.fill_(1)


def fill_weights(weights: str, model: Any) -> None:
    """The engines' own dummy weights are alike in every matrix, which would send all tokens to a few experts."""
    for name, parameter in model.named_parameters():
        tensor = parameter.data
        draw = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        if ".experts." in name and weights != "bf16":
            _fill_quantised(weights, name.rpartition(".")[2], tensor, draw)
        elif tensor.ndim < 2:
            tensor.fill_(1)
        else:
            # Attention averages over the tokens, so at full strength it too would make them alike.
            gain = 0.3 if "o_proj" in name else 1
            tensor.normal_(std=1 if "embed" in name else gain * tensor.shape[-1] ** -0.5, generator=draw)


def write_adapter(folder: Path, layers: int, seed: int, stacked: bool) -> None:
    """Every layer has the same values. `stacked` experts, which only SGLang reads under these names, load faster."""
    draw = torch.Generator().manual_seed(seed)
    factors = {}
    for name, (inputs, outputs) in (_EXPERTS | _ATTENTION).items():
        first = (SHAPE.experts,) if name in _EXPERTS else ()
        a = torch.randn(*first, RANK, inputs, generator=draw) * inputs**-0.5
        b = torch.randn(*first, outputs, RANK, generator=draw) * (0.025 if name == "o" else 0.08)
        for letter, factor in {"A": a.bfloat16(), "B": b.bfloat16()}.items():
            suffix = f"{name}_proj.lora_{letter}.weight"
            if name in _ATTENTION:
                factors[f"self_attn.{suffix}"] = factor
            elif stacked:
                factors[f"mlp.experts.{suffix}"] = factor
            else:
                factors |= {f"mlp.experts.{expert}.{suffix}": each for expert, each in enumerate(factor)}
    prefixes = [f"base_model.model.model.layers.{layer}." for layer in range(layers)]
    folder.mkdir(parents=True)
    tensors = {prefix + name: factor.clone() for prefix in prefixes for name, factor in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [f"{name}_proj" for name in _EXPERTS | _ATTENTION]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
