"""Adapters on every linear module, mixed in one batch, against PEFT run with one at a time."""

import copy
import sys

import peft
import pytest
import torch
import transformers
from helpers import CASES
from huggingface_hub.errors import StrictDataclassError
from models import BASE, NAMES, assert_close, assert_differ, batch, expert_parameters, logits, one_at_a_time, plain
from replays import stand_in_for_graphs
from tenants import answer, folders, serving, whose

import moiety

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore::UserWarning:peft")
KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])
FAMILIES = [
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5_moe", "gemma4", "glm4_moe"),
    *("glm4_moe_lite", "glm_moe_dsa", "gpt_oss", "granitemoe", "granitemoehybrid", "hunyuan_v1_moe", "hy_v3"),
    *("kimi_k2", "kimi_k25", "kimi_linear", "lfm2_moe", "llama4", "minimax_m2", "mixtral", "nemotron_h"),
    *("olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next_sharded", "qwen3_vl_moe"),
    "qwen4_moe",
]
REPLAYED = ("deepseek_v3", "gemma4", "gpt_oss", "llama4", "nemotron_h", "qwen2_moe", "qwen3_vl_moe")
TOKENS = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def linear_paths(model):
    """What "all-linear" means, and the head, but for towers, routers, and those that PEFT refuses in Mamba."""
    skipped = ("visual", "vision", "projector", "router", ".gate.", "mamba.out_proj", "mixer.out_proj")
    linear = (path for path, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [path for path in linear if not any(word in f"{path}." for word in skipped)]


def adapted(case, folder, **configs):
    torch.manual_seed(0)
    model = plain(case)
    targets = {"target_modules": "|".join(linear_paths(model)), "target_parameters": expert_parameters(model)}
    for name, options in configs.items():
        config = peft.LoraConfig(lora_alpha=4, **(targets | options))
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=0.1)
            elif "modules_to_save" in name or "trainable_tokens_delta" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def on_moiety(kind, case, model, folder):
    if kind == "accelerate":
        return moiety.accelerate(model)
    adapters = {name: folder / name for name in model.peft_config}
    return moiety.load_model(CASES / case / "model", adapters, device="cpu", dtype="float32", progress=False)


def steps(model, **options):
    result = model.generate(**batch(), **TOKENS, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(result.logits, 1)


@pytest.fixture
def updates(monkeypatch):
    """The ids of each call of a `Linear`."""
    seen, add = [], moiety.Linear.add_update
    monkeypatch.setattr(moiety.Linear, "add_update", lambda *all, **more: seen.append(all[3]) or add(*all, **more))
    return seen


@pytest.mark.parametrize("case", FAMILIES)
def test_every_family(case, tmp_path, monkeypatch, updates):
    try:
        transformers.AutoConfig.from_pretrained(CASES / case / "model", trust_remote_code=False)
    except (ValueError, StrictDataclassError):
        pytest.skip(f"this transformers cannot read {case}")
    reference = adapted(case, tmp_path, red={"r": 2}, blue={"r": 5})
    expected = one_at_a_time(reference, logits)
    with reference.disable_adapter():
        base = logits(reference)
    assert_differ(expected, base)
    stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(peft.tuners.lora.layer.Linear, "forward", None)
    for kind in ("load_model", "accelerate"):
        model = on_moiety(kind, case, reference, tmp_path)
        updates.clear()
        mixed = logits(model, adapter_names=NAMES)
        assert updates
        assert_close(mixed, expected)
        assert_close((mixed - base)[[0, 2, 3], -1], (expected - base)[[0, 2, 3], -1], 2e-3)
    if case in REPLAYED:
        replayed = steps(model, adapter_names=NAMES)
        assert moiety.why_not_captured(model) is None
        assert_close(replayed, steps(model, adapter_names=NAMES, cuda_graphs=False))


@KINDS
def test_layers_share_one_tensor_of_ids(kind, updates, monkeypatch):
    for block in (moiety.Layer, moiety.Experts):

        def note(*arguments, call=block.__call__, **keywords):
            updates.append(arguments[-1])
            return call(*arguments, **keywords)

        monkeypatch.setattr(block, "__call__", note)
    logits(serving(kind), adapter_names=NAMES)
    assert len(updates) == 6
    assert len({ids.data_ptr() for ids in updates}) == 1


@KINDS
def test_dora_biases_and_embeddings_share_a_batch(kind, tmp_path, monkeypatch):
    dense = {"target_modules": ["q_proj", "o_proj", "lm_head"], "target_parameters": None}
    configs = {
        "red": {"r": 2, **dense},
        "dora": {"r": 3, "use_dora": True, **dense, "target_modules": ["q_proj", "v_proj", "embed_tokens"]},
        "bias": {"r": 4, "lora_bias": True, **dense},
    }
    reference, names = adapted("qwen2_moe", tmp_path, **configs), ["dora", "red", "bias", BASE]
    mixes = [names, [*names[1:], names[0]], ["red", BASE] * 2]
    expected = [one_at_a_time(reference, steps, mix) for mix in mixes]
    assert_differ(*expected[:2])
    model = on_moiety(kind, "qwen2_moe", reference, tmp_path)
    stand_in_for_graphs(monkeypatch)
    for mix, own in zip(mixes, expected, strict=True):
        assert_close(steps(model, adapter_names=mix), own)
        assert moiety.why_not_captured(model) is None
    if kind == "accelerate":  # torch's operators read this factor, so the graph must be captured again
        factor = model.get_base_model().model.layers[0].self_attn.q_proj.lora_B["dora"].weight
        factor.data = -3 * factor.data
        assert_differ(moved := steps(model, adapter_names=names), expected[0])
        assert_close(moved, steps(model, adapter_names=names, cuda_graphs=False))


@KINDS
def test_routers_and_saved_modules_are_replayed(kind, tmp_path, monkeypatch):
    router = {"target_modules": ["q_proj"], "target_parameters": ["mlp.gate.weight"]}
    saved = {"modules_to_save": ["lm_head"]}
    if kind == "load_model":  # PEFT's own code sends their indices to the device in every step
        saved["trainable_token_indices"] = [5, 6]
    reference = adapted("qwen3_moe", tmp_path, red={"r": 2, **router, **saved}, blue={"r": 3, **router, **saved})
    mixes = [NAMES, ["blue", "red", BASE, "blue"]]
    expected = [one_at_a_time(reference, steps, mix) for mix in mixes]
    model = on_moiety(kind, "qwen3_moe", reference, tmp_path)
    stand_in_for_graphs(monkeypatch)
    for mix, own in zip(mixes, expected, strict=True):
        assert_close(steps(model, adapter_names=mix), own)
        assert moiety.why_not_captured(model) is None


def test_plain_lora_loads_without_peft(monkeypatch):
    assert whose(answer(serving("peft"))) == "red"
    monkeypatch.setitem(sys.modules, "peft", None)
    model = serving("load_model")
    model.load_adapter(folders()["green"], "red")
    assert whose(answer(model)) == "green"


def test_gradients_dropout_and_large_ranks_stay_with_peft(tmp_path, updates):
    dense = {"target_modules": ["q_proj"], "target_parameters": None}
    reference = adapted("qwen3_moe", tmp_path, red={"r": 2, "lora_dropout": 0.5, **dense}, blue={"r": 300, **dense})
    model = moiety.accelerate(copy.deepcopy(reference))
    assert_close(logits(model, adapter_names=NAMES), one_at_a_time(reference, logits))
    model(**batch()).logits.sum().backward()
    assert all(it.grad.any() for name, it in model.named_parameters() if "lora_B.red" in name)
    assert_differ(logits(model.train()), logits(reference))
    assert not updates
    assert_close(logits(model.eval()), logits(reference))
    assert updates
