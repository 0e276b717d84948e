"""Methods of single objects, replaced so that it can be undone. Other models in the process are left alone."""

from __future__ import annotations

from typing import Any

# The device hooks of Hugging Face Accelerate replace `forward`, and keep the original under this name.
_HOOKED = "_old_forward"


def _attribute(owner: Any, name: str) -> str:
    return _HOOKED if name == "forward" and _HOOKED in vars(owner) else name


def has_own_forward(module: Any) -> bool:
    """Whether the module runs its class's `forward`, and not another library's."""
    replaced = vars(module).get(_attribute(module, "forward"))
    return replaced is None or getattr(replaced, "__func__", None) is type(module).forward


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str]] = []

    def add(self, owner: Any, name: str, value: object) -> None:
        setattr(owner, _attribute(owner, name), value)
        self._made.append((owner, name))

    def undo(self) -> None:
        for owner, name in self._made:
            if _attribute(owner, name) == _HOOKED:
                setattr(owner, _HOOKED, type(owner).forward.__get__(owner))
            else:
                vars(owner).pop(name, None)
        self._made.clear()
