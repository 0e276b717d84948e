"""The torch operators: `opcheck`, and layers and models under `torch.compile`."""

import copy

import pytest
import torch
from helpers import HAS_GPU, NEEDS_GPU, Case, Problem, Rig
from models import (
    GREEDY,
    NAMES,
    assert_close,
    assert_differ,
    batch,
    forcing,
    logits,
    one_at_a_time,
    plain,
    randomize,
    with_adapters,
)
from tenants import answer, decoder_of, folders, serving, whose

import moiety
from moiety import _torch
from moiety._transformers.turns import compiling

BACKEND = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    """All but the generation of code, which takes long and has no part in running an operator."""
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def one_layer(**options):
    return plain("qwen3_moe", num_hidden_layers=1, **options)


@pytest.fixture
def scene():
    case, rig = Case(), Rig(BACKEND, "torch")
    return case.load(BACKEND), rig.array(case.x), rig.array(case.ids)


def test_opcheck(scene):
    layer, x, ids = scene
    arrays = {"input": x, "adapter_ids": ids, "output": torch.zeros_like(x)}
    torch.library.opcheck(torch.ops.moiety.forward, _torch.operands(layer._handle, arrays))

    experts = moiety.accelerate(one_layer()).model.layers[0].mlp.experts
    arguments = (
        experts.forward.__self__._handle,
        x.cpu(),
        [torch.rand(len(x), 8).topk(3).indices, x.cpu()[:, :3]],
        False,
        None,
    )
    torch.library.opcheck(torch.ops.moiety.module_forward, arguments)
    torch.library.opcheck(torch.ops.moiety.module_replay, arguments[:-1])


def test_layer(scene):
    layer, x, ids = scene

    def run(x, ids):
        routing = layer.empty_routing(x)
        return layer(x * 2, ids, record=routing) + layer(x, 1), routing.ids

    fast = compiled(run, dynamic=True)
    torch.testing.assert_close(fast(x, ids), run(x, ids), rtol=0, atol=0)
    layer.replace_adapter(1, Case().adapters[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(x[:7].clone(), ids[:7].clone()), run(x[:7], ids[:7]), rtol=0, atol=0)


def test_experts_in_place():
    problem, rig = Problem(), Rig(BACKEND, "torch")
    experts = problem.experts(rig)
    x, routing = problem.inputs(rig)
    expected = experts(x, routing)
    compiled(lambda x, routing: experts(x, routing, out=x, expected_pairs=24))(x, routing)
    assert torch.equal(x, expected)


def test_inductor_and_its_cuda_graphs(scene):
    layer, x, ids = scene
    fast = compiled(lambda x, ids: layer(x, ids), backend="inductor", mode="reduce-overhead" if HAS_GPU else None)
    for shift in range(4):
        layer.replace_adapter(0, Case().adapters[shift])
        assert torch.equal(fast(x, ids.roll(shift)), layer(x, ids.roll(shift)))


def test_a_compiled_model_follows_its_adapters():
    reference = with_adapters(one_layer())
    model = moiety.accelerate(copy.deepcopy(reference))
    fast = compiled(model)
    before = logits(fast)
    assert_close(before, logits(reference))
    for each in (model, reference):
        torch.manual_seed(1)
        randomize(each, "blue")
        each.set_adapter("blue")
    assert_differ(logits(fast), before)
    assert_close(logits(fast), logits(reference))


@pytest.mark.parametrize("attention", [[], ["q_proj"]], ids=["experts", "attention"])
def test_a_compiled_model_mixes_adapters(attention):
    """As in `generate` with a static cache, which compiles the model inside PEFT's."""
    model = with_adapters(one_layer(), attention)
    other = NAMES if attention else ["blue", "blue", "red", "__base__"]  # PEFT's layers compile for each list
    expected = [one_at_a_time(model, logits, names) for names in (NAMES, other)]
    moiety.accelerate(model).get_base_model().model.compile(fullgraph=True, backend="eager")
    logits(model)
    assert_close(logits(model, adapter_names=NAMES), expected[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(logits(model, adapter_names=other), expected[1])


@torch.no_grad()
def test_a_compiled_block_finds_adapters_that_came_after_accelerate():
    reference, block = (
        with_adapters(model).get_base_model().model.layers[0].mlp
        for model in (one_layer(), moiety.accelerate(one_layer()))
    )
    x = torch.randn(2, 3, 64)
    assert_close(compiled(lambda x: block(x), fullgraph=False, backend="eager")(x), reference(x))


def test_experts_implementation_compiles():
    model = one_layer(experts_implementation="moiety")
    expected = logits(model)
    assert_close(logits(compiled(model)), expected)


def test_a_loaded_model_compiles():
    case = Case()
    model = moiety.load_model(case.model, {"red": case.adapters[1], "blue": case.adapters[3]}, progress=False)
    expected = logits(model, adapter_names=NAMES), logits(model)
    model.model.compile(fullgraph=True, backend="aot_eager")
    assert_close(logits(model), expected[1], 0.02)
    assert_close(logits(model, adapter_names=NAMES), expected[0], 0.02)


def test_a_compiled_function_switches_a_loaded_models_adapters():
    case = Case()
    model = moiety.load_model(case.model, {"red": case.adapters[1], "blue": case.adapters[3]}, progress=False)
    block = model.model.layers[case.layer].mlp

    def switch(x):
        model.set_adapter("red")
        red = block(x)
        model.set_adapter("blue")
        with model.disable_adapter():
            base = block(x)
        return red, base, block(x)

    x = torch.tensor(case.x[None], device=model.device, dtype=model.dtype)
    torch.testing.assert_close(compiled(switch, fullgraph=False, backend="eager")(x), switch(x), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["accelerate", "load_model"])
def test_compiled_attention_follows_names_and_switches(kind):
    model = serving(kind)
    decoder_of(model).layers[0].compile(fullgraph=True, backend="eager")
    names = [None, "blue", "__base__", "red", "blue", None]
    assert [whose(answer(model, name)) for name in names] == [name or "red" for name in names]
    with model.disable_adapter():
        assert whose(answer(model)) == "__base__"
    model.load_adapter(folders()["rose"], "red")
    assert whose(answer(model)) == "rose"


@pytest.mark.parametrize("kind", ["accelerate", "load_model"])
def test_a_whole_compiled_model_takes_names(kind):
    fast = compiled(serving(kind), fullgraph=kind == "load_model", backend="eager")
    assert [whose(answer(fast, name)) for name in ("blue", None)] == ["blue", "red"]


@pytest.mark.parametrize("kind", ["accelerate", "load_model"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@torch.no_grad()
def test_the_compilers_own_graphs_cover_the_layers(kind, device, monkeypatch):
    """On a CPU this runs only what the compiler does to warm up."""
    model, reference = serving(kind, device), serving(kind, device)
    x = torch.randn(2, 3, 64, device=device, dtype=model.dtype)
    if device == "cpu":
        monkeypatch.setattr(compiling, "_is_for_compilers_graph", lambda: True)
    options = {"backend": "eager"} if device == "cpu" else {"mode": "reduce-overhead"}

    def layers_of(model):
        layer = decoder_of(model).layers[0]
        return lambda x: layer.self_attn.q_proj(layer.mlp(x))

    runs, prepare = [], compiling._ReplayedIds.__init__
    monkeypatch.setattr(compiling._ReplayedIds, "__init__", lambda *arguments: runs.append(prepare(*arguments)))
    fast, results = torch.compile(layers_of(model), fullgraph=True, **options), []
    changes = [
        lambda model: None,
        lambda model: model.load_adapter(folders()["rose"], "red"),
        lambda model: model.set_adapter("blue"),
        lambda model: [setattr(it, "data", -it.data) for it in model.parameters() if it.ndim == 3],
    ]
    for change in changes if kind == "accelerate" else changes[:-1]:
        for each in (model, reference):
            change(each)
        for _ in range(3):
            runs.clear()
            with moiety.exclusive(model):
                torch.compiler.cudagraph_mark_step_begin()
                result = fast(x).clone()
            assert_close(result, layers_of(reference)(x), 0.05)
        assert bool(runs) == (device == "cpu")  # a replay runs no operator
        if results:
            assert_differ(result, results[-1])
        results.append(result)


@NEEDS_GPU
@pytest.mark.parametrize("kind", ["accelerate", "load_model"])
def test_cuda_generate_with_a_static_cache_replays_the_layers_for_any_names(kind, monkeypatch):
    """In f16, since the compiler rounds otherwise than torch, which in bf16 moves these logits by several percent."""
    runs, forward = [], moiety._block.Block._forward
    options = {**batch("cuda"), **GREEDY, "max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    if kind == "accelerate":  # PEFT's layers would compile for each list of names
        model = moiety.accelerate(with_adapters(plain("qwen3_moe", torch.float16)).cuda())
    else:
        adapters = {name: folders()[name] for name in ("red", "blue")}
        model = moiety.load_model(Case().model, adapters, device="cuda", dtype="float16", progress=False)
    monkeypatch.setattr(moiety._block.Block, "_forward", lambda *arguments: runs.append(forward(*arguments)))
    for names in (NAMES, NAMES[::-1], ["blue"] * 4):
        runs.clear()
        expected = model.generate(**options, adapter_names=names)
        of_a_step = len(runs) // 5
        runs.clear()
        forced = [forcing(expected.sequences)]
        result = model.generate(**options, adapter_names=names, cache_implementation="static", logits_processor=forced)
        assert_close(torch.stack(result.logits), torch.stack(expected.logits), 0.05)
        assert names is NAMES or len(runs) <= 3 * of_a_step  # the prompt, and for a new cache a warm-up and a capture
