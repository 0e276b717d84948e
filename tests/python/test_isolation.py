"""A layer never reads stale or freed arrays, hands out no other call's values, and survives forks and exits."""

import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import NEEDS_GPU, TOLERANCE, Case, Problem, Rig, host, python, same, token_error

import moiety

problem = Problem()


def attachable(rig, adapter):
    return {name: moiety.Lora(rig.weight(lora.a), rig.weight(lora.b), lora.scale) for name, lora in adapter.items()}


def move(tensor):
    """Frees its memory and keeps its values, as share_memory_() does on the CPU."""
    values, storage = tensor.clone(), tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    others = [torch.full_like(values, torch.nan) for _ in range(4)]
    storage.resize_(size)
    tensor.data.copy_(values)
    return others


def test_an_id_is_given_out_once(rig):
    experts, adapter = problem.experts(rig, max_adapters=2), {"down": problem.adapter()["down"]}
    ids = [experts.load_adapter(adapter)]
    expected = experts(*problem.inputs(rig), ids[0])
    while ids[-1] < 4200:
        experts.unload_adapter(ids[-1])
        ids.append(experts.load_adapter({} if ids[-1] < 4190 else adapter))
    assert len(set(ids)) == len(ids)
    assert same(experts(*problem.inputs(rig), ids[-1]), expected)
    for old in (ids[0], ids[-2], [ids[-3]] * problem.TOKENS):
        with pytest.raises(moiety.InvalidArgumentError, match="no adapter"):
            experts(*problem.inputs(rig), old)


def test_an_attached_adapter_follows_its_tensors_wherever_they_go(backend):
    rig, adapter = Rig(backend, "torch"), problem.adapter(8)
    experts, attached = problem.experts(rig), attachable(rig, adapter)
    both = torch.stack([attached["gate"].b, attached["up"].b])
    attached["gate"], attached["up"] = (
        moiety.Lora(attached[name].a, b, 0.75) for name, b in zip(("gate", "up"), both, strict=True)
    )
    experts.attach_adapter(0, attached)
    kept = [move(tensor) for tensor in (attached["down"].a, both)]
    assert problem.effect_error(experts, rig, 0, adapter) < TOLERANCE

    both.data, attached["down"].b.data = -both, -attached["down"].b
    negated = {name: moiety.Lora(lora.a, -lora.b, lora.scale) for name, lora in adapter.items()}
    assert problem.effect_error(experts, rig, 0, negated) < TOLERANCE
    del kept


def test_an_attached_adapter_whose_memory_is_gone_fails_alone_until_it_is_back(backend):
    rig, adapter = Rig(backend, "torch"), problem.adapter(8)
    experts, attached = problem.experts(rig), attachable(rig, adapter)
    experts.attach_adapter(0, attached)
    experts.attach_adapter(1, attachable(rig, adapter))
    b, values = attached["down"].b, attached["down"].b.clone()
    b.untyped_storage().resize_(0)
    with pytest.raises(moiety.InvalidArgumentError, match="no adapter with id 0"):
        experts(*problem.inputs(rig), 0)
    assert problem.effect_error(experts, rig, 1, adapter) < TOLERANCE

    b.untyped_storage().resize_(values.nbytes)
    b.copy_(values)
    assert problem.effect_error(experts, rig, 0, adapter) < TOLERANCE

    b.data = values.double()
    experts(*problem.inputs(rig))
    experts.unload_adapter(0)
    b.data = values
    with pytest.raises(moiety.InvalidArgumentError, match="no adapter with id 0"):
        experts(*problem.inputs(rig), 0)


def test_arrays_are_let_go_with_their_adapter_and_their_layer(backend):
    rig = Rig(backend, "torch")
    experts, factors = problem.experts(rig), []
    for id in (0, 1):
        attached = attachable(rig, problem.adapter(8))
        experts.attach_adapter(id, attached)
        factors.append(weakref.ref(attached.pop("down").a))
    experts.replace_adapter(0, {})
    assert [factor() is None for factor in factors] == [True, False]
    del experts
    assert factors[1]() is None


@pytest.mark.parametrize("change", ["moved", "assigned", "strided", "assigned, then written", "written unseen"])
def test_weights_that_are_left_behind_are_an_error(backend, change):
    rig = Rig(backend, "torch")
    gate_up, down = rig.weight(problem.gate_up), rig.weight(problem.down)
    experts = moiety.Experts(moiety.ExpertsConfig(2), moiety.ExpertWeights.fused(gate_up, down), backend=backend)
    if change == "moved":
        move(gate_up)
    elif change == "assigned":
        gate_up.data = -gate_up
    elif change == "strided":
        gate_up.data = gate_up.view(gate_up.mT.shape).mT
    else:
        gate_up.data = gate_up.clone()
        assert token_error(experts(*problem.inputs(rig)), problem.expected()) < TOLERANCE
        (gate_up.data if change == "written unseen" else gate_up).neg_()
    if change == "written unseen":
        with pytest.raises(moiety.InvalidArgumentError, match="torch has moved or replaced"):
            experts.weights_changed()
    with pytest.raises(moiety.InvalidArgumentError, match=r"routed\.(gate|up): torch has moved or replaced"):
        experts(*problem.inputs(rig))


def test_a_copy_of_the_weights_follows_torch(backend):
    rig = Rig(backend, "torch")
    down = rig.weight(problem.down).mT.contiguous().mT
    weights = moiety.ExpertWeights.fused(rig.weight(problem.gate_up), down)
    experts = moiety.Experts(moiety.ExpertsConfig(2), weights, backend=backend)
    assert experts.copied_bytes > 0 or backend == "reference"
    down[:2].neg_()
    down[2:].neg_()
    assert token_error(experts(*problem.inputs(rig)), -problem.expected()) < TOLERANCE


def test_a_copy_follows_writes_through_the_layers_own_tensors(backend):
    rig = Rig(backend, "torch")
    routed = moiety.ExpertWeights.fused(rig.weight(problem.gate_up), rig.weight(problem.down).mT.contiguous().mT)
    weights = moiety.LayerWeights(moiety.RouterWeights(rig.weight(problem.random(4, 64))), routed)
    layer = moiety.Layer(moiety.LayerConfig(moiety.RouterConfig(), moiety.ExpertsConfig(2)), weights, backend=backend)
    x = rig.array(problem.x)
    before = layer(x)
    layer.weights()["routed.down"].neg_()
    assert same(layer(x), -before)


def test_a_part_has_memory_of_its_own():
    case, random = Case(), torch.Generator().manual_seed(0)
    layer = moiety.Layer.from_pretrained(case.model, case.layer, "cpu", local_experts=range(4))
    a, b = torch.randn(8, 4, 24, generator=random), torch.randn(8, 64, 4, generator=random)
    part = layer.part_of({"down": moiety.Lora(a, b)})
    expected = layer(case.x, layer.load_adapter(part))
    b.fill_(7)
    assert same(layer(case.x, layer.load_adapter(part)), expected)


def test_unused_rows_of_slabs_are_zeros(rig):
    experts = problem.experts(rig)
    x = rig.array(np.tile(problem.x, (4, 1, 1)))
    assert host(experts(x, slab_counts=[12] * 4)).all(axis=-1).any()
    assert not host(experts(x, slab_counts=[1, 0, 0, 0])).reshape(48, -1)[1:].any()


def test_a_lazily_negated_tensor_is_refused():
    rig = Rig("cpu", "torch")
    x, routing = problem.inputs(rig)
    experts = problem.experts(rig)
    negated = torch.complex(x, -x).conj().imag
    with pytest.raises(moiety.InvalidArgumentError, match="input: torch has negated it lazily"):
        experts(negated, routing)
    assert same(experts(negated.resolve_neg(), routing), experts(x, routing))


def test_threads_see_whole_updates_of_the_weights(backend):
    case = Case()
    layer = case.load(backend, threads=1)
    states = [
        {name: sign * layer.weights()[name] for name in ("routed.gate", "routed.up", "routed.down")} for sign in (1, -2)
    ]
    allowed, outputs = [], []
    for state in states:
        layer.update_weights(state)
        allowed.append(layer(case.x))
    thread = threading.Thread(target=lambda: outputs.extend(layer(case.x) for _ in range(200)))
    thread.start()
    while thread.is_alive():
        for state in states:
            layer.update_weights(state)
    assert len(outputs) == 200
    assert all(any(same(output, one) for one in allowed) for output in outputs)


BUSY = """
import os, signal, sys, threading, time
import numpy as np
import moiety

def pause(call):
    time.sleep(0.001)

hook = pause if sys.argv[3] == "hooked" else None
layer = moiety.Layer.from_pretrained(sys.argv[1], 1, sys.argv[4], after_down=hook)
x = np.ones((256, 64), np.float32)
layer.load_adapter(sys.argv[2])

def forever(step):
    while True:
        step()

for step in (lambda: layer(x, 0), lambda: layer.load_adapter(sys.argv[2], id=0)):
    threading.Thread(target=forever, args=(step,), daemon=True).start()
time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("kind", "device"), [("plain", "cpu"), ("hooked", "cpu"), pytest.param("plain", "cuda", marks=NEEDS_GPU)]
)
def test_the_interpreter_may_end_while_threads_are_busy(kind, device):
    case = Case()
    for _ in range(3):
        done = python("-c", BUSY, case.model, case.adapters[0], kind, device, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("kind", ["plain", "hooked"])
def test_a_child_may_be_forked_while_threads_are_busy(kind):
    forks = """
expected = layer(x, 0)
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(not all((layer(x, id) == expected).all() for id in (0, layer.load_adapter(sys.argv[2]))))
    assert os.waitpid(child, 0)[1] == 0
"""
    case = Case()
    done = python("-c", BUSY + forks, case.model, case.adapters[0], kind, "cpu", timeout=200)
    assert done.returncode == 0, done.stderr
