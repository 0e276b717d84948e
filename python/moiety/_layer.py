from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._arrays import (
    NUMPY,
    Array,
    ArrayT,
    Ids,
    Kind,
    KindName,
    Tensors,
    as_floats,
    as_written,
    device_name,
    kind_named,
    kind_of,
)
from ._block import OUT_HAS_NO_GRADIENT, Adapter, Block, adapter_to_native, wait_for
from ._config import (
    Columns,
    GateUp,
    LayerConfig,
    LayerWeights,
    Lora,
    Orientation,
    PairOrder,
    Requests,
    Routing,
    config_to_native,
    dtype_to_native,
    layer_config_from_native,
    weights_to_native,
)
from ._errors import AssumptionWarning, InvalidArgumentError, UnsupportedError
from ._files import Source, adapter_folder, layout_to_native, model_folder
from ._parallel import LayerOptions, PendingCall, Ranks, reason_of
from ._quantize import RoundedFormat, rounding_to_native

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _device_name(device: object) -> str | None:
    return None if device is None else device_name(device)


def _part_to_native(
    local_experts: Iterable[int] | None, shard: tuple[int, int] | None, shared_shard: tuple[int, int] | None
) -> dict[str, object]:
    experts = None if local_experts is None else [operator.index(expert) for expert in local_experts]
    if experts == []:
        raise InvalidArgumentError("local_experts: it is empty; pass None for all")
    part = {"local_experts": experts, "shard": shard, "shared_shard": shared_shard}
    return {name: value for name, value in part.items() if value is not None}


def loading_to_native(dtype: object, quantize: RoundedFormat | None, group_size: int | None) -> dict[str, Any]:
    return {
        "dtype": None if dtype is None else dtype_to_native(dtype),
        "quantize": None if quantize is None else rounding_to_native("quantize", quantize, group_size),
    }


def _warn_of(notes: Iterable[str], stacklevel: int) -> None:
    for note in notes:
        warnings.warn(note, AssumptionWarning, stacklevel=stacklevel)


class _TorchWeights(Tensors):
    """Hands out views of one tensor for each weight, so that torch counts all writes where the layer looks.

    For a borrowed weight that is the caller's own tensor, which also keeps the views valid if torch moves its memory.
    """

    def __init__(self, views: Mapping[str, _native.View], layer: Layer) -> None:
        super().__init__(views, kind_named("torch"))
        self._layer = layer

    def __getitem__(self, name: str) -> Any:
        layer = self._layer
        if name not in layer._torch_weights:
            import torch

            with torch.inference_mode(False):  # in which torch counts nothing
                tensor = super().__getitem__(name)
                given = getattr(layer._weights.arrays.get(name), "held", None)
                if isinstance(given, torch.Tensor) and given.numel() == tensor.numel():
                    tensor = given.view(tensor.dtype).view(tensor.shape)
            if layer._keeps_copies:
                layer._weight_writes.watch([tensor])
            layer._torch_weights[name] = tensor
        return layer._torch_weights[name].detach()


class Layer(Block[_native.Layer]):
    """A whole MoE block: router, routed experts and shared expert. Without groups, threads may call it at once."""

    def __init__(
        self,
        config: LayerConfig,
        weights: LayerWeights,
        *,
        local_experts: Iterable[int] | None = None,
        shard: tuple[int, int] | None = None,
        shared_shard: tuple[int, int] | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        """Over weights that the caller owns, as `Experts` is. `weights.routed` holds the local experts only."""
        self._ranks = Ranks(options, getattr(weights.router.weight, "device", "cpu"))
        self._cuts_adapters = False
        with self._ranks.together():
            native_config, arrays = config_to_native(config), weights_to_native(vars(weights))
            native_options = self._ranks.options_to_native(
                options, **_part_to_native(local_experts, shard, shared_shard)
            )
            wait_for(arrays)
            native = _native.Layer.create(native_config, arrays, native_options)
        self._adopt(native, arrays, native_options)

    def _adopt(self, native: _native.Layer, weights: Mapping[str, Any], options: object) -> None:
        self._config = layer_config_from_native(native.config)
        super().__init__(native, self._config.experts, weights, options)
        self._torch_weights: dict[str, Any] = {}
        self._num_experts = native.shape[0]

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        /,
        layer: int,
        device: object = None,
        *,
        dtype: object = None,
        quantize: RoundedFormat | None = None,
        group_size: int | None = None,
        revision: str | None = None,
        subfolder: str = "",
        no_combine: bool = False,
        local_experts: Iterable[int] | None = None,
        shard: tuple[int, int] | None = None,
        shared_shard: tuple[int, int] | None = None,
        **options: Unpack[LayerOptions],
    ) -> Layer:
        """Loads one layer of the Hugging Face checkpoint in a folder, or of a hub name's.

        A hub name downloads only the shards that the layer needs. `device` is "cpu", "cuda", "cuda:N" or a
        torch.device; by default a usable GPU, or else the CPU. `dtype` is that of the experts in memory; by default the
        checkpoint's. `local_experts` are the routed experts to hold; the others add nothing to the output. `quantize`
        and `group_size` round the routed experts as they are read, as `moiety.quantize` does. `shard` is the slice of
        their width to hold, as (index, count). `shared_shard` is the shared expert's; by default the same.
        `expert_group` and `tensor_group` spread the layer over several ranks; see `LayerOptions`.
        """
        self = cls.__new__(cls)
        self._ranks = Ranks(options, device)
        self._cuts_adapters = bool(self._ranks.groups)
        with self._ranks.together():
            native_options = self._ranks.options_to_native(
                options, **_part_to_native(local_experts, shard, shared_shard)
            )
            native_options |= {
                "device": _device_name(device),
                "no_combine": no_combine,
                **loading_to_native(dtype, quantize, group_size),
            }
            _native.Layer.check_options(native_options)  # before anything is downloaded
            layer = operator.index(layer)
            native = _native.Layer.read(model_folder(source, layer, revision, subfolder), layer, native_options)
        self._adopt(native, {}, native_options)
        return self

    @classmethod
    def _loaded(cls, native: _native.Layer, options: object) -> Layer:
        """Over a whole layer that was read with these native options."""
        self = cls.__new__(cls)
        self._ranks, self._cuts_adapters = Ranks({}, native.device), False
        self._adopt(native, {}, options)
        return self

    @property
    def config(self) -> LayerConfig:
        return self._config

    @property
    def num_experts(self) -> int:
        """Those that the router chooses among, local or not."""
        return self._num_experts

    @property
    def hidden_size(self) -> int:
        return self._native.shape[1]

    @property
    def bytes(self) -> int:
        """All memory that the layer owns, bar its adapters."""
        return self._native.bytes

    def load_adapter(
        self,
        adapter: Source | Adapter,
        /,
        *,
        id: int | None = None,
        revision: str | None = None,
        subfolder: str = "",
        orientation: Orientation | None = None,
        columns: Columns | None = None,
        gate_up: GateUp | None = None,
        pair_order: PairOrder | None = None,
    ) -> int:
        """Loads an adapter, and returns an id that this layer has never used; or replaces the adapter of `id`.

        It is a PEFT folder, a hub name, what `read_adapter` returned, or a mapping from targets to `Lora`. Where a
        fused adapter's files cannot tell their layout, it is refused until `orientation`, `columns`, `gate_up` or
        `pair_order` does. If it raises, nothing has changed.
        """
        with self._ranks.together(self._stream()):
            if not isinstance(adapter, (str, os.PathLike)):
                if revision or subfolder or orientation or columns or gate_up or pair_order:
                    raise InvalidArgumentError(
                        "revision, subfolder and the options for a layout apply to files, not to arrays"
                    )
                return super().load_adapter(self._own_part(adapter), id=id)
            layout = layout_to_native(orientation, columns, gate_up, pair_order)
            folder = adapter_folder(adapter, revision, subfolder)
            return super().load_adapter(self._read_adapter(folder, layout), id=id)

    def attach_adapter(
        self, id: int, adapter: Adapter, /, *, check_finite: bool = True, is_trainable: bool = False
    ) -> None:
        with self._ranks.together(self._stream()):
            super().attach_adapter(id, adapter, check_finite=check_finite, is_trainable=is_trainable)

    def follow_adapter(self, adapter: Mapping[str, Lora], /, *, id: int | None = None) -> int:
        if self._ranks.groups:
            raise UnsupportedError("follow_adapter: a layer over several ranks does not take it; use attach_adapter")
        return super().follow_adapter(adapter, id=id)

    def unload_adapter(self, id: int, /) -> None:
        with self._ranks.together(self._stream()):
            super().unload_adapter(id)

    def adapter_bytes(self, adapter: Adapter | None = None) -> int:
        return super().adapter_bytes(None if adapter is None else self._own_part(adapter))

    def _own_part(self, adapter: Adapter) -> Adapter:
        """A layer that was loaded over groups takes arrays for the whole layer."""
        return self.part_of(adapter) if self._cuts_adapters and isinstance(adapter, Mapping) else adapter

    def read_adapter(
        self,
        source: Source,
        /,
        *,
        revision: str | None = None,
        subfolder: str = "",
        orientation: Orientation | None = None,
        columns: Columns | None = None,
        gate_up: GateUp | None = None,
        pair_order: PairOrder | None = None,
    ) -> _native.HostAdapter:
        """Reads what `load_adapter` would load into host memory, for `adapter_bytes` and `load_adapter` to take."""
        layout = layout_to_native(orientation, columns, gate_up, pair_order)
        return self._read_adapter(adapter_folder(source, revision, subfolder), layout)

    def _read_adapter(self, folder: Path, layout: _native.Layout) -> _native.HostAdapter:
        adapter = self._native.read_adapter(folder, layout)
        _warn_of(adapter.notes, stacklevel=4)
        return adapter

    def part_of(self, adapter: Adapter, /) -> _native.HostAdapter:
        """What a layer with `local_experts` or a `shard` loads of an adapter for the whole layer."""
        return self._native.part_of(adapter_to_native(adapter), self._stream())

    def replace_adapter(self, id: int, adapter: Source | Adapter, /, **options: Any) -> None:
        """`load_adapter` under `id`. A call, or a replay of a captured one, sees the old adapter or the new."""
        self.load_adapter(adapter, id=id, **options)

    def __call__(
        self,
        x: ArrayT,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        out: ArrayT | None = None,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        router_logits: Array | None = None,
        replay: Routing | None = None,
        record: Routing | None = None,
        workspace: Array | None = None,
        token_counts: Sequence[int] | None = None,
    ) -> ArrayT:
        """Runs `x` [..., H] on torch's current stream, and returns an array of its kind, dtype and device.

        `adapter_ids` holds an id for each token or for each sequence, is one id for all, or is `Requests`; -1 means
        none. `out` receives the output and may be `x`. Ids whose entry in `adapter_enabled` is 0 act as none, and
        `adapter_ranks` limits each adapter to a lower LoRA rank. `router_logits` [..., E] replaces the router's
        product, and `replay` the whole router. `record` receives the routing; see `empty_routing`. `workspace` is
        scratch memory of `workspace_bytes`, for a caller who wants to own it. `token_counts` says how many tokens a
        reduce-scatter gives each rank; by default nearly equal numbers.
        """
        in_steps = bool(self._ranks.groups) and not (hasattr(x, "is_cuda") and kind_of(x, "x").is_tracing())
        if in_steps or self._ranks.scatters or token_counts is not None:
            batch = (adapter_ids, adapter_enabled, adapter_ranks, replay, workspace)
            return self._start(True, x, batch, router_logits, record, token_counts, out).combine()
        kind = kind_of(x, "x")
        x = kind.floats(x, "x")
        arrays = self._arrays(x, adapter_ids, adapter_enabled, adapter_ranks, replay, workspace)
        if router_logits is not None or record is not None:
            arrays |= self._router_arrays(x, router_logits, record)
        output: ArrayT = self._output(kind, x, out)
        arrays["output"] = output
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            [output] = self._differentiate(kind, arrays, adapter_ids, None if out is None else OUT_HAS_NO_GRADIENT)
        else:
            self._forward(kind, arrays)
        return output

    def with_logits(
        self,
        x: ArrayT,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        router_logits: Array | None = None,
        record: Routing | None = None,
        workspace: Array | None = None,
    ) -> tuple[ArrayT, ArrayT]:
        """As a call, but it also returns the router's logits, [..., E] in float32, as an auxiliary loss needs them."""
        if self._ranks.groups:
            raise UnsupportedError("with_logits: a layer over several ranks does not give its router's logits")
        kind = kind_of(x, "x")
        x = kind.floats(x, "x")
        arrays = self._arrays(x, adapter_ids, adapter_enabled, adapter_ranks, None, workspace)
        arrays |= self._router_arrays(x, router_logits, record)
        output, logits = self._output(kind, x, None), kind.empty(x, (*x.shape[:-1], self._num_experts), "float32")
        arrays |= {"output": output, "logits": logits}
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            output, logits = self._differentiate(kind, arrays, adapter_ids)
        else:
            self._forward(kind, arrays)
        return output, logits

    def _run_forward(self, arrays: dict[str, Any]) -> None:
        """The library gives the logits only from what a forward has saved, so a call for them saves, and drops that."""
        if "logits" not in arrays:
            self._native.forward(arrays, self._begin_call())
            return
        stream, size = self._begin_call(), self._native.saved_bytes(math.prod(arrays["input"].shape[:-1]))
        if self._gpu < 0:
            saved: Any = np.empty(size, np.uint8)
        else:
            import torch

            saved = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._native.forward_for_backward(arrays | {"saved": saved}, stream)

    def dispatch(
        self,
        x: ArrayT,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        out: ArrayT | None = None,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        router_logits: Array | None = None,
        replay: Routing | None = None,
        record: Routing | None = None,
        workspace: Array | None = None,
        token_counts: Sequence[int] | None = None,
    ) -> PendingCall[ArrayT]:
        """The first step of a call: it routes, and starts to send the tokens. The result has the other two."""
        batch = (adapter_ids, adapter_enabled, adapter_ranks, replay, workspace)
        return self._start(False, x, batch, router_logits, record, token_counts, out)

    def _start(
        self,
        whole: bool,
        x: ArrayT,
        batch: tuple[Ids | int | Requests | None, Ids | None, Ids | None, Routing | None, Array | None],
        router_logits: Array | None,
        record: Routing | None,
        token_counts: Sequence[int] | None,
        out: ArrayT | None,
    ) -> PendingCall[ArrayT]:
        """Runs the first step of a call or, with `whole`, all three, for which the ranks exchange fewer headers."""
        with self._ranks.together(self._stream()):
            stream = self._begin_call()  # if this fails, the layer is not fit to serve the other ranks either
        kind: Kind = NUMPY
        try:
            kind = kind_of(x, "x")
            x = kind.floats(x, "x")
            arrays = self._arrays(x, *batch)
            arrays |= self._router_arrays(x, router_logits, record)
            what = "a layer over several ranks" if self._ranks.groups else "a call in steps"
            self._refuse_gradients(kind, arrays, batch[0], what)
            counts = self._ranks.token_counts(token_counts, math.prod(x.shape[:-1]))
            if self._ranks.scatters and out is None:
                out = kind.empty(x, (counts[self._ranks.rank], x.shape[-1]))
            output: ArrayT = self._output(kind, x, out)
            steps = self._native.prepare_steps(arrays | {"output": output}, counts, stream)
        except Exception as error:
            if not self._ranks.groups:
                raise
            return self._decline(error, kind, x, whole)
        steps.dispatch(whole)
        return PendingCall(self, steps, output)

    def _decline(self, error: Exception, kind: Kind, x: ArrayT, whole: bool) -> PendingCall[ArrayT]:
        """The other ranks are making this call, so this one must serve their tokens or tell them."""
        no_tokens = kind.empty(x, (0, self.hidden_size), "float32")
        steps = self._native.prepare_steps({"input": no_tokens}, [], self._stream())
        try:
            steps.decline(reason_of(error), whole)
        except InvalidArgumentError:
            raise error from None
        return PendingCall(self, steps, x, error)

    def route(
        self,
        x: Array,
        adapter_ids: Ids | int | Requests | None = None,
        *,
        adapter_enabled: Ids | None = None,
        adapter_ranks: Ids | None = None,
        router_logits: Array | None = None,
    ) -> Routing:
        """The router alone. The weights are without `routed_scaling_factor`, and have no gradient."""
        arrays = self._arrays(as_floats(x, "x"), adapter_ids, adapter_enabled, adapter_ranks, None, None)
        routing = self.empty_routing(x)
        self._native.route(arrays | self._router_arrays(None, router_logits, routing), self._begin_call())
        return routing

    def empty_routing(self, x: Array) -> Routing:
        """Arrays for `record` to fill, of the kind and device of `x`."""
        kind, shape = kind_of(x, "x"), (*x.shape[:-1], self._config.experts.top_k)
        return Routing(kind.zeros(x, shape, "int32"), kind.zeros(x, shape, "float32"))

    @staticmethod
    def _router_arrays(x: object, router_logits: Array | None, record: Routing | None) -> dict[str, Any]:
        arrays = {}
        if router_logits is not None:
            arrays["router_logits"] = as_floats(router_logits, "router_logits", x)
        if record is not None:
            for name, array in zip(("record.ids", "record.weights"), record, strict=True):
                arrays[name] = as_written(array, name)
        return arrays

    def weights(self, kind: KindName = "torch") -> Tensors:
        """The layer's own memory, by names such as "routed.down". After NumPy writes, call `weights_changed`."""
        self._weights.check()
        # The arrays keep this tuple alive, and not `self`: that caches some of them, which would be a cycle that the
        # garbage collector cannot see. A tuple releases its last item first, so the native layer waits for the GPU
        # before the memory that it borrows is freed.
        views = self._native.weights((self._weights, self._loans, self._options, self._native))
        return _TorchWeights(views, self) if kind == "torch" else Tensors(views, kind_named(kind))

    def _weight_arrays(self) -> list[Any]:
        return [*super()._weight_arrays(), *self._torch_weights.values()]

    def update_weights(self, weights: Mapping[str, Array]) -> None:
        """Copies arrays, of any float type and device, over the `weights` of those names, all between two calls.

        Graphs stay valid. If it raises, nothing has changed.
        """
        self._weights.check()
        for name in weights.keys() & self._weights.arrays.keys():
            as_written(self._weights.arrays[name].held, name)
        if not weights:
            self.weights_changed()
            return
        with self._weight_writes.following():
            self._native.update_weights(dict(weights), self._stream())

    def _follow_writes(self) -> None:
        """Unlike `weights_changed`, the ranks do not count this, since only those that keep copies notice a write."""
        with self._weight_writes.following():
            self._native.follow_writes(self._stream())

    def __repr__(self) -> str:
        return (
            f"<moiety.Layer: H {self.hidden_size}, top {self._config.experts.top_k} of {self.num_experts} experts, "
            f"{len(self.adapters)} adapters, {self.backend} on {self.device}>"
        )
