"""Ranks that differ in their checkpoints, their weights or their adapters' values."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import Problem
from layers import Case, alone, assert_close, check, load, on_both_paces
from ranks import on_every_rank
from safetensors.torch import load_file, save_file

import moiety


@contextlib.contextmanager
def copy_of(folder, change=dict):
    """This rank's own copy of a checkpoint or an adapter, with `change(tensors)` in place of its tensors."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        (file,) = Path(copy).glob("*.safetensors")
        save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
        yield Path(copy)


def with_one_bit_flipped(*words, row=-1):
    def change(tensors):
        name = next(name for name in tensors if all(word in name for word in words))
        tensors[name][row].view(-1).view(torch.uint8)[-4] ^= 1
        return tensors

    return change


def refusal(message):
    return pytest.raises(moiety.InvalidArgumentError, match=f"the ranks differ.*{message}")


@on_every_rank
def test_one_bit_of_one_ranks_checkpoint(of_four):
    """Rank 3 holds the last experts."""
    me = of_four
    for name, tensor_ranks, change, message in [
        ("qwen3_moe", 1, with_one_bit_flipped("layers.1.", "experts.7.down"), "disagree in expert 7"),
        ("qwen3_moe", 2, with_one_bit_flipped("layers.1.", "experts.4.up"), "disagree in expert 4"),
        ("qwen3_moe", 4, with_one_bit_flipped("layers.1.", "experts.0.gate"), "disagree in expert 0"),
        ("gpt_oss", 1, with_one_bit_flipped("layers.1.", "experts.down_proj_bias"), "disagree in expert 5"),
        ("quant_gptq4_act_order_asym", 1, with_one_bit_flipped("experts.3.w3.qzeros"), "disagree in expert 3"),
        ("deepseek_v3", 1, with_one_bit_flipped("layers.1.", "shared_experts.up"), "outside the routed experts"),
    ]:
        case = Case(name)
        with copy_of(case.model, change if me.rank == 3 else dict) as own:
            for folder in (own, own if me.rank == 3 else case.model):
                with refusal(message):
                    moiety.Layer.from_pretrained(folder, case.layer, me.device, **me.grid(tensor_ranks))


@on_every_rank
def test_a_retrained_expert_is_found_on_whichever_rank(of_four):
    """Each rank has its own copy, and the copies with other values may be those that hash only samples of them."""
    me, case = of_four, Case("qwen3_moe")

    def retrained(tensors):
        return {name: -tensor if "experts.0." in name else tensor for name, tensor in tensors.items()}

    for odd_ranks in [(1,), (2,), (3,), (0, 1), (0, 2), (0, 3)]:
        with copy_of(case.model, retrained if me.rank in odd_ranks else dict) as own, refusal("in expert 0"):
            moiety.Layer.from_pretrained(own, case.layer, me.device, expert_group=me.group)


@on_every_rank
def test_equal_copies_of_a_checkpoint_load_even_without_the_other_ranks_shards(of_two):
    me, case = of_two, Case("qwen3_moe")
    with copy_of(case.model) as own:
        tensors = {name: tensor.clone() for name, tensor in load_file(own / "model.safetensors").items()}
        whole = moiety.Layer.from_pretrained(own, case.layer, me.device, expert_group=me.group)
        (own / "model.safetensors").unlink()
        owners = {name: int(name.split(".")[5]) // 4 if ".experts." in name else "all" for name in tensors}
        shards = {name: f"{owner}.safetensors" for name, owner in owners.items()}
        (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        for shard in ("all.safetensors", f"{me.rank}.safetensors"):
            save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, own / shard)
        part = moiety.Layer.from_pretrained(own, case.layer, me.device, expert_group=me.group)
    for layer in (whole, part):
        assert_close(layer(me.tensor(case.x))[case.ids < 0], case.output[case.ids < 0])


@on_both_paces
def test_weight_updates(of_two, pace):
    me, case, groups = of_two, Case("deepseek_v3"), pace.groups()
    placement = [range(9), range(8, 16)]
    layer = load(me, case, dispatcher="low_latency", placement=placement, **groups)
    x = me.tensor(case.x)
    kept = {name: tensor.clone() for name, tensor in layer.weights().items()}

    if me.rank == 1:
        layer.update_weights({"routed.down": kept["routed.down"]})
    pace.refuses(layer, "rank 0 has had 0 weight updates, and rank 1 has had 1", layer, x)
    if me.rank == 0:
        layer.update_weights({})
    check(me, case, layer, "low_latency")

    for name, row, message in [
        ("router.weight", 3, "different values of weights"),
        ("shared.up", 0, "different values of weights"),
        ("routed.gate", 8 if me.rank == 0 else 0, "copies of a replicated expert"),
    ]:
        layer.weights()[name][row].view(-1)[-1] += me.rank
        layer.weights_changed()
        for _ in range(2):
            pace.refuses(layer, message, layer, x)
        layer.update_weights({name: kept[name]})

    for name in ("router.weight", "shared.down"):  # writes that nobody announces
        weight = layer.weights()[name]
        weight *= 1 + me.rank
        pace.refuses(layer, "different values of weights", layer, x)
        weight /= 1 + me.rank
    check(me, case, layer, "low_latency")


def layer_over_tensors(me, problem, held, **options):
    routed = moiety.ExpertWeights.fused(me.tensor(problem.gate_up[held]).half(), me.tensor(problem.down[held]).half())
    config = moiety.LayerConfig(moiety.RouterConfig(), moiety.ExpertsConfig(2))
    router = moiety.RouterWeights(me.tensor(problem.x[:4]))
    return moiety.Layer(config, moiety.LayerWeights(router, routed), **options)


@on_every_rank
def test_replicas_of_the_callers_tensors(of_two):
    me, problem = of_two, Problem()
    placement = [[0, 1, 2], [2, 3]]
    held, options = placement[me.rank], {"expert_group": me.group, "placement": placement}
    layer, adapter = layer_over_tensors(me, problem, held, **options), problem.adapter()

    def part():
        return {target: moiety.Lora(lora.a[held], lora.b[held], lora.scale) for target, lora in adapter.items()}

    layer.load_adapter(part())
    adapter["up"].b[2, -1, -1] += me.rank
    with refusal("copies of a replicated expert"):
        layer.load_adapter(part())
    problem.down[2, -1, -1] += me.rank
    with refusal("copies of a replicated expert"):
        layer_over_tensors(me, problem, held, **options)


@on_every_rank
def test_one_bit_of_one_ranks_adapter(of_four):
    me, case, generator = of_four, Case("qwen3_moe"), torch.Generator().manual_seed(0)
    folder, odd = case.model.parent / "adapters" / "per_expert_r5", me.rank == 3
    a, b = (me.tensor(torch.randn(shape, generator=generator)) for shape in [(8, 4, 24), (8, 64, 4)])
    for tensor_ranks, options in [(1, {}), (2, {}), (4, {"fully_sharded_adapters": True})]:
        layer = load(me, case, tensor_ranks, **options)
        change = with_one_bit_flipped("layers.1.", "experts.2.down_proj.lora_B")
        with copy_of(folder, change if odd else dict) as own:
            other = b.clone()
            other[2, -1, -1] += odd
            for adapter in (own, layer.read_adapter(own), {"down": moiety.Lora(a, other)}):
                with refusal("adapter's values"):
                    layer.replace_adapter(0, adapter)
        with refusal("adapter's values"):
            layer.replace_adapter(0, {"down": moiety.Lora(a, b, 1 + odd)} if tensor_ranks == 1 else case.adapters[odd])
        with copy_of(case.adapters[0]) as own:
            layer.replace_adapter(0, layer.read_adapter(own) if odd else case.adapters[0])
        check(me, case, layer, "standard")


@on_every_rank
def test_parts_of_one_adapter_may_differ(of_two):
    me, case = of_two, Case("qwen3_moe")
    x, folder = me.tensor(case.x), case.model.parent / "adapters" / "per_expert_r5"
    routing = moiety.Routing(me.tensor([[1, 4, 7]] * len(x)), me.tensor([[0.5, 0.3, 0.2]] * len(x)))

    def of_one_expert(tensors):
        return {name: tensor * (".experts.1." in name) for name, tensor in tensors.items()}

    with copy_of(folder, of_one_expert) as own:
        pair = (load(me, case), alone(me, case))
        assert_close(*(each(x, each.load_adapter(own), replay=routing) - each(x, replay=routing) for each in pair))


@pytest.mark.parametrize("dispatcher", ["standard", "low_latency"])
@on_both_paces
def test_attached_adapters(of_two, pace, dispatcher):
    me, case, generator = of_two, Case("qwen3_moe"), torch.Generator().manual_seed(0)
    layer = load(me, case, 2, dispatcher=dispatcher, dtype="float16", **pace.groups(2))
    x, width = me.tensor(case.x), layer.weights()["routed.down"].shape[2]
    shapes = [(8, 8, 24), (8, 64, 8), (8, 64), (8, 8)]
    a, b, router_a, router_b = (me.tensor(torch.randn(shape, generator=generator) / 4).half() for shape in shapes)
    own_a = a[..., -width:] if me.rank else a[..., :width]
    adapter = {"down": moiety.Lora(own_a, b), "router": moiety.Lora(router_a, router_b)}

    for factor, name in [(b, r"down\.b"), (router_a, r"router\.a")]:
        kept = factor.clone()
        factor.view(-1)[-1] += me.rank
        with refusal(f"adapter's {name}"):
            layer.attach_adapter(7, adapter)
        factor.copy_(kept)
    for rank, scale in [(8 - 4 * me.rank, 1), (8, 1 + me.rank)]:
        with refusal("rank and scale of the adapter's down"):
            layer.attach_adapter(7, {"down": moiety.Lora(own_a[:, :rank], b[..., :rank], scale)})

    layer.attach_adapter(7, adapter)
    one = alone(me, case, dtype="float16")
    one.attach_adapter(7, adapter | {"down": moiety.Lora(a, b)})
    for factor in (b, router_b):  # a step of training that one rank takes late
        factor *= 1 + me.rank
        pace.refuses(layer, "written different values to an attached one", layer, x, 7)
        factor *= 2 - me.rank
        assert_close(*(each(x, 7) - each(x) for each in (layer, one)))
