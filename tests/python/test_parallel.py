"""Layers over real processes, against the outputs of transformers and PEFT and against one rank."""

import functools
import itertools
import os
import shutil
import signal
import tempfile
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import HAS_GPU, TOLERANCE, Case, Problem, token_error
from ranks import World, on_every_rank
from safetensors.torch import load_file, save_file

import moiety

NEEDS_GPU = pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")
OWN_TOKENS = ["all_gather", "all_to_all", "low_latency", "auto"]
DISPATCHERS = ["standard", *OWN_TOKENS]
# Shared experts with and without a gate, biases, weights on the input, a latent layer, odd sizes, a router's adapter.
FAMILIES = ["deepseek_v3", "qwen3_next_sharded", "gpt_oss", "llama4", "nemotron_h_latent", "olmoe", "glm4_moe"]
FORMATS = ["quant_gptq4_act_order_asym", "quant_ct_fp8_channel", "quant_nvfp4_modelopt", "quant_mxfp4_gpt_oss"]
Case = functools.cache(Case)


@pytest.fixture(scope="module")
def worlds():
    made = {}
    yield lambda *kind: made.setdefault(kind, World(*kind))
    assert not any(code != 0 for world in made.values() for code in world.close())


def fixture_of_worlds(name, sizes, *on_gpu):
    kinds = [pytest.param((size, "gloo", "cpu"), id=f"gloo{size}") for size in sizes]
    kinds += [pytest.param((*kind, "cuda:0"), id=f"gpu-{kind[1]}{kind[0]}", marks=NEEDS_GPU) for kind in on_gpu]
    return pytest.fixture(lambda request, worlds: worlds(*request.param), params=kinds, name=name)


_me = fixture_of_worlds("me", [2, 3, 4], (2, "nccl"), (3, "gloo"), (4, "nccl"))
_of_two = fixture_of_worlds("of_two", [2], (2, "nccl"))
_of_four = fixture_of_worlds("of_four", [4], (4, "nccl"))
_of_two_gpus = fixture_of_worlds("of_two_gpus", [], (2, "nccl"))


def load(me, case, tensor_ranks=1, **options):
    options = {"threads": 1, "max_adapters": 8, "max_rank": 8, **me.grid(tensor_ranks), **options}
    return case.load("auto", device=me.device, **options)


def alone(me, case, **options):
    return case.load("auto", device=me.device, threads=1, **options)


def share_of(me, tokens, dispatcher="all_to_all"):
    """All tokens for "standard". Otherwise uneven shares, and with over two ranks none for rank 1."""
    if dispatcher == "standard":
        return slice(None)
    ends = np.cumsum([0, 5, 0, 2, 3][: me.size + 1] if me.size > 2 else [0, 5, 2])
    return slice(*ends[me.rank : me.rank + 2] * tokens // ends[-1])


def some_cases(me, names):
    """Two ranks take all. Three and four, which are slow on two cores, take half each."""
    return map(Case, names if me.size == 2 else names[me.size % 2 :: 2])


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert tuple(actual.shape) == tuple(expected.shape)
    error = token_error(actual, expected) if len(expected) else 0
    assert error <= tolerance, error


def check(me, case, layer, dispatcher):
    mine = share_of(me, len(case.x), dispatcher)
    assert_close(layer(me.tensor(case.x[mine]), me.tensor(case.ids[mine])), case.output[mine])
    assert not layer.take_faults()


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_every_rank
def test_expert_parallelism(me, dispatcher):
    for case in some_cases(me, FAMILIES + FORMATS):
        check(me, case, load(me, case, dispatcher=dispatcher), dispatcher)


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_every_rank
def test_tensor_parallelism(me, dispatcher):
    names = ["gpt_oss", "nemotron_h_latent", "qwen2_moe_shared_lora", "quant_gptq4_act_order_asym", "quant_fp8_block"]
    for case, tensor_ranks in itertools.product(some_cases(me, names), [2, 4] if me.size == 4 else [me.size]):
        check(
            me, case, load(me, case, tensor_ranks, dispatcher=dispatcher, capacity=capacity_for(dispatcher)), dispatcher
        )


def capacity_for(dispatcher):
    return 60 if dispatcher in ("low_latency", "auto") else 0


@pytest.mark.parametrize("dispatcher", ["standard", "all_to_all", "low_latency"])
@on_every_rank
def test_fully_sharded_adapters(me, dispatcher):
    options = {"dispatcher": dispatcher, "capacity": capacity_for(dispatcher)}
    tensor_ranks = 3 if me.size == 3 else 2
    for case in map(Case, ["qwen3_moe_layouts", "quant_ct_int4_sym_g32"]):  # the first has shared-outer adapters
        layer = load(me, case, tensor_ranks, fully_sharded_adapters=True, **options)
        check(me, case, layer, dispatcher)


@pytest.mark.parametrize("fully_sharded", [False, True])
@on_every_rank
def test_shared_outer_arrays_over_act_order_and_cut_groups(of_four, fully_sharded):
    me, generator = of_four, torch.Generator().manual_seed(0)

    def lora(a_experts, b_experts, outputs, inputs):
        a, b = (torch.randn(shape, generator=generator) for shape in [(a_experts, 6, inputs), (b_experts, outputs, 6)])
        return moiety.Lora(a / inputs**0.5, b / 2)

    for case, dispatcher in [(Case("quant_ct_int4_asym_act_order"), "all_gather"), (Case("quant_awq4_g64"), "auto")]:
        one = alone(me, case)
        layer = load(me, case, 4, dispatcher=dispatcher, capacity=60, fully_sharded_adapters=fully_sharded)
        check(me, case, layer, dispatcher)
        experts, hidden, width = one.num_experts, one.hidden_size, 128  # so four slices cut AWQ's groups of 64
        adapter = {target: lora(1, experts, width, hidden) for target in ("gate", "up")}
        adapter["down"] = lora(experts, 1, hidden, width)
        x = me.tensor(case.x[share_of(me, len(case.x))])
        assert_close(*(each(x, each.load_adapter(adapter)) - each(x) for each in (layer, one)))
        outer = {"down": lora(1, 1, hidden, width)}
        saved = load(me, case, 4).adapter_bytes(outer) - layer.adapter_bytes(outer)
        assert (saved > 0) == fully_sharded


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_every_rank
def test_overlap_changes_no_bit(of_four, dispatcher):
    me = of_four
    for case, tensor_ranks in [(Case("deepseek_v3"), 1), (Case("nemotron_h_latent"), 2)]:
        mine = share_of(me, len(case.x), dispatcher)
        x, ids = me.tensor(case.x[mine]), me.tensor(case.ids[mine])
        options = {"dispatcher": dispatcher, "capacity": capacity_for(dispatcher), "max_sms": 16}
        outputs = [
            load(me, case, tensor_ranks, overlap=overlap, **options)(x, ids)
            for overlap in ("none", "single_batch", "two_batch")
        ]
        assert_close(outputs[2], case.output[mine])
        assert torch.equal(outputs[0], outputs[1])
        assert dispatcher == "standard" or torch.equal(outputs[0], outputs[2])  # an all-reduce picks its own order


@on_every_rank
def test_the_shared_expert_and_the_other_half_run_while_tokens_travel(of_two):
    me, case, events = of_two, Case("deepseek_v3"), []
    group = moiety.Communicator(me.group, me.device, transport="torch")
    transport = moiety._communicator._TorchTransport

    def logged(name, method):
        return lambda *arguments: (events.append(name), method(*arguments))[1]

    expected = {
        "none": "shared send wait routed send wait",
        "single_batch": "send shared wait routed send wait",
        "two_batch": "send shared send wait routed send wait routed send wait wait",
    }
    for overlap, order in expected.items():
        options = {"expert_group": group, "dispatcher": "all_to_all", "capacity": 64, "overlap": overlap}
        layer = load(me, case, after_down=lambda call: events.append("shared" if call.shared else "routed"), **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transport, "exchange", logged("send", transport.exchange))
            patch.setattr(transport, "wait", logged("wait", transport.wait))
            events.clear()
            check(me, case, layer, "all_to_all")
        assert events == order.split()


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_every_rank
def test_steps_of_two_calls_interleave(of_two, dispatcher):
    me, cases = of_two, [Case("deepseek_v3"), Case("qwen2_moe")]
    layers = [load(me, case, dispatcher=dispatcher) for case in cases]
    shares = [share_of(me, len(case.x), dispatcher) for case in cases]
    inputs = [(me.tensor(case.x[mine]), me.tensor(case.ids[mine])) for case, mine in zip(cases, shares, strict=True)]
    calls = [layer.dispatch(x, ids, out=x) for layer, (x, ids) in zip(layers, inputs, strict=True)]
    with pytest.raises(moiety.InvalidArgumentError, match="between a call's dispatch and its combine"):
        layers[0].unload_adapter(0)
    for call in calls:
        call.run_experts()
    for call, case, mine in zip(calls, cases, shares, strict=True):
        assert_close(call.combine(), case.output[mine])
    with pytest.raises(moiety.InvalidArgumentError, match="has ended"):
        calls[0].combine()

    # A call that one rank drops still serves the other.
    call = layers[0].dispatch(me.tensor(cases[0].x[shares[0]]), me.tensor(cases[0].ids[shares[0]]))
    if me.rank == 1:
        assert_close(call.combine(), cases[0].output[shares[0]])
    del call
    check(me, cases[0], layers[0], dispatcher)


@on_every_rank
def test_reduce_scatter_and_no_reduction(me):
    case = Case("deepseek_v3")
    x, ids, tokens = me.tensor(case.x), me.tensor(case.ids), len(case.x)
    for tensor_ranks in [1, 2] if me.size == 4 else [1]:
        layer = load(me, case, tensor_ranks, reduction="reduce_scatter")
        even = np.diff(np.arange(me.size + 1) * tokens // me.size)
        uneven = even + ([3, -3] + [0] * (me.size - 2))
        for counts in (None, uneven, [0] * (me.size - 1) + [tokens]):
            ends = np.cumsum([0, *(even if counts is None else counts)])
            assert_close(layer(x, ids, token_counts=counts), case.output[ends[me.rank] : ends[me.rank + 1]])
        with pytest.raises(moiety.InvalidArgumentError, match="token_counts: they are for a reduce-scatter"):
            load(me, case, tensor_ranks, reduction="none")(x, ids, token_counts=even)

        part = load(me, case, tensor_ranks, reduction="none")(x, ids)
        assert token_error(part, case.output) > 0.1
        dist.all_reduce(part)
        assert_close(part, case.output)


@on_every_rank
def test_terms_that_are_not_combined(of_two):
    me, case = of_two, Case("qwen3_moe")
    x, ids = me.tensor(case.x), me.tensor(case.ids)
    assert_close(load(me, case, no_combine=True)(x, ids), alone(me, case, no_combine=True)(x, ids))
    with pytest.raises(moiety.UnsupportedError, match="no_combine"):
        load(me, case, no_combine=True, dispatcher="all_to_all")


def with_rounded(x, payload):
    """`x` in bf16, and that rounded as the docs state, with torch's own conversion to E4M3."""
    x = torch.as_tensor(x).bfloat16().float()
    if payload == "plain":
        return x.bfloat16(), x
    if payload == "fp8":
        groups = x.split(128, 1)
        scales = [2 ** (group.abs().amax(1, keepdim=True) / 448).log2().ceil() for group in groups]
        rounded = [(g / s).to(torch.float8_e4m3fn).float() * s for g, s in zip(groups, scales, strict=True)]
        return x.bfloat16(), torch.cat(rounded, 1)
    row_scale = x.abs().amax(1)[:, None, None] * (1 / (6 * 448))
    groups = x.view(len(x), -1, 16)
    scale = (groups.abs().amax(2, keepdim=True) / (6 * row_scale)).to(torch.float8_e4m3fn).float() * row_scale
    grid = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    sizes = (groups / scale).abs()
    below, above = (grid[torch.bucketize(sizes + nudge, (grid[1:] + grid[:-1]) / 2)] for nudge in (-1e-4, 1e-4))
    groups = torch.where(below == above, groups, 0)  # a tie could go either way
    return groups.view(x.shape).bfloat16(), (below * groups.sign() * scale).view(x.shape)


@pytest.mark.parametrize("dispatcher", ["all_gather", "all_to_all", "low_latency"])
@pytest.mark.parametrize(("payload", "rounding"), [("fp8", 2**-4), ("nvfp4", 2**-2)])
@on_every_rank
def test_quantised_payloads(me, dispatcher, payload, rounding):
    for case in map(Case, ["qwen3_moe", "quant_nvfp4_modelopt"]):
        mine = share_of(me, len(case.x))
        (x, rounded), ids = with_rounded(me.tensor(case.x), payload), me.tensor(case.ids)
        one = alone(me, case)
        routing = one.route(me.tensor(case.x), ids)
        layer = load(me, case, dispatcher=dispatcher, payload=payload)
        output = layer(x[mine], ids[mine], replay=moiety.Routing(routing.ids[mine], routing.weights[mine]))
        assert_close(output, one(rounded, ids, replay=routing)[mine])
        assert_close(output, case.output[mine], TOLERANCE + 2 * rounding)  # a gated expert is about quadratic


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_every_rank
def test_a_placement_moves_and_replicates_experts_and_routes_stay_logical(me, dispatcher):
    case = Case("qwen3_moe")
    reverse = [[*range(7, -1, -1)][rank :: me.size] for rank in range(me.size)]
    replicated = [[*experts, *({0, 3} - set(experts))] for experts in reverse]
    mine = share_of(me, len(case.x), dispatcher)
    x, ids = me.tensor(case.x[mine]), me.tensor(case.ids[mine])
    for placement in (reverse, replicated):
        layer = load(me, case, dispatcher=dispatcher, placement=placement)
        routing = layer.empty_routing(x)
        output = layer(x, ids, record=routing)
        assert_close(output, case.output[mine])
        assert torch.equal(routing.ids, alone(me, case).route(x, ids).ids)
        assert torch.equal(layer(x, ids, replay=layer.route(x, ids)), output)
        assert torch.equal(layer(x, ids, replay=routing), output)


@on_every_rank
def test_replicas_share_the_load(of_two):
    me, case, served = of_two, Case("qwen3_moe"), []

    def count(call):
        ids = call.batch["expert_ids"].long()
        served.append(int(((ids >= 0) & (call.batch["expert_map"][ids] >= 0)).sum()))

    for dispatcher in ("standard", "all_to_all"):
        layer = load(me, case, dispatcher=dispatcher, placement=[range(8), range(8)], after_down=count)
        check(me, case, layer, dispatcher)
        assert 0.3 < served.pop() / (3 * len(case.x)) < 0.7


@pytest.mark.parametrize("dispatcher", OWN_TOKENS)
@on_every_rank
def test_bits_depend_on_neither_the_batch_nor_the_sender(of_four, dispatcher):
    me, case = of_four, Case("deepseek_v3")
    placement = [[*range(rank, 16, 4), (rank + 1) % 4] for rank in range(4)]
    layer = load(me, case, dispatcher=dispatcher, placement=placement)
    x, ids = me.tensor(case.x), me.tensor(case.ids)
    everywhere = layer(x, ids)
    x[0] = torch.nan
    mine = share_of(me, len(x))
    assert torch.equal(layer(x[mine], ids[mine])[1:], everywhere[mine][1:])
    first = everywhere.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, everywhere)


@pytest.mark.parametrize("dispatcher", OWN_TOKENS)
@on_every_rank
def test_adapters_travel_with_their_tokens_to_a_rank_that_has_none(of_two, dispatcher):
    me, case = of_two, Case("qwen3_moe")
    layer, one = load(me, case, dispatcher=dispatcher), alone(me, case)
    tokens = 5 * me.rank
    x, ids = me.tensor(case.x[:tokens]), me.tensor([0, -1, 1, 0, 3])[:tokens]
    remote = moiety.Routing(me.tensor([[0, 1, 3]] * 5)[:tokens], me.tensor([[0.5, 0.3, 0.2]] * 5)[:tokens])
    effects = [each(x, ids if tokens else None, replay=remote) - each(x, replay=remote) for each in (layer, one)]
    assert not effects[0][ids < 0].any()
    assert_close(effects[0][ids >= 0], effects[1][ids >= 0])

    requests = moiety.Requests(me.tensor([0, 2, 5]).clamp(max=tokens), me.tensor([1, 0]))
    assert_close(*(each(x, requests, enabled=me.tensor([0, 1])) for each in (layer, one)))
    assert layer(x[:0]).shape == (0, 64)


@pytest.mark.parametrize("fully_sharded", [False, True])
@on_every_rank
def test_tensor_ranks_add_an_adapter_once_and_cut_it_by_their_own_rank(of_four, fully_sharded):
    me, case, generator = of_four, Case("qwen3_moe"), torch.Generator().manual_seed(0)
    adapter = {"down": moiety.Lora(*(torch.randn(shape, generator=generator) for shape in [(8, 4, 24), (8, 64, 4)]))}
    x, outputs = me.tensor(case.x), []
    layers = [alone(me, case), *(load(me, case, ranks, fully_sharded_adapters=fully_sharded) for ranks in (2, 4))]
    assert [layer.weights()["routed.down"].shape[0] for layer in layers] == [8, 4, 8]
    for layer, slices in zip(layers, (1, 2, 4), strict=True):
        down = layer.weights()["routed.down"]
        widths = me.tensor([down.shape[2]])
        dist.all_reduce(widths)
        assert widths == 24 * 4 // slices
        layer.update_weights({"routed.down": torch.zeros_like(down)})
        outputs.append(layer(x, layer.load_adapter(adapter)))
    assert_close(outputs[1], outputs[0])
    assert_close(outputs[2], outputs[0])


@pytest.mark.parametrize("dispatcher", ["standard", "all_to_all"])
@on_every_rank
def test_a_layer_over_the_callers_tensors(of_two, dispatcher):
    me, problem = of_two, Problem()
    held = slice(2 * me.rank, 2 * me.rank + 2)
    routed = moiety.ExpertWeights.fused(me.tensor(problem.gate_up[held]).half(), me.tensor(problem.down[held]).half())
    config = moiety.LayerConfig(moiety.RouterConfig(), moiety.ExpertsConfig(2))
    router = moiety.RouterWeights(me.tensor(problem.random(4, 64)))
    options = {"expert_group": me.group, "dispatcher": dispatcher}
    layer = moiety.Layer(config, moiety.LayerWeights(router, routed), **options)
    adapter = problem.adapter()
    layer.load_adapter({target: moiety.Lora(a[held], b[held], scale) for target, (a, b, scale) in adapter.items()})
    mine = share_of(me, problem.TOKENS, dispatcher)
    routing = moiety.Routing(me.tensor(problem.ids[mine]), me.tensor(problem.weights[mine]))
    assert_close(layer(me.tensor(problem.x[mine]), 0, replay=routing), problem.expected(adapter)[mine])

    with pytest.raises(moiety.Error, match="rank 1 failed.*scoring" if me.rank == 0 else "scoring"):
        odd = moiety.LayerConfig(moiety.RouterConfig(scoring="none"), config.experts)
        moiety.Layer(odd if me.rank == 1 else config, moiety.LayerWeights(router, routed), **options)
    if dispatcher == "standard":
        shared = moiety.ExpertWeights.fused(me.tensor(problem.gate_up[:1]).half(), me.tensor(problem.down[:1]).half())
        with pytest.raises(moiety.InvalidArgumentError, match=f"must hold slice {me.rank} of 2 of the shared expert"):
            moiety.Layer(config, moiety.LayerWeights(router, routed, shared), **options)


@on_every_rank
def test_auto_follows_the_longest_batch(me):
    case, rows = Case("qwen3_moe"), []
    layer = load(me, case, dispatcher="auto", capacity=4, after_down=lambda call: rows.append(len(call.values)))
    for longest, low_latency in [(4, True), (5, False), (3, True)]:
        tokens = longest if me.rank == me.size - 1 else 2
        assert_close(layer(me.tensor(case.x[:tokens]), me.tensor(case.ids[:tokens])), case.output[:tokens])
        slabs = 4 * me.size * len(layer.weights()["routed.down"])
        assert (rows.pop() == slabs) == low_latency


@pytest.mark.parametrize("dispatcher", ["all_gather", "all_to_all", "low_latency"])
@on_every_rank
def test_exceeding_the_capacity_is_an_error_on_that_rank_alone(of_two, dispatcher):
    me, case = of_two, Case("deepseek_v3")
    layer = load(me, case, dispatcher=dispatcher, capacity=5)
    x, ids = me.tensor(case.x), me.tensor(case.ids)
    bad_calls = [
        (x[:6], ids[:6], "6 tokens exceed the capacity"),
        (x[:2], [9, 9], "adapter"),
        ("x", None, "NumPy array"),
    ]
    for bad_x, bad_ids, message in bad_calls:
        if me.rank == 0:
            with pytest.raises(moiety.InvalidArgumentError, match=message):
                layer(bad_x, bad_ids)
        else:
            assert_close(layer(x[:5], ids[:5]), case.output[:5])
    assert_close(layer(x[:5], ids[:5]), case.output[:5])


@on_every_rank
def test_exceeding_a_peers_capacity_drops_nothing_silently(of_two):
    me, case = of_two, Case("qwen3_moe")
    layer = load(me, case, dispatcher="low_latency", capacity=8, peer_capacity=4)
    x, weights = me.tensor(case.x[:8]), me.tensor([[0.5, 0.3, 0.2]] * 8)
    balanced = moiety.Routing(me.tensor([[0, 1, 2], [4, 5, 6]] * 4), weights)
    expected = alone(me, case)(x, replay=balanced)
    assert_close(layer(x, replay=balanced), expected)

    balanced.ids[7] = me.tensor([0, 1, 2])
    if me.on_gpu:
        layer(x, replay=balanced, out=x)
        assert layer.take_faults() == moiety.Fault.OVER_CAPACITY
    else:
        with pytest.raises(moiety.InvalidArgumentError, match="peer_capacity"):
            layer(x, replay=balanced, out=x)
    assert x[7].isnan().all()
    assert_close(x[:7], expected[:7])

    if not me.on_gpu:  # the error is that call's, and not another's that ends first
        x, half = me.tensor(case.x[:8]), moiety.Routing(balanced.ids[:4], weights[:4])
        fits, overflows = layer.dispatch(x[:4], replay=half), layer.dispatch(x, replay=balanced)
        assert_close(fits.combine(), expected[:4])
        with pytest.raises(moiety.InvalidArgumentError, match="peer_capacity"):
            overflows.combine()


@on_every_rank
def test_a_peers_capacity_is_for_each_rank_of_a_tensor_group(of_four):
    me, case = of_four, Case("qwen3_moe")
    layer = load(me, case, 2, dispatcher="low_latency", capacity=8, peer_capacity=8)
    assert_close(layer(me.tensor(case.x[:8]), me.tensor(case.ids[:8])), case.output[:8])


@on_every_rank
def test_a_workspace_cap_changes_no_bit(of_two):
    me, case = of_two, Case("deepseek_v3")
    x, ids = me.tensor(case.x).repeat(40, 1), me.tensor(case.ids).repeat(40)
    options = {"dispatcher": "all_to_all", "capacity": len(x), "max_rank": 256}
    whole = load(me, case, **options)
    cap = whole.workspace_bytes(len(x)) * 3 // 4
    capped = load(me, case, max_workspace_bytes=cap, **options)
    assert capped.workspace_bytes(len(x)) <= cap
    assert torch.equal(capped(x, ids), whole(x, ids))


def gather(tensor, group):
    tensors = [None] * group.size()
    dist.all_gather_object(tensors, tensor.cpu(), group)
    return [each.to(tensor.device) for each in tensors]


class Gathering(moiety.Dispatcher):
    name = "gathering"

    def dispatch(self, call):
        x, routing, adapter_ids = call.rows
        x, ids, weights, adapter_ids = (gather(each, call.group) for each in (x, *routing, adapter_ids))
        call.state = [len(each) for each in x]
        return moiety.Rows(torch.cat(x), moiety.Routing(torch.cat(ids), torch.cat(weights)), torch.cat(adapter_ids))

    def combine(self, call, results):
        return sum(gather(results, call.group)).split(call.state)[call.group.rank()]


@on_every_rank
def test_dispatchers_of_the_users_own(of_four):
    me, case, calls = of_four, Case("qwen2_moe_shared_lora"), []
    moiety.register_dispatcher(Gathering())
    assert moiety.dispatcher_names() == [*DISPATCHERS, "gathering"]
    for tensor_ranks in (1, 2):
        check(me, case, load(me, case, tensor_ranks, dispatcher="gathering"), "gathering")

    def fused(call):
        calls.append(call.owners.tolist())
        return sum(gather(call.run_experts(call.rows), call.group))

    moiety.register_fused_dispatch("standard", "reference", fused)
    if not me.on_gpu:
        check(me, case, case.load("reference", expert_group=me.group), "standard")
        assert calls.pop() == [0, 1, 1, 2, 3, 3]
    check(me, case, load(me, case), "standard")
    assert not calls


@on_every_rank
def test_ranks_that_differ_find_out_at_set_up(of_four):
    me, case = of_four, Case("qwen3_moe")
    odd = me.rank == 3
    differences = [
        ({"dispatcher": "all_gather"}, "'dispatcher: standard', and rank 1 has 'dispatcher: all_gather'"),
        ({"max_adapters": 9}, "max_adapters: 9"),
        ({"dtype": "float16"}, "dtype: f16"),
        ({"quantize": "int8", "group_size": 0}, "weight format: int8"),
        ({"placement": [range(4, 8), range(4)]}, "placement"),
    ]
    for options, message in differences[: 3 if me.on_gpu else None]:
        with pytest.raises(moiety.InvalidArgumentError, match=f"the ranks differ.*{message}"):
            load(me, case, 2, **(options if odd else {}))
    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*checkpoint and layer"):
        moiety.Layer.from_pretrained(case.model, 1 - case.layer if odd else case.layer, me.device, **me.grid(2))

    for folder, options, message in [(case.model.parent, {}, "config.json"), (case.model, {"payload": "int3"}, "int3")]:
        with pytest.raises(moiety.Error, match=message if odd else f"rank 3 failed: .*{message}"):
            moiety.Layer.from_pretrained(
                folder if odd else case.model, case.layer, me.device, **me.grid(2), **(options if odd else {})
            )
    check(me, case, load(me, case, 2), "standard")


@on_every_rank
def test_bad_options(of_two):
    me, case = of_two, Case("qwen3_moe")
    for options, message in [
        ({"dispatcher": "deepep"}, "there is none called 'deepep'; they are standard, all_gather"),
        ({"placement": [range(8)]}, "it has 1 lists, and expert_group 2 ranks"),
        ({"placement": [range(4), range(4, 7)]}, "no rank has expert 7"),
        ({"placement": [range(8), [8]]}, "rank 1 has expert 8"),
        ({"placement": [range(8), []]}, "rank 1 has no expert"),
        ({"payload": "fp8"}, "sends no tokens"),
        ({"dispatcher": "all_to_all", "reduction": "none"}, "reduction: it is for the dispatcher 'standard'"),
        ({"dispatcher": "all_gather", "peer_capacity": 2}, "peer_capacity"),
        ({"dispatcher": "low_latency", "capacity": -1}, "capacity"),
        ({"fully_sharded_adapters": True}, "need tensor_group"),
        ({"local_experts": [0]}, "see placement"),
        ({"tensor_group": me.group}, "the ranks differ"),
        ({"expert_group": "world"}, "expected a torch.distributed process group"),
    ]:
        with pytest.raises(moiety.InvalidArgumentError, match=message):
            load(me, case, **options)


@on_every_rank
def test_adapters_change_on_all_ranks_or_on_none(of_four):
    me, case = of_four, Case("qwen3_moe")
    layer, odd = load(me, case, 2, dispatcher="all_to_all"), me.rank == 2
    layer.unload_adapter(1)
    assert layer.load_adapter(case.adapters[2]) == 1
    layer.replace_adapter(1, case.adapters[1])

    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*adapter id"):
        layer.load_adapter(case.adapters[0], id=5 if odd else None)
    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*adapter's file"):
        layer.replace_adapter(0, case.adapters[3 if odd else 1])
    with pytest.raises(moiety.Error, match="adapter_config.json" if odd else "rank 2 failed: .*adapter_config.json"):
        layer.replace_adapter(0, case.model if odd else case.adapters[1])
    with pytest.raises(moiety.Error, match="no adapter is loaded with id 7"):
        layer.unload_adapter(7 if odd else 0)
    assert layer.adapters == [0, 1, 2, 3]
    check(me, case, layer, "all_to_all")


@on_every_rank
def test_adapters_that_differ_are_refused_and_parts_that_differ_are_not(of_two):
    me, case = of_two, Case("qwen3_moe")
    layer, x = load(me, case), me.tensor(case.x)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(case.model.parent / "adapters" / "per_expert_r5", folder, dirs_exist_ok=True)
        file = f"{folder}/adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}

        # As when the ranks list a folder of adapters in different orders.
        save_file({name: tensor * (1 + me.rank * ("lora_B" in name)) for name, tensor in tensors.items()}, file)
        with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*adapter's file"):
            layer.replace_adapter(0, folder)

        save_file({name: tensor for name, tensor in tensors.items() if ".experts.1." in name}, file)
        routing = moiety.Routing(me.tensor([[1, 4, 7]] * len(x)), me.tensor([[0.5, 0.3, 0.2]] * len(x)))
        pair = (layer, alone(me, case))
        assert_close(*(each(x, each.load_adapter(folder), replay=routing) - each(x, replay=routing) for each in pair))
    check(me, case, layer, "standard")

    layer = load(me, case, 2, fully_sharded_adapters=True)
    for rank, scale in [(2 + me.rank, 1), (2, 1 + me.rank)]:
        with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*scale of the adapter's down"):
            layer.load_adapter({"down": moiety.Lora(torch.ones(8, rank, 24), torch.ones(8, 64, rank), scale)})


@on_every_rank
def test_calls_that_differ_are_refused(of_two):
    me, case = of_two, Case("qwen3_moe")
    x = me.tensor(case.x)
    if not me.on_gpu:
        layer = load(me, case)
        with pytest.raises(moiety.InvalidArgumentError, match="'tokens: 3', and rank 1 has 'tokens: 4'"):
            layer(x[: 3 + me.rank])
        with pytest.raises(moiety.Error, match="no adapter with id 6"):
            layer(x, 6 * me.rank)
        check(me, case, layer, "standard")

    options = {"expert_group": moiety.Communicator(me.group, me.device), "dispatcher": "all_to_all"}
    layers = [load(me, case, max_rank=max_rank, **options) for max_rank in (8, 16)]
    with pytest.raises(moiety.CommunicationError, match="calling another layer"):
        layers[me.rank](x)
    with pytest.raises(moiety.CommunicationError, match="cannot be used again"):
        layers[0](x)


def lose_a_rank(me, dispatcher, how):
    """The last rank goes. The others return how long they took to notice."""
    case = Case("qwen3_moe")

    def hook(call):
        if me.rank == me.size - 1 and how == "raises":
            raise ZeroDivisionError

    options = {"after_down": hook} if how == "raises" else {}
    layer = load(me, case, dispatcher=dispatcher, timeout=30 if how == "is killed" and not me.on_gpu else 3, **options)
    x = me.tensor(case.x)
    run = functools.partial(layer, x, out=x)
    if how != "raises":
        layer(x)
    if me.on_gpu and dispatcher == "low_latency":
        run = captured(run).replay
    if me.rank == me.size - 1:
        if how == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            with pytest.raises(ZeroDivisionError):
                run()
        return "went"

    start = time.monotonic()
    with pytest.raises(moiety.CommunicationError):
        run()
        layer.take_faults()
    seconds = time.monotonic() - start
    assert not (me.on_gpu and dispatcher == "low_latency") or x.isnan().any()
    with pytest.raises(moiety.CommunicationError, match="cannot be used again"):
        layer(x)
    return seconds


@pytest.mark.parametrize(
    ("kind", "dispatcher", "how"),
    [
        ((3,), "all_to_all", "is killed"),
        ((2,), "standard", "is killed"),
        ((2,), "standard", "raises"),
        ((2,), "low_latency", "stays away"),
        pytest.param((2, "nccl", "cuda:0"), "low_latency", "is killed", marks=NEEDS_GPU, id="gpu-killed-in-a-graph"),
        pytest.param((2, "nccl", "cuda:0"), "all_to_all", "stays away", marks=NEEDS_GPU, id="gpu-stays-away"),
    ],
)
def test_losing_a_rank_is_an_error_and_not_a_hang(kind, dispatcher, how):
    world = World(*kind)
    try:
        *others, last = world.run(lose_a_rank, dispatcher=dispatcher, how=how)
    finally:
        world.stop()
    assert last == ("died" if how == "is killed" else "went")
    assert max(others) < 20


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph


@pytest.mark.parametrize(
    "options",
    [
        {"dispatcher": "low_latency"},
        {"dispatcher": "low_latency", "payload": "fp8", "overlap": "two_batch"},
        {"dispatcher": "low_latency", "transport": "torch"},
        {"dispatcher": "low_latency", "tensor_ranks": 2, "fully_sharded_adapters": True},
        {"dispatcher": "auto"},
        {"dispatcher": "all_to_all", "capacity": 16},
        {"dispatcher": "standard"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@on_every_rank
def test_one_graph_serves_any_routing_and_adapters(of_two_gpus, options):
    me, case, options = of_two_gpus, Case("deepseek_v3"), dict(options)
    if transport := options.pop("transport", None):
        options["expert_group"] = moiety.Communicator(me.group, transport=transport)
    layer = load(me, case, **options)
    all_x, all_ids = me.tensor(case.x), me.tensor(case.ids)
    x, ids, output = all_x[:16].clone(), all_ids[:16].clone(), torch.empty_like(all_x[:16])
    layer(x, ids, out=output)
    graph = captured(lambda: layer(x, ids, out=output))
    generator = torch.Generator().manual_seed(0 if options["dispatcher"] == "standard" else me.rank)
    for turn in range(6):
        if turn == 3:
            for id, adapter in enumerate(reversed(case.adapters)):
                layer.replace_adapter(id, adapter)
            all_ids = torch.where(all_ids < 0, -1, 1 - all_ids)
        chosen = torch.randperm(len(all_x), generator=generator)[:16]
        x.copy_(all_x[chosen])
        ids.copy_(all_ids[chosen])
        if turn == 5 and me.rank == 0:
            layer(x, ids, out=output)  # while the other replays
        else:
            graph.replay()
        assert_close(output, case.output[chosen], TOLERANCE + (2**-3 if "payload" in options else 0))
        assert torch.equal(output, layer(x, ids))
    assert not layer.take_faults()


@on_every_rank
def test_a_dispatcher_that_waits_refuses_a_capture(of_two_gpus):
    me, case = of_two_gpus, Case("qwen3_moe")
    layer, x = load(me, case, dispatcher="all_to_all"), me.tensor(case.x)

    def work():
        x.neg()
        with pytest.raises(moiety.UnsupportedError, match="'all_to_all' waits for the host"):
            layer(x)

    captured(work)
    check(me, case, layer, "all_to_all")


@pytest.mark.parametrize(("dispatcher", "payload"), [("all_to_all", "plain"), ("all_gather", "nvfp4"), ("auto", "fp8")])
@on_every_rank
def test_long_wide_and_strided_batches(of_two, dispatcher, payload):
    """More tokens than a block of the GPU's sort, and more columns than its threads hold at once."""
    me, generator = of_two, torch.Generator().manual_seed(0)
    tokens, hidden = (1100, 8336) if me.on_gpu else (20, 272)

    def random(*shape):
        return me.tensor(torch.randn(shape, generator=generator) / shape[-1] ** 0.5).bfloat16()

    gate_up, down, router = random(6, 32, hidden), random(6, hidden, 16), moiety.RouterWeights(random(6, hidden))
    config = moiety.LayerConfig(moiety.RouterConfig(), moiety.ExpertsConfig(3))

    def make(held, **options):
        routed = moiety.ExpertWeights.fused(gate_up[held], down[held])
        return moiety.Layer(config, moiety.LayerWeights(router, routed), threads=1, **options)

    layer = make(slice(3 * me.rank, 3 * me.rank + 3), expert_group=me.group, dispatcher=dispatcher, payload=payload)
    x, rounded = with_rounded(random(2, tokens, hidden)[me.rank] * hidden**0.5, payload)
    one = make(slice(None))
    expected = one(rounded, replay=one.route(x))
    output = layer(x)
    assert_close(output, expected)
    transposed = x.T.contiguous().T
    assert torch.equal(layer(transposed, replay=one.route(x), out=transposed), output)
