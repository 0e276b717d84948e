"""Making, loading and saving the trainable adapters of a model from `load_model`."""

import copy
import os
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import CASES, NEEDS_GPU, Case, edited_adapter, token_error
from loaded_models import (
    EXPERTS,
    QUIET,
    TOKENS,
    load,
    logits_of,
    loss_of,
    parameters_of,
    saved_tensors,
    whole,
    with_new,
)
from models import BASE, plain

import moiety

pytestmark = QUIET
CONFIGS = {
    "all-linear": {"target_modules": "all-linear"},
    "gaussian": {"target_modules": ["gate_proj", "up_proj", "k_proj"], "init_lora_weights": "gaussian"},
    "orthogonal": {"target_modules": ["v_proj"], "init_lora_weights": "orthogonal"},
    "patterns": {
        "target_modules": r".*\.[qv]_proj",
        "target_parameters": EXPERTS,
        "exclude_modules": ["layers.0.self_attn.v_proj"],
        "rank_pattern": {"down_proj": 3, "layers.1.self_attn.q_proj": 5},
        "alpha_pattern": {"gate_up_proj": 3},
        "use_rslora": True,
        "init_lora_weights": False,
    },
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": [1], "init_lora_weights": False},
}


@pytest.fixture(scope="module")
def shared_model():
    return load("qwen3_moe")


@pytest.fixture
def model(shared_model):
    yield shared_model
    for name in shared_model.adapters:
        shared_model.delete_adapter(name)
    shared_model.set_adapter(BASE)


def plain_config(**options):
    return peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=EXPERTS, init_lora_weights=False, **options
    )


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_same_effect(model, reference, name):
    with torch.no_grad():
        base = logits_of(model, adapter_names=[BASE] * 4)
        assert token_error(logits_of(model, adapter_names=[name] * 4) - base, logits_of(reference) - base) < 5e-3


@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_a_new_adapter_is_the_one_that_peft_would_make(options, model, tmp_path):
    config, reference = peft.LoraConfig(r=4, lora_alpha=6, **options), plain("qwen3_moe")
    given = copy.deepcopy(config)
    with_new(model, red=config)
    assert config == given
    torch.manual_seed(0)
    reference = peft.get_peft_model(reference, config)
    expected = peft.get_peft_model_state_dict(reference, save_embedding_layers=False)
    torch.testing.assert_close(saved_tensors(model, "red"), expected, rtol=0, atol=0)

    for it in (model, reference):
        loss_of(it).backward()
        torch.optim.SGD(it.parameters(), 0.01).step()
    assert_same_effect(model, reference, "red")
    model.save_adapter(tmp_path, "red")
    assert_same_effect(model, peft.PeftModel.from_pretrained(plain("qwen3_moe"), tmp_path), "red")
    model.load_adapter(tmp_path, "again", is_trainable=True)
    model.save_adapter(tmp_path, "again")
    assert_same_effect(model, peft.PeftModel.from_pretrained(plain("qwen3_moe"), tmp_path), "red")


@pytest.mark.parametrize("name", ["qwen3_moe_layouts", "gpt_oss_layouts", "qwen2_moe_shared_lora", "mixtral"])
def test_any_layout_trains_on_and_is_saved_for_peft(name, tmp_path):
    model = load(name)
    for folder in Case(name).adapters:
        model.load_adapter(folder, "frozen")
        model.load_adapter(folder, "red", is_trainable=True)
        model.set_adapter("red")
        assert torch.equal(logits_of(model), logits_of(model, adapter_names=["frozen"] * 4))
        loss_of(model).backward()
        torch.optim.Adam(model.parameters(), 0.01).step()
        model.save_adapter(tmp_path, "red")
        assert_same_effect(model, peft.PeftModel.from_pretrained(plain(name), tmp_path), "red")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [1]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [(0, 1)]},
        {"task_type": "SEQ_CLS"},
        {"lora_dropout": 0.1, "target_modules": ["down_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["typo"]},
        {"r": 300},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_is_refused_by_name(options, model):
    with pytest.raises(moiety.Error, match=next(iter(options)).replace("target_modules", "[tT]arget.modules")):
        model.add_adapter(peft.LoraConfig(**{"target_modules": ["q_proj"], **options}), "red")
    assert model.adapters == []
    assert not any(it.requires_grad for it in model.parameters())


def test_other_mistakes(model, tmp_path):
    fused = CASES / "qwen3_moe/adapters/fused_r4"
    model.add_adapter(plain_config(), "red")
    model.load_adapter(fused, "frozen")
    dropping = edited_adapter(fused, tmp_path / "dropping", lora_dropout=0.1)
    head = peft.get_peft_model(plain("qwen3_moe"), plain_config(modules_to_save=["lm_head"]))
    head.lm_head.weight.data.add_(1)
    (tmp_path / "model.safetensors").touch()
    for attempt, message in [
        (lambda: model.add_adapter(plain_config(), "red"), "'red' already"),
        (lambda: model.add_adapter({"r": 2}, "blue"), "expected a peft.LoraConfig"),
        (lambda: model.load_adapter(dropping, "red", is_trainable=True), "lora_dropout cannot be applied"),
        (lambda: model.load_adapter(head, "red", is_trainable=True), "modules_to_save"),
        (lambda: model.save_adapter(tmp_path / "new", "frozen"), "only a trainable adapter"),
        (lambda: model.save_adapter(tmp_path / "new", "typo"), "no adapter is called"),
        (lambda: model.save_adapter(tmp_path, "red"), "save into another folder"),
        (lambda: model.save_adapter(tmp_path / "model.safetensors", "red"), "cannot save there"),
        (lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"])), "use load_adapter"),
    ]:
        with pytest.raises(moiety.Error, match=message):
            attempt()
    assert not (tmp_path / "new").exists()
    assert [it for it in model.parameters() if it.requires_grad] == parameters_of(model, "red") != []


def test_training_with_no_adapter_chosen_warns():
    model = load().train()
    model.add_adapter(whole(), "red")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no adapter is active")
        logits_of(model, adapter_names=["red"] * 4)
    with pytest.warns(match="call set_adapter"):
        model.model(TOKENS)  # as TRL calls it


def test_training_with_a_frozen_adapter_chosen_warns():
    """With checkpointing the loss still has a backward, so a trainer would run to its end."""
    model = load("qwen3_moe", adapters={"old": CASES / "qwen3_moe/adapters/fused_r4"}).train()
    model.set_adapter("old")
    model.add_adapter(plain_config(), "red")
    with warnings.catch_warnings(), torch.no_grad():  # as for a reference's log-probabilities
        warnings.filterwarnings("error", ".*none will train")
        logits_of(model)
    with pytest.warns(match="the active adapter is not trainable"):
        logits_of(model)


@pytest.mark.parametrize(("case", "whole_blocks"), [("phimoe", False), ("mixtral", True)])
def test_training_has_the_noise_that_the_config_asks_for(case, whole_blocks):
    model = with_new(load(case, whole_blocks=whole_blocks), red=plain_config()).train()
    assert torch.equal(model(TOKENS).logits, model(TOKENS).logits) == (case == "mixtral")


def test_training_without_the_routers_noise_is_refused():
    model = with_new(load("phimoe"), red=plain_config())
    with pytest.raises(moiety.UnsupportedError, match="whole_blocks=False"):
        model.train()(TOKENS)
    assert model.eval()(TOKENS).logits.requires_grad


def test_a_fused_loss_is_refused_for_an_adapter_on_the_head(monkeypatch):
    def forward(self, input_ids, **options):  # in the manner of Liger's
        logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.T
        return transformers.modeling_outputs.CausalLMOutput(loss=logits.mean())

    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "forward", forward)
    model = with_new(load("qwen3_moe"), red=plain_config(), head=peft.LoraConfig(target_modules=["lm_head"])).train()
    model.set_adapter("red")
    assert model(TOKENS).loss.requires_grad
    with pytest.raises(moiety.UnsupportedError, match="'head' covers the model's head"):
        model(TOKENS[:1].repeat(2, 1), adapter_names=["red", "head"])


@pytest.mark.parametrize("old", ["none", "the same form", "another form"])
def test_a_save_that_fails_leaves_the_folder_as_it_was(old, model, tmp_path, monkeypatch):
    with_new(model, red=plain_config(), old=plain_config(lora_alpha=8 if old == "the same form" else 3))
    folder, calls = tmp_path / "adapter", []
    if old != "none":
        model.save_adapter(folder, "old")
        (folder / "notes.txt").write_text("mine")
    before = files_in(tmp_path)

    def failing(function):
        def call(*arguments):
            calls.append(None)
            if len(calls) == fails_at:
                raise KeyboardInterrupt
            return function(*arguments)

        return call

    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    monkeypatch.setattr(Path, "replace", failing(Path.replace))
    for fails_at in range(1, 9):  # noqa: B007
        calls.clear()
        try:
            model.save_adapter(folder, "red")
            break
        except KeyboardInterrupt:
            assert files_in(tmp_path) == before
    assert fails_at == {"none": 5, "the same form": 4, "another form": 7}[old]
    assert len(list(folder.iterdir())) == (2 if old == "none" else 3)
    assert_same_effect(model, peft.PeftModel.from_pretrained(plain("qwen3_moe"), folder), "red")


def test_loading_over_a_trainable_adapter(model, tmp_path):
    with_new(model, red=plain_config(), blue=plain_config(), wide=plain_config(rank_pattern={"q_proj": 3}))
    parameters, expected = parameters_of(model, "red"), {}
    for name in ("blue", "wide"):
        model.save_adapter(tmp_path / name, name)
        expected[name] = logits_of(model, adapter_names=[name] * 4)
    for name, is_trainable, keeps in [
        ("blue", True, True),
        ("wide", True, False),
        ("blue", False, False),
        ("wide", True, False),
    ]:
        model.load_adapter(tmp_path / name, "red", is_trainable=is_trainable)
        assert torch.equal(logits_of(model), expected[name])
        assert logits_of(model).requires_grad == bool(parameters_of(model, "red")) == is_trainable
        assert ({*parameters_of(model, "red")} == {*parameters}) == keeps


def test_a_trainable_adapter_is_never_evicted():
    model, fused = with_new(load("qwen3_moe", max_resident_adapters=2), red=plain_config()), Case().adapters[1]
    for name in ("first", "second"):
        model.load_adapter(fused, name)
    assert model.resident_adapters == ["red", "second"]
    with pytest.raises(moiety.InvalidArgumentError, match="the limit is 2"):
        logits_of(model, adapter_names=["first", "second"] * 2)


def test_parameters_are_followed_wherever_they_go():
    model = with_new(load(dtype="bfloat16")).to(torch.bfloat16)
    assert {it.dtype for it in parameters_of(model, "red")} == {torch.float32}
    expected, state = logits_of(model), copy.deepcopy(model.state_dict())
    for it in parameters_of(model, "red"):
        it.data = torch.zeros_like(it, dtype=torch.bfloat16)
    assert torch.equal(logits_of(model), logits_of(model, adapter_names=[BASE] * 4))
    model.load_state_dict(state, assign=True)
    assert torch.equal(logits_of(model), expected)
    loss_of(model).backward()
    assert all(it.grad.any() for it in parameters_of(model, "red"))


def test_cached_prefixes_are_not_shared_across_a_step(model):
    with_new(model, red=plain_config())
    before = model._store.version("red")
    assert model._store.version("red") == before
    parameters_of(model, "red")[-1].data.mul_(2)
    assert model._store.version("red") != before


def trainer_for(model, folder, **options):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2, **options}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=model.device.type == "cpu", disable_tqdm=True, report_to=[], **options
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_trainer_resumes_from_its_checkpoint(device, tmp_path):
    def new(**configs):
        return with_new(load("quant_gptq4_sym_g32", device), **(configs or {"red": plain_config()}))

    options = {"gradient_checkpointing": True, "bf16": device == "cuda"}
    whole_run, resumed = new(), new()
    start = saved_tensors(whole_run, "red")
    trainer_for(whole_run, tmp_path, **options).train()
    checkpoint, expected = tmp_path / "checkpoint-2", saved_tensors(whole_run, "red")
    assert not any(torch.equal(start[key], it) for key, it in expected.items())
    trainer_for(resumed, tmp_path, **options).train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(saved_tensors(resumed, "red"), expected, rtol=0, atol=0 if device == "cpu" else 2e-3)

    assert [it.name for it in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert all(".lora_" in key for key in torch.load(checkpoint / "pytorch_model.bin"))
    served = load(tmp_path / "checkpoint-4", device)
    with torch.no_grad(), torch.autocast(device, enabled=options["bf16"], dtype=torch.bfloat16):
        assert torch.equal(logits_of(served).float(), logits_of(resumed.eval()))
    with pytest.raises(moiety.InvalidArgumentError, match="of other adapters"):
        trainer_for(new(blue=plain_config()), tmp_path).train(resume_from_checkpoint=str(checkpoint))


def test_a_resumed_run_may_add_its_adapters_in_another_order(tmp_path):
    whole_run, resumed = (with_new(load("qwen3_moe"), **dict.fromkeys(names, plain_config())) for names in ("ab", "ba"))
    resumed.set_adapter("a")
    trainer_for(whole_run, tmp_path).train()
    trainer_for(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(saved_tensors(resumed, "a"), saved_tensors(whole_run, "a"), rtol=0, atol=0)


def test_a_trainer_ends_with_its_best_checkpoint(tmp_path):
    model = with_new(load("qwen3_moe"), red=plain_config())
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer_for(model, tmp_path, load_best_model_at_end=True, **options).train()
    assert torch.equal(logits_of(model), logits_of(load(tmp_path / "checkpoint-2")))


def test_several_adapters_are_saved_under_their_names(model, tmp_path):
    names = {
        "default": ".",
        "v1.2": "v1.2",
        "../up": "%2E%2E%2Fup",
        "train": "train",
        "lora_A": "lora_A",
        "café": "café",
    }
    with_new(model, **dict.fromkeys(names, plain_config()))
    model.train().eval().save_pretrained(tmp_path / "all")
    assert os.listdir(tmp_path) == ["all"]
    for name, folder in names.items():
        model.load_adapter(tmp_path / "all" / folder, "served")
        assert torch.equal(logits_of(model, adapter_names=["served"] * 4), logits_of(model, adapter_names=[name] * 4))
    model.load_state_dict(torch.load(tmp_path / "all/pytorch_model.bin"))
    model.lm_head.requires_grad_(True)
    with pytest.raises(moiety.UnsupportedError, match=r"lm_head\.weight requires grad"):
        model.save_pretrained(tmp_path / "all")
    model.lm_head.requires_grad_(False)
