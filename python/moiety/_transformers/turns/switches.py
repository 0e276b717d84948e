"""Where a model keeps which adapters are active and whether they apply, so that a turn can put in its thread's."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from ..common.peft_layers import is_peft, is_peft_layer


class Switches(Protocol):
    def names(self) -> tuple[str, ...]: ...
    def activate(self, names: tuple[str, ...]) -> None: ...
    def enable(self, enabled: bool) -> None: ...
    def keeping_trainable(self, names: Collection[str] | None = None) -> AbstractContextManager[None]: ...


class PeftSwitches:
    """It writes PEFT's fields. PEFT's own methods would also freeze the other adapters, which a thread may train."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._modules = modules

    def names(self) -> tuple[str, ...]:
        layers = [module for module in self._modules if is_peft(module, "BaseTunerLayer")]
        sources = layers or [module for module in self._modules if is_peft(module, "PeftModel")]
        return tuple(dict.fromkeys(name for source in sources for name in source.active_adapters))

    def activate(self, names: tuple[str, ...]) -> None:
        for module in self._modules:
            if is_peft(module, "BaseTunerLayer"):
                if module.merged:
                    module.unmerge()
                module._active_adapter = list(names)
            elif is_peft_layer(module):
                module._active_adapter = [name for name in names if name in module._adapters]
            elif "active_adapter" in vars(module) and len(names) == 1:
                module.active_adapter = names[0]
            elif "active_adapter" in vars(module) and not is_peft(module, "PeftModel"):  # which holds only one name
                module.active_adapter = list(names)

    def enable(self, enabled: bool) -> None:
        for module in filter(is_peft_layer, self._modules):
            module._disable_adapters = not enabled

    def _parameters(self, names: Collection[str] | None) -> Iterator[Any]:
        for layer in filter(is_peft_layer, self._modules):
            for table in layer._modules.values():
                if isinstance(table, torch.nn.ModuleDict | torch.nn.ParameterDict):
                    for name in table if names is None else filter(table.__contains__, names):
                        yield from table[name].parameters() if isinstance(table, torch.nn.ModuleDict) else [table[name]]

    @contextmanager
    def keeping_trainable(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Afterwards the trainable parameters of these adapters, or of all, are trainable again."""
        trainable = [parameter for parameter in self._parameters(names) if parameter.requires_grad]
        try:
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)
