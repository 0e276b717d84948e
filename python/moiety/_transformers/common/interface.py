"""transformers' interface for experts modules, through which a model chooses their implementation by name."""

from __future__ import annotations

from typing import Any

NAME = "moiety"


def has_interface(module: Any) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module, "has_gate")
