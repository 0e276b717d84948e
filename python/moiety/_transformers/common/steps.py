"""A step of continuous batching packs all requests' tokens into one sequence, so each token has its own adapter.

Which token has which is in a tensor on the device, and the code here never reads it on the host. So a CUDA graph of a
step serves every mix of the adapters that it was captured with.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..._errors import UnsupportedError
from ..._graphs import is_capturing
from .names import BASE, token_ids
from .peft_layers import is_peft, modules_under
from .usage import distinct_names, for_rows, positions_of


@dataclass(frozen=True)
class Step:
    names: tuple[str, ...]
    tokens: Any = None  # each token's position among the names; it is not read if there is only one
    logits: Any = None  # the same for the tokens that reach the head
    head: Collection[Any] = ()  # the modules that get only those
    requests: Any = None  # the same for the requests
    key_bounds: Any = None  # where each request's cached keys begin, and where the last one's end
    is_of_rows: bool = False  # whether it stands for an ordinary batch, whose rows `tokens` then are
    within: Step | None = None  # the mixed step of which this one runs one adapter
    _made: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of_rows(cls, local: Any, names: Sequence[str], device: Any) -> Step:
        """So that `run_mixed` also serves a batch with a name for each row."""
        return cls(distinct_names(names), positions_of(local, names, device), is_of_rows=True)

    @property
    def whole(self) -> Step:
        return self if self.within is None else self.within.whole

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """All layers share the result. transformers runs a step and then captures it, which must make its own."""
        if torch.compiler.is_compiling():
            return make()
        key = key, is_capturing()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def ids(self, ids: tuple[int, ...], x: Any, device: Any) -> Any:
        """From the id of each name, the id of each token of `x`."""
        if x.numel() // x.shape[-1] != len(self.tokens):
            raise UnsupportedError("adapter_name: this model gives its experts only some of a step's tokens")
        return self._once(
            (ids, device), lambda: token_ids(ids, len(ids), device).index_select(0, self.tokens.to(device))
        )

    def ids_at(self, ids: tuple[int, ...], module: Any, x: Any) -> Any:
        """As `ids`, in the shape of the tokens that any adapted module gets."""
        choices, axis = self._choices_at(module, x)
        key = (ids, x.device) if choices is self.tokens else (ids, x.device, module in self.head, len(choices))
        own = self._once(key, lambda: token_ids(ids, len(ids), x.device).index_select(0, choices.to(x.device)))
        return own.view(-1, *[1] * (x.ndim - 2 - axis)).expand(x.shape[:-1]).contiguous()

    def _choices_at(self, module: Any, x: Any) -> tuple[Any, int]:
        """Each token's position among the names, and the axis of `x` that they run along."""
        if self.is_of_rows and len(x) % len(self.tokens) == 0:  # a router gives a row for each token
            return for_rows(self.tokens, len(x)), 0
        # Attention may have put an axis of heads first, and the tokens are then still outermost in memory.
        has_heads_first = x.ndim == 4 and (x.stride(2) > x.stride(1) or (x.shape[1] == 1 and len(self.tokens) > 1))
        axis = 0 if len(x) != 1 else 2 if has_heads_first else min(1, x.ndim - 1)
        is_latent = x.ndim == 4 and x.shape[1] == 1 and x.shape[2] > len(self.tokens) and self.key_bounds is not None
        choices = self.logits if module in self.head else self.tokens
        if is_latent and len(self.tokens) > 1:
            choices = self._of_keys(x.shape[2])
        if len(choices) not in (1, x.shape[axis]):
            raise UnsupportedError(
                f"adapter_name: an adapted {type(module).__name__} gets the shape {list(x.shape)} in a step of "
                f"{len(choices)} tokens, so it cannot tell their requests apart"
            )
        return choices, axis

    def mask(self, names: Collection[str], module: Any, x: Any) -> Any:
        """True at the tokens of these names, in a shape that broadcasts to `x`, an input or output of the module."""
        choices, axis = self._choices_at(module, x)
        positions = tuple(position for position, name in enumerate(self.names) if name in names)

        def make() -> Any:
            return torch.stack([choices == position for position in positions]).any(0).to(x.device)

        key = positions, module in self.head, len(choices), x.device
        return self._once(key, make).view(-1, *[1] * (x.ndim - 1 - axis))

    def _of_keys(self, count: int) -> Any:
        """Latent attention, as in DeepSeek, caches its keys compressed, and expands all of them in every step."""

        def make() -> Any:
            keys = torch.arange(count, dtype=self.key_bounds.dtype, device=self.key_bounds.device)
            owners = torch.searchsorted(self.key_bounds[1:-1], keys, right=True)
            return self.requests.index_select(0, owners)

        return self._once(count, make)


def merged(mask_for: Callable[[Any], Any], own: Any, others: Any) -> Any:
    """The rows of `own` that the mask has, and the rest of `others`. A token that a head lacks gets no probability."""
    if isinstance(own, tuple):
        return tuple(merged(mask_for, first, second) for first, second in zip(own, others, strict=True))
    if not torch.is_tensor(own):
        return own
    if own.shape != others.shape:
        width = max(own.shape[-1], others.shape[-1])
        own, others = (torch.nn.functional.pad(it, (0, width - it.shape[-1]), value=-torch.inf) for it in (own, others))
    return torch.where(mask_for(own), own, others)


def only_own(mask_for: Callable[[Any], Any], x: Any) -> Any:
    """The input for a run of one adapter over all rows, of which the mask has its own.

    With gradients the others become zeros. Their gradient is 0, but 0 times NaN would carry one adapter's NaN into the
    others' gradients.
    """
    is_float = torch.is_tensor(x) and x.is_floating_point()
    return torch.where(mask_for(x), x, 0) if is_float and torch.is_grad_enabled() else x


def holds(module: Any, key: str) -> bool:
    """Whether the module, or one within it, has a part of that adapter."""
    for inner in modules_under(module):
        tables = [it for it in inner._modules.values() if isinstance(it, torch.nn.ModuleDict | torch.nn.ParameterDict)]
        if any(key in table for table in (*tables, vars(inner).get("replacements", ()))):
            return True
    return False


def _is_plain_lora(layer: Any, keys: Collection[str]) -> bool:
    return (
        is_peft(layer, "LoraLayer")
        and is_peft(layer, "Linear")
        and all(
            key in layer.lora_A and key not in layer.lora_variant and not holds(layer.base_layer, key) for key in keys
        )
    )


def run_mixed(local: Any, module: Any, keys: Mapping[str, str], run: Callable[[Any], Any], x: Any) -> Any:
    """Runs an adapted module outside moiety's layers over the thread's step.

    `keys` has the module's own name for each adapter. `run` calls the module, which then finds a step of one adapter.
    """
    step = local.step

    def run_as(name: str, x: Any) -> Any:
        local.step = Step((name,), within=step)
        try:
            return run(x)
        finally:
            local.step = step

    adapting = [name for name in step.names if name != BASE and holds(module, keys[name])]
    if not adapting:
        return run_as(BASE, x)
    if len(step.names) == 1:
        return run_as(adapting[0], x)
    if _is_plain_lora(module, [keys[name] for name in adapting]):  # then the base product is needed only once
        output = run_as(BASE, x)
        for name in adapting:
            a, b, scale = (table[keys[name]] for table in (module.lora_A, module.lora_B, module.scaling))
            own = only_own(partial(step.mask, [name], module), x)
            adapted = (output + b(a(own.to(a.weight))).to(output.device) * scale).to(output.dtype)
            output = torch.where(step.mask([name], module, output), adapted, output)
        return output

    output = None
    for name, names in {BASE: set(step.names) - set(adapting), **{name: {name} for name in adapting}}.items():
        if not names:
            continue

        def mask_for(like: Any, names: set[str] = names) -> Any:
            return step.mask(names, module, x if like.shape[:-1] == x.shape[:-1] and x.is_floating_point() else like)

        # Another adapter's token ids may lie beyond this one's embeddings.
        own = run_as(name, only_own(mask_for, x) if x.is_floating_point() else x * step.mask(names, module, x))
        output = own if output is None else merged(mask_for, own, output)
    return output
