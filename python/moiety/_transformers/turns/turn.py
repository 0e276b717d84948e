"""Makes the calls and changes of one model take turns, on the host and on its GPUs."""

from __future__ import annotations

import enum
import os
import threading
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import skip_code

from ..._errors import InvalidArgumentError
from ..._graphs import guard_replays, is_capturing, wait_for_gpu
from .choices import Choices
from .scopes import inherited_settings, scope_of

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def runs_around_compiled_code(function: FunctionT) -> FunctionT:
    """torch.compile starts below this function, so it can hold a lock. Inside compiled code it is traced as usual."""
    skip_code(function.__code__)
    return function


class Use(enum.Enum):
    HOLD = enum.auto()
    REPLAY = enum.auto()  # of a CUDA graph, which has its adapters already
    CALL = enum.auto()
    LAYER = enum.auto()  # a part of a call that has not taken the turn as a whole, as a compiled function cannot
    SWITCH = enum.auto()  # alters which adapters apply
    CHANGE = enum.auto()  # writes or frees what calls read


class Local(threading.local):
    """What belongs to one thread's present call. No other thread sees it, not even in compiled code."""

    def __init__(self) -> None:
        self.held: object = None  # stands for the outermost use of the turn
        self.calling = False
        self.changing = False
        self.generation: object = None  # stands for the present call of `generate`
        self.names: Sequence[str] | None = None
        self.name_count = 0  # compiled code reads this, so that it does not depend on the names themselves
        self.copies: int | None = 1  # the rows that `generate` may make of each sequence; None for any number

    def set_names(self, names: Sequence[str], copies: int | None) -> None:
        """They last until the present use of the turn ends."""
        self.names, self.name_count, self.copies = list(names), len(names), copies

    def copies_in(self, rows: int) -> int:
        copies = max(rows // self.name_count, 1) if self.copies is None else self.copies
        return copies if rows == copies * self.name_count else 1

    def names_of(self, rows: int) -> list[str]:
        copies = self.copies_in(rows)
        return [name for name in self.names or () for _ in range(copies)]


@torch.compiler.disable
def _advance(steps: Iterator[None]) -> None:
    next(steps, None)


def _checked(check: Callable[[], None]) -> AbstractContextManager[None]:
    check()
    return nullcontext()


class Turn:
    def __init__(self) -> None:
        self.local = Local()
        self.choices = Choices()
        self.modules: weakref.WeakSet[Any] = weakref.WeakSet()  # those that take this turn
        self.is_loaded = False  # whether the model is from `load_model`
        self.unfinished = threading.RLock()  # held while the model is in no state to be forked
        self._lock = threading.RLock()
        self._queue = threading.Lock()
        self._last_work: dict[int, Any] = {}  # an event for each GPU
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()  # the `Layer`s or `Experts` on those
        self._changes = 0
        _turns.add(weakref.ref(self, _turns.discard))

    def __getstate__(self) -> dict[str, Any]:
        return {"deleted": self.choices.deleted, "disabled": self.choices.disabled_by_another_thread}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Turn.__init__(self)
        self.choices.deleted = state["deleted"]
        if state["disabled"]:
            self.choices.mark_disabled(self._enable_copy)

    def _enable_copy(self) -> None:
        for module in self.modules:
            if vars(module).get("_adapters_disabled"):
                module.base_model.enable_adapter_layers()
                module._adapters_disabled = False

    def uses_device(self, device: Any) -> None:
        if device.type == "cuda" and device.index not in self._last_work:
            self._last_work = self._last_work | {device.index: torch.cuda.Event()}

    def uses_layer(self, layer: Any, device: Any) -> None:
        # The experts of `experts_implementation` each have a turn, and no adapters whose order would matter.
        if device.type == "cuda" and len(self.modules) > 1:
            self.uses_device(device)
            self._layers.add(layer)

    def _wait_for_gpus(self) -> None:
        for gpu in self._last_work:
            wait_for_gpu(gpu)

    @runs_around_compiled_code
    def run(self, use: Use, function: Callable[[], Any], named: bool = False) -> Any:
        """Unlike a `with` statement, this has no moment at which Ctrl-C would leave the turn taken."""
        steps = self._steps(use, named)
        try:
            _advance(steps)
            return function()
        finally:
            try:
                _advance(steps)
            finally:
                steps.close()

    def run_layer(self, function: Callable[[], Any]) -> Any:
        return function() if self.local.calling else self.run(Use.LAYER, function)

    @contextmanager
    def taken(self, use: Use, named: bool = False) -> Iterator[None]:
        steps = self._steps(use, named)
        try:
            _advance(steps)
            yield
        finally:
            try:
                _advance(steps)
            finally:
                steps.close()

    def lent(self) -> AbstractContextManager[None]:
        """The threads that the holder starts within this block act in its stead."""
        return scope_of(self)

    @runs_around_compiled_code
    def _steps(self, use: Use, named: bool) -> Generator[None, None, None]:
        state = vars(self.local)
        outer, lock = dict(state), self._lock
        locks = outer["held"] is None and self not in inherited_settings()
        held = outer["held"] or object()
        try:
            if locks:
                # A thread that wants another turn at once has to queue behind the one that is waiting.
                with self._queue:
                    lock.acquire()
            state["held"] = held
            yield from self._in_stream_order(self._as(use, named or outer["names"] is not None))
        finally:
            try:
                if state["held"] is held:  # or else an interruption has left this step behind an outer one's end
                    state.update(outer)
            finally:
                if locks:
                    try:  # noqa: SIM105 (a signal could come between the call of `suppress` and the release)
                        lock.release()
                    except RuntimeError:  # the wait for it was interrupted
                        pass

    def _in_stream_order(self, steps: Iterator[None]) -> Iterator[None]:
        """A turn's work on a GPU follows that of the turn before, whichever stream that was on."""
        if self.local.calling:
            yield from steps
            return
        if self._last_work and not is_capturing():
            for gpu, event in self._last_work.items():
                event.wait(torch.cuda.current_stream(gpu))
        try:
            yield from steps
        finally:
            if self._last_work and not is_capturing():
                for gpu, event in self._last_work.items():
                    stream = torch.cuda.current_stream(gpu)
                    event.wait(stream)  # calls within `exclusive` may have used other streams
                    event.record(stream)

    def _as(self, use: Use, named: bool) -> Iterator[None]:
        local = self.local
        # Autograd's threads repeat checkpointed layers for the thread that called them, in the state that it left.
        fresh = not (local.calling or local.changing or use is Use.REPLAY or torch._C._current_graph_task_id() >= 0)
        if fresh:
            self._switch(partial(self.choices.enable_or_disable, named))
        if use in (Use.CALL, Use.LAYER):
            yield from self._call(fresh, named, whole=use is Use.CALL)
        elif use in (Use.SWITCH, Use.CHANGE) and not local.changing:
            yield from self._change(waits=use is Use.CHANGE)
        else:
            yield

    def _call(self, fresh: bool, named: bool, whole: bool) -> Iterator[None]:
        self.local.calling, give_back = True, None
        try:
            if fresh:
                give_back = self._switch(partial(self.choices.begin_call, named, whole))
            yield
        finally:
            if give_back is not None:
                self._switch(give_back)

    def _switch(self, switch: Callable[[], Any]) -> Any:
        with self.unfinished:
            self.local.changing = True
            try:
                return switch()
            finally:
                self.local.changing = False

    def _change(self, waits: bool) -> Iterator[None]:
        with self.unfinished:
            self.local.changing = True
            self._changes += 1
            if waits:
                self._wait_for_gpus()
            try:
                yield
            finally:
                if waits:
                    self._wait_for_gpus()

    @property
    def version(self) -> tuple[int, int]:
        """It differs after any change or switch."""
        return self._changes, self.choices.switches

    def period(self) -> object:
        """What was copied in the same period need not be copied again. None if everything must be."""
        generation = self.local.generation
        return None if generation is None or is_capturing() else (generation, self.version)

    def guard(self, key: Hashable, check: Callable[[], None]) -> None:
        """Makes each replay of the graph that is being captured take the turn, and then call `check`."""
        guard_replays(self, partial(self.taken, Use.REPLAY))
        guard_replays(key, partial(_checked, check))

    @contextmanager
    def raising_once(self) -> Iterator[None]:
        """Around a layer's call. It raises for a bad id in an earlier call, and so would each of the other layers."""
        try:
            yield
        except InvalidArgumentError:
            for layer in () if is_capturing() else self._layers:
                layer.take_faults()
            raise

    def _after_fork_in_child(self) -> None:
        self._queue, self._last_work, self._layers = threading.Lock(), {}, weakref.WeakSet()
        if self.local.held is None:
            self._lock = threading.RLock()


_turns: set[weakref.ref[Turn]] = set()  # no WeakSet, which cannot be read while another thread adds to it
_forking = threading.local()


def _before_fork() -> None:
    """It waits for changes, but not for calls: what belongs to those goes away with their threads."""
    _forking.turns = []
    for turn in sorted(filter(None, (reference() for reference in tuple(_turns))), key=id):
        turn.unfinished.acquire()
        _forking.turns.append(turn)


def _after_fork(in_child: bool) -> None:
    for turn in vars(_forking).pop("turns", ()):
        turn.unfinished.release()
        if in_child:
            turn._after_fork_in_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=partial(_after_fork, False), after_in_child=partial(_after_fork, True)
)
