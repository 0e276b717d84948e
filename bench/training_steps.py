"""A forward and a backward over frozen experts: the right gradients, and checking and timing a contender's."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from timing import WrongResult, burst_us
from torch import Tensor
from workload import ADAPTERS, RANK, Batch, Case, Contender, Factors, Model

RESULTS = ("output", "input", "routing weights", "A of gate and up", "B of gate and up", "A of down", "B of down")
TOLERANCE = 0.02
_LEAD_US = 12000  # the host launches the slowest contender's kernels in less


@dataclass(frozen=True)
class Step:
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]  # the input, the routing weights, and then the factors in the contender's own layout
    # From the factors' gradients to the layout of `trained`. It is not timed.
    arrange: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list

    def begin(self) -> Tensor:
        with torch.enable_grad():  # type: ignore[no-untyped-call]
            return self.forward()

    def finish(self, output: Tensor, given: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(output, self.leaves, given)


def leaf(values: Tensor) -> Tensor:
    return values.detach().clone(memory_format=torch.contiguous_format).requires_grad_()


def trained(factors: Factors | None) -> list[Tensor]:
    """A and B of gate and up, and those of down, each [adapters, E, out, in]. Gate and up share an A, as in PEFT."""
    if factors is None:
        return []
    return [factors.gate_up_a[:, :, :RANK], factors.gate_up_b, factors.down_a, factors.down_b]


@lru_cache(maxsize=1)
def output_gradient(batch: Batch) -> Tensor:
    return torch.randn_like(batch.x)


def _expert(model: Model, expert: int, slots: Tensor, x: Tensor, weights: Tensor, *factors: Tensor) -> Tensor:
    def project(inputs: Tensor, base: Tensor, a_and_b: Sequence[Tensor]) -> Tensor:
        outputs = inputs @ base[expert].float().T
        if not a_and_b:
            return outputs
        a, b = a_and_b
        own = torch.nn.functional.one_hot(slots % len(a), ADAPTERS)[:, : len(a)].repeat_interleave(RANK, 1)
        return outputs + (inputs @ a.flatten(0, 1).T * own) @ b.mT.flatten(0, 1)

    gate, up = project(x, model.gate_up, factors[:2]).chunk(2, dim=1)
    return project(torch.nn.functional.silu(gate) * up, model.down, factors[2:]) * weights[:, None]


@lru_cache(maxsize=3)
def expected_results(case: Case, factors: Factors | None) -> list[Tensor]:
    """Expert by expert, with torch's autograd in float32. A single adapter serves every token."""
    model, batch, each_factor = case.model, case.batches[0], trained(factors)
    results = [torch.zeros(each.shape, device=model.device) for each in (batch.x, batch.x, batch.weights, *each_factor)]
    ids = batch.expert_ids.flatten()
    counts = torch.bincount(ids, minlength=model.shape.experts).tolist()
    for expert, pairs in enumerate(ids.argsort().split(counts)):  # type: ignore[no-untyped-call]
        tokens = pairs // model.shape.top_k
        given = (batch.x[tokens], batch.weights.flatten()[pairs], *(each[:, expert] for each in each_factor))
        leaves = [leaf(each.float()) for each in given]
        with torch.enable_grad():  # type: ignore[no-untyped-call]
            output = _expert(model, expert, batch.adapter_ids[tokens].long(), *leaves)
        of_x, of_weights, *of_factors = torch.autograd.grad(output, leaves, output_gradient(batch)[tokens].float())
        results[0].index_add_(0, tokens, output)
        results[1].index_add_(0, tokens, of_x)
        results[2].view(-1)[pairs] = of_weights
        for result, gradient in zip(results[3:], of_factors, strict=True):
            result[:, expert] = gradient
    return results


class CheckedStep:
    """A contender's two passes over a case's first batch, known to give the right output and gradients."""

    def __init__(self, case: Case, contender: Contender[Step]) -> None:
        self.contender = contender
        self._step = step = contender.make()
        self._given = output_gradient(case.batches[0])
        self.run()  # tunes, and takes lasting workspaces
        gc.collect()
        before = torch.cuda.memory_allocated()
        output = step.begin()
        self.held_mib = (torch.cuda.memory_allocated() - before) / 2**20
        of_x, of_weights, *of_factors = step.finish(output, self._given)
        results = [output, of_x, of_weights, *step.arrange(of_factors)]
        expected = expected_results(case, contender.factors)
        for name, result, right in zip(RESULTS[: len(expected)], results, expected, strict=True):
            error = float(torch.dist(result.float().reshape(right.shape), right) / right.norm())
            if not error <= TOLERANCE:
                what = name if name == "output" else f"gradient of the {name}"
                raise WrongResult(f"the {what} is off by {error:.3f} of its norm")

    def run(self) -> None:
        self._step.finish(self._step.begin(), self._given)

    def time_us(self) -> float:
        return burst_us(self.run, _LEAD_US)
