"""What dispatchers offer beyond a result: overlap, capacities, graphs, and the user's own."""

import pytest
import torch
import torch.distributed as dist
from helpers import TOLERANCE
from layers import DISPATCHERS, Case, alone, assert_close, capacity_for, captured, check, load, share_of
from ranks import on_every_rank

import moiety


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


@pytest.mark.parametrize("transport", ["auto", "torch"])
@on_every_rank
def test_transfers_of_both_groups_are_under_way_at_once(of_four, transport):
    """Each half's adapters are summed over the tensor group while the other half travels over the expert group."""
    me, case = of_four, Case("qwen3_moe")
    groups = {name: moiety.Communicator(group, me.device, transport=transport) for name, group in me.grid(2).items()}
    options = {"dispatcher": "all_to_all", "capacity": 60, "overlap": "two_batch", "fully_sharded_adapters": True}
    check(me, case, load(me, case, 2, **groups, **options), "all_to_all")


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
        assert events == ["send", "wait", *order.split()]  # the header comes first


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
    with pytest.raises(moiety.InvalidArgumentError, match="between a call's dispatch and its combine"):
        layers[0].weights_changed()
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
