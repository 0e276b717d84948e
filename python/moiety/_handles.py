"""Numbers that stand for objects in the arguments of torch operators, which take no objects."""

import itertools
import weakref
from typing import Any

from ._errors import InvalidArgumentError

_numbers = itertools.count()
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_for(value: object) -> int:
    handle = next(_numbers)
    _objects[handle] = value
    return handle


def find(handle: int) -> Any:
    value = _objects.get(handle)
    if value is None:
        raise InvalidArgumentError(
            "this graph calls a layer that no longer exists; hold the layer as long as the graph"
        )
    return value
