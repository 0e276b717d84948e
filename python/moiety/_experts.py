from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import Array, ArrayT, Ids, as_array, as_floats, as_ids, kind_of
from ._block import OUT_HAS_NO_GRADIENT, Block, Options, options_to_native, wait_for
from ._borrowed import WeightLoans, Writes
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
from ._errors import InvalidArgumentError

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
        super().__init__(native, config, weights, native_options)
        self._config = config
        self._dtype = dtype_name(
            routed.down.dtype if isinstance(routed.down, Quantized) else weights["routed.down"].dtype
        )

    @classmethod
    def _loaded(cls, native: _native.Experts, config: ExpertsConfig, dtype: str, options: object) -> Experts:
        """Over experts that were read from a checkpoint with these native options, and own their weights."""
        self = cls.__new__(cls)
        Block.__init__(self, native, config, {}, options)
        self._config, self._dtype = config, dtype
        return self

    @property
    def config(self) -> ExpertsConfig:
        return self._config

    def slab_workspace_bytes(self, rows: int) -> int:
        """The scratch memory of a call with masked slabs of up to so many rows in all."""
        return self._native.slab_workspace_bytes(rows)

    def _packed_bytes(self) -> list[int]:
        """For one expert, of each part of the form into which a GPU has repacked quantised weights."""
        return self._native.packed_bytes()

    def _move_packed(self, parts: Sequence[Any], fill: bool) -> None:
        """From now on it reads `parts`, uint8 [E, bytes], and no quantised tensor. `fill` copies its own there."""
        self._native.move_packed([as_array(part, "parts") for part in parts], fill, self._stream())
        biases = {name: array.held for name, array in self._weights.arrays.items() if name.endswith("_bias")}
        self._weights = WeightLoans(biases | {f"packed weights {index}": part for index, part in enumerate(parts)})
        self._weight_writes = Writes()

    def _unpack(self, routed: ExpertWeights) -> None:
        """Writes the packed codes, scales and zero points into tensors of zeros."""
        self._native.unpack(weights_to_native({"routed": routed}), self._stream())

    def __call__(
        self,
        x: ArrayT,
        routing: Routing | None = None,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        out: ArrayT | None = None,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        expert_map: Ids | None = None,
        shared_weights: Array | None = None,
        input_scales: Array | None = None,
        slab_counts: Ids | None = None,
        expected_pairs: int = 0,
        workspace: Array | None = None,
    ) -> ArrayT:
        """As calling a `Layer`, with the routing given.

        `expert_map` holds the local expert for each id, or -1 where it is elsewhere. `shared_weights` [T] scales the
        shared expert. An `x` of float8_e4m3fn is multiplied by `input_scales`, [T, 1] or [T, ceil(H / 128)], and its
        output has the experts' dtype.

        With `slab_counts` [E] in place of a routing, `x` is masked slabs, [E, capacity, H]: the first `slab_counts[e]`
        rows of slab e go to expert e. The other rows of the output are zeros, or in `out` not written.
        `expected_pairs` is about how many pairs reach these experts, where that is far below what the batch has room
        for; it affects only the speed.
        """
        kind = kind_of(x, "x")
        x = kind.floats(x, "x")
        arrays = self._arrays(x, adapter_ids, adapter_enabled, adapter_ranks, routing, workspace)
        if expert_map is not None:
            arrays["expert_map"] = as_ids(expert_map, "expert_map")
        if shared_weights is not None:
            arrays["shared_weights"] = as_floats(shared_weights, "shared_weights", x)
        if input_scales is not None:
            arrays["input_scales"] = as_floats(input_scales, "input_scales")
        if slab_counts is not None:
            arrays["slab_counts"] = as_ids(slab_counts, "slab_counts")
            if x.ndim == 3 and x.shape[:1] != arrays["slab_counts"].shape:
                raise InvalidArgumentError(f"slab_counts: expected one count for each of the {len(x)} slabs of x")
        elif routing is None:
            raise InvalidArgumentError("routing: give it, or slab_counts")
        if expected_pairs:
            arrays["expected_pairs"] = expected_pairs
        dtype = None if input_scales is None else self._dtype
        if slab_counts is not None or input_scales is not None:
            self._refuse_gradients(kind, arrays, adapter_ids, "masked slabs or an FP8 input")
        if slab_counts is not None and out is None:
            # Not every row is written, and new memory may still hold another call's output.
            out = kind.zeros(x, x.shape, dtype)
        output: ArrayT = self._output(kind, x, out, dtype)
        arrays["output"] = output
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            [output] = self._differentiate(kind, arrays, adapter_ids, None if out is None else OUT_HAS_NO_GRADIENT)
        else:
            self._forward(kind, arrays)
        return output

    def __repr__(self) -> str:
        return f"<moiety.Experts: top {self._config.top_k}, {self.backend} on {self.device}>"
