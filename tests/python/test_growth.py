"""Loading grows no faster than the files. It is counted in bytes read and Python's calls, which no load disturbs."""

import json
import re
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moiety

SIZES = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "num_experts": 8, "vocab_size": 16}
SIZES |= {"num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def write(folder, family, layers):
    """A model with a shard for every few layers, and an adapter on its attention and on each expert."""
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model", max_shard_size="50KB")
    shapes = {"self_attn.q_proj": (16, 16)} | {f"mlp.experts.{it}.down_proj": (16, 8) for it in range(8)}
    factors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight": torch.ones(shape)
        for layer in range(layers)
        for module, (out, inputs) in shapes.items()
        for side, shape in (("A", (2, inputs)), ("B", (out, 2)))
    }
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    return folder


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def cost(function, *arguments, **keywords):
    """Bytes read, calls, and Python's peak memory."""
    calls, before = [0], bytes_read()
    tracemalloc.start()
    sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
    try:
        function(*arguments, **keywords)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return torch.tensor([bytes_read() - before, calls[0], peak])


def load(folder):
    return moiety.load_model(folder / "model", device="cpu", progress=False, threads=1)


@pytest.mark.parametrize("family", ["qwen3_moe", "flex_olmo"])  # with a row, and without one
def test_ten_times_the_layers(family, tmp_path):
    def costs(folder):
        model = load(folder)
        found = [cost(model.load_adapter, folder, "a"), cost(moiety.inspect, folder, model=folder / "model")]
        return torch.stack(found + ([cost(moiety.inspect, folder / "model")] if family == "qwen3_moe" else []))

    small, large = (write(tmp_path / str(layers), family, layers) for layers in (3, 30))
    costs(small)  # which imports what they need
    assert (costs(large) / costs(small)).max() < 12


def test_a_checkpoint_is_parsed_once(tmp_path):
    folder = write(tmp_path, "qwen3_moe", 30)
    load(folder)
    before = bytes_read()
    load(folder)
    weights = sum(file.stat().st_size for file in (folder / "model").iterdir())
    assert bytes_read() - before < 2 * weights


def test_an_adapter_costs_the_same_however_many_are_loaded(tmp_path):
    model = load(write(tmp_path, "qwen3_moe", 3))
    calls = [cost(model.load_adapter, tmp_path, str(number))[1] for number in range(24)]
    assert calls[-1] < 1.1 * calls[1]
