"""Ranks that differ, fail or die."""

import functools
import os
import shutil
import signal
import tempfile
import time

import pytest
import torch
from helpers import NEEDS_GPU
from layers import (
    Case,
    alone,
    assert_close,
    captured,
    check,
    load,
)
from ranks import World, on_every_rank
from safetensors.torch import load_file, save_file

import moiety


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
