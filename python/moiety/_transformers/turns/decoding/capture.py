"""Captures a step in a CUDA graph, after a trial run has shown that it can be."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...._graphs import skip_checks
from .streams import Streams, lend_streams

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
# torch allows a process one capture, during which no thread may draw random numbers on that GPU.
not_capturing = threading.RLock()


class HostTraffic(TorchDispatchMode):
    """Notes the first operator that makes the host wait for the device, or sends it data. No graph can hold one.

    A capture would fail there too, but may leave torch's allocator and random generator unusable.
    """

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device = device
        self.found: str | None = None
        self.storages: set[int] = set()  # the addresses of those that any operator has read

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        read = (it for it in tree_leaves((args, kwargs)) if type(it) is torch.Tensor)
        self.storages.update(it.untyped_storage().data_ptr() for it in read)
        if self.found is None and self._is_traffic(operator, args, result):
            self.found = "torch.tensor" if operator.overloadpacket is _aten.lift_fresh else str(operator)
        return result

    def _is_traffic(self, operator: Any, arguments: Any, result: Any) -> bool:
        tensors = [it for it in tree_leaves((arguments, result)) if isinstance(it, torch.Tensor)]
        devices, kind = {it.device for it in tensors}, operator.overloadpacket
        if self._device not in devices:
            return False
        if kind is _aten.lift_fresh or (kind in (_aten._to_copy, _aten.copy_) and len(devices) > 1):
            return True
        if kind in _INDEXING:
            return any(it is not None and (it.dtype == torch.bool or it.device != self._device) for it in arguments[1])
        return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class NumbersOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)`, as in the mask of eager attention, copies from the host. A fill does not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class CudaGraph:
    """The seam to CUDA. Tests on a CPU put another class in its place."""

    @staticmethod
    def serves(device: Any) -> bool:
        return bool(device.type == "cuda")

    @staticmethod
    def memory_of(device: Any) -> int:
        return int(torch.cuda.get_device_properties(device).total_memory)

    streams_for = staticmethod(lend_streams)

    @staticmethod
    @contextmanager
    def recording(streams: Streams) -> Iterator[None]:
        """Goes around the trial run and the capture, so that libraries have set up the stream before it is captured."""
        stream, own = streams.main, torch.cuda.current_stream(streams.main.device)
        with not_capturing, torch.cuda.device(stream.device), torch.cuda.stream(stream):
            streams.make_workspaces()
            stream.wait_stream(own)
            try:
                yield
            finally:
                own.wait_stream(stream)

    def __init__(self, step: Callable[[], Any], sharing: CudaGraph | None) -> None:
        """It takes its temporary memory from the pool of `sharing`. Only one of them may run at a time."""
        self._graph = torch.cuda.CUDAGraph()
        pool, collects = None if sharing is None else sharing._graph.pool(), gc.isenabled()
        torch.cuda.current_stream().synchronize()
        if sharing is None:  # frees the pools of earlier graphs, which torch cannot do during a capture
            torch.cuda.empty_cache()
        gc.disable()  # a destructor that frees GPU memory would end the capture
        try:
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._output = step()
            except BaseException:
                with suppress(RuntimeError):  # the first error says why
                    self._graph.capture_end()
                raise
            self._graph.capture_end()
        finally:
            if collects:
                gc.enable()

    def replay(self, checked: bool) -> Any:
        """The step's result, which the next replay overwrites. Checks take about as long as a small model's step."""
        skip_checks(self._graph, not checked)
        self._graph.replay()
        return self._output
