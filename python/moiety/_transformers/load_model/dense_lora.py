"""The LoRA of one module outside moiety's layers, and the weight that results from merging it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..._errors import BadFileError, UnsupportedError

_MAGNITUDE = "lora_magnitude_vector"


@dataclass
class DenseLora:
    rank: int
    scale: float
    tensors: dict[str, Any] = field(default_factory=dict)  # by names such as "lora_A.weight"


def merged(weight: Any, lora: DenseLora, where: str, *, is_embedding: bool, use_dora: bool) -> Any:
    """In f32. `where` is for messages."""
    if "lora_B.bias" in lora.tensors:
        raise UnsupportedError(f"{where} has a bias, which is not supported there")
    matrix = (weight.T if is_embedding else weight).float()  # as [out, in]
    tensors = {name.removesuffix(".weight"): tensor.to(matrix) for name, tensor in lora.tensors.items()}
    a, b = (f"lora_embedding_{side}" if is_embedding else f"lora_{side}" for side in "AB")
    out, inputs = matrix.shape
    expected = {a: (lora.rank, inputs), b: (out, lora.rank)} | ({_MAGNITUDE: (out,)} if use_dora else {})
    if (shapes := {name: tuple(tensor.shape) for name, tensor in tensors.items()}) != expected:
        raise BadFileError(f"{where} has the tensors {shapes}, and the model needs {expected}")
    matrix = matrix.addmm(tensors[b], tensors[a], alpha=lora.scale)
    if use_dora:
        matrix *= (tensors[_MAGNITUDE] / matrix.norm(dim=1))[:, None]
    return matrix.T.contiguous() if is_embedding else matrix
