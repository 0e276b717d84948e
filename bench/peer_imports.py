"""Imports parts of peers' wheels whose own `__init__` would need gigabytes of other packages."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any


def _folder_of(name: str) -> Path:
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{top} is not installed: see bench/requirements-long.txt")
    return Path(spec.origin).parent.joinpath(*rest)


def import_alone(name: str, known_as: str = "") -> Any:
    """Imports a package without those above it. `known_as` is the name by which its own files import it."""
    known_as = known_as or name
    if known_as not in sys.modules:
        spec = importlib.util.spec_from_file_location(known_as, _folder_of(name) / "__init__.py")
        assert spec and spec.loader
        sys.modules[known_as] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[known_as])
        except BaseException:
            del sys.modules[known_as]
            raise
    return sys.modules[known_as]
