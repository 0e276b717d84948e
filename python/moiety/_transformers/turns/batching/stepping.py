"""Runs the steps of one of transformers' batch processors, each token with its request's adapter.

A step is scheduled and launched in one turn, so the adapters that the scheduler has seen are those that run.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch

from ...._errors import Error
from ...common.names import BASE
from ...common.peft_layers import OutdatedGraphError
from ...common.steps import Step
from ..scopes import settings
from ..turn import Turn, Use
from .catalog import Catalog
from .prefixes import separate_prefixes

NAME = "adapter_name"
"""Its key among a request's `logit_processor_kwargs`, which transformers passes on when it forks or restarts one."""

# A captured step computes the updates of all its adapters outside the experts, so it keeps only so many idle ones.
_IDLE_ADAPTERS = 8


class Stepper:
    """Replaces methods of the processor and of its parts. `default` are the adapters of requests that name none."""

    def __init__(self, processor: Any, model: Any, turn: Turn, catalog: Catalog, default: tuple[str, ...]) -> None:
        self._processor, self._model, self._turn = processor, model, turn
        self._catalog, self._default = catalog, default or (BASE,)
        self._versions: dict[str, Hashable] = {}
        with torch.inference_mode(False):  # a kept manager may be started in either mode
            self._choices = torch.empty(3, processor.max_batch_tokens, dtype=torch.int32, device=model.device)
        self._captured: tuple[str, ...] = ()  # the adapters of the graphs; none for graphs of steps without names
        self._changes = turn.changes
        scheduler, runner = processor.scheduler, processor.model_runner
        self._take_requests, processor._update_tp_group_state = processor._update_tp_group_state, lambda: False
        self._schedule, processor.prepare_next_batch = processor.prepare_next_batch, self._prepare_and_launch
        self._launch, processor._generation_step = processor._generation_step, lambda model: None
        self._choose, scheduler._process_candidates = scheduler._process_candidates, self._choose_fitting
        self._compute, runner.compute_batch = runner.compute_batch, self._compute_in_turn
        separate_prefixes(processor, self._version_of)
        processor._moiety = self

    def forget_versions(self) -> None:
        self._versions.clear()

    def _names_of(self, state: Any) -> tuple[str, ...]:
        name = state.logit_processor_kwargs.get(NAME)
        return self._default if name is None else (name,)

    def _version_of(self, state: Any) -> Hashable:
        def find() -> Hashable:
            for name in set(self._names_of(state)) - self._versions.keys():
                self._versions[name] = self._catalog.version(name)
            return tuple((name, self._versions[name]) for name in self._names_of(state))

        if self._turn.local.held is None:
            self._begin_turn()
        version: Hashable = self._turn.run(Use.HOLD, find)
        return version

    def _begin_turn(self) -> None:
        """Anything may have been written since the last one, unless all steps are in the turn of `generate_batch`."""
        if self._turn not in settings() or self._changes != self._turn.changes:
            self.forget_versions()

    def _prepare_and_launch(self) -> bool:
        def step() -> bool:
            self._begin_turn()
            self._fail_lost_requests()
            if has_work := bool(self._schedule()):
                self._launch(self._model)
            return has_work

        if self._take_requests():  # outside the turn, since a pause waits in there
            return False
        if not self._processor.has_pending_requests():
            return bool(self._schedule())
        return bool(self._turn.run(Use.HOLD, step))

    def _fail_lost_requests(self) -> None:
        """An error in a step would end every request, so those whose adapter has been deleted end before it."""
        scheduler = self._processor.scheduler
        faults: dict[str | None, Error | None] = {}
        for state in [*scheduler.active_requests.values(), *scheduler.waiting_requests.values()]:
            if (name := state.logit_processor_kwargs.get(NAME)) not in faults:
                faults[name] = self._fault_of(name)
            if faults[name] is not None:
                self._processor._handle_request_error(faults[name], state)
                state.status = type(state.status).FINISHED  # so that a step still on the GPU gives it no token
                scheduler.set_request_cancellation(state.request_id)

    def _fault_of(self, name: str | None) -> Error | None:
        try:
            if name is None:
                self._turn.choices.check_not_deleted()
            else:
                self._catalog.check(name)
                self._catalog.check_mixable()
        except Error as error:
            return error
        return None

    def _choose_fitting(self, candidates: list[Any], *arguments: Any, **keywords: Any) -> Any:
        """Requests wait in order until their adapters fit beside those of the running ones."""
        names: set[str] = set()

        def fits(state: Any) -> bool:
            own = self._names_of(state)
            if not names.issuperset(own):
                if names and not self._catalog.fit({*names, *own}):
                    return False
                names.update(own)
            return True

        running = self._processor.scheduler.active_requests
        chosen = {state.request_id for state in candidates if state.request_id in running and fits(state)}
        waiting = (state for state in candidates if state.request_id not in running)
        chosen.update(state.request_id for state in itertools.takewhile(fits, waiting))
        return self._choose([state for state in candidates if state.request_id in chosen], *arguments, **keywords)

    def _compute_in_turn(self, model: Any, batch: Any) -> None:
        io = self._processor.inputs_and_outputs
        requests = (io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io).requests_in_batch
        names = self._names_for(requests)

        def compute() -> None:
            self._catalog.bring_in(names)
            if (names, self._turn.changes) != (self._captured, self._changes):
                self._drop_graphs()
                self._captured, self._changes = names, self._turn.changes
            self._turn.local.step = self._step(names, requests, batch) if names else None
            try:
                self._compute(model, batch)
            except OutdatedGraphError:  # as after another call has evicted one of its adapters from a layer's pool
                self._drop_graphs()
                self._compute(model, batch)

        # The turn orders work on the current stream, so that must be the one that transformers computes on.
        with nullcontext() if io.compute_stream is None else torch.cuda.stream(io.compute_stream):
            self._turn.run(Use.CALL, compute, named=bool(names))

    def _names_for(self, requests: list[Any]) -> tuple[str, ...]:
        """The adapters of a step. With graphs they change seldom, since each change means capturing again."""
        needed = dict.fromkeys(name for request in requests for name in self._names_of(request.state))
        has_graphs = self._processor.model_runner.pad_inputs and self._changes == self._turn.changes
        kept = self._captured if has_graphs else ()
        if not kept and not any(NAME in request.state.logit_processor_kwargs for request in requests):
            return ()
        names = tuple(dict.fromkeys((*kept, *needed)))
        if names == kept or (len(names) <= len(needed) + _IDLE_ADAPTERS and self._catalog.fit(names)):
            return names
        return tuple(needed)

    def _drop_graphs(self) -> None:
        io = self._processor.inputs_and_outputs
        if self._processor.model_runner.pad_inputs:
            if io.compute_stream is not None:
                io.compute_stream.synchronize()
            for holder in [pair.device_io for pair in io.io_pairs] if hasattr(io, "io_pairs") else [io]:
                holder.graphs = type(holder.graphs)()

    def _step(self, names: tuple[str, ...], requests: list[Any], batch: Any) -> Step:
        """Writes each token's adapter into the tensor that graphs read. Padding takes the first adapter."""
        if len(names) == 1:
            return Step(names)
        positions = {name: position for position, name in enumerate(names)}
        choices = torch.zeros(self._choices.shape, dtype=torch.int32, device="cpu", pin_memory=self._choices.is_cuda)
        of_tokens, of_logits, of_requests = choices.numpy()
        token = row = 0
        for number, request in enumerate(requests):
            position = positions[self._names_of(request.state)[0]]
            of_tokens[token : token + request.query_length] = of_requests[number] = position
            token += request.query_length
            if request.has_new_token:
                of_logits[row] = position
                row += 1
        self._choices.copy_(choices, non_blocking=True)
        head = self._model.get_output_embeddings()
        picks_logits = head is not None and self._processor.model_runner.supports_logits_to_keep(self._model)
        tokens = self._choices[0, : batch["input_ids"].shape[1]]
        logits = self._choices[1, : len(batch["logits_indices"])]
        bounds = batch["cu_seq_lens_k"]  # by the kind of attention, or in transformers 5.17 alone if there is one kind
        if isinstance(bounds, dict):
            bounds = next(iter(bounds.values())) if len(bounds) == 1 else None
        return Step(names, tokens, logits, (head, *head.children()) if picks_logits else (), self._choices[2], bounds)
