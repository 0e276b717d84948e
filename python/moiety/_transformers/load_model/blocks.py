"""The modules that stand for a model's MoE blocks, or for their routed experts alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ... import _handles
from ..._config import Routing
from ..._errors import UnsupportedError
from ..._graphs import is_capturing
from ..common.names import BASE, token_ids
from ..common.updates import workspace_for
from ..common.usage import ids_from_row
from ..turns.compiling import module_forward
from ..turns.entries import Entry
from .selection import Selection


class LoadedModule(torch.nn.Module):
    def __init__(self, layer: Any, selection: Selection, num_experts: int) -> None:
        super().__init__()
        self.layer, self.num_experts = layer, num_experts
        self.turn = selection.turn
        self._selection = selection
        self._device = torch.device(layer.device)
        self._handle = _handles.handle_for(self)
        Entry.of(self, self.turn)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def _call(self, x: Any, *routing: Any) -> Any:
        if x.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                "a model from moiety.load_model has no backward pass; to train, use transformers and moiety.accelerate"
            )
        if torch.compiler.is_compiling():
            return module_forward(self.turn, self._handle, x, list(routing), True, self._device)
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
        return tuple([self._selection.find(it).id for it in (self._names(x) if name is None else [name])])

    def _run(self, x: Any, routing: tuple[Any, ...], adapted: bool) -> Any:
        if (rows := self.turn.local.id_rows) is not None:
            return self._run_layer(x, routing, ids_from_row(rows[self.layer], x), workspace_for(self.layer, x))
        selection = self._selection
        name = selection.for_all() if adapted else BASE
        step = self.turn.local.step
        names = [name] if name is not None else self._names(x) if step is None else step.names
        ids = tuple([selection.find(name).id for name in names])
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
            if x.device == self._device:
                return self._run_layer(x, routing, adapter_ids)
            return self._run_layer(x.to(self._device), routing, adapter_ids).to(x.device)

    def _run_layer(self, x: Any, routing: tuple[Any, ...], adapter_ids: Any, workspace: Any = None) -> Any:
        raise NotImplementedError


class LoadedBlock(LoadedModule):
    """Over a `Layer`."""

    def __init__(self, layer: Any, selection: Selection, returns_pair: bool) -> None:
        super().__init__(layer, selection, layer.num_experts)
        self._returns_pair = returns_pair

    def forward(self, hidden_states: Any) -> Any:
        output = self._call(hidden_states)
        return (output, None) if self._returns_pair else output

    def _run_layer(self, x: Any, routing: tuple[Any, ...], adapter_ids: Any, workspace: Any = None) -> Any:
        if self.turn.tape is None:
            return self.layer(x, adapter_ids, workspace=workspace)
        # A tape has the weights as transformers' routers give them, which is with the scaling factor.
        (ids, weights), scale = self.layer.route(x, adapter_ids), self.layer.config.experts.routed_scaling_factor
        scaled = weights * scale
        ids, chosen = self.turn.tape(self, ids, scaled)
        return self.layer(x, adapter_ids, replay=Routing(ids, torch.where(chosen == scaled, weights, chosen / scale)))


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
