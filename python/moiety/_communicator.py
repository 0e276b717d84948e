"""A torch.distributed process group as moiety's transport."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, Literal

from . import _native
from ._arrays import current_stream
from ._errors import Error, InvalidArgumentError, UnsupportedError

DEFAULT_TIMEOUT = 300.0
Transport = Literal["auto", "nccl", "torch"]
_Messages = Sequence[tuple[int, _native.View]]
_TAG = 0x6D6F  # keeps these messages apart from the program's own


class _TorchTransport:
    """What `_native.Communicator.over` calls. A group that cannot reach a GPU's memory gets copies on the host."""

    _on_gpus: ClassVar[weakref.WeakSet[_TorchTransport]] = weakref.WeakSet()

    def __init__(self, group: Any, device: str, through_host: bool, timeout: float) -> None:
        self._torch, self._dist = importlib.import_module("torch"), importlib.import_module("torch.distributed")
        self._group = weakref.ref(group)  # so that destroying the group also frees this
        self._rank, self._ranks = group.rank(), self._dist.get_process_group_ranks(group)
        self._gpu = int(device.partition(":")[2] or -1)
        self._through_host, self._timeout = through_host, timeout
        self._tickets = itertools.count()
        self._pending: dict[int, tuple[list[Any], list[tuple[Any, Any]]]] = {}  # works, and the copies that follow them
        if not through_host:
            self._on_gpus.add(self)

    def _live_group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group was destroyed")
        return group

    def _on(self, stream: int) -> Any:
        if self._gpu < 0 or stream == current_stream(self._gpu):
            return contextlib.nullcontext()
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, self._gpu) if stream else cuda.default_stream(self._gpu))

    def _follow_other_groups(self) -> None:
        """Two groups' NCCL kernels may deadlock unless all GPUs run them in one order. Only the stream waits here."""
        for other in list(self._on_gpus):
            if other is not self and other._gpu == self._gpu and not self._through_host:
                for works, _ in list(other._pending.values()):
                    for work in works:
                        work.wait()

    def _ticket(self, works: list[Any], copies: list[tuple[Any, Any]]) -> int:
        ticket = next(self._tickets)
        self._pending[ticket] = (works, copies)
        return ticket

    def exchange(self, sends: _Messages, receives: _Messages, stream: int) -> int:
        dist, group = self._dist, self._live_group()
        with self._on(stream):
            self._follow_other_groups()
            own = [[view.torch() for peer, view in side if peer == self._rank] for side in (receives, sends)]
            for to, source in zip(*own, strict=True):
                to.copy_(source)
            operations, copies = [], []
            for function, messages in ((dist.irecv, receives), (dist.isend, sends)):
                for peer, view in messages:
                    if peer == self._rank:
                        continue
                    tensor = given = view.torch()
                    if self._through_host and self._gpu >= 0:
                        tensor = given.cpu() if function is dist.isend else self._torch.empty_like(given, device="cpu")
                        copies += [(given, tensor)] if function is dist.irecv else []
                    operations.append(dist.P2POp(function, tensor, self._ranks[peer], group, _TAG))
            return self._ticket(dist.batch_isend_irecv(operations) if operations else [], copies)

    def all_reduce(self, values: _native.View, stream: int) -> int:
        with self._on(stream):
            self._follow_other_groups()
            given = values.torch()
            if not self._through_host:
                return self._ticket([self._live_group().allreduce([given])], [])
            # A sum that has timed out may go on writing, so it gets memory that it keeps alive itself.
            tensor = given.to("cpu", copy=True)
            options = self._dist.AllreduceOptions()
            options.timeout = timedelta(seconds=self._timeout)
            return self._ticket([self._live_group().allreduce([tensor], options)], [(given, tensor)])

    def wait(self, ticket: int, stream: int) -> None:
        works, copies = self._pending.pop(ticket)
        deadline = time.monotonic() + self._timeout
        try:
            with self._on(stream):
                for index in range(len(works)):
                    # With a time-out a GPU's transfer would block the host. There, the group's own applies.
                    limit = [timedelta(seconds=max(deadline - time.monotonic(), 0.001))] if self._through_host else []
                    works[index].wait(*limit)
                for to, source in copies:
                    to.copy_(source)
        finally:
            works.clear()  # a traceback must not keep transfers going, into memory that is about to be freed

    def abort(self) -> None:
        self._pending.clear()


def _backend_for(group: Any, kind: str) -> str | None:
    config = importlib.import_module("torch.distributed").get_backend_config(group)
    return dict(pair.split(":") for pair in config.split(",")).get(kind)


def _share_nccl_id(group: Any, device: str) -> bytes | str:
    """The first rank's id, or its reason for having none."""
    torch, dist = importlib.import_module("torch"), importlib.import_module("torch.distributed")
    found: list[bytes | str] = [b""]
    if group.rank() == 0:
        try:
            found[0] = _native.make_nccl_id()
        except Error as error:
            found[0] = str(error)
    with torch.cuda.device(device):
        dist.broadcast_object_list(found, dist.get_global_rank(group, 0), group)
    return found[0]


def _device_for(group: Any, device: object) -> str:
    if device is None:
        device = "cuda" if _native.best_device() != "cpu" or not _backend_for(group, "cpu") else "cpu"
    if str(device) == "cuda":
        return f"cuda:{importlib.import_module('torch').cuda.current_device()}"
    return "cpu" if str(device).startswith("cpu") else str(device)


def _check_group(group: object, name: str) -> None:
    try:
        valid = isinstance(group, importlib.import_module("torch.distributed").ProcessGroup)
    except ImportError:
        valid = False
    if not valid:
        raise InvalidArgumentError(
            f"{name}: expected a torch.distributed process group that this process is in, got {group!r}"
        )


class Communicator:
    """How a layer reaches the ranks of a process group. Layers make one themselves when they are given a group.

    Every rank makes it at once. `transport` "nccl" makes a NCCL communicator of moiety's own, and "torch" sends through
    the group; "auto" is "nccl" for a GPU and a group that uses NCCL. `timeout` is in seconds.
    """

    def __init__(
        self, group: Any, device: object = None, *, transport: Transport = "auto", timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        _check_group(group, "group")
        if transport not in ("auto", "nccl", "torch"):
            raise InvalidArgumentError(f"transport: expected 'auto', 'nccl' or 'torch', got {transport!r}")
        if not 0 < timeout < timedelta(days=365).total_seconds():
            raise InvalidArgumentError(f"timeout: expected more than 0 seconds and under a year, got {timeout}")
        name = _device_for(group, device)
        backend = _backend_for(group, name.partition(":")[0])
        if name == "cpu" and transport == "nccl":
            raise InvalidArgumentError("device: NCCL needs a GPU, not the CPU")
        through_host = name == "cpu" or backend in (None, "gloo")
        if through_host and not _backend_for(group, "cpu"):
            raise InvalidArgumentError(f"device: it is {name}, and the process group cannot send from there")

        wants_nccl = transport == "nccl" or (transport == "auto" and backend == "nccl")
        nccl_id = _share_nccl_id(group, name) if wants_nccl else ""
        if isinstance(nccl_id, bytes):
            self._native = _native.Communicator.nccl(nccl_id, group.rank(), group.size(), name, timeout)
        elif transport == "nccl":
            raise UnsupportedError(nccl_id)
        else:
            over = _TorchTransport(group, name, through_host, timeout)
            self._native = _native.Communicator.over(over, group.rank(), group.size(), name, through_host)
        self._native.group = weakref.ref(group)
        self.transport: Transport = "nccl" if isinstance(nccl_id, bytes) else "torch"

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def device(self) -> str:
        return self._native.device

    def check(self) -> None:
        """Raises `CommunicationError` if a transfer has failed or the ranks are out of step. It does not wait."""
        self._native.check()


_SHARED: weakref.WeakKeyDictionary[Any, dict[tuple[str, float], Communicator]] = weakref.WeakKeyDictionary()


def communicator_for(group: Any, name: str, device: object, timeout: float | None) -> Communicator:
    """All the layers of a process group share one."""
    if isinstance(group, Communicator):
        if timeout is not None:
            raise InvalidArgumentError(f"timeout: {name} is a Communicator, which has its own")
        return group
    _check_group(group, name)
    key = (_device_for(group, device), DEFAULT_TIMEOUT if timeout is None else timeout)
    made = _SHARED.setdefault(group, {})
    if key not in made:
        made[key] = Communicator(group, key[0], timeout=key[1])
    return made[key]
