"""A layer over several ranks: its options, its calls in steps, and dispatchers written in Python."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypedDict, cast

from . import _native
from ._arrays import ArrayT, Tensors, Torch, as_floats, as_ids
from ._block import Options, options_to_native
from ._communicator import communicator_for
from ._config import Routing
from ._errors import InvalidArgumentError


class ParallelOptions(TypedDict, total=False):
    """With either group, making the layer, calling it and changing its adapters are collective."""

    expert_group: Any
    """A torch.distributed process group or a `Communicator`, whose ranks hold different experts."""
    tensor_group: Any
    """The same, for ranks that hold slices of the same experts."""
    dispatcher: str
    """With "standard", the default, every rank passes the same tokens; with "all_gather", "all_to_all", "low_latency"
    and "auto", its own. Or a registered name."""
    placement: Sequence[Sequence[int]] | None
    """The experts of each rank of `expert_group`. Several may hold the same one. By default, nearly equal runs."""
    capacity: int
    """The most tokens that a rank may pass. Calls then never wait for the host. "low_latency" and "auto" take 128."""
    peer_capacity: int
    """The most of those that may go to any one rank; by default all."""
    payload: Literal["plain", "fp8", "nvfp4"]
    reduction: Literal["all_reduce", "reduce_scatter", "none"]
    overlap: Literal["none", "single_batch", "two_batch"]
    fully_sharded_adapters: bool
    timeout: float | None
    """In seconds; 300 by default."""


class LayerOptions(Options, ParallelOptions, total=False):
    """The keyword arguments of a whole layer."""


def reason_of(error: Exception) -> str:
    """As UTF-8, which the paths in a message need not be."""
    return str(error).encode(errors="replace").decode()


class Ranks:
    """The communicators of a layer, which may have none."""

    def __init__(self, options: Mapping[str, Any], device: object) -> None:
        if device is None and options.get("backend") in ("cpu", "reference"):
            device = "cpu"
        names = [name for name in ("tensor_group", "expert_group") if options.get(name) is not None]
        found = {name: communicator_for(options[name], name, device, options.get("timeout")) for name in names}
        self.groups = {name: communicator._native for name, communicator in found.items()}
        self.rank, self.size = 0, 1
        for communicator in found.values():
            self.rank, self.size = self.rank + self.size * communicator.rank, self.size * communicator.size
        self.scatters = bool(found) and options.get("reduction") == "reduce_scatter"

    def options_to_native(self, options: Mapping[str, Any], **more: object) -> dict[str, object]:
        parallel = ParallelOptions.__annotations__
        others = cast("Options", {name: value for name, value in options.items() if name not in parallel})
        native = {name: options[name] for name in parallel if options.get(name) is not None}
        native.pop("timeout", None)  # the communicators have taken it
        if "placement" in native:
            native["placement"] = [as_ids(experts, "placement").tolist() for experts in native["placement"]]
        return options_to_native(others, **more) | native | self.groups

    @contextlib.contextmanager
    def together(self, stream: int = 0) -> Iterator[None]:
        """For a collective step. If it raises before the other ranks have heard from this one, theirs does too."""
        sent = _native.headers_sent()
        try:
            yield
        except Exception as error:
            if self.groups and _native.headers_sent() == sent:
                _native.report_failure(self.groups, reason_of(error), stream)
            raise

    def token_counts(self, given: Sequence[int] | None, tokens: int) -> list[int]:
        if given is None:
            ends = [tokens * rank // self.size for rank in range(self.size + 1)] if self.scatters else [0]
            return [end - begin for begin, end in itertools.pairwise(ends)]
        counts: list[int] = as_ids(given, "token_counts").tolist()
        if self.scatters and (len(counts) != self.size or min(counts) < 0):
            raise InvalidArgumentError(f"token_counts: expected a count for each of {self.size} ranks, got {counts}")
        return counts


class PendingCall(Generic[ArrayT]):
    """A call between its steps. Other work, and steps of other calls, may come between them, in the same order on every
    rank. All steps run on the stream of the first. Leave the call's arrays alone until `combine`."""

    def __init__(self, layer: object, steps: _native.Steps, output: ArrayT, error: Exception | None = None) -> None:
        self._steps: _native.Steps | None = steps
        self._layer, self._output, self._error = layer, output, error

    def run_experts(self) -> None:
        """Waits for the tokens, runs this rank's experts, and starts to return the results."""
        self._live_steps().run_experts()

    def combine(self) -> ArrayT:
        """Waits for the results, and returns the output. It runs the experts first, if they have not run."""
        steps, self._steps = self._live_steps(), None
        try:
            steps.combine()
        except InvalidArgumentError:
            if self._error is None:
                raise
            raise self._error from None
        return self._output

    def _live_steps(self) -> _native.Steps:
        if self._steps is None:
            raise InvalidArgumentError("this call has ended")
        return self._steps


class Rows(NamedTuple):
    """Tokens with their routing and, unless the layer has no adapter slots, their adapter ids."""

    x: Any
    routing: Routing
    adapter_ids: Any


class DispatchCall:
    """This rank's part of one call, in torch tensors that are valid until it ends. It may have no tokens."""

    def __init__(
        self,
        running: _native.RunningDispatch,
        batch: Mapping[str, _native.View],
        communicator: _native.Communicator,
        owners: _native.View,
    ) -> None:
        tensors = Tensors(batch, Torch())
        self._running, self._output = running, tensors["output"]
        routing = Routing(tensors["expert_ids"], tensors["expert_weights"])
        self.rows = Rows(tensors["input"], routing, tensors.get("adapter_ids"))
        self.group = communicator.group()
        """The process group of `expert_group`."""
        self.owners = owners.torch()
        """The rank of `group` that holds each expert id. Further copies of replicated experts have ids from E up."""
        self.state: Any = None
        """For the dispatcher to carry from `dispatch` to `combine`."""

    def run_experts(self, rows: Rows) -> Any:
        """Each row's weighted sum over those of its experts that this rank holds."""
        x, (ids, weights), adapter_ids = rows
        output = x.new_empty((len(x), *self._output.shape[1:]))
        arrays = {"input": as_floats(x, "x"), "output": output, "expert_ids": as_ids(ids, "expert_ids")}
        arrays["expert_weights"] = as_floats(weights, "expert_weights")
        if adapter_ids is not None:
            arrays["adapter_ids"] = as_ids(adapter_ids, "adapter_ids")
        self._running.run_experts(arrays)
        return output

    def _finish(self, output: Any) -> None:
        if getattr(output, "shape", None) != self._output.shape:
            raise InvalidArgumentError(f"dispatcher: expected it to return a tensor of {list(self._output.shape)}")
        self._output.copy_(output)


class Dispatcher(abc.ABC):
    """Moves tokens over the expert group. The layer sees to the tensor group and the shared expert."""

    name: str
    same_tokens = False
    """Every rank passes the same tokens, and `dispatch` returns them as they are."""

    @abc.abstractmethod
    def dispatch(self, call: DispatchCall) -> Rows:
        """The rows for this rank's experts. Those that they name and that are elsewhere are skipped."""

    @abc.abstractmethod
    def combine(self, call: DispatchCall, results: Any) -> Any:
        """From the experts' results for those rows to the output for `call.rows`."""


class _Trip:
    def __init__(self, dispatcher: Dispatcher, call: DispatchCall) -> None:
        self._dispatcher, self._call = dispatcher, call
        self._rows = dispatcher.dispatch(call)

    def run_experts(self) -> None:
        self._results = self._call.run_experts(self._rows)

    def combine(self) -> None:
        self._call._finish(self._dispatcher.combine(self._call, self._results))


class _FusedTrip(NamedTuple):
    run: Callable[[DispatchCall], Any]
    call: DispatchCall

    def combine(self) -> None:
        self.call._finish(self.run(self.call))


def register_dispatcher(dispatcher: Dispatcher) -> None:
    """Lets `dispatcher=` name it, in place of any registered under that name."""
    _native.register_dispatcher(
        dispatcher.name, lambda *call: _Trip(dispatcher, DispatchCall(*call)), dispatcher.same_tokens
    )


def register_fused_dispatch(dispatcher: str, backend: str, run: Callable[[DispatchCall], Any]) -> None:
    """Layers with this dispatcher and back end call `run` in place of dispatch, experts and combine, for the output."""
    _native.register_fused_dispatch(dispatcher, backend, lambda *call: _FusedTrip(run, DispatchCall(*call)))


def dispatcher_names() -> list[str]:
    return _native.dispatcher_names()
