"""Training in two processes."""

import pytest
import torch
from helpers import Case
from loaded_models import load, whole, with_new
from models import NAMES
from ranks import World, on_every_rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainees import assert_gradients, backward_passes, gradients_of, loss_of, take_gradients, twins

import moiety


@pytest.fixture(scope="module")
def me():
    world = World(2)
    yield world
    assert not any(world.close())


@pytest.mark.parametrize(("kind", "reentrant"), [("accelerate", None), ("accelerate", False), ("load_model", True)])
@on_every_rank
@torch.enable_grad()
def test_ddp_averages_the_gradients(me, kind, reentrant):
    def loaded():
        return with_new(load(), red=whole(), blue=whole(3)).train()

    alone, model = (twins()[1] if kind == "accelerate" else loaded() for _ in range(2))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    parallel = DistributedDataParallel(model)
    parallel.device = model.device
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (alone, model)]
    for _ in range(2):
        (loss_of(alone, adapter_names=NAMES) / 2).backward()
        with parallel.no_sync():
            loss_of(parallel, [me.rank], adapter_names=NAMES).backward()
        with backward_passes() as seen:
            loss_of(parallel, [2 + me.rank], adapter_names=NAMES).backward()
        assert seen.count("Experts" if kind == "accelerate" else "Layer") == 2
        for optimizer in optimizers:
            optimizer.step()
        assert_gradients(take_gradients(model), take_gradients(alone))


@on_every_rank
@torch.enable_grad()
def test_fsdp_stays_with_the_original(me):
    reference, model = twins()
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    with backward_passes() as seen, pytest.warns(UserWarning, match="FSDP") as told:
        actual = {name: it.full_tensor() for name, it in gradients_of(model).items()}
    assert (sum("FSDP or ZeRO" in str(it.message) for it in told), seen) == (2, [])  # the experts, and linear modules
    assert_gradients(actual, gradients_of(reference))


@on_every_rank
@torch.enable_grad()
def test_fsdp_shards_what_is_torchs_in_a_loaded_model(me):
    alone, model = (with_new(load()).train() for _ in range(2))
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.001) for each in (alone, model)]
    for _ in range(2):
        (loss_of(alone) / 2).backward()
        loss_of(model, [me.rank, 2 + me.rank]).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_gradients({name: it.full_tensor() for name, it in take_gradients(model).items()}, take_gradients(alone))


@on_every_rank
@torch.enable_grad()
def test_a_layer_over_several_ranks_refuses_gradients(me):
    case = Case()
    layer, x = case.load("cpu", expert_group=me.group), torch.tensor(case.x)
    expected = layer(x)
    with pytest.raises(moiety.UnsupportedError, match="none for a layer over several ranks"):
        layer(x.clone().requires_grad_())
    assert torch.equal(layer(x), expected)
