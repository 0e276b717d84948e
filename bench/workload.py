"""The standard suite's weights, adapters and batches, with their floor and their right answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

ADAPTERS = 8
RANK = 16
DTYPE = torch.bfloat16
TOKEN_COUNTS = (1, 16, 64, 256, 4096)


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen3", 128, 8, 2048, 768),
        Shape("mixtral", 8, 2, 4096, 14336),
        Shape("dsv3", 256, 8, 7168, 256),
        Shape("gpt-oss", 32, 4, 2880, 2880),
    )
}


@dataclass(frozen=True)
class Rates:
    read_gb_per_s: float
    matrix_tflop_per_s: float


@dataclass(frozen=True, eq=False)
class Factors:
    """Adapters with a scale of 1. Gate's rows come before up's."""

    gate_up_a: Tensor  # [slots, E, 2r, H]
    gate_up_b: Tensor  # [slots, E, 2I, r]
    down_a: Tensor  # [slots, E, r, I]
    down_b: Tensor  # [slots, E, H, r]


def windows(size: tuple[int, ...], draw: Callable[[int], Tensor]) -> Tensor:
    """Matrices that each start at their own place in one run of values, since a CPU draws random numbers slowly."""
    count, each = math.prod(size[:-2]), math.prod(size[-2:])
    return draw(each + count - 1).unfold(0, each, 1).contiguous().view(size)


class Model:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        def random(*size: int, gain: float = 1.0) -> Tensor:
            def draw(*drawn: int) -> Tensor:
                return torch.empty(drawn, dtype=DTYPE, device=device).normal_(std=gain / size[-1] ** 0.5)

            return windows(size, draw) if device.type == "cpu" else draw(*size)

        experts, hidden, width = shape.experts, shape.hidden, shape.width
        self.shape = shape
        self.device = device
        self.gate_up = random(experts, 2 * width, hidden)
        self.down = random(experts, hidden, width)
        # The adapters' effect is about as large as the experts' output.
        self.factors = Factors(
            random(ADAPTERS, experts, 2 * RANK, hidden),
            random(ADAPTERS, experts, 2 * width, RANK, gain=0.6),
            random(ADAPTERS, experts, RANK, width),
            random(ADAPTERS, experts, hidden, RANK, gain=0.6),
        )

    def expected(self, batch: Batch, token: int, factors: Factors | None) -> Tensor:
        """One token's output, in plain float32. If `factors` hold a single adapter, it serves every token."""
        x = batch.x[token].float()
        output = torch.zeros_like(x)
        slot = int(batch.adapter_ids[token]) % len(factors.down_a) if factors else 0
        for expert, weight in zip(batch.expert_ids[token].tolist(), batch.weights[token].tolist(), strict=True):
            gate, up = (self.gate_up[expert].float() @ x).chunk(2)
            if factors:
                gate_z, up_z = (factors.gate_up_a[slot, expert].float() @ x).chunk(2)
                gate_b, up_b = factors.gate_up_b[slot, expert].float().chunk(2)
                gate, up = gate + gate_b @ gate_z, up + up_b @ up_z
            hidden = torch.nn.functional.silu(gate) * up
            output += weight * (self.down[expert].float() @ hidden)
            if factors:
                shrunk = factors.down_a[slot, expert].float() @ hidden
                output += weight * (factors.down_b[slot, expert].float() @ shrunk)
        return output


class Batch:
    """Tokens of one adapter lie together, as those of one request do: SGLang's hooks take adapters by request."""

    def __init__(self, model: Model, tokens: int) -> None:
        shape, device = model.shape, model.device
        self.x = torch.randn(tokens, shape.hidden, dtype=DTYPE, device=device)
        self.expert_ids = torch.rand(tokens, shape.experts).topk(shape.top_k).indices.int().to(device)
        self.weights = ((torch.rand(tokens, shape.top_k) + 0.5) / shape.top_k).to(device)
        adapter_ids = torch.randint(ADAPTERS, (tokens,)).sort().values
        requests, lengths = torch.unique_consecutive(adapter_ids, return_counts=True)
        self.adapter_ids = adapter_ids.int().to(device)
        self.req_to_lora = requests.int().to(device)
        self.seg_indptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device)
        self.enabled = torch.bincount(adapter_ids, minlength=ADAPTERS).clamp(max=1).int().to(device)
        self.transformers_routing = (self.expert_ids.long(), self.weights.to(DTYPE))  # as its router gives them


class Case:
    """Batches of one size that run in turn, each with its own routing, so that none finds its weights in a cache."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.model = model
        self.tokens = tokens
        self.batches = [Batch(model, tokens) for _ in range(2 if tokens >= 1024 else max(32 // tokens, 4))]
        self._expected: dict[tuple[int, int, Factors | None], Tensor] = {}

    def __str__(self) -> str:
        return f"{self.model.shape.name} T={self.tokens}"

    def expected(self, index: int, token: int, factors: Factors | None) -> Tensor:
        key = (index, token, factors)
        if key not in self._expected:
            self._expected[key] = self.model.expected(self.batches[index], token, factors)
        return self._expected[key]

    def floor_us(self, rates: Rates, with_adapters: bool) -> float:
        shape = self.model.shape
        expert_values = 3 * shape.hidden * shape.width
        factor_values = 3 * RANK * (shape.hidden + shape.width) if with_adapters else 0
        operations = 2 * self.tokens * shape.top_k * (expert_values + factor_values)
        total = 0.0
        for batch in self.batches:
            experts = batch.expert_ids.cpu()
            pairs = experts * ADAPTERS + batch.adapter_ids.cpu()[:, None]
            values = len(torch.unique(experts)) * expert_values + len(torch.unique(pairs)) * factor_values
            total += max(
                values * DTYPE.itemsize / (rates.read_gb_per_s * 1e3), operations / (rates.matrix_tflop_per_s * 1e6)
            )
        return total / len(self.batches)


Forward = Callable[[Batch], Tensor]
Made = TypeVar("Made")  # a Forward, unless it trains


@dataclass(frozen=True)
class Contender(Generic[Made]):
    """One way to run a case. Of those that share a name, the fastest stands for it."""

    name: str
    make: Callable[[], Made] = field(repr=False)
    factors: Factors | None = field(default=None, repr=False)  # the adapters that it applies
    settings: str = ""
    most_batches: int | None = None  # for one so slow that it leaves nothing in a cache
    # Of the error's norm, over that of the output or of the adapter's effect, whichever is less. It leaves room for
    # peers that round to bf16 between all their steps; a wrong adapter or expert is off by far more.
    tolerance: float = 0.03
