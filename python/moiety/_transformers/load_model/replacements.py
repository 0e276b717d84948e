"""Adapters' own versions of a model's tensors: `modules_to_save`, trained tokens and biases, and LoRA on a router.

PEFT's wrappers for these cannot hold one adapter's LoRA and another's replacement on the same module, or mix
vocabularies of different sizes. So a module with replacements runs once for each adapter of the batch that has one.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..common.names import BASE
from ..common.steps import merged, only_own
from ..common.token_rows import with_own_tokens
from ..common.usage import for_rows, positions_of
from .packed_linear import PackedLinear
from .pooled_lora import Pooled
from .selection import Follower


@dataclass(frozen=True)
class Replacement:
    values: Any
    rows: Any = None  # the rows that `values` replace; None for the whole tensor

    def over(self, base: Any) -> Any:
        return self.values if self.rows is None else base.index_copy(0, self.rows, self.values)

    def like(self, base: Any) -> Replacement:
        return Replacement(
            self.values.to(base, copy=True), None if self.rows is None else self.rows.to(base.device, copy=True)
        )

    @property
    def parts(self) -> list[Any]:
        return [self.values] if self.rows is None else [self.values, self.rows]


def _for_rows(mask: Any, like: Any) -> Any:
    """A router gives a row for each token of the sequences that it gets."""
    return for_rows(mask, len(like)).view(-1, *[1] * (like.ndim - 1))


class Replaceable(Follower):
    """A mixin for a module of the model. `replacements` has each adapter's, by its key and by the tensors' names."""

    replacements: dict[str, dict[str, Replacement]]
    _plain: Any  # the module without this mixin and its hooks

    def forward(self, x: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._in_mixed_step():
            return self._run_mixed(Replaceable.forward, x, *arguments, **keywords)
        names = self._running_names(x, by_shares=True)
        keys = [key if key in self.replacements else BASE for key in self._keys_of(names)]
        if len(set(keys)) == 1:
            return self._run(keys[0], x, arguments, keywords)
        positions = positions_of(self._selection.turn.local, names, x.device)
        output = None
        for key in dict.fromkeys(keys):
            mask = functools.reduce(torch.logical_or, [positions == at for at, it in enumerate(keys) if it == key])
            mask_for = functools.partial(_for_rows, mask)
            # Another adapter's token ids may lie beyond this one's embeddings.
            own = self._run(
                key, only_own(mask_for, x) if x.is_floating_point() else x * mask_for(x), arguments, keywords
            )
            output = own if output is None else merged(mask_for, own, output)
        return output

    def _run(self, key: str, x: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if key == BASE:
            return super().forward(x, *arguments, **keywords)
        own, tokens = self.replacements[key], self.replacements[key].get("weight")
        if len(own) == 1 and tokens is not None and tokens.rows is not None and not (arguments or keywords):
            rows, values = tokens.rows, tokens.values
            if isinstance(self, torch.nn.Embedding):
                embed_own = functools.partial(torch.func.functional_call, self._plain, {"weight": values})
                return with_own_tokens(super().forward(x), x, rows, len(self.weight), embed_own)
            if type(self._plain).forward in (torch.nn.Linear.forward, Pooled.forward):
                output = super().forward(x)  # which may have an update in it
                return output.index_add_(-1, rows, torch.nn.functional.linear(x, values - self.weight[rows]))
        tensors = {name: it.over(getattr(self, name)) for name, it in own.items()}
        return torch.func.functional_call(self._plain, tensors, (x, *arguments), keywords)


@functools.cache
def _replaceable(module_class: Any) -> type:
    return type(module_class.__name__, (Replaceable, module_class), {})


def make_replaceable(module: Any, members: Mapping[str, object]) -> None:
    """`members` are a `Follower`'s."""
    if isinstance(module, Replaceable):
        return
    plain = copy.copy(module)
    vars(plain).pop("_call_impl", None)
    vars(plain).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    if isinstance(module, PackedLinear) and "weight" in vars(plain):  # it prefers a parameter, so make room for one
        del vars(plain)["weight"]
        plain._parameters["weight"] = None
    if isinstance(module, torch.nn.Embedding):  # it only spares a gradient, and may lie beyond an adapter's rows
        plain.padding_idx = None
    vars(plain).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(module).update(members, replacements={}, _plain=plain)
    kind: Any = type(module)
    module.__class__ = _replaceable(kind)
