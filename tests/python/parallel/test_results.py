"""Layers over real processes, against the outputs of transformers and PEFT and against one rank."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import TOLERANCE, Problem, token_error
from layers import (
    DISPATCHERS,
    FAMILIES,
    FORMATS,
    OWN_TOKENS,
    Case,
    alone,
    assert_close,
    capacity_for,
    check,
    load,
    share_of,
    some_cases,
)
from ranks import on_every_rank

import moiety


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
    assert_close(*(each(x, requests, adapter_enabled=me.tensor([0, 1])) for each in (layer, one)))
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
    layer.load_adapter(
        {target: moiety.Lora(lora.a[held], lora.b[held], lora.scale) for target, lora in adapter.items()}
    )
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
