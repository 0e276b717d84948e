"""Whether transformers' code uses a module's tensor without calling that module, as Jamba does with `dt_proj`."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any


@functools.cache
def _source_of(module_class: Any) -> str:
    own = [kind for kind in module_class.__mro__ if kind.__module__.startswith("transformers.models.")]
    return "".join(map(inspect.getsource, own))


def reads_directly(parent: Any, child: str, leaf: str, *, may_index: bool = False) -> bool:
    """With `may_index`, taking entries of the tensor does not count."""
    indexed = r"|\[" if may_index else ""
    read = re.compile(rf"self\.{re.escape(child)}\.{re.escape(leaf)}\b(?!\.(dtype|device|shape){indexed})")
    return read.search(_source_of(parent.__class__)) is not None
