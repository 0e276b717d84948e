"""What `Layer` and `Experts` share: options, the adapter pool, and the arguments of a call."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any, Generic, TypedDict, TypeVar

from . import _native
from ._arrays import Array, Ids, Kind, as_floats, as_ids, as_written, current_stream, hold, kind_of, torch_using_gpu
from ._config import ExpertsConfig, Fault, Lora, Requests, Routing
from ._errors import InvalidArgumentError
from ._extending import Hook, hook_to_native
from ._handles import handle_for

Adapter = Mapping[str, Lora] | _native.HostAdapter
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


def wait_for(weights: Mapping[str, Any]) -> None:
    """Making a layer may read its weights outside torch's stream, where they may still be being written."""
    if torch := torch_using_gpu():
        for device in {tensor.device for tensor in weights.values() if getattr(tensor, "is_cuda", False)}:
            torch.cuda.current_stream(device).synchronize()


def adapter_to_native(adapter: Adapter) -> _native.Adapter:
    if isinstance(adapter, _native.HostAdapter):
        return adapter
    if not isinstance(adapter, Mapping) or not all(isinstance(lora, Lora) for lora in adapter.values()):
        raise InvalidArgumentError("adapter: expected a mapping from targets, such as 'down', to moiety.Lora")
    return {
        target: (hold(lora.a, f"{target}.a"), hold(lora.b, f"{target}.b"), float(lora.scale))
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


class Block(Generic[NativeT]):
    def __init__(self, native: NativeT, config: ExpertsConfig, borrowed: object) -> None:
        self._native = native
        self._borrowed = borrowed  # the weights and hooks that `native` uses without owning them
        self._terms = config.top_k if config.no_combine else 0
        self._gpu = int(native.device.partition(":")[2] or -1)
        self._handle = handle_for(self)
        self._attached: dict[int, object] = {}
        self._pool_lock = threading.Lock()  # keeps `_attached` in step with the pool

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
        return self._native.max_adapters

    @property
    def adapters(self) -> list[int]:
        """The ids that are in use."""
        return self._native.adapter_ids()

    def adapter_bytes(self, adapter: Adapter | None = None) -> int:
        """The memory that loading `adapter` would take, or without it the memory that the loaded ones take."""
        return self._native.adapter_bytes() if adapter is None else self._native.bytes_for(adapter_to_native(adapter))

    def workspace_bytes(self, tokens: int) -> int:
        """The scratch memory of a call with up to so many tokens."""
        return self._native.workspace_bytes(tokens)

    def load_adapter(self, adapter: Adapter, /, *, id: int | None = None) -> int:
        """Copies an adapter into slot `id`, full or free, or else the lowest free one, and returns its id.

        Its targets are "gate", "up", "down", "shared_gate", "shared_up", "shared_down", "router",
        "shared_expert_gate", "latent_in" and "latent_out". If it raises, nothing has changed.
        """
        targets = adapter_to_native(adapter)
        with self._pool_lock:
            id = self._native.load(targets, id, self._stream())
            self._attached.pop(id, None)
        return id

    def replace_adapter(self, id: int, adapter: Adapter, /) -> None:
        """`load_adapter` into slot `id`. A call, or a replay of a captured one, sees the old adapter or the new."""
        self.load_adapter(adapter, id=id)

    def attach_adapter(self, id: int, adapter: Adapter, /, *, check_finite: bool = True) -> None:
        """Makes slot `id` read these arrays in place, so that it follows later writes to them.

        They must have the weights' dtype and device, and stay finite: NaN would harm other adapters' tokens.
        """
        targets = adapter_to_native(adapter)
        with self._pool_lock:
            self._native.attach(targets, id, check_finite, self._stream())
            self._attached[id] = targets

    def unload_adapter(self, id: int, /) -> None:
        with self._pool_lock:
            self._native.unload(id, self._stream())
            self._attached.pop(id, None)

    def weights_changed(self) -> None:
        """Call it after writing to the weights, so that any copy of them follows. Captured graphs stay valid."""
        self._native.weights_changed(self._stream())

    def take_faults(self) -> Fault:
        """Waits for the stream, then returns and clears what earlier calls found wrong with ids on the GPU."""
        return Fault(self._native.take_faults(self._stream()))

    def _stream(self) -> int:
        return 0 if self._gpu < 0 else current_stream(self._gpu)

    def _forward(self, kind: Kind, arrays: dict[str, Any]) -> None:
        if kind.is_tracing():
            from ._torch import forward

            forward(self._handle, arrays)
        else:
            self._native.forward(arrays, self._stream())

    def _output(self, kind: Kind, x: Any, out: Array | None, dtype: str | None = None) -> Any:
        if out is not None:
            return as_written(out, "out")
        if self._terms:
            return kind.empty(x, (*x.shape[:-1], self._terms, x.shape[-1]), dtype)
        return kind.empty(x, x.shape, dtype) if dtype else kind.empty_like(x)

    @staticmethod
    def _arrays(
        x: Any,
        adapter_ids: Ids | int | Requests | None,
        adapter_enabled: Ids | None,
        adapter_ranks: Ids | None,
        routing: Routing | None,
        workspace: Array | None,
    ) -> dict[str, Any]:
        arrays = {"input": x}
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
            arrays["expert_weights"] = as_floats(weights, "expert_weights")
        if workspace is not None:
            arrays["workspace"] = workspace
        return arrays
