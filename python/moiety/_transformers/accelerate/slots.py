"""Keeps copies of PEFT's adapters in the pool of one `Experts` or `Linear`.

The kernels cannot read PEFT's factors in place: it interleaves the experts in B's columns, and mostly keeps float32.
A copy could go stale, since a write through `.data`, NumPy or a collective leaves no trace. So nothing is watched, and
each call copies again the factors that it will read. `ids` gives an adapter its place in the pool and tells the pool
where its factors are, and `refresh` copies their values.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._block import Block
from ..._borrowed import Borrowed
from ..._config import Lora
from ..._errors import Error, InvalidArgumentError
from ..._gradients import Factors, Term
from ..._graphs import wait_for_gpu
from ..common.allocation import lasting_empty
from ..common.grad_mode import changing_weights
from ..common.peft_layers import refuse_replay

Choice = tuple[tuple[str, ...], ...]
"""For each wrapper, the adapters whose sum it adds."""


def _name_of(choice: Choice) -> str:
    return ", ".join(sorted(set().union(*choice)))


class _Stack:
    """Several active adapters, joined along the LoRA rank with their scales applied, which gives their sum.

    It also serves one adapter whose scale is a tensor, or whose factors are on another device.
    """

    def __init__(self, terms: Sequence[tuple[Any, Any, Any]], device: Any) -> None:
        (experts, outputs, _), inputs = terms[0][1].shape, terms[0][0].shape[2]
        ranks = [a.shape[1] for a, _, _ in terms]
        self.a = lasting_empty((experts, sum(ranks), inputs), torch.float32, device).zero_()
        self.b = lasting_empty((experts, outputs, sum(ranks)), torch.float32, device).zero_()
        self._terms = list(zip(terms, self.a.split(ranks, 1), self.b.split(ranks, 2), strict=True))

    @torch.no_grad()
    def fill(self) -> None:
        for (a, b, scale), own_a, own_b in self._terms:
            own_a.copy_(a)
            own_b.copy_(b).mul_(scale.to(own_b.device) if torch.is_tensor(scale) else scale)


@dataclass
class _Copy:
    id: int
    modules: list[Any]  # they tell this adapter from a later one of the same name
    places: list[object]
    stacks: list[_Stack]
    period: object = field(default=None, init=False)  # the period in which it was last copied whole
    factors: Factors | None = field(default=None, init=False)  # made by its first call with gradients
    parameters: list[int] = field(default_factory=list, init=False)  # the identities of those that it was made for


class Slots:
    def __init__(
        self,
        block: Block[Any],
        wrappers: Sequence[Any],
        factors_of: Callable[[Any, str], tuple[Any, Any, Any]],
        split: Callable[[Any, Any], dict[str, Any]],
    ) -> None:
        """`factors_of` gives a wrapper's A, B and scale for a name, and `split` each target's part of its B."""
        self._block, self._factors_of, self._split = block, factors_of, split
        self._wrappers = wrappers
        # Going through torch's attribute lookup would take longer than the experts do.
        self._tables = [(wrapper.lora_A._modules, wrapper.lora_B._modules, wrapper) for wrapper in wrappers]
        self._copies: OrderedDict[Choice, _Copy] = OrderedDict()  # the one that was used longest ago comes first
        self._known: list[tuple[str, ...]] = []

    def ids(self, choices: Sequence[Choice], period: object) -> list[int]:
        """The id of each choice; -1 for one that adapts nothing here. Its values are right only after `refresh`."""
        if len(held := self._block.adapters) != len(self._copies):  # the pool drops one whose memory was freed
            self._copies = OrderedDict(item for item in self._copies.items() if item[1].id in held)
        adapting = [choice for choice in choices if any(choice)]
        copies = {it: copy for it in adapting if (copy := self._copies.get(it)) and copy.period == period}
        if period is not None and len(copies) == len(adapting):  # they will not be read again, so need not be found
            return [copies[choice].id if any(choice) else -1 for choice in choices]
        known = [tuple(names) for names, _, _ in self._tables]
        if known != self._known:
            self._unload([choice for choice, copy in self._copies.items() if self._find(choice)[0] != copy.modules])
            self._known = known
        return [self._id(choice, choices) for choice in choices]

    def refresh(self, choices: Sequence[Choice], period: object, expert_ids: Any, adapter_ids: Any) -> None:
        """Copies the experts that this call will read. Within a `Turn.period`, it copies each adapter once, whole."""
        copies = [copy for choice in choices if (copy := self._copies.get(choice)) is not None]
        if period is not None:
            copies, expert_ids, adapter_ids = [copy for copy in copies if copy.period != period], None, None
        if not copies:
            return
        for copy in copies:
            for stack in copy.stacks:
                stack.fill()
        self._block._refresh_adapters([copy.id for copy in copies], expert_ids, adapter_ids)
        for copy in copies:
            copy.period = period

    def factors(self, choices: Sequence[Choice]) -> list[Factors]:
        """For a call with gradients, after `ids`."""
        found = []
        for choice in dict.fromkeys(choices):
            if (copy := self._copies.get(choice)) is not None:
                parameters = [id(module._parameters["weight"]) for module in copy.modules]
                if copy.factors is None or parameters != copy.parameters:
                    copy.factors, copy.parameters = self._block._factors(copy.id, self._terms(choice)), parameters
                found.append(copy.factors)
        return found

    def check_captured(self, ids: Mapping[Choice, int]) -> None:
        """Raises unless a graph's ids still stand for its choices. Factors that have only moved are followed."""
        for choice, id in ids.items():
            if choice not in self._copies or self._id(choice, list(ids)) != id:
                refuse_replay(f"adapter {_name_of(choice)} was deleted, replaced, or evicted from a full pool")

    def clear(self) -> None:
        self._unload(list(self._copies))

    def _find(self, choice: Choice) -> tuple[list[Any], list[object]]:
        """The modules of a choice's factors, and their addresses, layouts and scales, to compare with a `_Copy`."""
        modules: list[Any] = []
        places: list[object] = []
        for (lora_a, lora_b, wrapper), names in zip(self._tables, choice, strict=True):
            for name in names:
                if name in lora_a:
                    modules += lora_a[name], lora_b[name]
                    a, b = lora_a[name]._parameters["weight"], lora_b[name]._parameters["weight"]
                    places += a.data_ptr(), a.shape, a.stride(), a.dtype, b.data_ptr(), b.shape, b.stride(), b.dtype
                    # PEFT may replace the whole table of scalings, or keep them as tensors that it writes to.
                    scale = wrapper.scaling[name]
                    places.append((scale.data_ptr(),) if isinstance(scale, torch.Tensor) else scale)
        return modules, places

    def _id(self, choice: Choice, in_use: Sequence[Choice]) -> int:
        modules, places = self._find(choice)
        copy = self._copies.get(choice)
        if copy is not None and copy.modules == modules and copy.places == places:
            self._copies.move_to_end(choice)
            return copy.id
        if not modules:
            return -1
        self._copies[choice] = copy = self._follow(choice, modules, places, in_use)
        return copy.id

    def _follow(self, choice: Choice, modules: list[Any], places: list[object], in_use: Sequence[Choice]) -> _Copy:
        """Points the pool at the present factors of a choice. If it is full, the least recently used adapter leaves."""
        old = self._copies.pop(choice, None)
        self._wait_for_calls()
        with changing_weights():
            targets, stacks = self._targets(choice)
        # With the same id, captured graphs follow the new factors. But a graph that captured `_Stack.fill` has the old
        # factors' addresses, so with a stack the id must change, which makes its replays raise.
        id = old.id if old is not None and old.modules == modules and not (stacks or old.stacks) else None
        self._unload([], spare=id)
        if id is None and len(self._copies) >= self._block.max_adapters:
            idle = [other for other in self._copies if other not in in_use]
            if not idle:
                raise InvalidArgumentError(
                    f"this call needs more than max_adapters={self._block.max_adapters} adapters; raise that option"
                )
            self._unload(idle[:1])
        try:
            return _Copy(self._block._follow_adapter(targets, id=id), modules, places, stacks)
        except Error as error:
            raise type(error)(f"adapter {_name_of(choice)}: {error}") from None

    def _terms_of(self, wrapper: Any, names: Sequence[str]) -> list[tuple[Any, Any, Any]]:
        return [self._factors_of(wrapper, name) for name in names if name in wrapper.lora_A]

    def _needs_stack(self, terms: Sequence[tuple[Any, Any, Any]]) -> bool:
        a, b, scale = terms[0]
        return len(terms) > 1 or torch.is_tensor(scale) or {str(a.device), str(b.device)} != {self._block.device}

    def _terms(self, choice: Choice) -> dict[str, list[Term]]:
        """As `_targets`, but PEFT's own parameters, in place of any stack."""
        targets: dict[str, list[Term]] = {}
        for wrapper, names in zip(self._wrappers, choice, strict=True):
            terms = self._terms_of(wrapper, names)
            for a, b, scale in terms:
                applied = scale if self._needs_stack(terms) else None
                for target, part in self._split(wrapper, b).items():
                    targets.setdefault(target, []).append((Borrowed(a), Borrowed(part), applied))
        return targets

    def _targets(self, choice: Choice) -> tuple[dict[str, Lora], list[_Stack]]:
        device = torch.device(self._block.device)
        targets: dict[str, Lora] = {}
        stacks = []
        for wrapper, names in zip(self._wrappers, choice, strict=True):
            # Detached, or the pool would itself follow each parameter that moves, which `_id` does in its own way.
            terms = [(a.detach(), b.detach(), scale) for a, b, scale in self._terms_of(wrapper, names)]
            if not terms:
                continue
            a, b, scale = terms[0]
            if self._needs_stack(terms):
                stacks.append(_Stack(terms, device))
                a, b, scale = stacks[-1].a, stacks[-1].b, 1.0
            parts = self._split(wrapper, b)
            targets |= {target: Lora(a, part, scale) for target, part in parts.items()}
        return targets, stacks

    def _wait_for_calls(self) -> None:
        """The pool is about to let go of torch's memory, which a call on another stream may still be copying."""
        if self._block._gpu >= 0:
            wait_for_gpu(self._block._gpu)

    def _unload(self, choices: Sequence[Choice], spare: int | None = None) -> None:
        """Unloads these choices, and any id but `spare` that an error or Ctrl-C has left in the pool without a copy."""
        if choices:
            self._wait_for_calls()
        for choice in choices:
            del self._copies[choice]
        for id in set(self._block.adapters) - {spare, *(copy.id for copy in self._copies.values())}:
            self._block.unload_adapter(id)
