"""The modules that stand for a model's MoE blocks, or for their routed experts alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from ... import _handles
from ..._config import Routing
from ..._errors import UnsupportedError
from ..._graphs import is_capturing
from ..common.names import BASE, token_ids
from ..common.routing import Recording
from ..common.updates import workspace_for
from ..common.usage import ids_from_row
from ..turns.compiling import module_forward
from ..turns.entries import Entry
from .selection import Selection, with_factors


class LoadedModule(torch.nn.Module):
    def __init__(self, layer: Any, path: str, selection: Selection, num_experts: int) -> None:
        super().__init__()
        self.layer, self._path, self.num_experts = layer, path, num_experts
        self.turn = selection.turn
        self._selection = selection
        self._device = torch.device(layer.device)
        self._handle = _handles.handle_for(self)
        Entry.of(self, self.turn)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def _call(self, x: Any, *routing: Any) -> Any:
        if torch.compiler.is_compiling():
            parameters = self._selection.parameters_at(self._path)
            return module_forward(self.turn, self._handle, x, list(routing), True, self._device, parameters)
        return self.run_untraced(x, *routing)

    @torch.compiler.disable
    def run_untraced(self, x: Any, *routing: Any, adapted: bool = True) -> Any:
        return self.turn.run_layer(functools.partial(self._run, x, routing, adapted))

    def _names(self, x: Any) -> Sequence[str]:
        """Each stands for an equal share of the tokens."""
        return self._selection.for_each(len(x))

    def prepare_replay(self, x: Any, *routing: Any, adapted: bool) -> tuple[int, ...]:
        """For the compiler's graphs; see compiling.py."""
        name = self._selection.for_all()
        return self._prepare(self._names(x) if name is None else [name])

    def _prepare(self, names: Sequence[str]) -> tuple[int, ...]:
        """Gives each name's id, with the present values of its adapter."""
        selection = self._selection
        ids = tuple([selection.find(name).id for name in names])
        if selection.trainable:
            selection.refresh(self._path, self.layer, dict(zip(names, ids, strict=True)))
        return ids

    def _run(self, x: Any, routing: tuple[Any, ...], adapted: bool) -> Any:
        if (rows := self.turn.local.id_rows) is not None:
            return self._run_layer(x, routing, ids_from_row(rows[self.layer], x), workspace_for(self.layer, x))
        selection = self._selection
        name = selection.for_all() if adapted else BASE
        step = self.turn.local.step
        names = [name] if name is not None else self._names(x) if step is None else step.names
        ids = self._prepare(names)
        self.turn.local.note_ids(self.layer, ids)
        if is_capturing():
            selection.guard_graph(names)
        if name is not None:
            adapter_ids = ids[0]
        elif step is not None:
            adapter_ids = step.ids(ids, x, self._device)
        else:
            adapter_ids = token_ids(ids, x.numel() // x.shape[-1], self._device)
        with self.turn.raising_once():
            if x.device == self._device and not selection.trainable:
                return self._run_layer(x, routing, adapter_ids)
            here, workspace = x.to(self._device), None
            if selection.trainable:
                adapter_ids = adapter_ids if name is not None else with_factors(self.layer, adapter_ids, ids)
                workspace = workspace_for(self.layer, here)  # each layer would keep its own, for a trainer's long batch
            return self._run_layer(here, routing, adapter_ids, workspace).to(x.device)

    def _run_layer(self, x: Any, routing: tuple[Any, ...], adapter_ids: Any, workspace: Any = None) -> Any:
        raise NotImplementedError


class LoadedBlock(LoadedModule):
    """Over a `Layer`."""

    def __init__(self, layer: Any, path: str, selection: Selection, returns_pair: bool) -> None:
        super().__init__(layer, path, selection, layer.num_experts)
        self._returns_pair = returns_pair

    def forward(self, hidden_states: Any) -> Any:
        needs_python = torch.compiler.is_compiling() and self._selection.gives_logits  # an operator has one result
        output = self.run_untraced(hidden_states) if needs_python else self._call(hidden_states)
        return (output, None) if self._returns_pair else output

    def _run_layer(self, x: Any, routing: tuple[Any, ...], adapter_ids: Any, workspace: Any = None) -> Any:
        # transformers fills this list by hooks on its routers, in a call that asks for their logits.
        collected = (_active_collector.get() or {}).get("router_logits")
        if self.turn.tape is not None and (replay := self._replayed(x, adapter_ids)) is not None:
            if collected is not None:
                raise UnsupportedError("output_router_logits: a replayed routing has none")
            return self.layer(x, adapter_ids, replay=replay, workspace=workspace)
        if collected is None:
            return self.layer(x, adapter_ids, workspace=workspace)
        output, logits = self.layer.with_logits(x, adapter_ids, workspace=workspace)
        collected.append(logits.flatten(0, -2))
        return output

    def _replayed(self, x: Any, adapter_ids: Any) -> Routing | None:
        """Gives the tape this call's routing. None if it only records, so that the router keeps its gradient."""
        tape, scale = self.turn.tape, self.layer.config.experts.routed_scaling_factor
        assert tape is not None
        ids, weights = self.layer.route(x.detach(), adapter_ids)
        scaled = weights * scale  # a tape has the weights as transformers' routers give them
        ids, chosen = tape(self, ids, scaled)
        if isinstance(tape, Recording):
            return None
        return Routing(ids, torch.where(chosen == scaled, weights, chosen / scale))


class LoadedExperts(LoadedModule):
    """Over an `Experts`, with the signature of transformers' experts interface."""

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        self._selection.check_flattened(hidden_states)
        return self._call(hidden_states, top_k_index, top_k_weights)

    def _run_layer(self, x: Any, routing: tuple[Any, ...], adapter_ids: Any, workspace: Any = None) -> Any:
        if self.turn.tape is not None:
            routing = self.turn.tape(self, *routing)
        return self.layer(x, Routing(*(part.to(self._device) for part in routing)), adapter_ids, workspace=workspace)

    def _names(self, x: Any) -> Sequence[str]:
        return self.turn.local.names or ()
