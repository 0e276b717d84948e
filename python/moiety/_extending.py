"""Hooks and back ends written in Python."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import Array, Kind, KindName, Tensors, Torch, kind_named, kind_of
from ._config import ExpertsConfig, experts_config_from_native

_Views = Mapping[str, _native.View]


class HookCall:
    """What a hook sees: arrays of the input's kind on the CPU, and torch tensors on a GPU. They are not copies.

    For the shared expert k is 1. Rows of skipped pairs hold anything, and are not read afterwards.
    """

    __slots__ = ("_input", "_kind", "_values", "batch", "shared", "stream")

    def __init__(
        self, like: object, batch: _Views, shared: bool, input: _native.View, values: _native.View, stream: int
    ) -> None:
        self._kind = Torch() if values.on_gpu else kind_of(like, "input")
        self._input = input
        self._values = self._kind.wrap(values)
        self.batch = Tensors(batch, self._kind)
        """The call's arrays: "input", "expert_ids", "expert_weights", "adapter_ids" and so on."""
        self.shared = shared
        """This call is for the shared expert, not the routed ones."""
        self.stream = stream
        """The cudaStream_t where GPU work belongs. It is torch's current stream."""

    @property
    def input(self) -> Any:
        """The projection's: [T, H] for gate and up, [T, k, I] for down."""
        return self._kind.wrap(self._input)

    @property
    def values(self) -> Any:
        """float32, to change or assign to: [T, k, 2I] with gate first ([T, k, I] ungated), or [T, k, H]."""
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        if values is not self._values:
            self._values[...] = values


Hook = Callable[[HookCall], object]


def hook_to_native(hook: Hook | None) -> Callable[..., object] | None:
    return None if hook is None else lambda *arguments: hook(HookCall(*arguments))


@dataclass(frozen=True, eq=False)
class Problem:
    """What is fixed when a layer is made, already validated."""

    device: str
    config: ExpertsConfig
    weights: Tensors
    """"routed.gate", "routed.up", "routed.down", "routed.down_bias", "shared.up" and so on, where the layer has them.
    They are valid while the layer lives."""
    threads: int


class Call:
    """One call of a back end, already validated, with at least one token. On a GPU the ids' values are unchecked."""

    def __init__(self, running: _native.RunningCall, batch: Tensors, stream: int) -> None:
        self._running = running
        self.batch = batch
        """"input", "expert_ids", "expert_weights" and "output"; "expert_map" and "shared_weights" where given."""
        self.stream = stream

    def after_gate_up(self, input: Array, values: Array, *, shared: bool = False) -> None:
        """Lets adapters and hooks change `values`, float32 [T, k, 2I], in place. `input` is [T, H]."""
        self._running.run_hook(False, shared, input, values)

    def after_down(self, input: Array, values: Array, *, shared: bool = False) -> None:
        """As `after_gate_up`, for `values` [T, k, H] before the routing weights. `input` is [T, k, I]."""
        self._running.run_hook(True, shared, input, values)


class Runner(abc.ABC):
    """A back end made ready for one problem."""

    @abc.abstractmethod
    def run(self, call: Call) -> None:
        """Fills `call.batch["output"]`, which may be the input. Threads may call it at once."""

    def weights_changed(self) -> None:  # noqa: B027
        """For a runner that keeps a copy of the weights."""


class Backend(abc.ABC):
    """Runs experts. It needs to know nothing of adapters: they reach it through `Call`'s two hooks."""

    name: str
    kind: KindName = "numpy"
    """The kind of array that it is given."""

    @abc.abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """The reason why it cannot run `problem`, or None if it can."""

    @abc.abstractmethod
    def prepare(self, problem: Problem) -> Runner: ...


class _NativeRunner:
    def __init__(self, runner: Runner, kind: Kind) -> None:
        self._runner, self._kind = runner, kind
        self.weights_changed = runner.weights_changed

    def run(self, running: _native.RunningCall, batch: _Views, stream: int) -> None:
        self._runner.run(Call(running, Tensors(batch, self._kind), stream))


class _NativeBackend:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._kind = backend, kind_named(backend.kind)

    def _problem(self, device: str, config: Mapping[str, Any], weights: _Views, threads: int) -> Problem:
        return Problem(device, experts_config_from_native(config), Tensors(weights, self._kind), threads)

    def why_not(self, *problem: Any) -> str | None:
        return self._backend.why_not(self._problem(*problem))

    def prepare(self, *problem: Any) -> _NativeRunner:
        return _NativeRunner(self._backend.prepare(self._problem(*problem)), self._kind)


def register_backend(backend: Backend) -> None:
    """Lets `backend=` name it, in place of any registered under that name. "auto" tries it after the built-in ones."""
    _native.register_backend(backend.name, _NativeBackend(backend))


def backend_names() -> list[str]:
    return _native.backend_names()
