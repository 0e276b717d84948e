"""What each dispatcher adds to a decode step before any byte crosses a link: a NCCL group of one rank, from a graph.

The layer is one rank's share of DeepSeek-V3 at 32 ranks. Every token names all its 8 experts, so they get as many pairs
as they would from 32 ranks with as many tokens each.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from saving import save_report
from timing import WrongResult, capture, interleaved_medians

import moiety

EXPERTS, HIDDEN, WIDTH, RANK, ADAPTERS, ROUNDS = 8, 7168, 2048, 16, 8, 30
WAYS: dict[str, dict[str, Any]] = {
    "standard": {"capacity": 0},
    "all_gather": {"dispatcher": "all_gather"},
    "all_to_all": {"dispatcher": "all_to_all"},
    "low_latency": {"dispatcher": "low_latency"},
    "low_latency, fp8": {"dispatcher": "low_latency", "payload": "fp8"},
    "auto": {"dispatcher": "auto"},
}


@dataclass(eq=False)
class Step:
    layer: moiety.Layer
    time_us: Callable[[], float]
    output: torch.Tensor


def random(*shape: int) -> torch.Tensor:
    values: torch.Tensor = torch.randn(shape, device="cuda") / shape[-1] ** 0.5
    return values.bfloat16()


def host_us(call: Callable[[], object]) -> float:
    """The time for which a call outside a graph keeps the host."""
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def measure(tokens: int) -> Iterator[dict[str, object]]:
    routed = moiety.ExpertWeights.fused(random(EXPERTS, 2 * WIDTH, HIDDEN), random(EXPERTS, HIDDEN, WIDTH))
    weights = moiety.LayerWeights(moiety.RouterWeights(random(EXPERTS, HIDDEN)), routed)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    adapter = {
        name: moiety.Lora(random(EXPERTS, RANK, inputs), random(EXPERTS, outputs, RANK))
        for name, (outputs, inputs) in shapes.items()
    }
    x, ids = random(tokens, HIDDEN) * HIDDEN**0.5, torch.randint(ADAPTERS, (tokens,), device="cuda")

    def step(**options: Any) -> Step:
        layer = moiety.Layer(
            moiety.LayerConfig(moiety.RouterConfig(), moiety.ExpertsConfig(EXPERTS)), weights, **options
        )
        for _ in range(ADAPTERS):
            layer.load_adapter(adapter)
        layer(x, ids)
        replay, (output,) = capture(lambda: [layer(x, ids)])
        return Step(layer, replay, output)

    alone = step()
    steps = [step(expert_group=dist.group.WORLD, **{"capacity": tokens, **options}) for options in WAYS.values()]
    baseline, *times = interleaved_medians([alone, *steps], ROUNDS)
    print(f"{tokens} tokens: {baseline:.0f} µs without a group")
    for name, each, time_us in zip(WAYS, steps, times, strict=True):
        if not torch.dist(each.output, alone.output) < (0.1 if "fp8" in name else 0.01) * alone.output.norm():
            raise WrongResult(f"{name} differs from the layer without a group")
        eager = host_us(functools.partial(each.layer, x, ids))
        print(f"  {name:<18}{time_us - baseline:+6.0f} µs; without a graph, {eager:.0f} µs on the host")
        yield {"tokens": tokens, "dispatcher": name, "time_us": time_us, "baseline_us": baseline, "host_us": eager}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    options = parser.parse_args()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        rows = [row for tokens in (16, 128) for row in measure(tokens)]
    dist.destroy_process_group()
    save_report(options.json, rows)


if __name__ == "__main__":
    main()
