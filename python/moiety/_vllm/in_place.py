"""Plain and FP8 weights, which moiety reads where vLLM's loader has put them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._block import Options
from .._config import ExpertsConfig
from .._errors import UnsupportedError
from .._experts import Experts
from .._serving.fused import expert_weights, in_place
from .._serving.stored import Geometry

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class InPlace:
    """The fields are the parameters `w13_{field}` and `w2_{field}`. The matrices' is `weight`."""

    scales: str | None = None
    block: tuple[int, int] | None = None
    """The rows and inputs that share a scale, unless each row or each projection has one."""
    bias: str | None = None

    @property
    def names(self) -> list[str]:
        return [f"{stack}_{field}" for field in ("weight", self.scales, self.bias) if field for stack in ("w13", "w2")]


class InPlaceLayer:
    """If moiety refuses the weights, making one raises."""

    def __init__(self, layer: Any, scheme: InPlace, geometry: Geometry) -> None:
        self._layer, self._scheme, self._geometry, self._names = layer, scheme, geometry, scheme.names
        self._on_gpu = layer.w2_weight.is_cuda
        # A GPU copies FP8's scales, which are a small part of the weights.
        allowed = layer.w2_weight.nbytes - 1 if scheme.scales else 0
        if self.experts(ExpertsConfig(top_k=1), max_adapters=0).copied_bytes > allowed and self._on_gpu:
            raise UnsupportedError("at these sizes moiety would need a second copy of the weights")

    def addresses(self) -> list[int]:
        return [self._layer._parameters[name].data_ptr() for name in self._names]

    def experts(self, config: ExpertsConfig, **options: Unpack[Options]) -> Experts:
        scheme, geometry = self._scheme, self._geometry
        biases = self._field("w13", scheme.bias), self._field("w2", scheme.bias)
        weights = expert_weights(self._matrix("w13"), self._matrix("w2"), *biases, geometry.gated, geometry.interleaved)
        if scheme.scales and self._on_gpu:
            options["fp8_activations"] = True  # as in vLLM's kernels; only then does a GPU read FP8 in place
        return Experts(config, weights, **options)

    def _field(self, stack: str, field: str | None) -> Any:
        return field and getattr(self._layer, f"{stack}_{field}").detach()

    def _matrix(self, stack: str) -> Any:
        matrix, scales = self._field(stack, "weight"), self._field(stack, self._scheme.scales)
        return in_place(matrix, scales, self._scheme.block, self._geometry.dtype)
