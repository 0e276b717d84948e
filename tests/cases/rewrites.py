"""Rewrites of what today's transformers and PEFT save, into what other writers and older versions save.

Each changes a folder in place and keeps its meaning. docs/formats.md describes the layouts.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

A, B = ".lora_A.weight", ".lora_B.weight"


@contextmanager
def editing(config_file, tensor_file):
    config, tensors = json.loads(config_file.read_text()), load_file(tensor_file)
    yield config, tensors
    config_file.write_text(json.dumps(config, indent=2) + "\n")
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, tensor_file, {"format": "pt"})


def editing_model(folder):
    return editing(folder / "config.json", folder / "model.safetensors")


def editing_adapter(folder):
    return editing(folder / "adapter_config.json", folder / "adapter_model.safetensors")


def declare(folder, **layout):
    """What a user adds to a config whose files do not tell their layout."""
    with editing_adapter(folder) as (config, _):
        config["moiety_layout"] = layout


def standard_orientation(folder):
    declare(folder, orientation="standard")


def rename(tensors, old, new):
    for name in list(tensors):
        tensors[name.replace(old, new)] = tensors.pop(name)


def transposed_experts(folder):
    """Qwen3-VL as transformers 4 stores it."""
    with editing_model(folder) as (_, tensors):
        tensors |= {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}


def kimi_k2(folder):
    with editing_model(folder) as (config, _):
        config.get("text_config", config)["model_type"] = "kimi_k2"


def hybrid_override_pattern(folder):
    with editing_model(folder) as (config, _):
        letters = {"full_attention": "*", "moe": "E"}
        config["hybrid_override_pattern"] = "".join(letters[kind] for kind in config.pop("layers_block_type"))


def take_fused(config, tensors):
    """Removes each of PEFT's fused pairs, and yields its path with A as [E, r, a] and B as [E, b, r]."""
    for path in [name.removesuffix(A) for name in tensors if re.search(r"experts(\.base_layer)?\.lora_A", name)]:
        a, b, rank = tensors.pop(path + A), tensors.pop(path + B), config["r"]
        yield path, a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)


def deinterleave(path, b):
    return torch.cat([b[:, 0::2], b[:, 1::2]], 1) if path.endswith("base_layer") else b


def repack(config, tensors, swap=False, group=False, interleaved=False):
    for path, a, b in take_fused(config, tensors):
        b = deinterleave(path, b) if interleaved else b
        a, b = (b.mT, a.mT) if swap else (a, b)
        tensors[path + A] = a.flatten(0, 1)
        tensors[path + B] = (b.permute(1, 0, 2) if group else b.permute(1, 2, 0)).flatten(1)


def peft_0_18(folder, version="0.18.1"):
    with editing_adapter(folder) as (config, tensors):
        repack(config, tensors, swap=True)
        config["peft_version"] = version
        for later_key in ("use_bdlora", "velora_config"):
            del config[later_key]


def peft_0_19_0(folder):
    peft_0_18(folder, "0.19.0")
    declare(folder, orientation="swapped")


def granite_transformers4(folder):
    with editing_adapter(folder) as (config, tensors):
        repack(config, tensors, swap=True)
        rename(tensors, "experts.base_layer.", "input_linear.")
        rename(tensors, "experts.", "output_linear.")
        rename(tensors, "router.", "router.layer.")
        del config["peft_version"]
        config |= {"target_modules": ["layer"], "target_parameters": ["input_linear.weight", "output_linear.weight"]}


def unsloth_undeclared(folder):
    with editing_adapter(folder) as (config, tensors):
        repack(config, tensors, group=True)
        config["auto_mapping"] = {"unsloth_fixed": True}
    declare(folder, columns="grouped_by_expert")


def unsloth_declared(folder):
    """Down is grouped, by its own entry; gate and up follow the top-level key."""
    with editing_adapter(folder) as (config, tensors):
        down = {name: tensor for name, tensor in tensors.items() if "base_layer" not in name}
        repack(config, down, group=True)
        tensors |= down
        config["auto_mapping"] = {"unsloth_fixed": True}
        config["lora_B_layout"] = "rank_major"
        config["unsloth_fused_expert_lora"] = {"parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}}}


def megatron(folder, interleaved=False):
    with editing_adapter(folder) as (config, tensors):
        repack(config, tensors, swap=True, group=True, interleaved=interleaved)
        modules = sorted({name.removeprefix("base_model.model.").split(".experts")[0] for name in tensors})
        for key in set(config) - {"peft_type", "r", "lora_alpha", "init_lora_weights", "use_dora", "use_rslora"}:
            del config[key]
        config["target_parameters"] = [f"{m}.experts.{proj}" for m in modules for proj in ("gate_up_proj", "down_proj")]
    declare(folder, columns="grouped_by_expert", gate_up="halves")


def megatron_gpt_oss(folder):
    megatron(folder, interleaved=True)


def stacked_gate_up(folder, interleaved=False):
    """SGLang's stacks, from a fused adapter."""
    with editing_adapter(folder) as (config, tensors):
        for path, a, b in take_fused(config, tensors):
            name = path.replace("base_layer", "gate_up_proj") if path.endswith("base_layer") else path + ".down_proj"
            tensors |= {name + A: a, name + B: deinterleave(path, b) if interleaved else b}
        config |= {"target_modules": ["gate_up_proj", "down_proj"], "target_parameters": None}


def stacked_gpt_oss(folder):
    stacked_gate_up(folder, interleaved=True)


def stacked(folder, only_shared=False):
    """SGLang's stacks, from a per-expert adapter. A factor that is the same for all experts is kept once."""
    with editing_adapter(folder) as (_, tensors):
        stacks = defaultdict(dict)
        for name in tensors:
            if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
                stacks[found[1] + found[3]][int(found[2])] = name
        for stack_name, names in stacks.items():
            stack = torch.stack([tensors[names[expert]] for expert in range(len(names))])
            shared = bool((stack == stack[0]).all())
            if shared or not only_shared:
                tensors[stack_name] = stack[:1] if shared else stack
                for name in names.values():
                    del tensors[name]


def shared_outer_numbered(folder):
    stacked(folder, only_shared=True)


def stacked_ungated(folder):
    stacked(folder)
    with editing_adapter(folder) as (_, tensors):
        rename(tensors, "up_proj", "w1")
        rename(tensors, "down_proj", "w2")
