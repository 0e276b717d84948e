"""Ranks that differ in what they pass to a call, or in the order or kind of their calls."""

import threading
from collections import Counter

import pytest
import torch
from layers import DISPATCHERS, Case, Pace, assert_close, captured, check, load, on_both_paces
from ranks import on_every_rank

import moiety


def changed(tensor, place, value):
    copy = tensor.clone()
    copy[place] = value
    return copy


@on_both_paces
def test_ranks_with_the_same_tokens_compare_all_that_decides_the_output(of_two_or_four, pace):
    me, case = of_two_or_four, Case("deepseek_v3")
    odd, groups = me.rank == me.size - 1, pace.groups(me.size // 2)
    x, ids, logits = me.tensor(case.x), me.tensor(case.ids), me.tensor(case.x[:, :16])
    variants = [{}, {"reduction": "reduce_scatter"}, {"reduction": "none"}, {"overlap": "two_batch"}]
    for options in variants if me.size == 2 else [{"fully_sharded_adapters": True}]:
        layer = load(me, case, me.size // 2, **groups, **options)
        routing, expected = layer.route(x, ids), layer(x, ids)
        other_ids = moiety.Routing(changed(routing.ids, (3, 1), -1), routing.weights)
        other_weights = moiety.Routing(routing.ids, changed(routing.weights, (3, 1), 0.123))
        for usual, unusual, message in [
            ({}, {"x": changed(x, (-1, -1), x[-1, -1].nextafter(x.max()))}, "pass different tokens"),
            ({}, {"x": x[[1, 0, *range(2, len(x))]]}, "pass different tokens"),
            ({}, {"adapter_ids": changed(ids, 0, int(ids[0] == 0))}, "different adapters"),
            ({}, {"adapter_enabled": me.tensor([0, 1])}, "different adapters"),
            ({"adapter_ranks": me.tensor([2])}, {"adapter_ranks": me.tensor([1])}, "different adapters"),
            ({"replay": routing}, {"replay": other_ids}, "route their tokens differently"),
            ({"replay": routing}, {"replay": other_weights}, "route their tokens differently"),
            ({"router_logits": logits}, {"router_logits": logits * 1.001}, "route their tokens differently"),
        ]:
            arguments = {"x": x, "adapter_ids": ids} | (unusual if odd else usual)
            pace.refuses(layer, message, layer, **arguments)
        assert torch.equal(layer(x, ids), expected)


@on_both_paces
def test_one_batch_in_other_words_is_no_difference(of_two, pace):
    me, case = of_two, Case("qwen3_moe")
    layer, x = load(me, case, **pace.groups()), me.tensor(case.x[:5]).bfloat16()
    ids, requests = me.tensor([1, 1, -1, 0, 0]), moiety.Requests(me.tensor([0, 2, 3, 5]), me.tensor([1, -1, 0]))
    output = layer(x.float().T.contiguous().T, requests) if me.rank else layer(x, ids)
    assert torch.equal(output.bfloat16(), layer(x, ids))
    assert torch.equal(layer(x, -1 if me.rank else None), layer(x))
    assert not layer.take_faults()


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@on_both_paces
def test_layers_in_different_orders(of_two, pace, dispatcher):
    """The two layers differ only in their adapters."""
    me, case, groups = of_two, Case("qwen3_moe"), pace.groups()
    x, ids = me.tensor(case.x), me.tensor(case.ids)
    for capacity in [0, 60] if dispatcher.startswith("all") else [0]:
        layers = [load(me, case, dispatcher=dispatcher, capacity=capacity, **groups) for _ in range(2)]
        layers[1].replace_adapter(0, case.adapters[1])
        waits = dispatcher not in ("standard", "low_latency") and not capacity
        pace.refuses(layers[0], "rank 1 is calling another layer", layers[me.rank], x, ids, waits=waits)
        check(me, case, layers[0], dispatcher)


@on_every_rank
def test_ranks_that_wait_for_the_verdict_name_it_and_stay_in_step(of_two):
    me, case = of_two, Case("qwen3_moe")
    layers = [load(me, case, dispatcher="all_to_all", max_rank=max_rank) for max_rank in (8, 16)]
    x = me.tensor(case.x)
    for turn in range(20):
        with pytest.raises(moiety.InvalidArgumentError, match="rank 1 is calling another layer than rank 0"):
            layers[me.rank](x)
        if turn % 2 == me.rank:
            me.tensor(torch.ones(500, 500)).matrix_power(8)  # so that either rank may come late
    check(me, case, layers[0], "all_to_all")


def in_reverse(calls, odd):
    for call in reversed(calls) if odd else calls:
        call.run_experts()
    return torch.cat([call.combine() for call in calls])


# Each takes a way to load the layer, the tokens, and whether this is the odd rank. Its ranks' messages do not match.
def lengths(make, x, odd):
    return make()(x[: 3 + odd])


def counts(make, x, odd):
    return make(reduction="reduce_scatter")(x[:4], token_counts=[1, 3] if odd else [2, 2])


def dispatchers(make, x, odd):
    return [make(), make(dispatcher="low_latency")][odd](x)


def capacities(make, x, odd):
    return [make(dispatcher="all_to_all", capacity=capacity) for capacity in (8, 60)][odd](x[:4])


def a_change(make, x, odd):
    layer = make(dispatcher="low_latency")
    return layer.unload_adapter(0) if odd else layer(x)


def a_new_layer(make, x, odd):
    layer = make()
    return make() if odd else layer(x)


def a_bad_batch(make, x, odd):
    return make()(x[:, odd:])


def ids_for_sharded_adapters(make, x, odd):
    return make(fully_sharded_adapters=True)(x, -1 if odd else None)


def steps(make, x, odd):
    layer = make(dispatcher="low_latency")
    return layer.dispatch(x).combine() if odd else layer(x)


def open_calls(make, x, odd):
    layer = make(dispatcher="low_latency")
    return in_reverse([layer.dispatch(x[:4]), layer.dispatch(x[4:8])], odd)


OUT_OF_STEP = {
    lengths: "rank 0 passes 3 tokens, and rank 1 passes 4",
    counts: "different token_counts",
    dispatchers: "calling another layer",
    capacities: "calling another layer",
    a_change: "rank 0 is calling a layer whole, and rank 1 is changing an adapter",
    a_new_layer: "rank 1 is making a layer",
    a_bad_batch: "rank 1 failed|input",
    ids_for_sharded_adapters: "rank 1 passes adapter ids, and rank 0 passes none",
    steps: "rank 1 is at a call's dispatch",
    open_calls: "open calls in different orders",
}


@pytest.mark.parametrize("mistake", OUT_OF_STEP, ids=lambda mistake: mistake.__name__)
@on_both_paces
def test_ranks_whose_messages_would_not_match(of_two, pace, mistake):
    me, case = of_two, Case("qwen3_moe")
    tensor_ranks = 2 if mistake is ids_for_sharded_adapters else 1
    groups, layers = pace.groups(tensor_ranks, own=True), []

    def make(**options):
        layers.append(load(me, case, tensor_ranks, **groups, **options))
        return layers[-1]

    with pytest.raises(moiety.Error, match=OUT_OF_STEP[mistake]):
        assert mistake(make, me.tensor(case.x), me.rank).isnan().all()
        layers[0].take_faults()
    if pace.queued or mistake is open_calls:
        with pytest.raises(moiety.CommunicationError, match="cannot be used again"):
            layers[0](me.tensor(case.x))
    else:
        check(me, case, make(), "standard")


@on_both_paces
def test_every_rank_of_a_grid_hears_of_one_that_is_out_of_step(of_four, pace):
    me, case = of_four, Case("qwen3_moe")
    layer = load(me, case, 2, **pace.groups(2, own=True))
    with pytest.raises(moiety.Error, match="rank 2 passes 3 tokens, and rank 3 passes 4"):
        assert layer(me.tensor(case.x[: 3 + (me.rank == 3)])).isnan().all()
        layer.take_faults()


@on_every_rank
def test_a_batch_that_all_ranks_refuse_leaves_them_in_step(of_two):
    me, case = of_two, Case("qwen3_moe")
    layer = load(me, case)
    with pytest.raises(moiety.InvalidArgumentError, match="input"):
        layer(me.tensor(case.x[:, 1:]))
    check(me, case, layer, "standard")


@on_every_rank
def test_threads_that_race_for_a_group_get_their_own_answer_or_an_error(of_two):
    me, cases, outcomes = of_two, [Case("qwen3_moe"), Case("deepseek_v3")], Counter()
    layers = [load(me, case, dispatcher="all_to_all") for case in cases]

    def serve(layer, case):
        for _ in range(15):
            try:
                assert_close(layer(me.tensor(case.x), me.tensor(case.ids)), case.output)
                outcomes[layer] += 1
            except moiety.InvalidArgumentError as error:
                outcomes[layer] += "calling another layer" in str(error)

    threads = [threading.Thread(target=serve, args=pair) for pair in zip(layers, cases, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(outcomes.values()) == [15, 15]


@on_every_rank
def test_replays_compare_what_they_read(of_two_gpus):
    me, case = of_two_gpus, Case("qwen3_moe")
    layers = [load(me, case) for _ in range(2)]
    x, ids, output = me.tensor(case.x), me.tensor(case.ids), me.tensor(case.x)
    layers[0](x, ids)
    graphs = [captured(lambda layer=layer: layer(x, ids, out=output)) for layer in layers]

    def replay(index=0):
        graphs[index].replay()
        return output

    pace = Pace(me)
    pace.refuses(layers[0], "calling another layer", replay, me.rank)
    for tensor, message in [(x, "different tokens"), (ids, "different adapters")]:
        kept = tensor.clone()
        tensor[0] = me.rank
        pace.refuses(layers[0], message, replay)
        tensor.copy_(kept)
    if me.rank == 0:
        layers[0].weights_changed()
    assert replay().isnan().all()
    with pytest.raises(moiety.InvalidArgumentError, match=r"earlier call returned NaN.*rank 0 has had 1 weight update"):
        layers[1](x, ids)
    if me.rank == 1:
        layers[0].weights_changed()
    assert_close(replay(), case.output)


@pytest.mark.parametrize("dispatcher", ["standard", "auto"])
@on_every_rank
def test_a_replay_whose_messages_would_not_match(of_two_gpus, dispatcher):
    me, case = of_two_gpus, Case("qwen3_moe")
    options = {"dispatcher": "auto", "capacity": 4} if dispatcher == "auto" else {}
    layer, x = load(me, case, **Pace(me).groups(own=True), **options), me.tensor(case.x[:8])
    layer(x)
    graph = captured(lambda: layer(x[:4], out=x[:4]))
    with pytest.raises(moiety.CommunicationError, match="than the capacity" if options else "passes 4 tokens"):
        graph.replay() if me.rank == 0 else layer(x, out=x)
        assert x[:4].isnan().all()
        layer.take_faults()


@pytest.mark.parametrize("dispatcher", ["standard", "low_latency"])
@on_every_rank
def test_a_call_does_not_wait_for_the_gpu(of_two_gpus, dispatcher):
    me, case = of_two_gpus, Case("qwen3_moe")
    layer, x, ids = load(me, case, dispatcher=dispatcher), me.tensor(case.x), me.tensor(case.ids)
    for is_warm in (False, True):
        asleep = torch.cuda.Event()
        torch.cuda._sleep(1_000_000_000 * is_warm)
        asleep.record()
        outputs = layer(x, ids), layer.dispatch(x, ids).combine()
        assert not (is_warm and asleep.query())
        for output in outputs:
            assert_close(output, case.output)
