"""`Linear`, against NumPy, torch and PEFT. tests/properties has its bits and its sizes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import HAS_GPU, NEEDS_GPU, TOLERANCE, Case, host, same, token_error

import moiety
from moiety import _torch
from moiety._block import commit_adapters

INPUTS, SIZES = 64, {"q": 96, "k": 32, "v": 32}
IDS = [1, -1, 0, 1, 0]
DEVICE = "cuda" if HAS_GPU else "cpu"
generator = np.random.default_rng(0)


def random(*shape):
    """bfloat16 holds these exactly."""
    return (torch.tensor(generator.standard_normal(shape)) / shape[-1] ** 0.5).bfloat16().float().numpy()


WEIGHTS, BIAS, X = {name: random(size, INPUTS) for name, size in SIZES.items()}, random(32), 8 * random(5, INPUTS)
ADAPTERS = [
    {name: moiety.Lora(random(rank, INPUTS), random(SIZES[name], rank), scale) for name in names}
    for rank, scale, names in [(4, 2.0, "qkv"), (16, 0.75, "vq")]
]


def updates(ids=IDS, adapters=ADAPTERS):
    def update(name, x, id):
        lora = adapters[id].get(name) if id >= 0 else None
        return np.zeros(SIZES[name]) if lora is None else lora.scale * host(lora.b) @ host(lora.a) @ x

    return [np.array([update(name, x, id) for x, id in zip(X, ids, strict=True)]) for name in SIZES]


def assert_effects(outputs, bases, expected):
    for output, base, update in zip(outputs, bases, expected, strict=True):
        effect, updated = host(output) - host(base), update.any(axis=1)
        assert not effect[~updated].any()
        assert token_error(effect[updated], update[updated]) < TOLERANCE


def loaded(linear):
    assert [linear.load_adapter(adapter) for adapter in ADAPTERS] == [0, 1]
    return linear


def on_device(array):
    return torch.tensor(array, device=DEVICE, dtype=torch.bfloat16)


def whole_linear():
    return loaded(moiety.Linear({name: on_device(weight) for name, weight in WEIGHTS.items()}))


def test_both_calls_give_the_adapters_effects(rig):
    weights = {name: rig.weight(weight) for name, weight in WEIGHTS.items()}
    linear = loaded(moiety.Linear(weights, {"k": rig.weight(BIAS), "v": None}, backend=rig.backend))
    assert (linear.inputs, linear.outputs, linear.backend) == (INPUTS, SIZES, rig.backend)
    x = rig.array(X)
    bases = linear(x)
    for base, (name, weight) in zip(bases, WEIGHTS.items(), strict=True):
        assert token_error(base, X @ weight.T + (BIAS if name == "k" else 0)) < TOLERANCE
    assert_effects(linear(x, IDS), bases, updates())

    stacked = rig.array(np.concatenate([host(base) for base in bases], axis=1).astype(np.float32))
    outputs = [stacked[:, :96], stacked[:, 96:128], stacked[:, 128:]]
    linear.add_update(x, outputs, moiety.Requests([0, 2, 5], [1, 0]))
    assert_effects(outputs, bases, updates([1, 1, 0, 0, 0]))


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@torch.no_grad()
def test_a_mixed_batch_matches_peft_with_one_adapter_at_a_time():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(INPUTS, size) for name, size in SIZES.items()})
    x = torch.randn(3, 7, INPUTS)
    bases = [module(x) for module in model.values()]
    linear = moiety.Linear.from_shape(INPUTS, SIZES, dtype=torch.bfloat16, device=DEVICE)
    for name, rank in [("first", 4), ("second", 24)]:
        config = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=list(SIZES), init_lora_weights=False)
        peft.inject_adapter_in_model(config, model, name)
        linear.load_adapter(
            {
                target: moiety.Lora(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])
                for target, module in model.items()
            }
        )
    outputs = [base.to(DEVICE, copy=True) for base in bases]
    linear.add_update(x.to(DEVICE), outputs, torch.tensor([1, -1, 0], device=DEVICE))
    for module, output, base in zip(model.values(), outputs, bases, strict=True):
        assert same(output[1], base[1])
        for row, name in [(0, "second"), (2, "first")]:
            module.set_adapter(name)
            assert token_error(output[row].cpu() - base[row], module(x[row]) - base[row]) < TOLERANCE


def test_packed_weights_and_letting_go_of_them():
    weights = {
        name: moiety.quantize(on_device(weight[None]), "int8", group_size=32) for name, weight in WEIGHTS.items()
    }
    codes = weakref.ref(weights["q"].codes.untyped_storage())
    linear, x = loaded(moiety.Linear(weights, {"k": on_device(BIAS)})), on_device(X).float()
    bases, before = linear(x), linear(x, IDS)
    assert token_error(bases[1], X @ WEIGHTS["k"].T + BIAS) < TOLERANCE
    assert_effects(before, bases, updates())

    del weights
    linear._release_packed()
    gc.collect()
    assert (codes() is None) == (linear.copied_bytes > 0)
    linear.weights_changed()
    assert all(map(same, linear(x, IDS), before))


@pytest.mark.parametrize("transposed", [False, True])
def test_follows_weights_that_change_in_place(transposed):
    weight = on_device(WEIGHTS["q"])
    weight = weight.T.contiguous().T if transposed else weight  # which a GPU must copy
    linear, x = moiety.Linear({"q": weight}), on_device(X).float()
    weight.neg_()
    linear.weights_changed()
    assert token_error(linear(x)[0], -X @ WEIGHTS["q"].T) < TOLERANCE


@NEEDS_GPU
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_calls_in_a_row_see_one_anothers_output(tokens):
    """Each kernel may start before the last has ended, so this finds one that reads or writes before it has waited."""
    linear = moiety.Linear({"y": on_device(random(1024, 1024))})
    linear.load_adapter({"y": moiety.Lora(random(16, 1024), random(1024, 16), 0.3)})
    first, ids = on_device(32 * random(tokens, 1024)), torch.zeros(tokens, dtype=torch.int32, device="cuda")
    rows = [torch.empty_like(first) for _ in range(2)]
    workspace = torch.empty(linear.workspace_bytes(tokens), dtype=torch.uint8, device="cuda")

    def chain(between):
        rows[0].copy_(first)
        for call in range(12):
            linear(rows[call % 2], ids if call % 3 else None, out=[rows[1 - call % 2]], workspace=workspace)
            between()

    chain(torch.cuda.synchronize)
    expected = rows[0].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(rows[0], expected)


def test_runs_in_a_new_thread():
    linear, x = whole_linear(), on_device(X)
    ids = torch.tensor(IDS, device=DEVICE)
    expected = linear(x, ids)
    out = [torch.zeros_like(output) for output in expected]  # so that the thread's first use of the GPU is this call
    with ThreadPoolExecutor(1) as pool:
        pool.submit(linear, x, ids, out=out).result()
    assert all(map(same, out, expected))


def test_adapters_are_attached_followed_and_staged_by_name():
    linear, other, x = whole_linear(), whole_linear(), on_device(X).float()
    bases = linear(x)
    own = {"v": moiety.Lora(on_device(random(8, INPUTS)), on_device(random(32, 8)))}
    linear.attach_adapter(0, own)
    assert linear._follow_adapter(own, id=1) == 1
    own["v"].b.mul_(2)
    linear._refresh_adapters([1])
    assert_effects(linear(x, IDS)[2:], bases[2:], updates(adapters=[own, own])[2:])

    assert commit_adapters([(each, each._stage_adapter(ADAPTERS[0])) for each in (linear, other)]) == 2
    assert_effects(other(x, 2), bases, updates([0] * 5))


def test_calls_under_torch_compile():
    linear, x, ids = whole_linear(), on_device(X), torch.tensor(IDS, device=DEVICE)
    weights = [on_device(weight) for weight in WEIGHTS.values()]

    def both(x, ids):
        outputs = [x @ weight.T for weight in weights]
        linear.add_update(x, outputs, ids)
        return [*outputs, *linear(x, ids)]

    torch.compiler.reset()
    assert all(map(same, torch.compile(both, fullgraph=True, backend="aot_eager")(x, ids), both(x, ids)))
    arrays = {"input": x, "adapter_ids": ids} | {f"updated.{i}": output for i, output in enumerate(linear(x))}
    torch.library.opcheck(torch.ops.moiety.forward, _torch.operands(linear._handle, arrays), test_utils="test_schema")


def test_an_empty_batch():
    linear, x = whole_linear(), on_device(X[:0])
    outputs = linear(x, [])
    linear.add_update(x, outputs, [])
    assert [tuple(output.shape) for output in outputs] == [(0, size) for size in SIZES.values()]


def outputs_for(x):
    return [np.zeros((len(x), size), np.float32) for size in SIZES.values()]


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("one of the outputs q, k, v, got 'gate'", lambda it: it.load_adapter({"gate": ADAPTERS[0]["q"]})),
        ("adapter.k.b: expected", lambda it: it.load_adapter({"k": ADAPTERS[0]["q"]})),
        ("adapter.v.a: it holds", lambda it: it.attach_adapter(0, {"v": moiety.Lora(X * np.nan, random(32, 5))})),
        ("read for a layer", lambda it: it.load_adapter(Case().load("cpu").read_adapter(Case().adapters[0]))),
        ("only add_update", lambda it: it(X)),
        ("an array for each of q, k, v", lambda it: it.add_update(X, outputs_for(X)[:2], 0)),
        ("q: expected", lambda it: it.add_update(X, outputs_for(X)[::-1], 0)),
        ("v: it overlaps k", lambda it: it.add_update(X, [*(y := outputs_for(X))[:2], y[1]], 0)),
        ("q: it overlaps input", lambda it: it.add_update((y := outputs_for(X))[0][:, :INPUTS], y, 0)),
        ("token 1 has adapter id 7", lambda it: it.add_update(X, outputs_for(X), [0, 7, 0, 0, 0])),
        ("weights: expected a mapping", lambda _: moiety.Linear(WEIGHTS["q"])),
        ("number of outputs", lambda _: moiety.Linear({})),
        ("there is no output 'o'", lambda _: moiety.Linear(WEIGHTS, {"o": BIAS})),
        ("q.bias: expected", lambda _: moiety.Linear(WEIGHTS, {"q": BIAS})),
        ("k.weight: expected", lambda _: moiety.Linear(WEIGHTS | {"k": random(8, 8)})),
        ("k.weight: its dtype is f16", lambda _: moiety.Linear(WEIGHTS | {"k": WEIGHTS["k"].astype(np.float16)})),
        ("q.size: expected 1", lambda _: moiety.Linear.from_shape(8, {"q": 0})),
        ("after_down: it is for experts", lambda _: moiety.Linear(WEIGHTS, after_down=print)),
        ("one token needs", lambda _: moiety.Linear.from_shape(8, SIZES, max_workspace_bytes=8)),
    ],
)
def test_a_mistake_is_named(message, mistake):
    with pytest.raises(moiety.Error, match=message):
        mistake(loaded(moiety.Linear.from_shape(INPUTS, SIZES)))


@NEEDS_GPU
@pytest.mark.parametrize("beside", [False, True], ids=["after", "beside"])
def test_cuda_graph_follows_ids_and_swaps(beside):
    linear = loaded(moiety.Linear.from_shape(INPUTS, SIZES, device="cuda"))
    x, ids, side = on_device(X), torch.full((5,), -1, device="cuda"), torch.cuda.Stream()
    weights = [on_device(weight) for weight in WEIGHTS.values()]
    bases = [x @ weight.T for weight in weights]
    outputs = [torch.empty_like(base) for base in bases]

    def step():
        stream = side if beside else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000)
            for output, base in zip(outputs, bases, strict=True):
                output.copy_(base)
        linear.add_update(x, outputs, ids, outputs_ready=side.record_event() if beside else None)

    step()
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    ids.copy_(torch.tensor(IDS))
    graph.replay()
    assert_effects(outputs, bases, updates())
    linear.replace_adapter(1, ADAPTERS[0])
    graph.replay()
    assert_effects(outputs, bases, updates(adapters=[ADAPTERS[0]] * 2))
