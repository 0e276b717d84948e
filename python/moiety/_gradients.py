"""Where the gradients of an adapter's factors go.

A factor is usually a strided view of a parameter, as PEFT's are. If autograd got the view's gradient, it would scatter
that into a tensor of zeros for each view. Here the backward writes through the same view of a tensor that is laid out
as the parameter is, and autograd takes that tensor as the parameter's gradient without a copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ._borrowed import Borrowed

Term = tuple["Borrowed", "Borrowed", Any]
"""A, B, and what B was multiplied by before the pool got it, or None."""

_RANK_AXIS = (-2, -1)  # of A and of B
_GATE_OF = {"up": "gate", "shared_up": "shared_gate"}


class _View(NamedTuple):
    parameter: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Factor(NamedTuple):
    """One A or B as the pool has it: its views, joined along the LoRA rank."""

    targets: list[str]
    side: int  # 0 for A, 1 for B
    views: list[_View]
    scales: list[Any]


def _dense_size(axes: Iterable[tuple[int, int]]) -> int | None:
    """The number of elements, if these strides and sizes reach each address of one run exactly once."""
    size = 1
    for stride, length in sorted(axis for axis in axes if axis[1] != 1):
        if stride != size:
            return None
        size *= length
    return size


def _cover_once(views: Sequence[_View], parameter: Any) -> bool:
    """It knows one view, and equal views at even distances, such as gate's and up's halves or alternating rows."""
    offsets = sorted(view.offset for view in views)
    distances = {second - first for first, second in itertools.pairwise(offsets)} or {0}
    if len({(view.shape, view.strides) for view in views}) > 1 or len(distances) > 1 or offsets[0]:
        return False
    covered = _dense_size([*zip(views[0].strides, views[0].shape, strict=True), (distances.pop(), len(views))])
    return bool(covered == parameter.numel() == _dense_size(zip(parameter.stride(), parameter.shape, strict=True)))


class Factors:
    """The torch tensors behind one adapter of a pool, which get its gradients."""

    is_trainable = True  # otherwise a backward only checks that they are unchanged

    def __init__(self, id: int, targets: Mapping[str, Sequence[Term]], device: str, sums_gate_and_up: bool) -> None:
        """With `sums_gate_and_up`, the backward adds their gradients if they are given one view for A."""
        self.id, self._device = id, device
        self.parameters: list[Any] = []
        factors: dict[tuple[str, int], _Factor] = {}
        for (target, terms), side in itertools.product(targets.items(), (0, 1)):
            if all(term[side].root is not None for term in terms):  # a NumPy array has none
                views = [self._view_of(term[side]) for term in terms]
                factors[target, side] = _Factor([target], side, views, [term[2] if side else None for term in terms])
        for up, gate in _GATE_OF.items() if sums_gate_and_up else ():
            if (up, 0) in factors and (gate, 0) in factors and factors[up, 0].views == factors[gate, 0].views:
                factors[gate, 0].targets.extend(factors.pop((up, 0)).targets)
        self._factors = list(factors.values())
        self._is_direct = [self._can_write_directly(index) for index in range(len(self.parameters))]

    def _view_of(self, array: Borrowed) -> _View:
        if not any(parameter is array.root for parameter in self.parameters):
            self.parameters.append(array.root)
        index = next(index for index, parameter in enumerate(self.parameters) if parameter is array.root)
        return _View(index, tuple(array.held.shape), array.held.stride(), array.offset)

    def _can_write_directly(self, index: int) -> bool:
        users = [factor for factor in self._factors if any(view.parameter == index for view in factor.views)]
        return (
            str(self.parameters[index].device) == self._device
            and all(len(factor.views) == 1 and factor.scales[0] is None for factor in users)
            and _cover_once([factor.views[0] for factor in users], self.parameters[index])
        )

    def gradients(self, wanted: Sequence[bool]) -> Gradients:
        """New tensors for those of `parameters` that are wanted."""
        import torch

        result = Gradients([None] * len(wanted), {}, [])
        for index in itertools.compress(itertools.count(), wanted):
            like = self.parameters[index]
            made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            result.tensors[index] = made if self._is_direct[index] else made.zero_()
        for factor in self._factors:
            first = factor.views[0]
            if not any(wanted[view.parameter] for view in factor.views):
                continue
            if self._is_direct[first.parameter]:
                written = result.tensors[first.parameter].as_strided(first.shape, first.strides, first.offset)
            else:
                shape, axis = list(first.shape), _RANK_AXIS[factor.side]
                shape[axis] = sum(view.shape[axis] for view in factor.views)
                written = torch.empty(shape, dtype=torch.float32, device=self._device)
                result.to_add.append((factor, written))
            for target in factor.targets:
                a, b = result.views.get(target, (None, None))
                result.views[target] = (a, written) if factor.side else (written, b)
        return result


class Gradients(NamedTuple):
    tensors: list[Any]  # for each parameter; None if it is not wanted
    views: dict[str, tuple[Any, Any]]  # for each target, what the backward writes of A and B
    to_add: list[tuple[_Factor, Any]]  # those that are no views of `tensors`

    def finish(self) -> list[Any]:
        """Call it after the backward."""
        for factor, written in self.to_add:
            axis = _RANK_AXIS[factor.side]
            parts = written.split([view.shape[axis] for view in factor.views], axis)
            for view, scale, part in zip(factor.views, factor.scales, parts, strict=True):
                if (tensor := self.tensors[view.parameter]) is not None:
                    # An expanded axis has the stride 0, and its gradient is the sum.
                    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
                    part = part.sum_to_size(shape).to(tensor.device)
                    tensor.as_strided(shape, view.strides, view.offset).add_(part if scale is None else part * scale)
        return self.tensors


class Chosen(NamedTuple):
    """It stands for a call's `adapter_ids`, from a caller who knows on the host which adapters those are."""

    ids: Any
    factors: Sequence[Factors]
    check: Callable[[], None] | None = None
    """The backward calls it first. It raises if something that only the caller sees has changed since the forward."""
