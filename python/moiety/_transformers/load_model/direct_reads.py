"""Whether transformers' code uses a module's tensor without calling that module, as Jamba does with `dt_proj`."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from typing import Any


@functools.cache
def _classes_in(module: str) -> dict[str, str]:
    """The source of each. `inspect.getsource` would parse the whole file again for every class."""
    lines = inspect.getsourcelines(sys.modules[module])[0]
    classes = (it for it in ast.parse("".join(lines)).body if isinstance(it, ast.ClassDef))
    return {it.name: "".join(lines[it.lineno - 1 : it.end_lineno]) for it in classes}


@functools.cache
def _source_of(module_class: Any) -> str:
    own = [kind for kind in module_class.__mro__ if kind.__module__.startswith("transformers.models.")]
    return "".join(_classes_in(kind.__module__).get(kind.__qualname__) or inspect.getsource(kind) for kind in own)


def reads_directly(parent: Any, child: str, leaf: str, *, may_index: bool = False) -> bool:
    """With `may_index`, taking entries of the tensor does not count."""
    indexed = r"|\[" if may_index else ""
    read = re.compile(rf"self\.{re.escape(child)}\.{re.escape(leaf)}\b(?!\.(dtype|device|shape){indexed})")
    return read.search(_source_of(parent.__class__)) is not None
