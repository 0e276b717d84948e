"""Under `load_model`: adapters from memory, and more of them than may be resident."""

import json

import peft
import pytest
import torch
from helpers import CASES, NEEDS_GPU
from models import BASE, assert_close, assert_differ, logits, median_error, plain, randomize, with_adapters
from safetensors.torch import load_file
from tenants import PATIENCE, RANKS, answer, folders, meanwhile, paused_halfway, prompts, serving, whose
from test_model_replacements import trained

import moiety
from moiety._transformers.load_model import store

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


def load(case="qwen3_moe", device="cpu", adapters=None, **options):
    dtype = "float32" if device == "cpu" else "float16"
    return moiety.load_model(CASES / case / "model", adapters, device=device, dtype=dtype, progress=False, **options)


def state_of(trainer, name="default"):
    return peft.get_peft_model_state_dict(trainer, adapter_name=name, save_embedding_layers=False)


def give(model, trainer, name, as_state_dict, own="default"):
    if as_state_dict:
        model.load_adapter(state_of(trainer, own), name, config=trainer.peft_config[own])
    else:
        model.load_adapter(trainer, name)


def assert_gives(model, name, expected):
    actual = logits(model, adapter_names=[name] * 4)
    if actual.is_cuda:
        assert median_error(actual.flatten(0, 1)[None], expected.flatten(0, 1)[None]) < 0.02
    else:
        assert_close(actual, expected)


def assert_has(model, name, trainer):
    assert_gives(model, name, logits(trainer))


@pytest.mark.filterwarnings("ignore:The following .*_pattern")
@DEVICES
@pytest.mark.parametrize("as_state_dict", [False, True])
@pytest.mark.parametrize(
    ("case", "router"),
    [("qwen2_moe", "gate.weight"), ("qwen3_moe_h_eq_i", "gate.weight"), ("gpt_oss", "router.weight"), ("gemma4", None)],
)
@torch.no_grad()
def test_from_memory_and_then_over_itself(case, router, as_state_dict, device, monkeypatch):
    base = plain(case)
    linear = [name for name, it in base.named_modules() if type(it) is torch.nn.Linear and ".layers." in name]
    stacks = ["experts.gate_up_proj", "experts.down_proj", *([f"mlp.{router}"] if router else [])]
    patterns = {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"1.self_attn.o_proj": 1, "weight": 2}}
    config = peft.LoraConfig(
        r=2, lora_alpha=3, use_rslora=True, target_modules=linear, target_parameters=stacks, **patterns
    )
    bare = torch.nn.Module()  # given a model's config, PEFT would take a shared expert's up_proj for the routed ones'
    bare._modules = base._modules
    trainer, model = peft.get_peft_model(bare, config).eval().to(device), load(case, device, max_adapters=1)
    randomize(trainer, "default")
    give(model, trainer, "policy", as_state_dict)
    first = logits(base)
    randomize(trainer, "default")
    assert_gives(model, "policy", first)

    monkeypatch.setattr(model._dense_adapters, "stage", None)  # it must be written in place
    give(model, trainer, "policy", as_state_dict)
    assert_has(model, "policy", base)
    assert_differ(logits(base), first)

    monkeypatch.undo()
    before = logits(model, adapter_names=["policy"] * 4)
    give(model, trainer, "other", as_state_dict)
    assert model.resident_adapters == ["other"]
    assert torch.equal(logits(model, adapter_names=["policy"] * 4), before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("vocabulary", "config"),
    [
        (None, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        (None, {"trainable_token_indices": [5, 9]}),
        (None, {"target_modules": ["o_proj", "embed_tokens"], "target_parameters": None, "use_dora": True}),
        (None, {"target_modules": ["o_proj"], "target_parameters": None, "lora_bias": True}),
        (40, {"trainable_token_indices": [33]}),
        (40, {}),
    ],
    ids=str,
)
def test_a_model_gives_every_part_of_its_adapter_and_host_memory_keeps_it(vocabulary, config, tmp_path):
    model = load(max_adapters=1)
    for seed in range(2):
        trainer = trained("qwen3_moe", tmp_path, vocabulary, seed, **config)
        model.load_adapter(trainer, "policy")
        assert_has(model, "policy", trainer)
        model.load_adapter(folders()["red"], "red")
        assert model.resident_adapters == ["red"]
        assert_has(model, "policy", trainer)


def test_a_model_gives_the_adapter_of_that_name_or_else_its_active_one():
    model, trainer = load(), moiety.accelerate(serving("peft"))
    model.load_adapter(trainer, "blue")
    model.load_adapter(torch.compile(trainer, backend="eager"), "other")
    assert [whose(answer(model, name)) for name in ("blue", "other")] == ["blue", "red"]
    model.load_adapter(trainer, "blue")
    trainer.set_adapter("blue")
    model.load_adapter(trainer, "other")  # of another rank
    model.load_adapter(folders()["green"], "blue")
    model.load_adapter(trainer, "blue")
    assert [whose(answer(model, name)) for name in ("blue", "other")] == ["blue", "blue"]


def red_state():
    config = json.loads((folders()["red"] / "adapter_config.json").read_text())
    return load_file(folders()["red"] / "adapter_model.safetensors"), config


def edited(state, part, edit):
    key = [key for key in state if part in key][-1]
    return {name: it for name, it in (state | {key: edit(state[key])}).items() if it is not None}


@DEVICES
def test_a_bad_source_leaves_the_old_adapter_whole(device):
    model, (state, config) = load(device=device), red_state()
    model.load_adapter({key: tensor.to(device) for key, tensor in state.items()}, "red", config=config)
    before, state = answer(model, "red"), {key: 2 * tensor.to(device) for key, tensor in state.items()}
    for source, settings, message in [
        (edited(state, "experts.lora_B", lambda it: it / 0), config, "experts.lora_B.weight' .* not finite"),
        (edited(state, "o_proj.lora_A", lambda it: it * torch.nan), config, "o_proj.lora_A.weight' .* not finite"),
        (edited(state, "experts.lora_B", lambda it: it[1:]), config, "do not fit 8 experts"),
        (edited(state, "o_proj.lora_B", lambda it: it[1:]), config, "has shape"),
        (edited(state, "experts.lora_A", lambda it: None), config, "a pair of factors"),
        (edited(state, "o_proj.lora_B", lambda it: None), config, "is missing"),
        (edited(state, "o_proj.lora_B", lambda it: it.to("meta")), config, "a whole tensor"),
        (edited(state, "o_proj.lora_B", lambda it: it.tolist()), config, "got list"),
        (state | {"model.layers.7.self_attn.q_proj.weight": torch.ones(1)}, config, "that the model lacks"),
        (state | {"model.layers.0.mlp.gate.weight": torch.ones(1)}, config, "only LoRA"),
        ({}, config, "no tensors"),
        (state, None, "needs its LoraConfig"),
        (state, config | {"r": 3}, "the rank 3"),
        (state, config | {"init_lora_weights": "pissa"}, "pissa"),
        (state, config | {"peft_version": "0.18.0"}, "from its folder"),
        (state, config | {"peft_type": "IA3"}, "IA3"),
        (torch.nn.Linear(1, 1), None, "no adapter of PEFT"),
        (folders()["rose"], config, "only a state dict"),
    ]:
        with pytest.raises((moiety.InvalidArgumentError, moiety.UnsupportedError), match=message):
            model.load_adapter(source, "red", config=settings)
        assert torch.equal(answer(model, "red"), before)


def test_an_interrupted_replacement_in_place_is_finished(monkeypatch):
    model, (state, config) = load(), red_state()
    model.load_adapter({key: 2 * tensor for key, tensor in state.items()}, "red", config=config)

    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "commit_adapters", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.load_adapter(state, "red", config=config)
    assert whose(answer(model, "red")) == "red"


@NEEDS_GPU
@torch.no_grad()
def test_a_graph_follows_a_replacement_from_memory():
    trainer, model = with_adapters(plain("qwen3_moe"), ["q_proj"], ranks={"red": 2}).cuda(), load(device="cuda")
    model.load_adapter(trainer, "red")
    model.set_adapter("red")
    layer, x, graph = model.model.layers[0], torch.randn(1, 4, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    before = layer.mlp(x), layer.self_attn.q_proj(x)
    with torch.cuda.graph(graph):
        captured = layer.mlp(x), layer.self_attn.q_proj(x)
    randomize(trainer, "red")
    model.load_adapter(trainer, "red")
    graph.replay()
    for old, replayed, new in zip(before, captured, (layer.mlp(x), layer.self_attn.q_proj(x)), strict=True):
        assert_close(replayed, new, 1e-3)
        assert not torch.equal(old, new)


@DEVICES
def test_the_least_recently_used_adapter_leaves_and_comes_back(device):
    model, everything = (load(device=device, adapters=folders(), max_resident_adapters=count) for count in (2, None))
    assert (model.adapters, model.resident_adapters) == (list(RANKS), ["blue", "green"])
    for name, resident in [("blue", "green"), ("red", "blue"), (BASE, None), ("rose", "red"), ("green", "rose")]:
        assert torch.equal(answer(model, name), answer(everything, name))
        assert name == BASE or set(model.resident_adapters) == {name, resident}
    for each in (model, everything):
        each.set_adapter("blue")
    assert torch.equal(model.model(prompts(model))[0], everything.model(prompts(model))[0])
    assert [len(layer.adapters) for layer in model._layers] == [2, 2]
    assert len(model.model.layers[0].self_attn.q_proj.pool.updates.adapters) == 2
    with pytest.raises(moiety.InvalidArgumentError, match=r"adapter_names: .* the limit is 2 adapters"):
        model(prompts(model, 3), adapter_names=["red", "rose", "blue"])


def test_without_a_limit_idle_adapters_leave_as_memory_runs_short(monkeypatch):
    monkeypatch.setattr(store, "_free_bytes", lambda devices: 1)
    model = load(adapters=folders())
    assert model.resident_adapters == ["green"]
    names = ["red", "rose", "blue"]
    assert [whose(row[None]) for row in model(prompts(model, 3), adapter_names=names).logits] == names
    assert model.resident_adapters == names

    monkeypatch.setattr(store, "_free_bytes", lambda devices: 2**40)
    model = load()
    layer, stage = model._layers[1], model._layers[1]._stage_adapter

    def stage_up_to(count, part):
        if len(layer.adapters) >= count:
            raise moiety.OutOfMemoryError("the GPU is full")
        return stage(part)

    monkeypatch.setattr(layer, "_stage_adapter", lambda part: stage_up_to(2, part))
    for name, folder in folders().items():
        model.load_adapter(folder, name)
    assert [whose(answer(model, name)) for name in RANKS] == list(RANKS)
    with pytest.raises(moiety.OutOfMemoryError):
        model(prompts(model, 3), adapter_names=names)
    assert [whose(answer(model, name)) for name in RANKS] == list(RANKS)


def test_a_limit_in_bytes():
    def size(model):
        pools = [module.pool for module in model.modules() if hasattr(module, "pool")]
        dense = sum(it.nbytes for pool in pools for pair in pool.factors.values() for it in pair.values())
        return dense + sum(layer.adapter_bytes() for layer in model._layers)

    limit = size(load(adapters={name: folders()[name] for name in ("red", "rose")}))
    model = load(adapters=folders(), max_resident_bytes=limit)
    for name in ("red", "rose", "blue", "green", "red", "rose"):
        assert whose(answer(model, name)) == name
        assert size(model) <= limit
    assert model.resident_adapters == ["red", "rose"]
    with pytest.raises(moiety.InvalidArgumentError, match=r"adapter 'red': .* the limit is 1000 bytes"):
        load(adapters=folders(), max_resident_bytes=1000)
    with pytest.raises(moiety.InvalidArgumentError, match="max_resident_adapters: "):
        load(max_resident_adapters=0)


def test_a_waiting_adapter_is_replaced_and_deleted_as_any_other():
    model, (state, config) = load(adapters=folders(), max_resident_adapters=1), red_state()
    model.load_adapter(state, "rose", config=config)
    for tensor in state.values():
        tensor.fill_(torch.nan)
    with pytest.raises(moiety.InvalidArgumentError, match="not finite"):
        model.load_adapter(state, "blue", config=config)
    model.delete_adapter("red")
    assert [whose(answer(model, name)) for name in model.adapters[::-1]] == ["green", "blue", "red"]


def test_an_adapter_of_a_running_call_stays():
    model = load(adapters=folders(), max_resident_adapters=2)
    with paused_halfway(model, lambda: answer(model, "red")) as call:
        others = [meanwhile(answer, model, name) for name in ("rose", "blue")]
    assert [whose(it.result(PATIENCE)) for it in (call, *others)] == ["red", "rose", "blue"]

    def load_others(*_):
        hook.remove()
        for name in ("x", "y", "z"):
            model.load_adapter(folders()["green"], name)

    hook = model.model.layers[1].register_forward_pre_hook(load_others)
    assert whose(answer(model, "red")) == "red"
    assert model.resident_adapters == ["red", "z"]
