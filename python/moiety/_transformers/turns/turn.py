"""One lock for each model, called its turn, which every call and every change of the model takes.

PEFT keeps the active adapter, and whether adapters are disabled, in the model's modules, and loads an adapter one layer
at a time. So without a lock, a call could run with another thread's adapter, or with half of an old adapter and half of
a new one. `entries.py` and `adoption.py` make the model take the turn. This file guards against five things:

- Other threads. The outermost use on a thread takes the lock, and the uses nested in it do not. What belongs to one
  call, such as its `adapter_names`, is kept in the thread-local `Local`, and never in the model.
- Other CUDA streams. A lock orders only the launches, and the next holder may launch on another stream. So each holder
  records an event as it leaves, and the next makes its stream wait for that. A change may free memory that queued
  kernels read, so it also waits on the host until the GPUs are idle.
- Ctrl-C. Python can raise KeyboardInterrupt between any two steps, even between a `with` statement's `__enter__` and
  its body. So the lock is taken and released inside one generator, `_steps`, whose `finally` runs however it ends.
- CUDA graphs. A replay runs no Python of ours, so `Turn.guard` makes `replay()` take the turn and check its adapters.
- fork(). The child has only the forking thread, and a lock that another thread held would stay locked for ever. So a
  fork waits until no model is half changed, and the child gets new locks.
"""

from __future__ import annotations

import ctypes
import enum
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import skip_code

from ..._errors import InvalidArgumentError
from ..._graphs import guard_replays, is_capturing, wait_for_gpu
from ..common.routing import Tape
from ..common.steps import Step
from ..common.usage import Usage
from .choices import Choices
from .forwards import Forward, Forwards
from .scopes import scope_of, settings
from .switches import PeftSwitches

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_SETTINGS = ("pool_layer", "restore", "cuda_graphs", "has_hooks")  # what a copy of the model keeps of its turn


def runs_around_compiled_code(function: FunctionT) -> FunctionT:
    """Makes torch.compile skip this function's own frame, and still compile what it calls.

    Compiled code cannot take a lock, so this lets the function hold one around compiled code. If the function is itself
    called from compiled code, it is traced as usual.
    """
    skip_code(function.__code__)
    return function


class Use(enum.Enum):
    """Why the turn is taken."""

    HOLD = enum.auto()  # only keeps other threads out, as `exclusive` and `state_dict` do
    REPLAY = enum.auto()  # of a CUDA graph, whose adapters were chosen at its capture
    CALL = enum.auto()  # of the model or of one of its modules
    FORWARD = enum.auto()  # a call with gradients, whose layers the backward pass may repeat
    MODEL_FORWARD = enum.auto()  # the same of a module that takes `adapter_names`, and so has them if it is repeated
    SWITCH = enum.auto()  # alters which adapters apply
    CHANGE = enum.auto()  # writes or frees what calls read
    LOAD = enum.auto()  # a change that leaves the base weights as they are


_FORWARDS = (Use.FORWARD, Use.MODEL_FORWARD)


class Local(threading.local):
    """What belongs to one thread's present call. No other thread sees it, not even in compiled code."""

    def __init__(self) -> None:
        self.held: object = None  # a token for the outermost use of the turn; None if the thread is not in it
        self.calling = False  # whether the thread is within a call
        self.changing = False  # whether it is within a switch or a change
        self.generation: object = None  # a token for the present call of `generate`
        self.names: list[str] | None = None
        self.name_count = 0  # compiled code reads this, so that it does not depend on the names themselves
        self.copies: int | None = 1  # the rows that `generate` may make of each sequence; None for any number
        self.step: Step | None = None  # in continuous batching, in place of the names
        self.in_use: frozenset[str] = frozenset()  # the adapters that must stay resident
        self.usage: Usage | None = None  # where layers note their ids, in a `generate` that replays graphs
        self.id_rows: Mapping[Any, Any] | None = None  # in its step, each layer's ids on the device (see usage.py)
        self.forward: tuple[Forwards, Forward] | None = None  # the present call with gradients (see forwards.py)

    def set_names(self, names: Sequence[str], copies: int | None) -> None:
        """The names last until the present use of the turn ends."""
        self.names, self.name_count, self.copies = list(names), len(names), copies
        if self.forward is not None:
            self._begin_named_forward()

    @torch.compiler.disable
    def _begin_named_forward(self) -> None:
        assert self.forward is not None
        forwards, outer = self.forward
        self.forward = forwards, forwards.begin(outer.choice, self.names, self.copies)

    def note_ids(self, layer: Any, ids: tuple[int, ...]) -> None:
        if self.usage is not None:
            self.usage.ids[layer] = ids

    def packed_step(self) -> Step | None:
        """The whole step of continuous batching, even while a module runs one adapter of it."""
        return None if self.step is None or self.step.whole.is_of_rows else self.step.whole

    def copies_in(self, rows: int) -> int:
        """How many rows of a batch each name stands for. Beam search and sampling repeat each sequence."""
        copies = max(rows // self.name_count, 1) if self.copies is None else self.copies
        return copies if rows == copies * self.name_count else 1

    def names_of(self, rows: int) -> list[str]:
        copies = self.copies_in(rows)
        return list(self.names or ()) if copies == 1 else [name for name in self.names or () for _ in range(copies)]


class _Decoding(threading.local):
    reason: str | None = "this thread has not called generate"  # why its last call replayed no graph


@torch.compiler.disable
def _advance(steps: Iterator[None]) -> None:
    """Runs `Turn._steps` to its `yield`, or from there to its end. The compiler must not trace that."""
    next(steps, None)


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def _checked(check: Callable[[], None]) -> AbstractContextManager[None]:
    check()
    return nullcontext()


class Turn:
    def __init__(self) -> None:
        self.local = Local()
        self.modules: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules that take this turn
        self.choices = Choices(PeftSwitches(self.modules))
        self.is_loaded = False  # whether the model is from `load_model`
        self.unfinished = threading.RLock()  # held while the model is half changed; a fork waits for it
        self._lock = threading.RLock()
        self._queue = threading.Lock()
        self._holder: int | None = None  # the thread that holds the lock
        self._trainer: int | None = None  # the thread that made the last call with gradients
        self._last_work: dict[int, Any] = {}  # for each GPU, an event at the end of the last turn's work
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()  # the `Layer`s or `Experts` on those GPUs
        self.changes = 0  # how many changes have begun or ended
        self.weight_changes = 0  # how many of those may have touched the base weights
        self.tape: Tape | None = None  # set by a holder of the turn, to record or replay the routing
        self.before_call: Callable[[], None] = lambda: None  # for an outermost call without names
        self.pool_layer: Callable[[Any], None] | None = None  # it gets the entry of each layer of PEFT
        self.restore: Callable[[Any], None] | None = None  # it gives an accelerated model its own code back
        self.cuda_graphs = False  # whether `generate` replays its decode step by default
        self.has_hooks = False  # whether its layers call the user's Python, which a replay would skip
        self.replayed: weakref.WeakSet[Any] = weakref.WeakSet()  # the compiler's graphs fix their weights' addresses
        self.graphs: Any = None  # the `Graphs` that it has captured
        self.decoding = _Decoding()
        self._told: set[str] = set()
        self._version = 0  # it differs after any change or switch
        self._count_switch()
        _turns.add(weakref.ref(self, _turns.discard))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model gets a turn of its own, with new locks."""
        return self.choices.for_a_copy() | {name: vars(self)[name] for name in _SETTINGS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Turn.__init__(self)
        vars(self).update({name: state.pop(name) for name in _SETTINGS})
        self.choices.begin_as_copy(**state, end_block=self._enable_copy)

    def _enable_copy(self) -> None:
        """Enables the adapters of a copy that was made while another thread was in `disable_adapter`.

        That thread's block will end on the original alone, and the copy would stay disabled for ever.
        """
        for module in self.modules:
            if vars(module).get("_adapters_disabled"):
                module.base_model.enable_adapter_layers()
                module._adapters_disabled = False

    @torch.compiler.assume_constant_result
    def tell_once(self, message: str) -> None:
        """Warns of something, the first time for this model. Compiled code does so as it is compiled."""
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, stacklevel=2)

    def uses_device(self, device: Any) -> None:
        """From now on, turns are ordered on this device too. The dict is replaced since others may be reading it."""
        if device.type == "cuda" and device.index not in self._last_work:
            self._last_work = self._last_work | {device.index: torch.cuda.Event()}

    def uses_layer(self, layer: Any, device: Any) -> None:
        # With `experts_implementation` alone, each experts module has its own turn. It runs no adapters, so it is
        # spared the cost of the events.
        if device.type == "cuda" and len(self.modules) > 1:
            self.uses_device(device)
            self._layers.add(layer)

    def _wait_for_gpus(self) -> None:
        for gpu in self._last_work:
            wait_for_gpu(gpu)

    @runs_around_compiled_code
    def run(self, use: Use, function: Callable[[], Any], named: bool = False) -> Any:
        """Calls `function` within the turn. `named` says that the call has `adapter_names`.

        Prefer it to `taken`. If Ctrl-C comes just as a `with` statement is entered or left, its exit is skipped until
        the context is collected. Here the generator is closed in every case, which releases the lock.
        """
        steps = self._steps(use, named)
        try:
            _advance(steps)
            return function()
        finally:
            try:
                _advance(steps)
            finally:
                steps.close()

    def run_layer(self, function: Callable[[], Any], stamp: Any = None) -> Any:
        """Runs one MoE layer within the turn, which it takes if the call around it has not.

        Such a call is compiled code, which runs the rest of the model without the lock. It passes the `stamp` that it
        read as it began, so a change or switch that it may have half seen is an error.
        """

        def run_unless_changed() -> Any:
            if stamp is not None and int(stamp) != self._version and not _in_backward():
                raise InvalidArgumentError(
                    "another thread has switched or changed the adapters under a compiled function, which cannot take "
                    "turns; call it within moiety.exclusive(model), or compile the model itself"
                )
            return function()

        return function() if self.local.calling else self.run(Use.CALL, run_unless_changed)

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
        """Within this block, the threads that the holder starts use the turn without taking its lock.

        The holder waits for them, so they would deadlock if they waited for the lock.
        """
        return scope_of(self)

    @runs_around_compiled_code
    def _steps(self, use: Use, named: bool) -> Generator[None, None, None]:
        """Takes the turn, yields once while the caller works, and then restores `Local` and releases the turn."""
        state = vars(self.local)
        outer, lock, thread = dict(state), self._lock, threading.get_ident()
        locks = outer["held"] is None and self not in settings() and not self._is_holders_backward()
        held = outer["held"] or object()
        try:
            if locks:
                # Python's locks are not fair, so a thread that calls in a loop could starve the others. A waiter holds
                # `_queue`, and the thread that has just released the lock cannot get back to it before that waiter.
                with self._queue:
                    lock.acquire()
                self._holder = thread
            state["held"] = held
            yield from self._in_stream_order(self._as(use, named or outer["names"] is not None))
        finally:
            try:
                # After Ctrl-C, a nested use may be closed only after the outer one has ended. It must not bring back
                # the state that it saved, which says that the thread holds the turn.
                if state["held"] is held:
                    ended = state["forward"]
                    state.update(outer)
                    if ended is not outer["forward"]:
                        ended[0].end(ended[1], self.tape)
            finally:
                if locks:
                    if self._holder == thread:
                        self._holder = None
                    try:
                        lock.release()
                    except RuntimeError:  # after Ctrl-C during the wait, the lock was never taken
                        if thread != threading.get_ident():
                            raise InvalidArgumentError("exclusive: another thread has entered this block") from None

    def _is_holders_backward(self) -> bool:
        """On a GPU, autograd repeats checkpointed layers on its own thread, while a trainer in `exclusive` waits."""
        return _in_backward() and self._holder is not None and self._holder == self._trainer

    def _in_stream_order(self, steps: Iterator[None]) -> Iterator[None]:
        """Makes this turn's GPU work follow the last turn's, on whichever streams the two are launched."""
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
        """Puts the model in the state that this thread has asked for (see choices.py), and begins the use."""
        local = self.local
        # Only the outermost use sets the state, and a replay needs none. With gradient checkpointing the backward pass
        # repeats layers, which must find the adapters that the forward pass had.
        outermost = not (local.calling or local.changing or use is Use.REPLAY)
        fresh = outermost and not _in_backward()
        repeated = None
        if fresh:
            self._set_state(partial(self.choices.apply, named))
        elif outermost and (repeated := self.choices.forwards.being_repeated((threading.get_ident(), self._holder))):
            self._set_state(partial(self.choices.apply_for_backward, repeated.choice))
        steps = self._begin(use, checks=fresh and not named, trains=fresh and use in _FORWARDS)
        try:
            yield from self._repeating(repeated, steps) if repeated and use in (Use.CALL, Use.FORWARD) else steps
        finally:
            if outermost and self.choices.is_in_ended_block:  # nobody else would enable the adapters again
                self._set_state(self.choices.leave_block)

    def _repeating(self, forward: Forward, steps: Iterator[None]) -> Iterator[None]:
        """Gives a layer that the backward pass repeats the names and the tape of its forward."""
        if forward.names is not None:
            self.local.set_names(forward.names, forward.copies)
        tape = self.tape
        try:
            self.tape = forward.tape
            yield from steps
        finally:
            self.tape = tape

    def _begin(self, use: Use, checks: bool, trains: bool) -> Iterator[None]:
        local = self.local
        if self.replayed and not local.calling:
            for layer in list(self.replayed):
                layer.drop_if_moved()  # before compiled code checks whether it is still right
        if use is Use.CALL or use in _FORWARDS:
            local.calling = True
            if checks:
                self.choices.check_not_deleted()
                self.before_call()
            if trains:
                forwards = self.choices.forwards
                local.forward = forwards, forwards.begin(self.choices.for_backward(), local.names, local.copies)
                self._trainer = threading.get_ident()
            yield
        elif use in (Use.SWITCH, Use.CHANGE, Use.LOAD) and not local.changing:
            yield from self._change(use)
        else:
            yield

    def _set_state(self, apply: Callable[[], bool]) -> None:
        """With `changing` set, the methods of the model that this calls are not recorded as choices."""
        with self.unfinished:
            self.local.changing = True
            try:
                if apply():
                    self._count_switch()
            finally:
                self.local.changing = False

    def _change(self, use: Use) -> Iterator[None]:
        with self.unfinished:
            self.local.changing = True
            self._mark_change(use)
            try:
                yield
            finally:
                self._mark_change(use)

    def _mark_change(self, use: Use) -> None:
        self._count_switch()
        if use is not Use.SWITCH:
            self.changes += 1
            self.weight_changes += use is Use.CHANGE
            self._wait_for_gpus()

    def _count_switch(self) -> None:
        self._version += 1
        # Compiled code takes a tensor as an input, whereas a new number or a new kind of tensor compiles it again.
        with torch.inference_mode(False):
            self.stamp = torch.tensor(self._version, device="cpu")

    def period(self) -> object:
        """A token that stays equal while no adapter can have been written, so that earlier copies are still right.

        That holds within one call of `generate`, until a change or switch. Elsewhere it is None, and every call copies.
        So does a call that a CUDA graph captures, since its replays must repeat the copy.
        """
        generation = self.local.generation
        return None if generation is None or is_capturing() else (generation, self._version)

    def guard(self, key: Hashable, check: Callable[[], None]) -> None:
        """Makes each replay of the graph that is being captured take the turn, and then call `check`."""
        guard_replays(self, partial(self.taken, Use.REPLAY))
        guard_replays(key, partial(_checked, check))

    @contextmanager
    def raising_once(self) -> Iterator[None]:
        """Goes around a layer's call, so that one bad batch gives one error.

        On a GPU a bad id is recorded in each layer, and raised by that layer's next call. When one layer raises, this
        clears the others, which would otherwise fail the following calls one by one.
        """
        try:
            yield
        except InvalidArgumentError:
            for layer in () if is_capturing() else self._layers:
                layer.take_faults()
            raise

    def _after_fork_in_child(self) -> None:
        """The child cannot use its parent's GPU state. It keeps the lock only if the forking thread holds it."""
        # torch aborts a child that destroys its parent's CUDA events or graphs, so they are never freed, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._last_work, self.graphs)))
        self.graphs = None
        self._queue, self._last_work, self._layers = threading.Lock(), {}, weakref.WeakSet()
        if self.local.held is None:
            self._lock = threading.RLock()


_turns: set[weakref.ref[Turn]] = set()  # no WeakSet, which cannot be read while another thread adds to it
_forking = threading.local()


def _before_fork() -> None:
    """Waits until no model is half changed. It need not wait for calls, whose state goes away with their threads.

    The locks are taken in the order of their ids, so that two threads that fork at once cannot deadlock.
    """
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
