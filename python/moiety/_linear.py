from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import NUMPY, Array, ArrayT, Ids, as_written, device_name, kind_of
from ._block import OUT_HAS_NO_GRADIENT, Block, Options, options_to_native, wait_for
from ._borrowed import WeightLoans, Writes
from ._config import ExpertsConfig, Quantized, Requests, dtype_to_native, projection_to_native
from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

_NO_EXPERTS = ExpertsConfig(top_k=0)


def _names_of(outputs: object, argument: str) -> list[str]:
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
        raise InvalidArgumentError(f"{argument}: expected a mapping with the name of each output, such as 'q_proj'")
    return list(outputs)


class Linear(Block[_native.Linear]):
    """A dense product in which each token has its own adapter. It has one input, and outputs such as q, k and v.

    `weights` has an [out, in] under the name of each output. They are read in place, on their own device. An adapter
    is a mapping from some of those names to `Lora`, with `a` [r, in] and `b` [out, r].
    """

    _has_gate_and_up = False

    def __init__(
        self,
        weights: Mapping[str, Array | Quantized],
        biases: Mapping[str, Array | None] | None = None,
        **options: Unpack[Options],
    ) -> None:
        names = _names_of(weights, "weights")
        biases = {} if biases is None else biases
        for name in set(_names_of(biases, "biases")) - set(names):
            raise InvalidArgumentError(f"biases: there is no output {name!r}; the outputs are {', '.join(names)}")
        projections = [projection_to_native(weights[name], biases.get(name), name) for name in names]
        arrays = {key: array for projection in projections for key, array in projection.items()}
        native_options = options_to_native(options)
        wait_for(arrays)
        self._start(_native.Linear.create(names, projections, native_options), names, arrays, native_options)

    @classmethod
    def from_shape(
        cls,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        dtype: object = "bfloat16",
        device: object = "cpu",
        **options: Unpack[Options],
    ) -> Linear:
        """Without weights, for `add_update` alone. `outputs` has each one's size, and `dtype` is the adapters'."""
        names, native_options = _names_of(outputs, "outputs"), options_to_native(options)
        sizes = [operator.index(outputs[name]) for name in names]
        native = _native.Linear.from_shape(
            names, operator.index(inputs), sizes, dtype_to_native(dtype), device_name(device), native_options
        )
        self = cls.__new__(cls)
        self._start(native, names, {}, native_options)
        return self

    def _start(self, native: _native.Linear, names: list[str], weights: Mapping[str, Any], options: object) -> None:
        Block.__init__(self, native, _NO_EXPERTS, weights, options)
        self._names = names
        self._inputs, self._sizes = native.shape
        self._output_keys = [f"output.{index}" for index in range(len(names))]
        self._updated_keys = [f"updated.{index}" for index in range(len(names))]

    @property
    def inputs(self) -> int:
        return self._inputs

    @property
    def outputs(self) -> dict[str, int]:
        """Each output's name and size, in the order in which calls take and return them."""
        return dict(zip(self._names, self._sizes, strict=True))

    def __call__(
        self,
        x: ArrayT,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        out: Sequence[ArrayT] | None = None,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        workspace: Array | None = None,
    ) -> tuple[ArrayT, ...]:
        """W x + bias + scale * B A x for each output, from `x` [..., in]. The other arguments are as for a `Layer`."""
        kind = kind_of(x, "x")
        x = kind.floats(x, "x")
        arrays = self._arrays(x, adapter_ids, adapter_enabled, adapter_ranks, None, workspace)
        refusal = None if out is None else OUT_HAS_NO_GRADIENT
        if out is None:
            out = [kind.empty(x, (*x.shape[:-1], size)) for size in self._sizes]
            arrays.update(zip(self._output_keys, out, strict=True))
        else:
            self._check_outputs(out, "out")
            arrays.update(zip(self._output_keys, map(as_written, out, self._names), strict=True))
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            return tuple(self._differentiate(kind, arrays, adapter_ids, refusal))
        self._forward(kind, arrays)
        return tuple(out)

    def add_update(
        self,
        x: ArrayT,
        outputs: Sequence[ArrayT],
        adapter_ids: Ids | int | Requests | None = None,
        *,
        outputs_ready: torch.cuda.Event | None = None,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        workspace: Array | None = None,
    ) -> None:
        """Adds scale * B A x to `outputs` in place. A row that has no update keeps its bits.

        If another stream computes them, give an event that was recorded there afterwards as `outputs_ready`. The
        current stream waits for it only after A x, which so runs beside the base product.
        """
        kind = kind_of(x, "x")
        arrays = self._arrays(kind.floats(x, "x"), adapter_ids, adapter_enabled, adapter_ranks, None, workspace)
        self._check_outputs(outputs, "outputs")
        for key, name, output in zip(self._updated_keys, self._names, outputs, strict=True):
            arrays[key] = as_written(output, name) if kind is NUMPY else kind_of(output, name).updated(output, name)
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            if outputs_ready is not None:
                outputs_ready.wait()
            # Autograd lets a function change a view in place only if that is its one result, so this updates copies.
            copies = {key: arrays[key].clone() for key in self._updated_keys}
            for key, result in zip(copies, self._differentiate(kind, arrays | copies, adapter_ids), strict=True):
                arrays[key].copy_(result)
            return
        if outputs_ready is not None:
            arrays["outputs_ready"] = outputs_ready.cuda_event
        self._forward(kind, arrays)

    def _with_update(self, x: Any, output: Any, adapter_ids: object, workspace: Any) -> Any:
        """`add_update` for one output that nothing else uses. With gradients, the result is a new tensor over it."""
        kind = kind_of(x, "x")
        arrays = self._arrays(x, adapter_ids, None, None, None, workspace)
        arrays["updated.0"] = kind.updated(output, "output")
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            return self._differentiate(kind, arrays, adapter_ids)[0]
        self._forward(kind, arrays)
        return output

    def _check_outputs(self, outputs: object, argument: str) -> None:
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(self._names):
            raise InvalidArgumentError(
                f"{argument}: expected a list or a tuple with an array for each of {', '.join(self._names)}"
            )

    def _release_packed(self) -> None:
        """Lets go of the quantised tensors that the back end has repacked. Call it before any other thread's call."""
        packed = [name for index, name in enumerate(self._names) if self._native.release_quantized_weights(index)]
        released = tuple(f"{name}.weight" for name in packed)
        kept = {key: array.held for key, array in self._weights.arrays.items() if not key.startswith(released)}
        self._weights, self._weight_writes = WeightLoans(kept), Writes()
        if self._keeps_copies:
            self._weight_writes.watch(kept.values())

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name} {size}" for name, size in self.outputs.items())
        return f"<moiety.Linear: {self._inputs} to {outputs}, {self.backend} on {self.device}>"
