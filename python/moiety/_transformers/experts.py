"""Runs one experts module of transformers on moiety, with the adapters of the PEFT wrappers around it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from .. import _handles
from .._block import Options
from .._config import Routing
from .._errors import UnsupportedError
from .._experts import Experts
from . import weights
from .changes import Stamp, stamp, unwatch, watch
from .compiling import module_forward
from .names import token_ids
from .registration import NAME
from .slots import Slots
from .weights import Layout
from .wrappers import active_adapters, check_mixable, hooked_names, is_wrapper

BY_INTERFACE = "_moiety_experts"


class ModuleExperts:
    """It looks at the module's and the wrappers' parameters in every call, and follows what was done to them."""

    def __init__(self, module: Any, options: Options) -> None:
        self.module = module
        self.layout = Layout.of(module)
        self.wrappers: Sequence[Any] = ()
        self.adapter_names: Sequence[str] | None = None  # of the present call, where PEFT's hooks do not pass them
        self._parameter_names = self.layout.parameters
        self.options = options
        self._handle = _handles.handle_for(self)
        self._forget_experts()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_experts": None, "_slots": None, "_places": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=_handles.handle_for(self))

    def _forget_experts(self) -> None:
        self._experts: Experts | None = None
        self._slots: Slots | None = None
        self._places: list[object] | None = None
        self._copied: list[Stamp] | None = None  # of the weights, if the back end cannot read them in place

    def moved(self, *arguments: Any, **keywords: Any) -> Any:
        """Stands for the module's `_apply`, so that `.to()` frees the old weights at once."""
        result = type(self.module)._apply(self.module, *arguments, **keywords)
        if self._places is not None and self._places[1:] != self._find_places(0)[1:]:
            self._forget_experts()
        return result

    @property
    def device(self) -> Any:
        return next(self.module.parameters()).device

    def set_wrappers(self, wrappers: Sequence[Any]) -> None:
        for wrapper in wrappers:
            if not is_wrapper(wrapper):
                raise UnsupportedError(f"PEFT's {type(wrapper).__name__} wraps it, and moiety runs only LoRA")
            if wrapper.parameter_name not in self.layout.matrices:
                raise UnsupportedError(f"an adapter targets its {wrapper.parameter_name}")
        if self._slots is not None:
            self._slots.clear()
        self.wrappers, self._slots = wrappers, None

    def _adapter_parameters(self) -> list[Any]:
        tables = [table for wrapper in self.wrappers for table in (wrapper.lora_A, wrapper.lora_B)]
        return [factor.weight for table in tables for factor in table.values()]

    def prepare(self) -> Experts:
        """Raises if moiety cannot run the module as it is now. Whatever it has copied, it copies again."""
        top_k = getattr(getattr(self.module, "config", None), "num_experts_per_tok", None)
        experts = self._current(self._experts.config.top_k if self._experts else top_k if type(top_k) is int else 1)
        experts.weights_changed()
        for parameter in self._adapter_parameters():
            watch(parameter)
        if self._slots is not None:
            self._slots.refresh()
        return experts

    def release(self) -> None:
        self._forget_experts()
        self._unwatch()
        weights.restore_strides(self.module, self.layout)

    def _unwatch(self) -> None:
        for parameter in (*self.module.parameters(), *self._adapter_parameters()):
            unwatch(parameter)

    def _find_places(self, top_k: int) -> list[object]:
        places: list[object] = [top_k]
        for name in self._parameter_names:
            parameter = self.module._parameters.get(name)
            places.append(None if parameter is None else (parameter.data_ptr(), parameter.shape, parameter.stride()))
        return places

    def _stamps(self) -> list[Stamp]:
        return [stamp(self.module._parameters[name]) for name in self._parameter_names]

    def _current(self, top_k: int) -> Experts:
        if self._experts is None or self._find_places(top_k) != self._places:
            self._forget_experts()
            weights.check_supported(self.module, self.layout)
            config = weights.config_of(self.module, self.layout, top_k)
            self._experts = Experts(config, weights.weights_in_place(self.module, self.layout), **self.options)
            self._places = self._find_places(top_k)
            self._copied = self._stamps() if self._experts.copied_bytes else None
        elif self._copied is not None and self._copied != (stamps := self._stamps()):
            self._experts.weights_changed()
            self._copied = stamps
        return self._experts

    def needs_gradient(self, *inputs: Any) -> bool:
        if not torch.is_grad_enabled():
            return False
        needed = any(it.requires_grad for it in (*inputs, *self.module.parameters(), *self._adapter_parameters()))
        if needed and not torch.compiler.is_compiling():
            self._unwatch()
        return needed

    def __call__(self, x: Any, expert_ids: Any, expert_weights: Any, adapted: bool = True) -> Any:
        if torch.compiler.is_compiling():
            return module_forward(self._handle, x, [expert_ids, expert_weights], adapted)
        return self.run_untraced(x, expert_ids, expert_weights, adapted=adapted)

    def run_untraced(self, x: Any, expert_ids: Any, expert_weights: Any, *, adapted: bool) -> Any:
        experts = self._current(expert_ids.shape[-1])
        device = self.module._parameters["down_proj"].device
        adapter_ids = self._adapter_ids(experts, x.numel() // x.shape[-1], device) if adapted else None
        if x.device == device:
            return experts(x, Routing(expert_ids, expert_weights), adapter_ids)
        routing = Routing(expert_ids.to(device), expert_weights.to(device))
        return experts(x.to(device), routing, adapter_ids).to(x.device)

    def _adapter_ids(self, experts: Experts, tokens: int, device: Any) -> Any:
        wrappers = self.wrappers
        names = self.adapter_names or hooked_names(wrappers[0])
        if self._slots is None:
            self._slots = Slots(experts, self.layout, wrappers)
        if names is None:
            active = tuple([active_adapters(wrapper) for wrapper in wrappers])
            if self._copied is not None:
                self._current(experts.config.top_k)  # disabling an adapter may just have unmerged it
            id = self._slots.ids([active])[0]
            return None if id < 0 else id
        check_mixable(wrappers)
        distinct = dict.fromkeys(names)
        enabled = [not wrapper._disable_adapters for wrapper in wrappers]
        choices = [tuple([(name,) if is_enabled else () for is_enabled in enabled]) for name in distinct]
        id_of = dict(zip(distinct, self._slots.ids(choices), strict=True))
        return token_ids(tuple(map(id_of.__getitem__, names)), tokens, device)

    def original(self, x: Any, expert_ids: Any, expert_weights: Any) -> Any:
        """transformers' own code, where the weights are."""
        module, device = self.module, self.device
        forward = type(module).forward
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == NAME:
            forward = inspect.unwrap(forward)
        if not self.layout.llama4:
            return forward(module, x.to(device), expert_ids.to(device), expert_weights.to(device)).to(x.device)
        scores = expert_weights.new_zeros(len(x), module.num_experts).scatter(1, expert_ids, expert_weights)
        for_each_expert = scores.T[..., None].to(device) * x.to(device)
        return forward(module, for_each_expert.flatten(0, 1)).view(-1, *x.shape).sum(0).to(x.device)

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        """Stands for the module's `forward`. While PEFT's own code runs, it has parametrised the module."""
        if "parametrizations" in self.module._modules or self.needs_gradient(hidden_states, top_k_weights):
            return self.original(hidden_states, top_k_index, top_k_weights)
        return self(hidden_states, top_k_index, top_k_weights, adapted=False)


@torch.compiler.disable
def _take_over(module: Any) -> None:
    vars(module)[BY_INTERFACE] = ModuleExperts(module, {})


def forward_by_interface(module: Any, *inputs: Any, **keywords: Any) -> Any:
    """What `experts_implementation="moiety"` calls."""
    if not hasattr(module, BY_INTERFACE):
        _take_over(module)
    if "parametrizations" in module._modules and not torch.is_grad_enabled():
        warnings.warn(
            "PEFT adds its adapters to the experts' weights in every call, so they do not run on moiety; "
            "call moiety.accelerate(model)",
            stacklevel=1,
        )
    return getattr(module, BY_INTERFACE).forward(*inputs, **keywords)
