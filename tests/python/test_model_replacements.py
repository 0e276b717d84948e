"""Under `load_model`, adapters that replace a model's tensors: new tokens, `modules_to_save` and biases."""

import json

import peft
import pytest
import torch
from families import tiny
from helpers import CASES, edited_adapter
from models import BASE, NAMES, assert_close, assert_differ, batch, logits, plain, randomize, tokens
from safetensors.torch import load_file, save

import moiety

pytestmark = pytest.mark.filterwarnings("error::moiety.AssumptionWarning")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def load(family, adapters=None):
    return moiety.load_model(CASES / family / "model", adapters, device="cpu", dtype="float32", progress=False)


@torch.no_grad()
def trained(family, folder, vocabulary=None, seed=0, **config):
    """Saves an adapter that PEFT makes, with every tensor changed that it would train, and gives PEFT's model."""
    torch.manual_seed(seed)
    base = plain(family)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    if vocabulary is not None:  # as for new tokens that take spare rows
        base.get_input_embeddings().weight[4:9].mul_(-2)
    config = {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "task_type": "CAUSAL_LM"} | config
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **config)).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_" not in name:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    randomize(model, "default")
    model.save_pretrained(folder, save_embedding_layers=vocabulary is not None)
    return model


# The embeddings and the head of the case gemma4 are tied, and it scales its embeddings.
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4"])
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [5, 6, 9]},
        {"trainable_token_indices": {"embed_tokens": [9, 4]}},
    ],
    ids=str,
)
def test_mixed_with_lora_on_the_same_modules(family, config, tmp_path):
    red = trained(family, tmp_path / "red", **config)
    blue = trained(family, tmp_path / "blue", target_modules=["lm_head", "embed_tokens"])
    model = load(family, {name: tmp_path / name for name in ("red", "blue")})
    expected = {"red": logits(red), "blue": logits(blue), BASE: logits(plain(family))}
    assert_close(logits(model, adapter_names=NAMES), torch.stack([expected[it][row] for row, it in enumerate(NAMES)]))
    model.set_adapter("red")
    assert torch.equal(tokens(model), tokens(red))
    assert not moiety.inspect(tmp_path / "red", model=CASES / family / "model")["refused"]


def test_biases(tmp_path):
    reference = trained("ernie4_5_moe", tmp_path / "none")
    assert_close(logits(load("ernie4_5_moe", {"a": tmp_path / "none"}), adapter_names=["a"] * 4), logits(reference))
    reference = trained("qwen2_moe", tmp_path / "biases", bias="lora_only")
    assert_close(logits(load("qwen2_moe", {"a": tmp_path / "biases"}), adapter_names=["a"] * 4), logits(reference))


@pytest.mark.parametrize(
    "config", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [33, 39]}], ids=str
)
@torch.no_grad()
def test_a_larger_vocabulary_beside_the_base_models(config, tmp_path):
    reference = trained("qwen3_moe", tmp_path, vocabulary=40, **config)
    model, ids = load("qwen3_moe", {"red": tmp_path}), batch()["input_ids"][::2].clone()
    ids[0, 2:4] = torch.tensor([33, 39])
    mixed = model(ids, adapter_names=["red", BASE]).logits
    assert_close(mixed[:1], reference(input_ids=ids[:1]).logits)
    assert_close(mixed[1:, :, :32], plain("qwen3_moe")(ids[1:]).logits)
    assert mixed[1, :, 32:].isneginf().all()
    loss = model(ids[:1], labels=ids[:1], adapter_names=["red"]).loss
    torch.testing.assert_close(loss, reference(input_ids=ids[:1], labels=ids[:1]).loss)
    beams = tokens(model, adapter_names=["red", BASE] * 2, num_beams=3)
    assert torch.equal(beams[::2], tokens(reference, num_beams=3)[::2])
    assert torch.equal(beams[1::2], tokens(plain("qwen3_moe"), num_beams=3)[1::2])
    assert model.config.vocab_size == 32


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    ("family", "vocabulary", "targets"),
    [
        ("gemma4", 32, ["embed_tokens"]),
        ("gemma4", 32, ["lm_head"]),
        ("gemma4", 40, ["embed_tokens"]),
        ("qwen3_moe", 32, ["embed_tokens"]),
        ("qwen3_moe", 40, ["embed_tokens", "lm_head"]),
    ],
)
def test_lora_over_embeddings_that_were_changed_before_training(family, vocabulary, targets, use_dora, tmp_path):
    """PEFT saves only those that have LoRA, so a tied partner is not in the file."""
    reference = trained(family, tmp_path, vocabulary, target_modules=targets, target_parameters=None, use_dora=use_dora)
    assert_close(logits(load(family, {"a": tmp_path}), adapter_names=["a"] * 4), logits(reference))
    assert not moiety.inspect(tmp_path, model=CASES / family / "model")["refused"]


def test_dora_with_trained_biases(tmp_path):
    reference = trained("qwen2_moe", tmp_path, bias="lora_only", use_dora=True, target_parameters=None)
    assert_close(logits(load("qwen2_moe", {"a": tmp_path}), adapter_names=["a"] * 4), logits(reference))


@torch.no_grad()
def test_a_tensor_that_its_parent_reads_directly_is_refused(tmp_path):
    base = tiny("jamba")
    base.save_pretrained(tmp_path / "model")
    config = peft.LoraConfig(r=2, target_modules=["x_proj"], modules_to_save=["dt_proj"])
    adapted = peft.get_peft_model(base, config)
    for name, parameter in adapted.named_parameters():
        parameter.add_(0.1 * ("modules_to_save" in name))
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(moiety.UnsupportedError, match=r"dt_proj.* reads directly"):
        moiety.load_model(tmp_path / "model", {"a": tmp_path / "adapter"}, device="cpu", progress=False)


def test_nested_modules_to_save_are_refused(tmp_path):
    trained("qwen3_moe", tmp_path, target_modules=[], modules_to_save=["self_attn", "q_norm"])
    with pytest.raises(moiety.BadFileError, match=r"both .*self_attn and .*q_norm"):
        load("qwen3_moe", {"a": tmp_path})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("bias", [False, True])
def test_lora_on_the_head_shares_a_batch_with_a_larger_head(tmp_path, order, bias):
    larger = trained("qwen3_moe", tmp_path / "larger", 40, modules_to_save=["embed_tokens", "lm_head"])
    head = trained("qwen3_moe", tmp_path / "head", target_modules=["lm_head"], target_parameters=None, lora_bias=bias)
    model = load("qwen3_moe", {name: tmp_path / name for name in ("larger", "head")[::order]})
    mixed, size = logits(model, adapter_names=["larger", "head"] * 2)[:, -1], model.config.vocab_size
    assert_close(mixed[::2], logits(larger)[::2, -1])
    assert_close(mixed[1::2, :size], logits(head)[1::2, -1])
    assert mixed[1::2, size:].isneginf().all()


def test_sinks_are_refused_also_when_another_adapter_has_all_of_attention(tmp_path):
    trained("gpt_oss", tmp_path, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], target_parameters=None)
    model, file = load("gpt_oss", {"a": tmp_path}), tmp_path / "adapter_model.safetensors"
    sinks = {"base_model.model.model.layers.0.self_attn.sinks": model.model.layers[0].self_attn.sinks + 1}
    file.write_bytes(save(load_file(file) | sinks))
    with pytest.raises(moiety.UnsupportedError, match="replaces a tensor of a GptOssAttention"):
        model.load_adapter(tmp_path, "b")


def test_swapping_and_deleting(tmp_path):
    first, second = (trained("qwen3_moe", tmp_path / str(it), seed=it, modules_to_save=["lm_head"]) for it in (0, 1))
    model = load("qwen3_moe", {"a": tmp_path / "0"})
    model.set_adapter("a")
    assert_differ(logits(first), logits(second))
    model.load_adapter(tmp_path / "1", "a")
    assert_close(logits(model), logits(second))
    model.delete_adapter("a")
    assert not model.lm_head.replacements


def test_what_does_not_fit_is_refused_by_inspect_too(tmp_path):
    trained("qwen3_moe", tmp_path / "tokens", trainable_token_indices=[5, 6])
    trained("qwen2_moe", tmp_path / "norms", target_modules=["o_proj"], modules_to_save=["model.norm"])
    trained("lfm2_moe", tmp_path / "conv", modules_to_save=["conv.conv"])
    fused = CASES / "qwen3_moe" / "adapters" / "fused_r4"
    for number, (family, source, settings, cause) in enumerate(
        [
            ("qwen3_moe", tmp_path / "tokens", {"trainable_token_indices": [5, 32]}, "indices from 0 to 31"),
            ("qwen3_moe", tmp_path / "tokens", {"trainable_token_indices": [5]}, "for 1 tokens"),
            ("qwen3_moe", fused, {"rank_pattern": {"q_proj": 3}}, "the rank 3"),
            ("qwen3_moe", fused, {"target_modules": ["k_proj"]}, "leave out tensor"),
            ("lfm2_moe", tmp_path / "conv", {}, "replaces a tensor of a Conv1d"),
            ("gemma4", CASES / "granitemoehybrid" / "adapters" / "beside_the_block_r2", {}, "the model lacks"),
        ]
    ):
        folder = edited_adapter(source, tmp_path / str(number), **settings)
        with pytest.raises(moiety.Error, match=cause):
            load(family, {"a": folder})
        assert cause in json.dumps(moiety.inspect(folder, model=CASES / family / "model")["refused"])


def test_a_compiled_model_mixes_them_behind_transformers_router(tmp_path):
    trained("gemma4", tmp_path, target_modules=["router.proj"], modules_to_save=["lm_head"])
    model, names = load("gemma4", {"red": tmp_path}), ["red", BASE, BASE, "red"]
    expected = logits(model, adapter_names=names)
    model.model.compile(backend="eager", fullgraph=True)
    model.lm_head.compile(backend="eager", fullgraph=True)
    assert_close(logits(model, adapter_names=names), expected)
