"""Finds which of moiety's activations an experts module computes.

No flag tells of a family's own formula, so the module is run on a grid of values and compared with each candidate.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from ..._config import Activation, ActivationKind
from ..._errors import UnsupportedError

_FUNCTIONS: dict[ActivationKind, Callable[[Any, float], Any]] = {
    "silu": lambda values, alpha: values * torch.sigmoid(alpha * values),
    "gelu": lambda values, _: functional.gelu(values),
    "gelu_tanh": lambda values, _: functional.gelu(values, approximate="tanh"),
    "relu2": lambda values, _: functional.relu(values).square(),
}
_QUICK_GELU = 1.702
_MAGNITUDES = (0.1, 0.5, 1, 2, 3, 6, 12, 50, 1e3, 1e5)


def _numbers(module: Any, *names: str) -> list[float]:
    return [float(value) for name in names if isinstance(value := getattr(module, name, None), int | float)]


def _candidates(module: Any) -> Iterator[Activation]:
    alphas = [1.0, _QUICK_GELU, *_numbers(module, "alpha", "swiglu_alpha")]
    limits = [math.inf, *_numbers(module, "limit", "swiglu_limit")]
    for kind, alpha, limit, offset in itertools.product(_FUNCTIONS, alphas, limits, (0.0, 1.0)):
        yield Activation(kind, alpha=alpha, limit=limit, up_offset=offset)


def activation_of(module: Any, *, gated: bool, interleaved: bool) -> Activation:
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid(values, values, indexing="ij")
    try:
        if not gated:
            actual = module.act_fn(gate.clone())
        elif hasattr(module, "_apply_gate"):
            actual = module._apply_gate(torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1))
        else:
            actual = module.act_fn(gate.clone()) * up
    except RuntimeError as error:
        raise UnsupportedError(f"its activation has weights or sizes of its own ({error})") from error

    for candidate in _candidates(module):
        expected = _FUNCTIONS[candidate.kind](gate.clamp(max=candidate.limit), candidate.alpha)
        if gated:
            expected = expected * (up.clamp(-candidate.limit, candidate.limit) + candidate.up_offset)
        if actual.shape == expected.shape and torch.allclose(actual.double(), expected, rtol=1e-5, atol=1e-6):
            return candidate
    raise UnsupportedError("its activation is none of moiety's")
