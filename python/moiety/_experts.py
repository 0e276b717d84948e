from __future__ import annotations

from typing import TYPE_CHECKING

from . import _native
from ._arrays import Array, ArrayT, Ids, as_floats, as_ids, kind_of
from ._block import Block, Options, options_to_native, wait_for
from ._config import (
    ExpertsConfig,
    ExpertWeights,
    Quantized,
    Requests,
    Routing,
    config_to_native,
    dtype_name,
    weights_to_native,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Experts(Block[_native.Experts]):
    """The experts alone, over weights and routing that the caller owns.

    The weights are read in place, by their strides, on their own device. They are constants: no gradient reaches them.
    """

    def __init__(
        self,
        config: ExpertsConfig,
        routed: ExpertWeights,
        shared: ExpertWeights | None = None,
        **options: Unpack[Options],
    ) -> None:
        weights = weights_to_native({"routed": routed, "shared": shared})
        native_options = options_to_native(options)
        wait_for(weights)
        native = _native.Experts.create(config_to_native(config), weights, native_options)
        super().__init__(native, config, (weights, native_options))
        self._config = config
        self._dtype = dtype_name(
            routed.down.dtype if isinstance(routed.down, Quantized) else weights["routed.down"].dtype
        )

    @property
    def config(self) -> ExpertsConfig:
        return self._config

    def __call__(
        self,
        x: ArrayT,
        routing: Routing,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        out: ArrayT | None = None,
        enabled: Ids | None = None,
        ranks: Ids | None = None,
        expert_map: Ids | None = None,
        shared_weights: Array | None = None,
        input_scales: Array | None = None,
        workspace: Array | None = None,
    ) -> ArrayT:
        """As calling a `Layer`, with the routing given.

        `expert_map` holds the local expert for each id, or -1 where it is elsewhere. `shared_weights` [T] scales the
        shared expert. An `x` of float8_e4m3fn is multiplied by `input_scales`, [T, 1] or [T, ceil(H / 128)], and its
        output has the experts' dtype.
        """
        kind = kind_of(x, "x")
        x = kind.floats(x, "x")
        arrays = self._arrays(x, adapter_ids, enabled, ranks, routing, workspace)
        if expert_map is not None:
            arrays["expert_map"] = as_ids(expert_map, "expert_map")
        if shared_weights is not None:
            arrays["shared_weights"] = as_floats(shared_weights, "shared_weights")
        if input_scales is not None:
            arrays["input_scales"] = as_floats(input_scales, "input_scales")
        output: ArrayT = self._output(kind, x, out, None if input_scales is None else self._dtype)
        arrays["output"] = output
        self._native.forward(arrays, self._stream())
        return output

    def __repr__(self) -> str:
        return f"<moiety.Experts: top {self._config.top_k}, {self.backend} on {self.device}>"
