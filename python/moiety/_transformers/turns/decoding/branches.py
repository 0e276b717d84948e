"""Runs linear modules that share an input, such as q, k and v, side by side in a captured step.

Each is too small to fill the GPU, and each adapter's update adds two more kernels that mostly wait. The model calls the
modules one after another. But a later one needs only the input, which was ready when the first began, so it goes to a
second stream that waits for no more than that.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...common.peft_layers import children_of, is_peft, is_peft_layer
from .streams import Streams
from .survey import comes_from


def _linear_modules(module: Any) -> Iterator[Any]:
    """Those that are known to read nothing but their input and their own weights."""
    if isinstance(module, torch.nn.Linear) or is_peft(module, "Linear"):
        if comes_from(type(module).forward, "torch", "peft", "moiety"):
            yield module
    elif not is_peft_layer(module):  # which may compute its module's weight just before it calls it
        for child in children_of(module):
            yield from _linear_modules(child)


class _Branches:
    def __init__(self, streams: Streams) -> None:
        self._main, self._second = streams.main, streams.second
        self._input: tuple[Any, int, Any] | None = None  # the last one, its count of writes, and when it was ready
        # torch would hand the memory of an output to the second stream again while the main one still reads it.
        self._outputs: list[Any] = []

    def before(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if len(arguments) != 1 or arguments[0].is_inference():
            return
        [x] = arguments
        if self._input is not None and self._input[0] is x and self._input[1] == x._version:
            self._second.wait_event(self._input[2])
            torch.cuda.set_stream(self._second)
        else:
            self._input = x, x._version, self._main.record_event()

    def after(self, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if torch.cuda.current_stream(self._main.device) == self._second:
            torch.cuda.set_stream(self._main)
            self._main.wait_stream(self._second)
            self._outputs.append(output)


@contextmanager
def side_by_side(model: Any, streams: Streams | None) -> Iterator[None]:
    """Goes around a step on the main stream."""
    with ExitStack() as hooks:
        if streams is not None:
            branches = _Branches(streams)
            for module in set(_linear_modules(model)):
                hooks.enter_context(module.register_forward_pre_hook(branches.before))
                hooks.enter_context(module.register_forward_hook(branches.after, always_call=True))
        yield
