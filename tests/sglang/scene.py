"""A batch for one of SGLang's layers, and its right output in plain torch."""

from unittest import mock

import torch
import torch.nn.functional as F
from conftest import DEVICE
from sglang_model import OneLayer
from workload import Shape

from moiety._sglang import hooks

SHAPE = Shape("tiny", experts=4, top_k=2, hidden=256, width=128)
# Ranks and scales. Requests are so many tokens with such an adapter.
ADAPTERS = {"a": (3, 2.0), "b": (16, 0.5)}
REQUESTS, LENGTHS = ["b", None, "a", "b"], [2, 2, 3, 1]


def silu(gate, up):
    return F.silu(gate) * up


def token_error(actual, expected):
    assert actual.shape == expected.shape
    return float(((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max())


def falls_back(runner, *arguments):
    """Calls `runner.run`, and gives whether SGLang's own code got the call."""
    original = mock.Mock()
    result = hooks._run(original, runner, *arguments)
    return result is original.return_value


class Scene:
    def __init__(self, format="plain", dtype=torch.float16, shape=SHAPE, tokens=8, kind=OneLayer, **options):
        self.model = kind(shape, format, dtype, DEVICE, **{"inplace": False, **options})
        self.config = self.model.layer.moe_runner_config
        self.fp8_activations = format.startswith("fp8") and DEVICE == "cuda"
        self.tolerance = 0.08 if self.fp8_activations else 0.02
        self.x = torch.empty(tokens, shape.hidden, dtype=dtype, device=DEVICE)
        self.ids = torch.empty(tokens, shape.top_k, dtype=torch.int32, device=DEVICE)
        self.weights = torch.empty(tokens, shape.top_k, device=DEVICE)
        self.factors, self.names = {}, [None] * tokens
        self.draw_batch()

    def draw_batch(self):
        self.x.normal_()
        self.ids.copy_(torch.rand(len(self.x), self.model.shape.experts).topk(self.ids.shape[1]).indices)
        self.weights.uniform_(0.3, 1)

    def draw_factors(self, rank, shared_outer=False):
        def pair(inputs, outputs, experts_of_a, experts_of_b):
            a, b = torch.randn(experts_of_a, rank, inputs) / inputs**0.5, torch.randn(experts_of_b, outputs, rank)
            return a.to(self.x.dtype), (b * 0.7 / rank**0.5).to(self.x.dtype)

        shape = self.model.shape
        outer = 1 if shared_outer else shape.experts
        firsts = ("gate", "up") if self.config.is_gated else ("gate",)  # SGLang's name for the only one
        factors = {target: pair(shape.hidden, shape.width, outer, shape.experts) for target in firsts}
        return factors | {"down": pair(shape.width, shape.hidden, shape.experts, outer)}

    def add_adapter(self, name, rank, scale=1.0, shared_outer=False):
        factors = self.draw_factors(rank, shared_outer)
        result = self.model.load_adapter(name, factors, scale)
        assert result.success, result.error_message
        self.factors[name] = {target: (b.float() @ a.float()).to(DEVICE) * scale for target, (a, b) in factors.items()}

    def with_adapters(self, shared_outer=False, slots=3, rank=16, backend="triton"):
        self.model.enable_lora(slots, rank, backend, experts_shared_outer_loras=shared_outer)
        for name, (own_rank, scale) in ADAPTERS.items():
            self.add_adapter(name, min(own_rank, rank), scale, shared_outer)
        self.schedule(REQUESTS, LENGTHS)
        return self

    def schedule(self, names, lengths=None):
        self.model.schedule(names, lengths)
        self.names = [
            name for name, length in zip(names, lengths or [1] * len(names), strict=True) for _ in range(length)
        ]

    def run(self):
        return self.model(self.x, self.ids, self.weights)

    def expert(self, x, expert, name=None, activation=silu, interleaved=False):
        (first_bias, down_bias), deltas = self.model.biases, self.factors.get(name)
        first = self.model.gate_up[expert].float() @ x + (0 if first_bias is None else first_bias[expert])
        parts = (first[0::2], first[1::2]) if interleaved else first.chunk(2 if self.config.is_gated else 1)
        if deltas:
            parts = [part + deltas[target][expert] @ x for part, target in zip(parts, ("gate", "up"), strict=False)]
        hidden = activation(*parts)
        down = self.model.down[expert].float() + (deltas["down"][expert] if deltas else 0)
        return down @ hidden + (0 if down_bias is None else down_bias[expert])

    def terms(self, with_adapters=True, on_input=False, **maths):
        """[T, k, H], without the routing weights unless they are on the input."""
        terms = torch.zeros(*self.ids.shape, self.x.shape[1], device=DEVICE)
        for token, experts in enumerate(self.ids.tolist()):
            name = self.names[token] if with_adapters and token < len(self.names) else None
            for place, expert in enumerate(experts):
                x = self.x[token].float() * (self.weights[token, place] if on_input else 1)
                if expert >= 0:
                    terms[token, place] = self.expert(x, expert, name, **maths)
        return terms

    def expected(self, on_input=False, **maths):
        terms = self.terms(on_input=on_input, **maths) * (1 if on_input else self.weights[..., None])
        return terms.sum(1) * (self.config.routed_scaling_factor or 1)

    def check(self, output, **maths):
        """An error counts against the token's output or its adapter's effect, whichever is less."""
        expected = self.expected(**maths)
        effect = (expected - self.expected(with_adapters=False, **maths)).norm(dim=-1)
        size = expected.norm(dim=-1)
        if self.fp8_activations:  # their rounding grows with the output, and would swamp a smaller effect
            assert ((effect == 0) | (effect > 3 * self.tolerance * size)).all()
        else:
            size = torch.where(effect > 0, torch.minimum(size, effect), size)
        assert (output.dtype, output.shape) == (self.x.dtype, expected.shape)
        assert float(((output - expected).norm(dim=-1) / size).max()) < self.tolerance
