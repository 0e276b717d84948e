"""What a layer computes, and with which weights.

T is tokens, H the hidden size, I an expert's width, E experts, k experts for each token, r an adapter's rank.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ._arrays import Array, Ids, as_array
from ._errors import InvalidArgumentError

# These are for type checkers. The library has the lists that count, and refuses any other name.
ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu2"]
Scoring = Literal["softmax", "top_k_softmax", "sigmoid", "plain", "sparse_mixer", "sqrt_softplus"]
GroupScore = Literal["max", "top_two_sum"]
Orientation = Literal["standard", "swapped"]
Columns = Literal["rank_major", "grouped_by_expert"]
GateUp = Literal["interleaved", "halves"]
PairOrder = Literal["up_first", "down_first"]
WeightFormat = Literal["int4", "int8", "fp8", "fp4"]
_NATIVE_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_SHORT_DTYPES = {"f32": "float32", "fp32": "float32", "f16": "float16", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Activation:
    """With a gate: f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Without one: f(min(up, limit))."""

    kind: ActivationKind = "silu"
    _: dataclasses.KW_ONLY
    alpha: float = 1.0
    """SiLU is v * sigmoid(alpha * v)."""
    limit: float = math.inf
    up_offset: float = 0.0


@dataclass(frozen=True)
class ExpertsConfig:
    top_k: int
    activation: Activation = dataclasses.field(default_factory=Activation)
    _: dataclasses.KW_ONLY
    weight_on_input: bool = False
    """The routing weight scales the expert's input in place of its output."""
    routed_scaling_factor: float = 1.0
    """Scales the routed experts' sum, and not the shared expert."""
    no_combine: bool = False
    """The output is [T, k, H]: the weighted and scaled terms of the sum."""


@dataclass(frozen=True)
class RouterConfig:
    """logits = soft_cap * tanh(W x / soft_cap) + bias.

    The k experts with the highest score + selection_bias win, within the `top_groups` best of `groups` runs of experts.
    Ties go to the lower id. Their weights are their scores.
    """

    scoring: Scoring = "softmax"
    _: dataclasses.KW_ONLY
    renormalize: bool = False
    groups: int = 1
    top_groups: int = 1
    group_score: GroupScore = "max"
    soft_cap: float = 0.0
    """0 for none."""
    jitter: float = 0.01
    """SparseMixer's epsilon."""


@dataclass(frozen=True)
class LayerConfig:
    router: RouterConfig
    experts: ExpertsConfig


@dataclass(frozen=True, eq=False)
class Quantized:
    """W[e, n, k] = (code - zeros[e, n, g]) * scales[e, n // block_rows, g] * global_scale[e].

    Input k is in group g = `group_index[e, k]`, or else k // `group_size`. It stands wherever experts take a weight.
    """

    format: WeightFormat
    codes: Array
    """uint8, or float8_e4m3fn for fp8. [E, out, in], or with two 4-bit codes in a byte, the even input's low."""
    scales: Array
    """[E, ceil(out / block_rows), groups]. uint8 stands for float8_e8m0fnu."""
    _: dataclasses.KW_ONLY
    group_size: int
    dtype: object = "bfloat16"
    """Of the activations and the adapters."""
    inputs: int | None = None
    """Needed only for an odd number of 4-bit codes."""
    block_rows: int = 1
    zeros: Array | None = None
    """[E, out, groups] uint8; by default 8 for int4 and 128 for int8."""
    group_index: Array | None = None
    """[E, in] int32."""
    global_scale: Array | None = None
    """[E] float32."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertWeights:
    """`gate` and `up` are [E, I, H], `down` is [E, H, I], and each bias is [E, out]. They may have any strides."""

    gate: Array | Quantized | None = None
    up: Array | Quantized
    down: Array | Quantized
    gate_bias: Array | None = None
    up_bias: Array | None = None
    down_bias: Array | None = None

    @classmethod
    def fused(cls, gate_up: Array, down: Array) -> ExpertWeights:
        """From `gate_up` [E, 2I, H], whose first I rows are the gate's, as transformers holds it. Nothing is copied."""
        if gate_up.ndim != 3 or gate_up.shape[1] % 2:
            raise InvalidArgumentError(f"gate_up: expected shape [E, 2I, H], got {list(gate_up.shape)}")
        both, width = as_array(gate_up, "gate_up"), gate_up.shape[1] // 2
        return cls(gate=both[:, :width], up=both[:, width:], down=down)


@dataclass(frozen=True, eq=False)
class RouterWeights:
    """`weight` is [E, H], and the biases are [E]. The shared expert is scaled by sigmoid(`shared_gate` x), [1, H]."""

    weight: Array
    _: dataclasses.KW_ONLY
    bias: Array | None = None
    selection_bias: Array | None = None
    shared_gate: Array | None = None
    expert_scale: Array | None = None
    """[E]. It multiplies an expert's routing weight, after any renormalising."""


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """`shared` has E = 1. With `latent_in` [1, D, H] and `latent_out` [1, H, D], the routed experts work at size D."""

    router: RouterWeights
    routed: ExpertWeights
    shared: ExpertWeights | None = None
    _: dataclasses.KW_ONLY
    latent_in: Array | Quantized | None = None
    latent_out: Array | Quantized | None = None
    latent_in_bias: Array | None = None
    latent_out_bias: Array | None = None


@dataclass(frozen=True, eq=False)
class Lora:
    """The update scale * B A, with `a` [E, r, in] and `b` [E, out, r]. One without an E axis serves all experts."""

    a: Array
    b: Array
    scale: float = 1.0


class Routing(NamedTuple):
    """Each token's experts, where -1 skips, and their weights. Both are [T, k]."""

    ids: Any
    weights: Any


class Requests(NamedTuple):
    """Request i has the tokens from `seg_indptr[i]` up to `seg_indptr[i + 1]`, and the adapter `req_to_lora[i]`."""

    seg_indptr: Ids
    req_to_lora: Ids


class Fault(enum.IntFlag):
    """What a GPU reports where the CPU would raise. The rows with a bad id are NaN, and a later call raises."""

    BAD_EXPERT_ID = 1
    BAD_ADAPTER_ID = 2
    OVER_CAPACITY = 4


def dtype_name(dtype: object) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def dtype_to_native(dtype: object) -> str:
    name = dtype_name(dtype)
    if name not in _NATIVE_DTYPES:
        raise InvalidArgumentError(f"dtype: expected one of {', '.join(_NATIVE_DTYPES)}, got {name!r}")
    return _NATIVE_DTYPES[name]


def config_to_native(config: object, prefix: str = "") -> dict[str, object]:
    """The fields of a config and of those inside it, under names such as "top_k" and "router.scoring"."""
    result: dict[str, object] = {}
    for field, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            result |= config_to_native(value, "" if field == "experts" else f"{field}.")
        else:
            result[prefix + field] = value
    return result


def _fields_under(owner: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.rpartition(".")[2]: value for name, value in values.items() if name.rpartition(".")[0] == owner}


def experts_config_from_native(values: Mapping[str, Any]) -> ExpertsConfig:
    return ExpertsConfig(activation=Activation(**_fields_under("activation", values)), **_fields_under("", values))


def layer_config_from_native(values: Mapping[str, Any]) -> LayerConfig:
    return LayerConfig(RouterConfig(**_fields_under("router", values)), experts_config_from_native(values))


_WEIGHT_GROUPS: dict[str, type] = {"router": RouterWeights, "routed": ExpertWeights, "shared": ExpertWeights}
_QUANTIZABLE = {"latent_in", "latent_out"} | {
    f"{group}.{part}" for group in ("routed", "shared") for part in ("gate", "up", "down")
}


def _quantized_to_native(weight: Quantized, name: str) -> dict[str, Any]:
    codes = as_array(weight.codes, name)
    columns = codes.shape[-1] * (2 if weight.format in ("int4", "fp4") else 1) if codes.ndim else 0
    numbers = {
        "format": weight.format,
        "dtype": dtype_to_native(weight.dtype),
        "inputs": columns if weight.inputs is None else weight.inputs,
        "group_size": weight.group_size,
        "block_rows": weight.block_rows,
    }
    arrays = {f"{name}_{field}": getattr(weight, field) for field in ("scales", "zeros", "group_index", "global_scale")}
    return {name: codes, f"{name}_quantization": numbers} | weights_to_native(arrays)


def projection_to_native(weight: Array | Quantized, bias: Array | None, name: str) -> dict[str, Any]:
    """One output of a `Linear`, under names such as "q_proj.weight"."""
    key = f"{name}.weight"
    arrays = _quantized_to_native(weight, key) if isinstance(weight, Quantized) else {key: as_array(weight, key)}
    return arrays | weights_to_native({f"{name}.bias": bias})


def weights_to_native(weights: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Every array under a name such as "routed.down"."""
    result: dict[str, Any] = {}
    for field, value in weights.items():
        if value is None:
            continue
        group = _WEIGHT_GROUPS.get(field)
        if isinstance(value, Quantized) and prefix + field in _QUANTIZABLE:
            result |= _quantized_to_native(value, prefix + field)
        elif group is None:
            result[prefix + field] = as_array(value, prefix + field)
        elif isinstance(value, group):
            result |= weights_to_native(vars(value), f"{field}.")
        else:
            raise InvalidArgumentError(f"{field}: expected moiety.{group.__name__}, got {type(value).__name__}")
    return result
