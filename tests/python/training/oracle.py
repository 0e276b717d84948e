"""Random layers with trainable adapters, and the same layers in torch's own operators, in double precision."""

import math

import torch
from torch.nn import functional
from transformers.models.phimoe.modeling_phimoe import sparsemixer

import moiety

TOKENS, EXPERTS, HIDDEN, WIDTH, LATENT = 14, 8, 32, 24, 16
FUNCTIONS = {
    "silu": lambda values, alpha: values * torch.sigmoid(alpha * values),
    "gelu": lambda values, _: functional.gelu(values),
    "gelu_tanh": lambda values, _: functional.gelu(values, approximate="tanh"),
    "relu2": lambda values, _: functional.relu(values).square(),
}


def gradients_of(outputs, tensors):
    """Of a fixed random sum of the outputs."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((it * torch.randn(it.shape, generator=generator).half().to(it)).sum() for it in outputs)
    return torch.autograd.grad(loss, tensors, materialize_grads=True)


def error_of(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def factors_of(adapters):
    return [factor for adapter in adapters for lora in adapter.values() for factor in (lora.a, lora.b)]


class Bench:
    """Makes tensors for one back end, with values that f16 holds exactly."""

    def __init__(self, backend):
        self.backend, self.device = backend, "cuda" if backend == "cuda" else "cpu"
        self.dtype, self.tolerance = (torch.float16, 1e-2) if backend == "cuda" else (torch.float32, 3e-5)
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape, scale=None, dtype=None):
        values = torch.randn(shape, generator=self._generator) * (scale or shape[-1] ** -0.5)
        return values.half().to(self.device, dtype or self.dtype)

    def leaf(self, *shape, scale=None):
        return self.random(*shape, scale=scale, dtype=torch.float32).requires_grad_()

    def lora(self, experts, outputs, inputs, rank):
        return moiety.Lora(self.leaf(experts, rank, inputs), self.leaf(experts, outputs, rank), 0.75)

    def expert_weights(self, experts, size=HIDDEN, gated=True, biased=False):
        shapes = {"up": (WIDTH, size), "down": (size, WIDTH)} | ({"gate": (WIDTH, size)} if gated else {})
        parts = {name: self.random(experts, *shape) for name, shape in shapes.items()}
        parts |= {f"{name}_bias": self.random(experts, shape[0]) for name, shape in shapes.items() if biased}
        return moiety.ExpertWeights(**parts)

    def adapter(self, routed, shared=None, rank=4):
        return {
            prefix + name: self.lora(*matrices.shape, rank)
            for prefix, weights in (("", routed), ("shared_", shared))
            for name in ("gate", "up", "down")
            if (matrices := getattr(weights, name, None)) is not None
        }

    def routing(self, top_k):
        ids = torch.rand(TOKENS, EXPERTS, generator=self._generator).topk(top_k).indices
        return moiety.Routing(ids.to(self.device), self.leaf(TOKENS, top_k, scale=1))

    def ids(self, adapters):
        """Each of them and none, in turn."""
        return (torch.arange(TOKENS) % (len(adapters) + 1) - 1).to(self.device)

    def assert_gradients(self, actual, expected, tensors):
        for result, truth in zip(actual, expected, strict=True):
            assert error_of(result, truth) < self.tolerance
        pairs = zip(tensors, gradients_of(actual, tensors), gradients_of(expected, tensors), strict=True)
        for position, (tensor, result, truth) in enumerate(pairs):
            assert result.dtype == tensor.dtype
            assert error_of(result, truth) < self.tolerance, position


class Oracle:
    """`adapters` is a list, and `ids` has each token's position in it, or -1."""

    def __init__(self, adapters, ids, ranks=None):
        self._adapters, self._ids, self._ranks = adapters, ids, ranks or [None] * len(adapters)

    def project(self, target, matrices, bias, x, experts=None):
        """`matrices` are [E, out, in], `x` is [T, k, in], and `experts` [T, k]."""
        experts = self._ids.new_zeros(x.shape[:2]) if experts is None else experts
        chosen = matrices.double()[experts]
        for position, adapter in enumerate(self._adapters):
            if (lora := adapter.get(target)) is not None:
                rank = self._ranks[position]
                update = (lora.scale * lora.b.double()[..., :rank] @ lora.a.double()[..., :rank, :]).expand_as(matrices)
                chosen = chosen + update[experts] * (self._ids == position)[:, None, None, None]
        return torch.einsum("tkoi,tki->tko", chosen, x) + (0 if bias is None else bias.double()[experts])

    def dense(self, target, matrix, bias, x):
        bias = None if bias is None else bias.view(1, -1)
        return self.project(target, matrix.view(1, *matrix.shape[-2:]), bias, x.double()[:, None])[:, 0]

    def expert(self, prefix, weights, activation, x, experts=None):
        def project(name, x):
            return self.project(prefix + name, getattr(weights, name), getattr(weights, f"{name}_bias"), x, experts)

        def function(values):
            return FUNCTIONS[activation.kind](values.clamp(max=activation.limit), activation.alpha)

        if weights.gate is None:
            return project("down", function(project("up", x)))
        up = project("up", x).clamp(-activation.limit, activation.limit) + activation.up_offset
        return project("down", function(project("gate", x)) * up)

    def experts(self, config, weights, x, ids, routing_weights):
        factors = (routing_weights.double() * (ids >= 0))[..., None]
        rows = x.double()[:, None].expand(-1, config.top_k, -1)
        terms = self.expert("", weights, config.activation, rows * factors if config.weight_on_input else rows, ids)
        terms = terms * ((ids >= 0)[..., None] if config.weight_on_input else factors) * config.routed_scaling_factor
        return terms if config.no_combine else terms.sum(1)

    def shared(self, config, weights, x):
        return self.expert("shared_", weights, config.activation, x.double()[:, None])[:, 0]

    def logits(self, config, weights, x, given=None):
        logits = self.dense("router", weights.weight, None, x) if given is None else given.double()
        logits = config.soft_cap * torch.tanh(logits / config.soft_cap) if config.soft_cap else logits
        return logits if weights.bias is None else logits + weights.bias

    @staticmethod
    def routing_weights(config, weights, logits, ids):
        """Of the experts `ids`, whose choice has no gradient."""
        chosen = logits.gather(1, ids)
        scores = {
            "softmax": lambda: logits.softmax(1).gather(1, ids),
            "top_k_softmax": lambda: chosen.softmax(1),
            "sigmoid": chosen.sigmoid,
            "plain": lambda: chosen,
            "sqrt_softplus": lambda: functional.softplus(chosen, threshold=math.inf).sqrt(),
            "sparse_mixer": lambda: sparsemixer(logits, config.jitter, training=False)[0],
        }[config.scoring]()
        scores = scores / scores.sum(1, keepdim=True) if config.renormalize else scores
        return scores if weights.expert_scale is None else scores * weights.expert_scale[ids]

    def layer(self, config, weights, x, ids, routing_weights):
        inner = (
            x if weights.latent_in is None else self.dense("latent_in", weights.latent_in, weights.latent_in_bias, x)
        )
        output = self.experts(config.experts, weights.routed, inner, ids, routing_weights)
        if weights.latent_out is not None:
            output = self.dense("latent_out", weights.latent_out, weights.latent_out_bias, output)
        if weights.shared is None:
            return output
        gate = weights.router.shared_gate
        factor = 1 if gate is None else self.dense("shared_expert_gate", gate, None, x).sigmoid()
        return output + factor * self.shared(config.experts, weights.shared, x)
