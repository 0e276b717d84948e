"""Adapters as PEFT saves them, through SGLang's loader, against what PEFT merges into the weights."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from sglang.srt.arg_groups.lora_hook import _targets_routed_experts
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig

import moiety

CASES = Path(__file__).parent.parent / "cases"
UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def saved(case, folder, **options):
    """Returns the model's config, and each weight's update in its last layer."""
    base = transformers.AutoModelForCausalLM.from_pretrained(CASES / case / "model", dtype=torch.float32)
    config = peft.LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, **{"target_modules": ["o_proj"]} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.save_pretrained(folder)
    before, after = (it.model.layers[-1].state_dict() for it in (base, model.merge_and_unload()))
    return base.config, {name: after[name] - it for name, it in before.items() if not torch.equal(after[name], it)}


def loaded(folder, config):
    adapter = LoRAAdapter("a", LoRAConfig(str(folder)), config, LoadConfig(), None, torch.nn.Module())
    adapter.initialize_weights()
    return adapter


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3_moe", {"target_parameters": [UP, DOWN]}),
        ("qwen3_moe", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),  # gate and up get rank 4
        ("qwen3_moe", {"target_parameters": [UP], "rank_pattern": {"o_proj": 5}, "alpha_pattern": {UP: 1}}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": [DOWN]}),
        ("gpt_oss", {"target_parameters": [UP, DOWN], "use_rslora": True}),
    ],
)
def test_the_pool_gets_pefts_updates(case, options, tmp_path):
    config, updates = saved(case, tmp_path, **options)
    adapter = loaded(tmp_path, config)
    weights, rank = adapter.layers[-1].weights, adapter.config.r
    assert {"gate_up_proj", "down_proj"} <= set(adapter.config.target_modules)
    assert _targets_routed_experts(SimpleNamespace(lora_target_modules=None, lora_paths=[str(tmp_path)]))
    assert len(weights) == 2 * len(updates) > 0
    for name, expected in updates.items():
        path = f"base_model.model.model.layers.{config.num_hidden_layers - 1}.{name.removesuffix('.weight')}"
        a, b = (weights[f"{path}.lora_{letter}.weight"] for letter in "AB")
        parts = zip(a.split(rank, -2), b.chunk(2 if name == UP else 1, -2), strict=True)
        if case == "gpt_oss" and name in (UP, DOWN):
            expected = torch.cat([expected.mT[:, ::2], expected.mT[:, 1::2]], 1) if name == UP else expected.mT
        actual = adapter.scaling * torch.cat([own_b @ own_a for own_a, own_b in parts], -2)
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("case", "options", "edits", "message"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, {}, "cannot apply LoRA to a router"),
        ("qwen3_moe", {"target_parameters": [UP, DOWN]}, {"peft_version": "0.18.0"}, "how its experts are laid out"),
        ("qwen3_moe_h_eq_i", {"target_parameters": [DOWN]}, {}, "usual orientation"),
    ],
)
def test_what_would_be_skipped_or_guessed_fails_to_load(case, options, edits, message, tmp_path):
    config, _ = saved(case, tmp_path, **options)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    with pytest.raises(moiety.UnsupportedError, match=message):
        loaded(tmp_path, config)
