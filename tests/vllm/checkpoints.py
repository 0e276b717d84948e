"""Tiny checkpoints in each format, with adapters, and the transformers models that they stand for."""

import copy
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import peft
import quant_formats as formats
import torch
from safetensors.torch import load_file, save_file
from served import EXPERTS, write_adapter
from transformers import AutoModelForCausalLM, GptOssConfig, Qwen3MoeConfig

IGNORE = ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]
SKIP = ["lm_head", "model.layers.0.mlp.gate", *(f"model.layers.0.self_attn.{each}_proj" for each in "qkvo")]
EXCLUDE = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.self_attn*"]
_QUANTISED = r".*\.experts\.(\d+\.\w+\.weight|gate_up_proj|down_proj)"
_SIZES = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.1}


@dataclass
class Plain(formats.Format):
    dtype: torch.dtype

    def pack(self, label, name, weight):
        return {name: weight.to(self.dtype)}, weight.to(self.dtype).float()

    def files(self):
        return {}


@dataclass
class TensorFp8(formats.Format):
    config: dict

    def pack(self, label, name, weight):
        codes, scale, dense = formats.to_fp8(weight, formats.Grid(label, weight.shape, -1, -1), torch.float32)
        return formats.beside(name, weight=codes, weight_scale=scale.view(()), input_scale=torch.tensor(0.02)), dense

    def files(self):
        return {"config.json": self.config}


def gptq(*arguments, **options):
    return formats.Gptq(*arguments, **options, extra={"dynamic": {"-:.*attn.*": {}, r"-:.*mlp\.gate$": {}}})


def _config(form, hidden, width):
    if isinstance(form, formats.GptOssMxfp4):
        return GptOssConfig(**_SIZES, hidden_size=hidden, intermediate_size=width, num_local_experts=EXPERTS)
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "intermediate_size": width}
    return Qwen3MoeConfig(**_SIZES | sizes, num_experts=EXPERTS, norm_topk_prob=True)


def _in_act_order(form):
    return getattr(form, "desc_act", False) or getattr(form, "actorder", None)


class Checkpoint:
    """`dense` is the model in float32. `tensors` are those of the files in `path`."""

    @torch.no_grad()
    def __init__(self, folder, form, hidden=256, width=128, seed=0):
        torch.manual_seed(seed)
        self.folder, self.path, self.dtype, self.tensors = folder, folder / "model", form.dtype, {}
        model = AutoModelForCausalLM.from_config(_config(form, hidden, width))
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_()
            elif name.endswith("sinks"):
                parameter.fill_(-100)  # the stand-in for attention has none
        with tempfile.TemporaryDirectory() as plain:
            model.save_pretrained(plain)
            file, config = Path(plain, "model.safetensors"), json.loads(Path(plain, "config.json").read_text())
            dense = {name: self._store(form, seed, name, tensor) for name, tensor in load_file(file).items()}
            save_file(dense, file, metadata={"format": "pt"})
            self.dense = copy.deepcopy(AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager"))
        self.path.mkdir(parents=True)
        save_file(self.tensors, self.path / "model.safetensors")
        files = form.files()
        config["dtype"] = str(form.dtype).removeprefix("torch.")
        if "config.json" in files:
            config["quantization_config"] = files["config.json"]
        for name, content in (files | {"config.json": config}).items():
            (self.path / name).write_text(json.dumps(content))

    def _store(self, form, seed, name, tensor):
        # A quantiser orders the inputs by their calibration, which is the same for gate and up.
        label = f"{seed}/{name.replace('up_proj', 'gate_proj') if _in_act_order(form) else name}"
        stored, dense = (form if re.fullmatch(_QUANTISED, name) else Plain(form.dtype)).pack(label, name, tensor)
        stored |= {key: torch.ones_like(each) for key, each in stored.items() if "input_scale" in key}  # likewise
        self.tensors |= {key: each.contiguous().clone() for key, each in stored.items()}
        return dense.contiguous()

    @torch.no_grad()
    def adapter(self, name, rank):
        """Writes one to `folder / name`, and returns the model with it merged."""
        if self.dense.config.model_type != "gpt_oss":
            return write_adapter(self.dense, rank, self.folder / name)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets)
        model = peft.get_peft_model(copy.deepcopy(self.dense), config)
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.normal_(std=0.15)
        model.save_pretrained(self.folder / name)
        return model.merge_and_unload()
