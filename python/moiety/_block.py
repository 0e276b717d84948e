"""What `Layer`, `Experts` and `Linear` share: options, the adapter pool, and the arguments of a call."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar

from . import _graphs, _native
from ._arrays import (
    Array,
    Ids,
    Kind,
    as_array,
    as_floats,
    as_ids,
    as_written,
    current_stream,
    kind_of,
    no_gradient,
    torch_using_gpu,
)
from ._borrowed import AdapterLoans, Targets, WeightLoans, Writes
from ._config import ExpertsConfig, Fault, Lora, Requests, Routing
from ._errors import InvalidArgumentError, UnsupportedError
from ._extending import Hook, hook_to_native
from ._gradients import Chosen, Factors, Term
from ._handles import handle_for

Adapter = Mapping[str, Lora] | _native.HostAdapter
_BUILT_IN = ("cpu", "cuda", "cuda-sm80", "reference")  # any other back end may keep a copy that it does not report
OUT_HAS_NO_GRADIENT = no_gradient("out", "a call with that argument")
NativeT = TypeVar("NativeT", bound="_native.Block")


class Options(TypedDict, total=False):
    """How a layer runs: keyword arguments wherever one is made."""

    backend: str
    """"auto", or "cuda", "cuda-sm80", "cpu", "reference", or a registered name."""
    threads: int
    """On the CPU; 0, the default, for as many as the process may use."""
    max_adapters: int
    """Slots; 256 by default, 0 for no pool."""
    max_rank: int
    """256 by default. It bounds the workspace; an adapter pays for its own rank only."""
    after_gate_up: Hook | None
    after_down: Hook | None
    adapters_as_hooks: bool
    """Apply adapters through the hooks in place of fusing them. It is slower."""
    fp8_activations: bool
    """Round the activations to FP8 for FP8 weights. A back end that is weight-only refuses it."""
    max_sms: int
    """On a GPU, leaves the other SMs to communication; 0, the default, for all."""
    max_workspace_bytes: int
    """A batch that needs more runs in chunks; 0, the default, for no limit."""


def options_to_native(options: Options, **more: object) -> dict[str, object]:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}; the options are {', '.join(Options.__annotations__)}")
    return {
        **options,
        **more,
        "after_gate_up": hook_to_native(options.get("after_gate_up")),
        "after_down": hook_to_native(options.get("after_down")),
    }


def has_hooks(options: Options) -> bool:
    return options.get("after_gate_up") is not None or options.get("after_down") is not None


def wait_for(weights: Mapping[str, Any]) -> None:
    """Making a layer may read its weights outside torch's stream, where they may still be being written."""
    if torch := torch_using_gpu():
        for device in {tensor.device for tensor in weights.values() if getattr(tensor, "is_cuda", False)}:
            torch.cuda.current_stream(device).synchronize()


def adapter_to_native(adapter: Adapter) -> _native.Adapter:
    if isinstance(adapter, _native.HostAdapter):
        return adapter
    return _targets_of(adapter)


def _targets_of(adapter: Adapter) -> Targets:
    if not isinstance(adapter, Mapping) or not all(isinstance(lora, Lora) for lora in adapter.values()):
        raise InvalidArgumentError("adapter: expected a mapping from targets, such as 'down', to moiety.Lora")
    return {
        target: (as_array(lora.a, f"{target}.a"), as_array(lora.b, f"{target}.b"), float(lora.scale))
        for target, lora in adapter.items()
    }


def _token_ids(adapter_ids: Ids | int, x: Any) -> Any:
    if type(adapter_ids) is int:
        return adapter_ids
    ids = as_ids(adapter_ids, "adapter_ids")
    if ids.ndim == x.ndim - 1 > 0:
        return ids
    if ids.ndim == 0:
        return ids.reshape(1).expand(math.prod(x.shape[:-1])) if getattr(ids, "is_cuda", False) else int(ids)
    tokens = x.shape[:-1]
    if ids.shape != tokens[: ids.ndim]:
        return ids
    one_for_each_sequence = ids.reshape((*ids.shape, *[1] * (len(tokens) - ids.ndim)))
    return kind_of(ids, "adapter_ids").spread(one_for_each_sequence, tokens)


def commit_adapters(commits: Sequence[tuple[Block[Any], _native.StagedAdapter]], id: int | None = None) -> int:
    """Installs staged adapters in all of their layers or in none, under `id` or one that is fresh in each."""
    id = _native.commit_adapters([(block._pool, staged, block._stream()) for block, staged in commits], id)
    for block, _ in commits:
        block._loans.change(lambda: id)
    return id


class Block(Generic[NativeT]):
    _has_gate_and_up = True

    def __init__(self, native: NativeT, config: ExpertsConfig, weights: Mapping[str, Any], options: object) -> None:
        """`native` uses the arrays among `weights`, and the hooks and groups among `options`, without owning them."""
        # Attributes are released in the order of their assignment. These two come first, because the native layer's
        # destructor waits for the GPU, which may still be reading the arrays that the later ones keep alive.
        self._native = native
        self._pool = native.pool
        self._options = options
        self._terms = config.top_k if config.no_combine else 0
        self._gpu = int(native.device.partition(":")[2] or -1)
        self._handle = handle_for(self)
        self._weights = WeightLoans(weights)
        self._weight_writes = Writes()
        self._weight_changes = 0  # how often the caller has told of a write
        self._keeps_copies = native.copied_bytes > 0 or native.backend not in _BUILT_IN
        if self._keeps_copies:
            self._weight_writes.watch(array.held for array in self._weights.arrays.values())
        self._loans = AdapterLoans()
        self._borrows = bool(weights) or self._keeps_copies  # otherwise a call has nothing to check

    @property
    def device(self) -> str:
        """ "cpu" or "cuda:N"."""
        return self._native.device

    @property
    def backend(self) -> str:
        return self._native.backend

    @property
    def copied_bytes(self) -> int:
        """The size of the copies of weights that the back end could not read in place."""
        return self._native.copied_bytes

    @property
    def max_adapters(self) -> int:
        return self._pool.capacity

    @property
    def adapters(self) -> list[int]:
        """The ids that are in use."""
        return self._pool.ids()

    def adapter_bytes(self, adapter: Adapter | None = None) -> int:
        """The memory that loading `adapter` would take, or without it the memory that the loaded ones take."""
        return self._pool.bytes() if adapter is None else self._pool.bytes_for(adapter_to_native(adapter))

    def workspace_bytes(self, tokens: int) -> int:
        """The scratch memory of a call with up to so many tokens."""
        return self._native.workspace_bytes(tokens)

    def load_adapter(self, adapter: Adapter, /, *, id: int | None = None) -> int:
        """Copies an adapter, and returns an id that this layer has never used; or replaces the adapter of `id`.

        Its targets are "gate", "up", "down", "shared_gate", "shared_up", "shared_down", "router",
        "shared_expert_gate", "latent_in" and "latent_out"; or a `Linear`'s outputs. If it raises, nothing has
        changed.
        """
        targets = adapter_to_native(adapter)
        return self._loans.change(lambda: self._pool.load(targets, id, self._stream()))

    def replace_adapter(self, id: int, adapter: Adapter, /) -> None:
        """`load_adapter` under `id`. A call, or a replay of a captured one, sees the old adapter or the new."""
        self.load_adapter(adapter, id=id)

    def attach_adapter(
        self, id: int, adapter: Adapter, /, *, check_finite: bool = True, is_trainable: bool = False
    ) -> None:
        """Makes adapter `id` read these arrays in place, so that it follows later writes to them.

        They must have the weights' dtype and device. If they turn to NaN, so do this adapter's tokens, and no others.
        They are constants to autograd, unless `is_trainable`.
        """
        if check_finite:
            self._pool.check_finite(adapter_to_native(adapter), self._stream())
        if isinstance(adapter, _native.HostAdapter):
            self.load_adapter(adapter, id=id)  # nobody can write to it, so a copy is as good
            return
        self._loans.lend(_targets_of(adapter), operator.index(id), False, self._install, is_trainable=is_trainable)

    def follow_adapter(self, adapter: Mapping[str, Lora], /, *, id: int | None = None) -> int:
        """As `load_adapter`, but every call copies these arrays again, so that it follows later writes to them.

        They are on the layer's device, of any float type and strides. So an optimiser can keep them in float32.
        """
        return self._loans.lend(_targets_of(adapter), id, True, self._install, refreshed=True)

    def _stage_over(self, id: int, adapter: Adapter, /) -> _native.StagedAdapter:
        """As `_stage_adapter`, to replace `id` by arrays that are known to be finite and last until the commit."""
        return self._pool.stage_over(adapter_to_native(adapter), id, self._stream())

    def _copy_to_host(self, id: int, /) -> _native.HostAdapter:
        return self._pool.copy_to_host(id, self._stream())

    def _attach_unwatched(self, id: int, adapter: Adapter, /) -> None:
        """For finite arrays that the caller keeps alive and never moves, so that no call need look at them."""
        self._loans.change(lambda: self._pool.attach(_targets_of(adapter), id, self._stream()))

    def _install(self, targets: Targets, id: int | None, followed: bool) -> int:
        self._borrows = True
        return (self._pool.follow if followed else self._pool.attach)(targets, id, self._stream())

    def unload_adapter(self, id: int, /) -> None:
        self._loans.unload(id, self._remove)

    def _remove(self, id: int) -> None:
        self._pool.unload(id, self._stream())

    def _follow_adapter(self, adapter: Adapter, /, *, id: int | None = None) -> int:
        """As `load_adapter`, but `_refresh_adapters` can copy these arrays again. They may hold NaN."""
        return self._loans.lend(_targets_of(adapter), id, True, self._install)

    def _refresh_adapters(self, ids: Sequence[int], expert_ids: Any = None, adapter_ids: Any = None) -> None:
        """Copies followed adapters again, in stream order. It does not wait, and can be captured.

        Given a call's `expert_ids` [T, k], and perhaps its `adapter_ids` [T], it copies only what that call reads.
        """
        self._pool.refresh(ids, expert_ids, adapter_ids, self._begin_call())

    def _stage_adapter(self, adapter: Adapter, /) -> _native.StagedAdapter:
        """Does all of `load_adapter` that can fail, and changes nothing; see `commit_adapters`."""
        return self._pool.stage(adapter_to_native(adapter), self._stream())

    def weights_changed(self) -> None:
        """Makes any copy of the weights follow a write that torch does not count. Captured graphs stay valid."""
        self._weight_changes += 1
        self._copy_weights()

    def _copy_weights(self) -> None:
        """For a caller who does not know of a write, and so must not make an outstanding backward raise."""
        stream = self._stream()
        captured = self._tie_to_graph(stream)
        self._weights.check(after_write=not captured)
        if captured:  # the copy runs only later
            self._native.weights_changed(stream)
            return
        with self._weight_writes.following():
            self._native.weights_changed(stream)

    def take_faults(self) -> Fault:
        """Waits for the stream, then returns and clears what a later call would raise for: bad ids on the GPU."""
        return Fault(self._native.take_faults(self._stream()))

    def _stream(self) -> int:
        return 0 if self._gpu < 0 else current_stream(self._gpu)

    def _begin_call(self) -> int:
        """Brings the layer up to date with the arrays that it borrows, and returns the stream to run on."""
        stream = 0 if self._gpu < 0 else current_stream(self._gpu)
        if stream and self._tie_to_graph(stream):
            self._follow_moves()  # writes are followed before each replay
        elif self._borrows:
            self._follow_arrays()
        if self._loans.refreshed:
            self._pool.refresh(self._loans.refreshed, None, None, stream)
        return stream

    def _begin_backward(self) -> int:
        """As `_begin_call`, but the copies keep the values that the forward read."""
        stream = self._stream()
        self._tie_to_graph(stream)
        self._follow_moves()
        return stream

    def _tie_to_graph(self, stream: int) -> bool:
        """If the stream is being captured, its graph keeps this layer, and brings it up to date for each replay."""
        capture = stream and _native.capture_id(self._gpu, stream)  # the default stream cannot be captured
        if capture:
            _graphs.check_replays(capture, self._handle, self._follow_arrays)
        return bool(capture)

    def _follow_arrays(self) -> None:
        self._follow_moves()
        if self._weight_writes.have_happened():
            self._follow_writes()

    def _follow_writes(self) -> None:
        self.weights_changed()

    def _follow_moves(self) -> None:
        self._weights.check()
        if self._loans.places.have_moved():
            self._loans.follow_moves(self._install, self._remove)

    def _release_weights(self, tensors: Sequence[Any]) -> None:
        """For quantised tensors that the back end has repacked, and that their owner is about to free."""
        self._weights.release(tensors)
        self._weight_writes = Writes()

    def _forward(self, kind: Kind, arrays: dict[str, Any]) -> None:
        if kind.is_tracing():
            from ._torch import forward

            forward(self._handle, arrays)
        else:
            self._run_forward(arrays)

    def _run_forward(self, arrays: dict[str, Any]) -> None:
        self._native.forward(arrays, self._begin_call())

    def _weight_arrays(self) -> list[Any]:
        """Those in which torch would count a write to the weights."""
        return [array.held for array in self._weights.arrays.values()]

    def _factors(self, id: int, targets: Mapping[str, Sequence[Term]]) -> Factors:
        return Factors(id, targets, self.device, self._has_gate_and_up)

    def _factors_of(self, ids: Container[int] | None) -> list[Factors]:
        """Of those of these adapters, or of all, that read the caller's arrays."""
        return self._loans.factors(ids, self._factors)

    def _may_need_gradient(self, kind: Kind, arrays: dict[str, Any], adapter_ids: object) -> bool:
        """For a call in autograd's mode. It does not look at which of the lent adapters the call uses."""
        lent = () if adapter_ids is None else self._loans.parameters if kind.is_tracing() else self._loans.trainable
        for array in (*arrays.values(), *lent):
            if not isinstance(array, int) and getattr(array, "requires_grad", False):
                return True
        return type(adapter_ids) is Chosen and not kind.is_tracing()

    def _differentiate(
        self, kind: Kind, arrays: dict[str, Any], adapter_ids: object, refusal: str | None = None
    ) -> list[Any]:
        """As `_forward`, but it returns the outputs with their grad_fn. `refusal` says why they can have none."""
        if kind.is_tracing():
            from ._compiled_autograd import trace

            return trace(self, arrays, refusal)
        from ._autograd import differentiate

        return differentiate(self, arrays, adapter_ids, refusal)

    def _refuse_gradients(self, kind: Kind, arrays: dict[str, Any], adapter_ids: object, what: str) -> None:
        if kind.is_grad_enabled() and self._may_need_gradient(kind, arrays, adapter_ids):
            raise UnsupportedError(no_gradient("x", what))

    def _output(self, kind: Kind, x: Any, out: Array | None, dtype: str | None = None) -> Any:
        if out is not None:
            return as_written(out, "out")
        if self._terms:
            return kind.empty(x, (*x.shape[:-1], self._terms, x.shape[-1]), dtype)
        return kind.empty(x, x.shape, dtype) if dtype else kind.empty_like(x)

    @staticmethod
    def _arrays(
        x: Any,
        adapter_ids: Any,
        adapter_enabled: Ids | None,
        adapter_ranks: Ids | None,
        routing: Routing | None,
        workspace: Array | None,
    ) -> dict[str, Any]:
        arrays = {"input": x}
        if type(adapter_ids) is Chosen:
            adapter_ids = adapter_ids.ids
        if isinstance(adapter_ids, Requests):
            arrays["seg_indptr"] = as_ids(adapter_ids.seg_indptr, "seg_indptr")
            arrays["req_to_lora"] = as_ids(adapter_ids.req_to_lora, "req_to_lora")
        elif adapter_ids is not None:
            arrays["adapter_ids"] = _token_ids(adapter_ids, x)
        if adapter_enabled is not None:
            arrays["adapter_enabled"] = as_ids(adapter_enabled, "adapter_enabled")
        if adapter_ranks is not None:
            arrays["adapter_ranks"] = as_ids(adapter_ranks, "adapter_ranks")
        if routing is not None:
            ids, weights = routing
            arrays["expert_ids"] = as_ids(ids, "expert_ids")
            arrays["expert_weights"] = as_floats(weights, "expert_weights", x)
        if workspace is not None:
            arrays["workspace"] = workspace
        return arrays
