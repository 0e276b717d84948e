"""What a call with gradients promises beyond their values: its bits, its errors, and its life under torch's tools."""

import gc

import numpy as np
import pytest
import torch
from helpers import HAS_GPU, NEEDS_GPU
from oracle import EXPERTS, HIDDEN, TOKENS, Bench, Oracle, error_of, factors_of, gradients_of
from test_gradients import ROUTERS, following, whole_layer
from torch.utils.checkpoint import checkpoint

import moiety
from moiety import _compiled_autograd

KINDS = ["experts", "layer", "linear", "update"]


class Trained:
    """One of the `KINDS`, with two adapters and a batch."""

    def __init__(self, kind, backend, dtype=None):
        self.bench = bench = Bench(backend)
        bench.dtype = dtype or bench.dtype
        self.kind, self.x, self.routing = kind, bench.leaf(TOKENS, HIDDEN, scale=1), bench.routing(2)
        if kind == "layer":
            self.block, weights, self.adapters = whole_layer(bench, ROUTERS["groups"])
            self.weight = weights.routed.down
        elif kind == "experts":
            routed = bench.expert_weights(EXPERTS)
            self.weight, self.adapters = routed.down, [bench.adapter(routed, rank=rank) for rank in (2, 9)]
            self.block = following(moiety.Experts(moiety.ExpertsConfig(2), routed, backend=backend), self.adapters)
        else:
            self.weight = bench.random(24, HIDDEN)
            self.adapters = [{"q": bench.lora(1, 24, HIDDEN, rank)} for rank in (2, 9)]
            self.block = following(moiety.Linear({"q": self.weight}, backend=backend), self.adapters)
        self.ids, self.leaves = bench.ids(self.adapters), [self.x, *factors_of(self.adapters)]
        self.leaves += [self.routing.weights] * (kind == "experts")

    def run(self, x, ids):
        if self.kind == "experts":
            return self.block(x, moiety.Routing(self.routing.ids[: len(x)], self.routing.weights[: len(x)]), ids)
        if self.kind == "update":
            self.block.add_update(x, [output := x[:, :24] * 2], ids)
            return output
        return self.block(x, ids) if self.kind == "layer" else self.block(x, ids)[0]

    def __call__(self):
        return self.run(self.x, self.ids)

    def gradients(self, output=None):
        return gradients_of([self() if output is None else output], self.leaves)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=KINDS)
def trained(request, device):
    return Trained(request.param, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_change_no_bit_of_the_output(backend, kind, dtype):
    trained = Trained(kind, backend, dtype)
    for x in (trained.x, trained.x.to(dtype), trained.x[:1].to(dtype)):
        with torch.no_grad():
            expected = trained.run(x, trained.ids[-len(x) :])
        actual = trained.run(x, trained.ids[-len(x) :])
        assert actual.grad_fn is not None
        assert_same(actual, expected)


def test_a_small_update_is_not_rounded_away(backend):
    """Added to the weights in bf16, as PEFT does, it would change almost none of them."""
    bench = Bench(backend)
    bench.dtype, config = torch.bfloat16, moiety.ExpertsConfig(2)
    routed = bench.expert_weights(EXPERTS)
    a, b = bench.leaf(EXPERTS, 4, 24), (bench.leaf(EXPERTS, HIDDEN, 4).detach() * 1e-4).requires_grad_()
    assert ((routed.down + (b @ a).bfloat16()) == routed.down).float().mean() > 0.9
    adapters = [{"down": moiety.Lora(a, b)}]
    experts = following(moiety.Experts(config, routed, backend=backend), adapters)
    # The GPU rounds each expert's output, so there the update shows as a mean over many tokens, and not in each.
    ids = torch.arange(2**14, device=bench.device)[:, None].expand(-1, 2) % EXPERTS
    x, routing = (
        bench.random(len(ids), HIDDEN, scale=1, dtype=torch.float32),
        moiety.Routing(ids, torch.ones_like(ids) / 2),
    )
    if backend != "cuda":
        x, routing = x[:64], moiety.Routing(ids[:64], routing.weights[:64])
    zeros = torch.zeros_like(routing.ids[:, 0])
    with torch.no_grad():
        base = experts(x, routing)
    expected = Oracle(adapters, zeros).experts(config, routed, x, *routing)
    expected_effect = expected - Oracle([], zeros).experts(config, routed, x, *routing)
    actual = experts(x, routing, 0)
    assert 0.9 < ((actual - base) * expected_effect).sum() / expected_effect.square().sum() < 1.1
    for result, truth in zip(gradients_of([actual], [a, b]), gradients_of([expected], [a, b]), strict=True):
        assert error_of(result, truth) < 0.02


def test_gradients_repeat_and_accumulate(trained):
    expected, output = trained.gradients(), trained()
    assert_same(trained.gradients(), expected)
    output.sum().backward(retain_graph=True)
    once = [leaf.grad.clone() for leaf in trained.leaves]
    trained.run(trained.x * 3, trained.ids.flip(0))  # another call between the two
    output.sum().backward()
    assert_same([leaf.grad for leaf in trained.leaves], [2 * gradient for gradient in once])
    with pytest.raises(RuntimeError, match="a second time"):
        output.sum().backward()


@pytest.mark.parametrize("poisoned", ["adapter", "tokens"])
def test_nan_stays_with_its_adapter(trained, poisoned):
    others, count = trained.ids != 1, len(factors_of(trained.adapters[:1]))
    expected = trained.gradients()
    with torch.no_grad():
        for tensor in factors_of(trained.adapters[1:]) if poisoned == "adapter" else ():
            tensor.fill_(torch.nan)
        trained.x[~others] += 0 if poisoned == "adapter" else torch.nan
    actual = trained.gradients()
    assert actual[count + 1].isnan().any()
    assert_same(actual[0][others], expected[0][others])
    assert_same(actual[1 : count + 1], expected[1 : count + 1])


def test_only_what_is_used_and_wanted_gets_a_gradient(trained):
    used, unused = factors_of(trained.adapters[:1]), factors_of(trained.adapters[1:])
    expected = gradients_of([trained.run(trained.x, 0)], used)
    used[0].requires_grad_(False)
    gradients = torch.autograd.grad(trained.run(trained.x.detach(), 0).sum(), unused, allow_unused=True)
    assert gradients == (None,) * len(unused)
    assert_same(gradients_of([trained.run(trained.x.detach(), [0] * TOKENS)], used[1:]), expected[1:])
    trained.routing.weights.requires_grad_(False)
    assert not trained.run(trained.x.detach(), [-1] * TOKENS).requires_grad


def test_no_tokens(trained):
    gradients = trained.gradients(trained.run(trained.x[:0], 0))
    assert not any(gradient.any() for gradient in gradients)


def test_a_step_reaches_the_next_call(trained):
    def loss():
        return trained().square().mean()

    optimizer, before = torch.optim.SGD(factors_of(trained.adapters), lr=1e-3), loss()
    before.backward()
    optimizer.step()
    assert loss() < before


def test_an_attached_adapter_is_trained_in_its_own_dtype(device):
    trained = Trained("experts", device)
    dtype, followed = trained.bench.dtype, trained.bench.adapter(trained.bench.expert_weights(EXPERTS), rank=8)
    adapter = {
        target: moiety.Lora(*(torch.nn.Parameter(it.detach().to(dtype)) for it in (lora.a, lora.b)), lora.scale)
        for target, lora in followed.items()
    }
    trained.block.attach_adapter(7, adapter, is_trainable=True)
    expected = gradients_of([trained.run(trained.x, trained.block.follow_adapter(followed))], factors_of([followed]))
    actual = gradients_of([trained.run(trained.x, 7)], factors_of([adapter]))
    torch.testing.assert_close(actual, [gradient.to(dtype) for gradient in expected])


def test_an_attached_adapter_is_otherwise_a_constant():
    """A trainer's parameters may be attached for sampling, in calls that could have no gradients."""
    trained = Trained("layer", "cpu")
    layer, x, adapter = trained.block, trained.x.detach(), trained.adapters[0]
    expected = gradients_of([layer(trained.x, 0)], [trained.x])
    for id in layer.adapters:
        layer.unload_adapter(id)
    layer.attach_adapter(7, adapter)
    assert not layer(x, 7).requires_grad
    assert_same(layer(x, 7, out=torch.empty_like(x)), layer(x, 7))
    assert not layer.route(x, 7).weights.requires_grad
    assert_same(gradients_of([layer(trained.x, 7)], [trained.x]), expected)
    output = layer(trained.x, 7)
    with torch.no_grad():
        trained.leaves[1].mul_(2)
    with pytest.raises(moiety.InvalidArgumentError, match="written to in place"):
        output.sum().backward()


CHANGES = {
    "write": lambda it: it.leaves[1].mul_(2),
    "replace": lambda it: it.block.replace_adapter(0, it.adapters[1]),
    "unload": lambda it: it.block.unload_adapter(0),
    "move": lambda it: setattr(it.leaves[1], "data", it.leaves[1] * 2),
    "weights": lambda it: it.weight.mul_(2),
    "uncounted_weights": lambda it: (it.weight.data.mul_(2), it.block.weights_changed()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_the_passes_raises(trained, change):
    with torch.autograd.graph.save_on_cpu():  # under which autograd itself notices nothing
        output = trained()
    with torch.no_grad():
        CHANGES[change](trained)
    with pytest.raises(moiety.InvalidArgumentError):
        output.sum().backward()


def test_what_does_not_concern_the_backward(trained):
    expected, ids = trained.gradients(), np.array(trained.ids.tolist())
    output = trained.run(trained.x, ids)
    ids[:] = 0
    trained.block.load_adapter(trained.adapters[0])
    assert_same(trained.gradients(output), expected)


def test_ids_from_inference_mode(trained):
    with torch.inference_mode():
        ids = trained.ids.clone()
    assert_same(trained.gradients(trained.run(trained.x, ids)), trained.gradients())


@pytest.mark.parametrize("tool", ["checkpoint", "reentrant", "offload", "autocast"])
def test_torchs_tools_change_no_bit(trained, tool):
    trained().square().sum().backward()
    expected = [leaf.grad for leaf in trained.leaves]
    for leaf in trained.leaves:
        leaf.grad = None
    if tool in ("checkpoint", "reentrant"):
        output = checkpoint(trained.run, trained.x, trained.ids, use_reentrant=tool == "reentrant")
    else:
        copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
        with copying if tool == "offload" else torch.autocast(trained.bench.device, torch.bfloat16):
            output = trained()
    output.square().sum().backward()
    assert_same([leaf.grad for leaf in trained.leaves], expected)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled(trained, checkpointed):
    def function(x, ids):
        return checkpoint(trained.run, x * 2, ids, use_reentrant=False) if checkpointed else trained.run(x * 2, ids)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (TOKENS, 5):
        actual, expected = (run(trained.x[:tokens], trained.ids[:tokens]) for run in (compiled, function))
        assert_same(actual, expected)
        assert_same(trained.gradients(actual), trained.gradients(expected))
    del actual
    gc.collect()
    assert not _compiled_autograd._nodes


@pytest.mark.skipif(not HAS_GPU, reason="it would need a C++ compiler, and much time")
def test_compiled_by_inductor_on_a_gpu():
    trained = Trained("layer", "cuda")

    def function(x):
        record = trained.block.empty_routing(x)
        output, logits = trained.block.with_logits(x * 2, trained.ids, record=record)
        return output * 2, logits * 2, record.ids

    torch.compiler.reset()
    actual, expected = torch.compile(function, fullgraph=True)(trained.x), function(trained.x)
    assert_same(actual, expected)
    assert_same(gradients_of(actual[:2], trained.leaves), gradients_of(expected[:2], trained.leaves))


def test_refusals():
    experts, layer = Trained("experts", "cpu"), Trained("layer", "cpu")
    x, routed = experts.x, experts.bench.expert_weights(EXPERTS)
    hooked = moiety.Experts(moiety.ExpertsConfig(2), routed, after_down=lambda call: None)
    for call, message in [
        (lambda: experts.block(x, experts.routing, out=torch.empty_like(x)), "out: a gradient is required"),
        (lambda: layer.block(x.detach(), 0, out=torch.empty_like(x)), "out: a gradient is required"),
        (lambda: layer.block(x.detach(), out=x), "a tensor that a call overwrites"),
        (lambda: experts.block(x.detach().numpy(), experts.routing), "expert_weights: .* a NumPy array"),
        (lambda: experts.block(x[:8].view(8, 1, -1), slab_counts=[1] * 8), "masked slabs"),
        (lambda: layer.block.route(x), "x: a gradient is required"),
        (lambda: layer.block.dispatch(x), "a call in steps"),
        (lambda: hooked(x, experts.routing), "hook"),
        (lambda: torch.autograd.grad(layer().sum(), layer.x, create_graph=True), "create_graph"),
    ]:
        with pytest.raises(moiety.UnsupportedError, match=message):
            call()
