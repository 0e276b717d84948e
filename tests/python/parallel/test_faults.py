"""Ranks that fail or die, and options that differ."""

import functools
import os
import signal
import time

import pytest
from helpers import NEEDS_GPU
from layers import Case, assert_close, captured, check, load
from ranks import World, on_every_rank

import moiety


@on_every_rank
def test_ranks_that_differ_find_out_at_set_up(of_four):
    me, case = of_four, Case("qwen3_moe")
    odd = me.rank == 3
    differences = [
        ({"dispatcher": "all_gather"}, "'dispatcher: standard', and rank 3 has 'dispatcher: all_gather'"),
        ({"max_adapters": 9}, "max_adapters: 9"),
        ({"dtype": "float16"}, "dtype: f16"),
        ({"quantize": "int8", "group_size": 0}, "weight format: int8"),
        ({"placement": [range(4, 8), range(4)]}, "placement"),
        ({"overlap": "none"}, "'overlap: single_batch', and rank 3 has 'overlap: none'"),
    ]
    for options, message in differences[: 3 if me.on_gpu else None]:
        with pytest.raises(moiety.InvalidArgumentError, match=f"the ranks differ.*{message}"):
            load(me, case, 2, **(options if odd else {}))
    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*checkpoint and layer"):
        moiety.Layer.from_pretrained(case.model, 1 - case.layer if odd else case.layer, me.device, **me.grid(2))

    for folder, options, message in [
        (case.model.parent, {}, "config.json"),
        (case.model, {"payload": "int3"}, "int3"),
        (case.model, {"max_rank": "8"}, "max_rank"),
    ]:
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
    layer.unload_adapter(layer.load_adapter(case.adapters[2]))
    layer.replace_adapter(1, case.adapters[1])

    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*adapter id"):
        layer.load_adapter(case.adapters[0], id=6 if odd else None)
    with pytest.raises(moiety.InvalidArgumentError, match=r"the ranks differ.*adapter's values"):
        layer.replace_adapter(0, case.adapters[3 if odd else 1])
    with pytest.raises(moiety.Error, match="adapter_config.json" if odd else "rank 2 failed: .*adapter_config.json"):
        layer.replace_adapter(0, case.model if odd else case.adapters[1])
    with pytest.raises(moiety.Error, match="no adapter is loaded with id 7"):
        layer.unload_adapter(7 if odd else 0)
    for change in (layer.unload_adapter, lambda id: layer.replace_adapter(id, case.adapters[0])):
        with pytest.raises(TypeError if odd else moiety.CommunicationError):
            change("0" if odd else 0)
    assert layer.adapters == [0, 1, 2, 3]
    check(me, case, layer, "all_to_all")


@on_every_rank
def test_a_hook_cannot_come_between_the_messages_of_its_call(of_two):
    me, case, refusals = of_two, Case("qwen3_moe"), []
    other, x = load(me, case), me.tensor(case.x)

    def hook(call):
        for use in (lambda: other(x), lambda: other.unload_adapter(0))[: 2 * me.rank]:
            with pytest.raises(moiety.InvalidArgumentError, match="a layer of the group that is calling it") as error:
                use()
            refusals.append(error)

    check(me, case, load(me, case, after_down=hook), "standard")
    assert len(refusals) == 2 * me.rank
    check(me, case, other, "standard")


@on_every_rank
def test_a_bad_id_on_the_gpu_spoils_only_its_own_token_and_strands_nobody(of_two_gpus):
    me, case = of_two_gpus, Case("deepseek_v3")
    x, good = me.tensor(case.x[:6]), me.tensor(case.ids[:6])
    for options in [{"dispatcher": "all_gather"}, {"dispatcher": "low_latency"}, {"overlap": "two_batch"}]:
        layer, errs = load(me, case, **options), me.rank == 1 or "dispatcher" not in options
        ids, routing = good.clone(), layer.route(x, good)
        if errs:
            ids[1], routing.ids[4, 2] = 7, 99
        output = layer(x, ids, replay=routing)
        kept = [0, 2, 3, 5] if errs else list(range(6))
        assert_close(output[kept], case.output[kept])
        assert output.isnan().sum() == (6 - len(kept)) * x.shape[1]
        if errs:
            with pytest.raises(moiety.InvalidArgumentError, match=r"earlier call.*expert id.*adapter id"):
                layer(x, good)
        else:
            assert_close(layer(x, good), case.output[:6])
        check(me, case, layer, options.get("dispatcher", "standard"))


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
    if how != "raises" and not (me.on_gpu and dispatcher == "standard"):  # NCCL connects at its first all-reduce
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
        pytest.param((2, "nccl", "cuda:0"), "standard", "stays away", marks=NEEDS_GPU, id="gpu-never-connects"),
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
