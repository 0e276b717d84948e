"""Small checkpoints in each file format, with adapters, on which rounding cannot hide an adapter's error.

Each token's embedding names its two experts by large values in the channels that the router reads. The routing weights
still depend on every layer before, but no rounding can change the choice.
"""

import copy
import json
import re
from dataclasses import dataclass

import torch
from quant_formats import Awq, BlockFp8, CtInt, CtMxfp4, GptOssMxfp4, Gptq, ModelOptNvfp4
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GptOssConfig, Qwen3MoeConfig

VOCABULARY, LAYERS, EXPERTS, TOP_K = 512, 2, 8, 2
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")

_SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_QWEN3 = Qwen3MoeConfig(
    **_SIZES, hidden_size=512, moe_intermediate_size=256, head_dim=128, num_experts=EXPERTS, norm_topk_prob=True
)
# As in the real model, the sizes are odd multiples of 64, which Marlin would pad.
_GPT_OSS = GptOssConfig(
    **_SIZES, hidden_size=576, intermediate_size=320, head_dim=64, num_local_experts=EXPERTS, swiglu_limit=7.0
)
_MODULES = ("mlp.gate", "self_attn.qkv_proj", *(f"self_attn.{name}" for name in ATTENTION))
_PLAIN = ["lm_head", *(f"model.layers.{layer}.{module}" for layer in range(LAYERS) for module in _MODULES)]
_GPTQ_PLAIN = {"dynamic": {"-:.*attn.*": {}, r"-:.*\.gate$": {}}}


@dataclass(frozen=True)
class Checkpoint:
    """Only the experts are quantised."""

    form: object = None
    plain_dtype: torch.dtype = torch.bfloat16

    @property
    def dtype(self):
        return self.form.dtype if self.form else self.plain_dtype

    @property
    def is_gpt_oss(self):
        return isinstance(self.form, GptOssMxfp4)


CHECKPOINTS = {
    "bf16": Checkpoint(),
    "fp16": Checkpoint(plain_dtype=torch.float16),
    "fp8": Checkpoint(BlockFp8({"ignored_layers": _PLAIN})),
    "gptq": Checkpoint(Gptq(4, 128, extra=_GPTQ_PLAIN)),
    "gptq_act_order": Checkpoint(Gptq(4, 128, desc_act=True, extra=_GPTQ_PLAIN)),
    "awq": Checkpoint(Awq(128, ["self_attn", "mlp.gate"])),
    "int4": Checkpoint(CtInt(4, 128, _PLAIN)),
    "int8": Checkpoint(CtInt(8, 128, _PLAIN)),
    "mxfp4": Checkpoint(CtMxfp4(_PLAIN)),
    "gpt_oss": Checkpoint(GptOssMxfp4()),
    "nvfp4": Checkpoint(ModelOptNvfp4(_PLAIN)),
}


def _random(name, shape, is_gpt_oss):
    if "embed_tokens" in name:
        chosen = torch.rand(VOCABULARY, EXPERTS).topk(TOP_K).indices
        return torch.randn(shape).scatter(1, chosen, 16)
    if name.endswith(("gate.weight", "router.weight")):
        return torch.eye(*shape)
    if "norm" in name:
        return torch.ones(shape)
    if name.endswith(("bias", "sinks")):
        return 0.3 * torch.randn(shape)
    inputs = shape[1 if is_gpt_oss else -1]
    return torch.randn(shape) * inputs**-0.5


def _matrices_by_expert(model):
    """Views of Qwen3's stacked parameters, under the names that its files have."""
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for expert in range(EXPERTS):
            matrices = (*experts.gate_up_proj[expert].chunk(2), experts.down_proj[expert])
            for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                yield f"model.layers.{index}.mlp.experts.{expert}.{name}_proj", matrix


def _save(tensors, path):
    path.parent.mkdir()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


@torch.no_grad()
def write_checkpoint(checkpoint, folder, seed):
    """Returns the model in f32, with the values that the file stands for."""
    config, form = copy.deepcopy(_GPT_OSS if checkpoint.is_gpt_oss else _QWEN3), checkpoint.form
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.copy_(_random(name, parameter.shape, checkpoint.is_gpt_oss).to(checkpoint.dtype))
    weights = model.state_dict()
    if not checkpoint.is_gpt_oss:
        weights = {name: weight for name, weight in weights.items() if ".experts." not in name}
        weights |= {f"{name}.weight": matrix for name, matrix in _matrices_by_expert(model)}
    stored = {}
    for name, weight in weights.items():
        if form and ".experts." in name and not name.endswith("bias"):
            # Gate and up have one input, so GPTQ gives them one order, and the engines keep only one.
            label = name.replace("up_proj", "gate_proj") if getattr(form, "desc_act", False) else name
            tensors, values = form.pack(f"{seed}/{label}", name, weight.clone())
            stored |= tensors
            weight.copy_(values)
        else:
            stored[name] = weight.to(checkpoint.dtype)
    _save(stored, folder / "model.safetensors")
    config.architectures, config.dtype = [type(model).__name__], checkpoint.dtype
    files, keys = form.files() if form else {}, json.loads(config.to_json_string())
    if form:
        keys["quantization_config"] = files["config.json"]
    for name, content in (files | {"config.json": keys}).items():
        (folder / name).write_text(json.dumps(content))
    return model


def _stacked_for_sglang(name, a, b):
    """SGLang wants gate's rows before up's, where gpt-oss's weights alternate."""
    return name, a, torch.cat([b[:, 0::2], b[:, 1::2]], dim=1) if "gate_up" in name else b


def _stacked_for_vllm(name, a, b):
    """As PEFT saves the adapters of parameters: the first one wrapped is the second's base layer."""
    module = re.sub(r"\.down_proj$", "", name.replace("gate_up_proj", "base_layer"))
    return module, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


@torch.no_grad()
def write_adapter(model, folder, engine, *, rank, seed, strength=1.0):
    """`strength` scales the experts' part alone. Returns a copy of the model with the adapter merged."""
    merged, tensors, scale = copy.deepcopy(model), {}, 2
    # The matrices as [..., outputs, inputs].
    targets = {name: each.weight for name, each in merged.named_modules() if name.endswith(ATTENTION)}
    if isinstance(model.config, GptOssConfig):
        targets |= {name: each.mT for name, each in merged.named_parameters() if name.endswith("_proj")}
    else:
        targets |= _matrices_by_expert(merged)
    torch.manual_seed(seed)
    for name, weight in targets.items():
        *first, outputs, inputs = weight.shape
        gain = 0.6 * strength if ".experts." in name else 0.2
        a = (torch.randn(*first, rank, inputs) * inputs**-0.5).to(model.config.dtype)
        b = (torch.randn(*first, outputs, rank) * gain / scale * rank**-0.5).to(model.config.dtype)
        weight += scale * b.float() @ a.float()
        if first:
            name, a, b = (_stacked_for_sglang if engine == "sglang" else _stacked_for_vllm)(name, a, b)
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    _save(tensors, folder / "adapter_model.safetensors")
    modules = sorted({name.rpartition(".")[2] for name in targets})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
