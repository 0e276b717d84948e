"""How an engine's layer holds quantised experts after its loader has filled them, and before it repacks them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._config import ExpertWeights, Quantized, WeightFormat
from .._errors import UnsupportedError
from .fused import halves
from .packings import AS_IT_IS, Packing

_STACKS = ("w13", "w2")  # both engines' names for gate with up, and for down
_CHUNK_BYTES = 64 << 20  # a conversion needs several times the memory of what it converts


class Field(NamedTuple):
    """The parameters `w13_{name}` and `w2_{name}`."""

    name: str
    packing: Packing = AS_IT_IS


def integer_format(bits: int) -> WeightFormat:
    if bits not in (4, 8):
        raise UnsupportedError(f"moiety has no integers of {bits} bits")
    return "int4" if bits == 4 else "int8"


def _packings(*fields: Field | None) -> dict[str, Packing]:
    return {f"{stack}_{field.name}": field.packing for field in fields if field for stack in _STACKS}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A format, in one engine's parameters. They have the meanings of `Quantized`'s fields."""

    format: WeightFormat
    group_size: int
    """-1 for a whole row."""
    codes: Field
    scales: Field
    zeros: Field | None = None
    group_index: Field | None = None
    global_scale: Field | None = None
    """That of `w13` may have a column each for gate and up."""
    bias: str | None = None
    unused: tuple[str, ...] = ()
    """Fields that the loader may fill, but that say nothing. They are emptied too."""

    @property
    def packed(self) -> dict[str, Packing]:
        """The parameters that can be read back from the packed weights."""
        return _packings(self.codes, self.scales, self.zeros)

    @property
    def kept(self) -> dict[str, Packing]:
        """The small ones that cannot."""
        return _packings(self.group_index, self.global_scale)

    @property
    def orders(self) -> list[str]:
        return list(_packings(self.group_index))

    @property
    def emptied(self) -> list[str]:
        return [*self.packed, *_packings(*map(Field, self.unused))]


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """This rank's experts. The parameters may be padded beyond `hidden` and `width`."""

    hidden: int
    width: int
    dtype: Any
    gated: bool = True
    interleaved: bool = False


def _chunks(tensor: Any) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // max(1, tensor[0].nbytes))
    return (slice(first, first + step) for first in range(0, len(tensor), step))


def decode(stored: Any, packing: Packing) -> Any:
    """The result never shares memory with `stored`."""
    outline = packing.decode(stored.to("meta"))
    result = torch.empty(outline.shape, dtype=outline.dtype, device=stored.device)
    for chunk in _chunks(stored):
        result[chunk] = packing.decode(stored[chunk])
    return result


def encode(decoded: Any, packing: Packing, stored: Any) -> None:
    for chunk in _chunks(stored):
        stored[chunk] = packing.encode(decoded[chunk]).contiguous().view(stored.dtype)


def _matrix(scheme: Scheme, fields: Mapping[str, Any], rows: int, inputs: int, dtype: Any) -> Quantized:
    """Without its padding."""
    group_size = scheme.group_size if scheme.group_size > 0 else inputs
    groups, columns = -(-inputs // group_size), inputs // 2 if scheme.format in ("int4", "fp4") else inputs
    codes, scales, zeros = fields["codes"], fields["scales"], fields["zeros"]
    if codes.shape[2] == columns and scales.shape[2] != groups:
        raise UnsupportedError(f"this rank's {inputs} inputs are not whole groups of {group_size}")
    return Quantized(
        scheme.format,
        codes[:, :rows, :columns],
        scales[:, :rows, :groups],
        zeros=None if zeros is None else zeros[:, :rows, :groups],
        group_index=fields["group_index"],
        global_scale=fields["global_scale"],
        group_size=group_size,
        dtype=dtype,
    )


def views_of(decoded: Mapping[str, Any], layer: Any, scheme: Scheme, geometry: Geometry) -> ExpertWeights:
    """`decoded` has the scheme's packed and kept parameters. Biases are read from the layer, in place."""

    def fields_of(stack: str) -> dict[str, Any]:
        fields = {role: vars(scheme)[role] for role in ("codes", "scales", "zeros", "group_index", "global_scale")}
        tensors = {role: field and decoded[f"{stack}_{field.name}"] for role, field in fields.items()}
        return tensors | {"bias": scheme.bias and getattr(layer, f"{stack}_{scheme.bias}").detach()}

    first, down = map(fields_of, _STACKS)
    names = ("gate", "up") if geometry.gated else ("up",)
    parts = {name: dict(first) for name in names}
    for index, part in enumerate(parts.values()):
        if geometry.gated:
            part |= {r: halves(part[r], geometry.interleaved)[index] for r in ("codes", "scales", "zeros", "bias")}
        if (scale := part["global_scale"]) is not None and scale.ndim == 2:
            part["global_scale"] = scale[:, index]
    weights: dict[str, Any] = {}
    for name, fields in (parts | {"down": down}).items():
        rows, inputs = (geometry.hidden, geometry.width) if name == "down" else (geometry.width, geometry.hidden)
        weights[name] = _matrix(scheme, fields, rows, inputs, geometry.dtype)
        weights[f"{name}_bias"] = None if fields["bias"] is None else fields["bias"][:, :rows]
    return ExpertWeights(**weights)
