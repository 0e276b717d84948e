"""Makes `experts_implementation="moiety"` known to transformers, whenever that is imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .common.interface import NAME

_INTERFACE = "transformers.integrations.moe"


def _experts_forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    from .accelerate.experts import forward_by_interface

    return forward_by_interface(module, *arguments, **keywords)


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    """torch calls this whenever a module gains a child, which is the only sign that PEFT is wrapping a model.

    Calls with `adapter_names` begin at that wrapper, so it has to take the model's turn too.
    """
    if name not in ("model", "base_model") or child is None:
        return
    if any(base.__module__.startswith("peft.") for base in type(parent).__mro__):
        from .turns.adoption import adopt_wrapper

        adopt_wrapper(parent, child, getattr(getattr(child, "config", None), "_experts_implementation", None) == NAME)


def _register(module: ModuleType) -> None:
    sys.modules["torch"].nn.modules.module.register_module_module_registration_hook(_on_new_child)
    module.ExpertsInterface.register(NAME, _experts_forward)


class _RegisterOnImport:
    """An import finder that leaves the finding to the others, and registers once the module has run."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _INTERFACE or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _INTERFACE:
                _register(module)

        loader.exec_module = execute_and_register
        return spec


def register() -> None:
    if module := sys.modules.get(_INTERFACE):
        _register(module)
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
