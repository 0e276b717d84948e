"""The gradients of `Experts`, `Layer` and `Linear`, against torch's own autograd in double precision."""

import pytest
import torch
from oracle import EXPERTS, HIDDEN, LATENT, TOKENS, WIDTH, Bench, Oracle, factors_of

import moiety
from moiety import Activation, ExpertsConfig, RouterConfig

ACTIVATIONS = {
    **{kind: Activation(kind) for kind in ("silu", "gelu", "gelu_tanh", "relu2")},
    "gpt_oss": Activation(alpha=1.702, limit=0.7, up_offset=1),
    "limited_relu2": Activation("relu2", limit=0.9),
}
ROUTERS = {
    **{name: RouterConfig(name) for name in ("softmax", "top_k_softmax", "sigmoid", "plain", "sqrt_softplus")},
    **{
        f"{name}_renormalized": RouterConfig(name, renormalize=True) for name in ("softmax", "sigmoid", "sqrt_softplus")
    },
    "sparse_mixer": RouterConfig("sparse_mixer", jitter=0.3),
    "groups": RouterConfig("sigmoid", renormalize=True, groups=4, top_groups=2, group_score="top_two_sum"),
    "soft_cap": RouterConfig(soft_cap=1.5),
}


@pytest.fixture
def bench(backend):
    return Bench(backend)


def following(block, adapters):
    assert [block.follow_adapter(adapter) for adapter in adapters] == list(range(len(adapters)))
    return block


def check_experts(bench, config, routed, adapters, leaves=None):
    experts = following(moiety.Experts(config, routed, backend=bench.backend), adapters)
    x, routing, ids = bench.leaf(TOKENS, HIDDEN, scale=1), bench.routing(config.top_k), bench.ids(adapters)
    routing.ids[3, 0] = -1
    expected = Oracle(adapters, ids).experts(config, routed, x, *routing)
    bench.assert_gradients(
        [experts(x, routing, ids)], [expected], [x, routing.weights, *(leaves or factors_of(adapters))]
    )


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "ungated"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(bench, activation, gated):
    routed = bench.expert_weights(EXPERTS, gated=gated, biased=True)
    adapters = [bench.adapter(routed, rank=rank) for rank in (3, 17)]
    check_experts(bench, ExpertsConfig(2, ACTIVATIONS[activation]), routed, adapters)


@pytest.mark.parametrize(
    "option", [{"weight_on_input": True}, {"routed_scaling_factor": 2.5}, {"no_combine": True}], ids=str
)
def test_options(bench, option):
    routed = bench.expert_weights(EXPERTS, biased=True)
    check_experts(bench, ExpertsConfig(3, **option), routed, [bench.adapter(routed)])


def fused_layouts(bench):
    """Parameters, and an adapter of views of them, in each way that factors may share or divide one."""
    a, b = bench.leaf(EXPERTS * 4, HIDDEN), bench.leaf(2 * WIDTH, 4 * EXPERTS, scale=0.5)
    as_peft_a, as_peft_b = a.unflatten(0, (EXPERTS, 4)), b.unflatten(1, (4, EXPERTS)).permute(2, 0, 1)
    shared_a, own_b = bench.leaf(4, HIDDEN), bench.leaf(EXPERTS, WIDTH, 4)
    down_a, shared_b = bench.leaf(EXPERTS, 4, WIDTH), bench.leaf(HIDDEN, 4)
    bank = bench.leaf(3, EXPERTS, 4, HIDDEN)

    def both(a, gate, up):
        return {"gate": moiety.Lora(a, gate, 0.5), "up": moiety.Lora(a, up, 0.5)}

    return {
        "halves": ([a, b], both(as_peft_a, *as_peft_b.chunk(2, 1))),
        "interleaved": ([a, b], both(as_peft_a, as_peft_b[:, 0::2], as_peft_b[:, 1::2])),
        "other_scales": (
            [a, b],
            {
                "gate": moiety.Lora(as_peft_a, as_peft_b[:, :WIDTH], 1),
                "up": moiety.Lora(as_peft_a, as_peft_b[:, WIDTH:], 2),
            },
        ),
        "shared_outer": (
            [shared_a, own_b, down_a, shared_b],
            {"up": moiety.Lora(shared_a, own_b), "down": moiety.Lora(down_a, shared_b[None])},
        ),
        "expanded": ([shared_a, own_b], {"up": moiety.Lora(shared_a.expand(EXPERTS, -1, -1), own_b)}),
        "tied": ([a, own_b], both(as_peft_a, own_b, own_b)),
        "part_of_a_bank": ([bank, own_b], {"gate": moiety.Lora(bank[1], own_b)}),
    }


@pytest.mark.parametrize("layout", fused_layouts(Bench("cpu")))
def test_a_views_gradient_reaches_its_parameter(bench, layout):
    leaves, adapter = fused_layouts(bench)[layout]
    check_experts(bench, ExpertsConfig(2), bench.expert_weights(EXPERTS), [adapter], leaves)


def test_a_shared_expert_a_map_and_limits(bench):
    config, routed, shared = ExpertsConfig(2), bench.expert_weights(EXPERTS), bench.expert_weights(1, biased=True)
    adapters = [bench.adapter(routed, shared, rank) for rank in (8, 5, 2)]
    experts = following(moiety.Experts(config, routed, shared, backend=bench.backend), adapters)
    x, routing, scales = bench.leaf(TOKENS, HIDDEN, scale=1), bench.routing(2), bench.leaf(TOKENS, scale=1)
    expert_map = torch.tensor([7, -1, 5, 4, -1, 2, 1, 0], device=bench.device)
    requests = moiety.Requests([0, 4, 4, 9, TOKENS], [1, 0, 2, 0])
    limits = {"adapter_enabled": [1, 1, 0], "adapter_ranks": [3, 5, 2]}
    actual = experts(x, routing, requests, expert_map=expert_map, shared_weights=scales, **limits)

    oracle = Oracle(adapters, torch.tensor([1] * 4 + [-1] * 5 + [0] * 5, device=bench.device), limits["adapter_ranks"])
    expected = oracle.experts(config, routed, x, expert_map[routing.ids], routing.weights)
    expected = expected + scales[:, None] * oracle.shared(config, shared, x)
    bench.assert_gradients([actual], [expected], [x, routing.weights, scales, *factors_of(adapters)])


def whole_layer(bench, router, latent=False, **options):
    """A layer with every part that its router allows, and two adapters on all of them."""
    routed, shared = bench.expert_weights(EXPERTS, LATENT if latent else HIDDEN), bench.expert_weights(1)
    dense = {"router": bench.random(EXPERTS, HIDDEN), "shared_expert_gate": bench.random(1, HIDDEN)}
    extras = {"bias": bench.random(EXPERTS), "shared_gate": dense["shared_expert_gate"]}
    if router.scoring != "sparse_mixer":
        extras |= {"selection_bias": bench.random(EXPERTS), "expert_scale": 1 + bench.random(EXPERTS)}
    latents = (
        {"latent_in": bench.random(1, LATENT, HIDDEN), "latent_out": bench.random(1, HIDDEN, LATENT)} if latent else {}
    )
    biases = {f"{name}_bias": bench.random(1, matrix.shape[1]) for name, matrix in latents.items()}
    config = moiety.LayerConfig(router, ExpertsConfig(2, routed_scaling_factor=1.5))
    weights = moiety.LayerWeights(moiety.RouterWeights(dense["router"], **extras), routed, shared, **latents, **biases)
    adapters = [
        bench.adapter(routed, shared, rank)
        | {name: bench.lora(1, *matrix.shape[-2:], rank) for name, matrix in (dense | latents).items()}
        for rank in (2, 9)
    ]
    return following(moiety.Layer(config, weights, backend=bench.backend, **options), adapters), weights, adapters


def check_layer(bench, layer, weights, adapters, given=None):
    x, ids = bench.leaf(TOKENS, HIDDEN, scale=1), bench.ids(adapters)
    record, oracle, router = layer.empty_routing(x), Oracle(adapters, ids), layer.config.router
    actual = layer.with_logits(x, ids, record=record, router_logits=given)
    logits = oracle.logits(router, weights.router, x, given)
    chosen = oracle.routing_weights(router, weights.router, logits, record.ids.long())
    expected = oracle.layer(layer.config, weights, x, record.ids.long(), chosen)
    bench.assert_gradients(actual, [expected, logits], [x, *factors_of(adapters), *([] if given is None else [given])])


@pytest.mark.parametrize("router", ROUTERS)
def test_routers(bench, router):
    check_layer(bench, *whole_layer(bench, ROUTERS[router]))


def test_latent_experts(bench):
    check_layer(bench, *whole_layer(bench, ROUTERS["groups"], latent=True))


def test_given_logits(bench):
    check_layer(bench, *whole_layer(bench, ROUTERS["soft_cap"]), given=bench.leaf(TOKENS, EXPERTS, scale=1))


def test_a_replay(bench):
    layer, weights, adapters = whole_layer(bench, ROUTERS["softmax"])
    x, ids, routing = bench.leaf(TOKENS, HIDDEN, scale=1), bench.ids(adapters), bench.routing(2)
    expected = Oracle(adapters, ids).layer(layer.config, weights, x, *routing)
    bench.assert_gradients([layer(x, ids, replay=routing)], [expected], [x, routing.weights, *factors_of(adapters)])


def test_a_loss_of_the_logits_alone(bench):
    layer, weights, adapters = whole_layer(bench, ROUTERS["softmax"])
    x, ids = bench.leaf(2, TOKENS // 2, HIDDEN, scale=1), bench.ids(adapters)
    actual = layer.with_logits(x, ids.view(2, -1))[1].flatten(0, 1)
    expected = Oracle(adapters, ids).logits(layer.config.router, weights.router, x.flatten(0, 1))
    bench.assert_gradients([actual], [expected], [x, *factors_of(adapters)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_without_gradients(bench, mode):
    layer, _, adapters = whole_layer(bench, ROUTERS["softmax"])
    x, ids = bench.leaf(TOKENS, HIDDEN, scale=1), bench.ids(adapters)
    expected = layer.with_logits(x, ids)
    with mode():
        assert all(map(torch.equal, layer.with_logits(x, ids), expected))
    assert all(map(torch.equal, layer.with_logits(x.detach(), -1), layer.with_logits(x, -1)))


@pytest.fixture
def dense(bench):
    """Weights, and adapters of which the first has one A for all of its outputs."""
    weights = {"gate": bench.random(40, HIDDEN), "up": bench.random(8, HIDDEN), "v": bench.random(16, HIDDEN)}
    a = bench.leaf(4, HIDDEN)
    first = {name: moiety.Lora(a, bench.leaf(len(matrix), 4), 2) for name, matrix in weights.items()}
    return weights, [first, {"v": bench.lora(1, 16, HIDDEN, 19)}]


@pytest.mark.parametrize("used", [slice(3), slice(1, 2)], ids=["all", "one"])
def test_linear(bench, dense, used):
    weights, adapters = dense
    biases = {"up": bench.random(8)}
    linear = following(moiety.Linear(weights, biases, backend=bench.backend), adapters)
    x, ids = bench.leaf(TOKENS, HIDDEN, scale=1), bench.ids(adapters)
    expected = [Oracle(adapters, ids).dense(name, matrix, biases.get(name), x) for name, matrix in weights.items()]
    bench.assert_gradients(linear(x, ids)[used], expected[used], [x, *factors_of(adapters)])


def test_an_update_to_columns_of_one_product(bench, dense):
    weights, adapters = dense
    sizes = {name: len(matrix) for name, matrix in weights.items()}
    updates = moiety.Linear.from_shape(HIDDEN, sizes, dtype=bench.dtype, device=bench.device, backend=bench.backend)
    x, ids = bench.leaf(TOKENS, HIDDEN, scale=1), bench.ids(adapters)
    product = x @ torch.cat(list(weights.values())).float().T
    following(updates, adapters).add_update(x, [product[:, :40], product[:, 40:48], product[:, 48:]], ids)
    expected = torch.cat([Oracle(adapters, ids).dense(name, matrix, None, x) for name, matrix in weights.items()], 1)
    bench.assert_gradients([product], [expected], [x, *factors_of(adapters)])
