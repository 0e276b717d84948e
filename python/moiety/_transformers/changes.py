"""Tells whether a parameter has changed since moiety copied it, without reading its values.

torch's version counter sees most writes. It misses those through `.data`, as PEFT's merges and hot swaps and most RL
loops make them, and those of fused optimisers. `Watched` catches both.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .weights import changing_weights

Stamp = tuple[int, int]
_touches = itertools.count()


class Watched(torch.nn.Parameter):
    """The class of a parameter while moiety has a copy of it."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return torch.nn.Parameter(*arguments, **keywords)  # nobody has a copy of a new one

    @property
    def data(self) -> Any:
        _touch(self)
        return self.detach()  # which shares the version counter, should the caller keep it and write later

    @data.setter
    def data(self, value: Any) -> None:
        _touch(self)
        torch.Tensor.data.__set__(self, value)
        if self.is_inference():  # writes to it go uncounted, until `watch` has mended that
            unwatch(self)


def _touch(parameter: Any) -> None:
    parameter._moiety_touch = next(_touches)


def _after_step(optimizer: Any, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is Watched:
                _touch(parameter)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def watch(parameter: Any) -> None:
    if type(parameter) is not torch.nn.Parameter:
        return
    _watch_optimizers()
    if parameter.is_inference():  # it has no version counter
        with changing_weights():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.clone(), requires_grad=False))
    _touch(parameter)
    parameter.__class__ = Watched


def unwatch(parameter: Any) -> None:
    """Training gets plain parameters back: torch's faster optimisers take no others."""
    if type(parameter) is Watched:
        parameter.__class__ = torch.nn.Parameter


def stamp(parameter: Any) -> Stamp:
    """It differs after any change, and from that of any other parameter."""
    if type(parameter) is not Watched:
        watch(parameter)
        if type(parameter) is not Watched:  # another library's class, so it may always have changed
            return next(_touches), 0
    return parameter._moiety_touch, parameter._version
