import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import TOLERANCE, Case, Problem, Rig, host, same, token_error

import moiety

problem = Problem()


def test_hooks_see_and_change_the_values(rig):
    seen = {}

    def after_gate_up(call):
        seen.update(values=call.values, before=host(call.values), input=host(call.input), shared=call.shared)
        seen.update(ids=host(call.batch["expert_ids"]), thread=threading.current_thread())
        call.values[..., problem.WIDTH :] *= 2

    def after_down(call):
        call.values = -call.values

    y = problem.experts(rig, after_gate_up=after_gate_up, after_down=after_down)(*problem.inputs(rig))
    assert token_error(y, -2 * problem.expected()) < TOLERANCE
    assert isinstance(seen["values"], np.ndarray if (rig.kind, rig.device) == ("numpy", "cpu") else torch.Tensor)
    assert token_error(seen["before"], np.einsum("tkih,th->tki", problem.gate_up[problem.ids], problem.x)) < TOLERANCE
    assert same(seen["input"], problem.x)
    assert same(seen["ids"], problem.ids)
    assert (seen["shared"], seen["thread"]) == (False, threading.current_thread())


def test_hooks_run_for_the_shared_expert_and_with_adapters(rig):
    case, calls = Case("qwen2_moe_shared_lora"), []
    layer = case.load(rig.backend, adapters_as_hooks=True, after_down=lambda call: calls.append(call.shared))
    assert token_error(layer(rig.array(case.x), case.ids), case.output) < TOLERANCE
    assert calls == [False, True]


def test_a_hook_s_exception_reaches_the_caller(rig):
    errors = [KeyError("from the hook")]

    def hook(call):
        if errors:
            raise errors.pop()

    experts = problem.experts(rig, after_down=hook)
    with pytest.raises(KeyError, match="from the hook"):
        experts(*problem.inputs(rig))
    assert token_error(experts(*problem.inputs(rig)), problem.expected()) < TOLERANCE


def test_a_hook_may_call_another_layer():
    rig = Rig("cpu", "numpy")
    inner = problem.experts(rig)
    outer = problem.experts(rig, after_gate_up=lambda call: inner(problem.x * 3, problem.inputs(rig)[1]))
    for _ in range(2):
        assert token_error(outer(*problem.inputs(rig)), problem.expected()) < TOLERANCE


def test_a_hook_that_refers_to_its_layer_does_not_leak_it():
    class Owner:
        def __init__(self):
            self.experts = problem.experts(Rig("cpu", "numpy"), after_down=lambda call: self)

    owner = weakref.ref(Owner())
    gc.collect()
    assert owner() is None


class TorchRunner(moiety.Runner):
    def __init__(self, weights):
        self.weights = weights
        self.weights_changed()

    def weights_changed(self):
        self.gate_up = torch.cat([self.weights["routed.gate"], self.weights["routed.up"]], 1).float()
        self.down = self.weights["routed.down"].float()

    def run(self, call):
        self.last_call = call
        x, ids = call.batch["input"], call.batch["expert_ids"]
        values = torch.einsum("tkih,th->tki", self.gate_up[ids], x.float())
        call.after_gate_up(x, values)
        gate, up = values.chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        values = torch.einsum("tkhi,tki->tkh", self.down[ids], hidden)
        call.after_down(hidden, values)
        call.batch["output"][...] = (values * call.batch["expert_weights"][..., None]).sum(1)


class TorchBackend(moiety.Backend):
    name, kind = "test-torch", "torch"

    def why_not(self, problem):
        return "it has no shared expert" if "shared.down" in problem.weights else None

    def prepare(self, problem):
        self.problem, self.runner = problem, TorchRunner(problem.weights)
        return self.runner


@pytest.fixture
def own_backend():
    backend = TorchBackend()
    moiety.register_backend(backend)
    return backend


def test_own_backend_gets_adapters_through_the_hooks(own_backend, rig):
    case = Case()
    layer = case.load("test-torch", device=rig.device)
    assert layer.backend == "test-torch" in moiety.backend_names()
    assert (own_backend.problem.config, own_backend.problem.device) == (layer.config.experts, layer.device)
    x = rig.array(case.x)
    assert token_error(layer(x, case.ids), case.output) < TOLERANCE

    before = host(layer(x))
    layer.update_weights({"routed.down": 2 * layer.weights()["routed.down"]})
    assert same(layer(x), 2 * before)


def test_own_backend_can_refuse(own_backend):
    with pytest.raises(moiety.UnsupportedError, match="it has no shared expert"):
        Case("qwen2_moe").load("test-torch", device="cpu")
    own_backend.name = "cpu"
    with pytest.raises(moiety.InvalidArgumentError, match="reserved"):
        moiety.register_backend(own_backend)


def test_own_backend_s_mistakes_are_errors(own_backend):
    rig = Rig("cpu", "torch")
    experts = problem.experts(rig, backend="test-torch")
    experts(*problem.inputs(rig))
    with pytest.raises(moiety.InvalidArgumentError, match="already returned"):
        own_backend.runner.last_call.after_down(problem.x, problem.x)
    own_backend.runner.gate_up = own_backend.runner.gate_up[:, :10]
    with pytest.raises(moiety.InvalidArgumentError, match=r"values: expected shape \[12, 2, 64\]"):
        experts(*problem.inputs(rig))
