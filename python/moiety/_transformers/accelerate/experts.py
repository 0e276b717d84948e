"""Runs one experts module of transformers on moiety, with the adapters of the PEFT wrappers around it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ... import _handles
from ..._arrays import as_ids
from ..._block import Options
from ..._config import Routing
from ..._errors import InvalidArgumentError, UnsupportedError
from ..._experts import Experts
from ..._gradients import Chosen
from ..._graphs import is_capturing, wait_for_gpu
from ..common.experts_module import Layout, config_of
from ..common.interface import NAME
from ..common.names import token_ids
from ..common.peft_layers import refuse_replay
from ..common.updates import workspace_for
from ..common.usage import ids_from_row
from ..turns.compiling import module_forward
from ..turns.entries import Entry
from ..turns.turn import Turn, Use
from . import weights
from .limits import tell_of_original, why_not_trained
from .slots import Choice, Slots
from .wrappers import active_adapters, check_mixable, factors_of, is_wrapper

BY_INTERFACE = "_moiety_experts"


class ModuleExperts:
    """An `Experts` over the module's own parameters.

    Users may move, cast or replace those at any time. So every call compares their addresses with those that the
    `Experts` was made from, and makes a new one if they differ.
    """

    def __init__(self, module: Any, options: Options, turn: Turn | None = None) -> None:
        self.module = module
        self.layout = Layout.of(module)
        self.wrappers: Sequence[Any] = ()
        self._entry = Entry.of(module, turn)
        self._parameter_names = self.layout.parameters
        self.options = options
        self._handle = _handles.handle_for(self)
        self._forget_experts()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_experts": None, "_slots": None, "_places": None, "_period": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=_handles.handle_for(self))

    def _forget_experts(self) -> None:
        self._experts: Experts | None = None
        self._slots: Slots | None = None
        self._why_no_backward: str | None = None
        self._places: list[object] | None = None
        self._period: object = None  # when the back end last copied the weights that it cannot read in place

    def _drop_experts(self) -> None:
        if self._experts is not None and self._experts._gpu >= 0:
            wait_for_gpu(self._experts._gpu)  # they may hold the last reference to weights that a stream reads
            self.turn.graphs = None  # which would keep them alive
        if self in self.turn.replayed:  # a new handle is new code, with new graphs
            self.turn.replayed.discard(self)
            self._handle = _handles.handle_for(self)
        self._forget_experts()

    def drop_if_moved(self) -> None:
        if self._places is not None and self._places[1:] != self._find_places(0)[1:]:
            self._drop_experts()

    def moved(self, *arguments: Any, **keywords: Any) -> Any:
        """Replaces the module's `_apply`, so that `.to()` frees the old weights at once."""
        with self.turn.taken(Use.CHANGE):
            result = type(self.module)._apply(self.module, *arguments, **keywords)
            self.drop_if_moved()
        return result

    @property
    def turn(self) -> Turn:
        return self._entry.turn

    @property
    def device(self) -> Any:
        return next(self.module.parameters()).device

    @property
    def num_experts(self) -> int:
        return len(self.module.down_proj)

    def set_wrappers(self, wrappers: Sequence[Any]) -> None:
        for wrapper in wrappers:
            if not is_wrapper(wrapper):
                raise UnsupportedError(f"PEFT's {type(wrapper).__name__} wraps it, and moiety runs only LoRA")
            if wrapper.parameter_name not in self.layout.matrices:
                raise UnsupportedError(f"an adapter targets its {wrapper.parameter_name}")
        if self._slots is not None:
            self._slots.clear()
        self.wrappers, self._slots = wrappers, None

    def _trained_parameters(self) -> list[Any]:
        """Those that require a gradient."""
        tables = [table for wrapper in self.wrappers for table in (wrapper.lora_A, wrapper.lora_B)]
        return [factor.weight for table in tables for factor in table.values() if factor.weight.requires_grad]

    def prepare(self) -> Experts:
        """Raises if moiety cannot run the module as it is now."""
        top_k = getattr(getattr(self.module, "config", None), "num_experts_per_tok", None)
        return self._current(self._experts.config.top_k if self._experts else top_k if type(top_k) is int else 1)

    def release(self) -> None:
        self._drop_experts()
        weights.restore_strides(self.module, self.layout)

    def _find_places(self, top_k: int) -> list[object]:
        places: list[object] = [top_k]
        for name in self._parameter_names:
            parameter = self.module._parameters.get(name)
            places.append(None if parameter is None else (parameter.data_ptr(), parameter.shape, parameter.stride()))
        return places

    def _current(self, top_k: int) -> Experts:
        if self._experts is None or self._find_places(top_k) != self._places:
            self._drop_experts()
            weights.check_supported(self.module, self.layout)
            config = config_of(self.module, self.layout, top_k)
            self._experts = Experts(config, weights.weights_in_place(self.module, self.layout), **self.options)
            self._places, self._entry.max_adapters = self._find_places(top_k), self._experts.max_adapters
            self._why_no_backward = self._experts._native.why_not_differentiable()
        return self._experts

    def needs_original(self, *inputs: Any) -> bool:
        """Whether a call needs gradients that moiety cannot give."""
        if not torch.is_grad_enabled():
            return False
        own = list(self.module.parameters())
        if any(parameter.requires_grad for parameter in own):
            reason: str | None = "their own weights require a gradient; freeze them, or call under torch.no_grad()"
        else:
            reason = self._why_no_backward or why_not_trained(self.module, own[0], self.wrappers)
        if reason is None or not (self._trained_parameters() or any(it.requires_grad for it in (*inputs, *own))):
            return False
        tell_of_original(self.turn, "the experts", reason)
        return True

    def __call__(self, x: Any, expert_ids: Any, expert_weights: Any, adapted: bool = True) -> Any:
        if torch.compiler.is_compiling():
            device = self.module._parameters["down_proj"].device
            trained = self._trained_parameters() if adapted and torch.is_grad_enabled() else ()
            return module_forward(self.turn, self._handle, x, [expert_ids, expert_weights], adapted, device, trained)
        return self.run_untraced(x, expert_ids, expert_weights, adapted=adapted)

    @torch.compiler.disable
    def run_untraced(self, x: Any, expert_ids: Any, expert_weights: Any, *, adapted: bool) -> Any:
        return self.turn.run_layer(partial(self._run, x, expert_ids, expert_weights, adapted))

    def _run(self, x: Any, expert_ids: Any, expert_weights: Any, adapted: bool) -> Any:
        turn, source, top_k = self.turn, x.device, expert_ids.shape[-1]
        if turn.tape is not None:
            expert_ids, expert_weights = turn.tape(self, expert_ids, expert_weights)
        choices = self._choices() if adapted else []  # first, since disabling an adapter may unmerge it
        experts = self._current(top_k)
        device = self.module._parameters["down_proj"].device
        turn.uses_layer(experts, device)
        if source != device:
            x, expert_ids, expert_weights = x.to(device), expert_ids.to(device), expert_weights.to(device)

        if turn.local.id_rows is not None:  # the prompt's call has brought all copies up to date
            of_tokens = ids_from_row(turn.local.id_rows[experts], x)
            return experts(x, Routing(expert_ids, expert_weights), of_tokens, workspace=workspace_for(experts, x))
        ids, step, mixed = self._ids(experts, choices), turn.local.step, None
        turn.local.note_ids(experts, ids)
        if len(set(choices)) > 1:
            mixed = token_ids(ids, x.numel() // x.shape[-1], device) if step is None else step.ids(ids, x, device)
        with turn.raising_once():
            self._refresh(experts, choices, as_ids(expert_ids, "expert_ids").reshape(-1, top_k), mixed)
            adapter_ids: Any = mixed if mixed is not None else ids[0] if ids[0] >= 0 else None
            if torch.is_grad_enabled():
                assert self._slots is not None
                check = partial(self._check_merged, self._merged())
                adapter_ids = Chosen(adapter_ids, self._slots.factors(choices), check)
            output = experts(x, Routing(expert_ids, expert_weights), adapter_ids)
        return output if source == device else output.to(source)

    def prepare_replay(self, x: Any, expert_ids: Any, expert_weights: Any, *, adapted: bool) -> tuple[int, ...]:
        """For the compiler's graphs; see compiling.py. The routing is not known yet, so it copies whole adapters."""
        choices = self._choices() if adapted else []
        experts = self._current(expert_ids.shape[-1])
        self.turn.replayed.add(self)
        ids = self._ids(experts, choices)
        self._refresh(experts, choices, None, None)
        return ids

    def _ids(self, experts: Experts, choices: list[Choice]) -> tuple[int, ...]:
        if self._slots is None:
            layout = self.layout
            factors = partial(factors_of, transposed=layout.transposed)
            self._slots = Slots(experts, self.wrappers, factors, lambda it, b: layout.split(it.parameter_name, b))
        distinct = list(dict.fromkeys(choices))
        id_of = dict(zip(distinct, self._slots.ids(distinct, self.turn.period()), strict=True))
        if is_capturing():
            self._guard_graph(self._slots, {choice: id for choice, id in id_of.items() if id >= 0})
        return tuple(map(id_of.__getitem__, choices)) or (-1,)

    def _refresh(self, experts: Experts, choices: list[Choice], expert_ids: Any, adapter_ids: Any) -> None:
        period = self.turn.period()
        if experts.copied_bytes and (period is None or period != self._period):
            experts._copy_weights()
            self._period = period
        assert self._slots is not None
        self._slots.refresh(list(dict.fromkeys(choices)), period, expert_ids, adapter_ids)

    def _choices(self) -> list[Choice]:
        """One for each of the call's names, or one for all."""
        wrappers, names = self.wrappers, self.turn.local.names
        if (step := self.turn.local.step) is not None:
            return [((name,),) * len(wrappers) for name in step.names]
        if names is None:
            return [tuple([active_adapters(wrapper) for wrapper in wrappers])]
        check_mixable(wrappers)
        enabled = [not wrapper._disable_adapters for wrapper in wrappers]
        choice_of = {name: tuple([(name,) if is_enabled else () for is_enabled in enabled]) for name in set(names)}
        return list(map(choice_of.__getitem__, names))

    def _merged(self) -> list[tuple[str, ...]]:
        return [tuple(wrapper.merged_adapters) for wrapper in self.wrappers if wrapper.merged_adapters]

    def _check_merged(self, at_forward: list[tuple[str, ...]]) -> None:
        """PEFT merges through `.data`, which torch does not count as a write."""
        if self._merged() != at_forward:
            raise InvalidArgumentError("backward: an adapter has been merged or unmerged since the forward")

    def _guard_graph(self, slots: Slots, ids: dict[Choice, int]) -> None:
        """Makes the CUDA graph that is being captured refuse a replay once the weights or adapters are others."""
        experts, merged = self._experts, self._merged()
        assert experts is not None

        def check() -> None:
            if self._merged() != merged:
                refuse_replay("an adapter was merged or unmerged")
            if self._experts is not experts or self._find_places(experts.config.top_k) != self._places:
                refuse_replay("the experts' weights have moved, or no longer run on moiety")
            if ids and self._slots is not slots:
                refuse_replay("PEFT has added or removed a layer around the experts")
            slots.check_captured(ids)

        self.turn.guard((self, *ids), check)

    def original(self, x: Any, expert_ids: Any, expert_weights: Any) -> Any:
        """Runs transformers' own code, on the device that has the weights."""
        module, device = self.module, self.device
        if self.turn.tape is not None:
            expert_ids, expert_weights = self.turn.tape(self, expert_ids, expert_weights)
        forward = type(module).forward
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == NAME:
            forward = inspect.unwrap(forward)
        if not self.layout.llama4:
            return forward(module, x.to(device), expert_ids.to(device), expert_weights.to(device)).to(x.device)
        scores = expert_weights.new_zeros(len(x), module.num_experts).scatter(1, expert_ids, expert_weights)
        for_each_expert = scores.T[..., None].to(device) * x.to(device)
        return forward(module, for_each_expert.flatten(0, 1)).view(-1, *x.shape).sum(0).to(x.device)

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        """Replaces the module's `forward`. While PEFT has parametrised the weights, only the original sees that."""
        if "parametrizations" in self.module._modules or self.needs_original(hidden_states, top_k_weights):
            return self.original(hidden_states, top_k_index, top_k_weights)
        return self(hidden_states, top_k_index, top_k_weights, adapted=False)


@torch.compiler.disable
def _take_over(module: Any) -> None:
    vars(module).setdefault(BY_INTERFACE, ModuleExperts(module, {}))  # another thread may have been quicker


def forward_by_interface(module: Any, *inputs: Any, **keywords: Any) -> Any:
    """What `experts_implementation="moiety"` calls."""
    if not hasattr(module, BY_INTERFACE):
        _take_over(module)
    experts = getattr(module, BY_INTERFACE)
    if "parametrizations" in module._modules:
        experts.turn.tell_once(
            "PEFT adds its adapters to the experts' weights in every call, so they do not run on moiety; "
            "call moiety.accelerate(model)"
        )
    return experts.forward(*inputs, **keywords)
