"""Runs the plain LoRA of one of PEFT's linear layers on moiety. The base product stays the layer's own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..._gradients import Chosen
from ..._graphs import is_capturing, wait_for_gpu
from ..common.dora import KeptGain, dora_modules
from ..common.names import BASE, shaped_ids
from ..common.updates import MAX_RANK, OUTPUT, Updates, can_update
from ..common.usage import ids_from_row
from ..turns.entries import Entry
from .limits import tell_of_original, why_not_trained
from .slots import Choice, Slots
from .tokens import forward_tokens, merged_weights

_MAX_ADAPTERS = 256


def _is_plain(factor: Any) -> bool:
    """Whether calling it would only multiply by its weight. Tensor parallelism, for one, adds hooks."""
    parameters = factor._parameters
    return (
        type(factor) is torch.nn.Linear
        and type(parameters.get("weight")) is torch.nn.Parameter
        and parameters["bias"] is None
        and not (parameters["weight"].is_meta or factor._forward_hooks or factor._forward_pre_hooks)
    )


def _factors_of(layer: Any, name: str) -> tuple[Any, Any, Any]:
    return layer.lora_A[name].weight[None], layer.lora_B[name].weight[None], layer.scaling[name]


def _forward(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return entry.pooled(*arguments, **keywords)


def pool_layer(threads: int, entry: Entry) -> None:
    """Takes over what it can of a layer of PEFT: trainable tokens, DoRA's gains, and the `forward` of linear LoRA."""
    layer = entry.module
    if type(layer).__name__ == "TrainableTokensLayer":
        entry.replace("forward_adapters", forward_tokens)
        entry.replace("get_merged_weights", merged_weights)
    for dora in dora_modules(layer):
        Entry.of(dora, entry.turn).replace("forward", KeptGain())
    is_linear = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
    if is_linear and "forward" not in vars(layer) and isinstance(layer.base_layer, torch.nn.Linear):
        entry.pooled = PooledLayer(entry, threads)
        entry.replace("forward", _forward)


class PooledLayer:
    """The layer's `forward`. What is not plain LoRA runs PEFT's code."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self._entry, self._layer, self._threads = entry, entry.module, threads
        self._pool: tuple[Updates, Slots] | None = None  # made by the first call that has an adapter here
        self._form: object = None  # of the base weight, when the pool was made
        self._last: tuple[object, tuple[int, ...]] = None, ()  # the last call within a `Turn.period`, and its ids

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_form": None, "_last": (None, ())}

    def __call__(self, x: Any, *others: Any, **keywords: Any) -> Any:
        names = keywords.get("adapter_names")
        is_unusual = others or len(keywords) > ("adapter_names" in keywords)
        if torch.compiler.is_compiling() or is_unusual or (names is not None and len(names) != len(x)):
            return self._run_peft(x, *others, **keywords)
        return self.run_flattened(x, names)

    def run_flattened(self, x: Any, names: Sequence[str] | None) -> Any:
        """Each name stands for an equal share of the rows."""
        return self._entry.turn.run_layer(partial(self._run, x, names))

    def _run_peft(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._entry.run_in_torch(partial(type(self._layer).forward, self._layer), *arguments, **keywords)

    def _choices(self, names: Sequence[str] | None) -> list[Choice]:
        """One for each name of the call or of the step, or one for all."""
        layer, step = self._layer, self._entry.turn.local.step
        if step is not None:
            names = step.names
        elif layer._disable_adapters:
            return [((),)]
        known = layer._modules["lora_A"]._modules
        if names is None:
            return [(tuple([name for name in layer.active_adapters if name in known]),)]
        choice_of = {name: ((name,) if name != BASE and name in known else (),) for name in set(names)}
        return list(map(choice_of.__getitem__, names))

    def _can_run(self, x: Any, distinct: set[Choice]) -> bool:
        layer, tables = self._layer, self._layer._modules
        weight = tables["base_layer"]._parameters.get("weight")
        if type(weight) is not torch.nn.Parameter or weight.ndim != 2 or not can_update(weight.device, weight.dtype):
            return False
        if layer.merged_adapters or x.device != weight.device or not x.numel() or len(distinct) > _MAX_ADAPTERS:
            return False
        reason = why_not_trained(tables["base_layer"], weight, [layer]) if torch.is_grad_enabled() else None
        lora_a, lora_b, dropouts = (tables[table]._modules for table in ("lora_A", "lora_B", "lora_dropout"))
        for (names,) in distinct:
            rank = 0
            for name in names:
                a, b, dropout = lora_a[name], lora_b[name], dropouts[name]
                if name in layer.lora_variant or not (_is_plain(a) and _is_plain(b)):
                    return False
                if dropout.training and type(dropout) is not torch.nn.Identity and getattr(dropout, "p", 1):
                    reason = "lora_dropout is above 0"
                rank += a._parameters["weight"].shape[0]
            if rank > MAX_RANK:
                return False
        if reason is not None and torch.is_grad_enabled():
            tell_of_original(self._entry.turn, "the adapters on linear modules", reason)
        return reason is None

    def _current(self) -> tuple[Updates, Slots]:
        base = self._layer.base_layer
        form = base.weight.shape, base.weight.dtype, base.weight.device
        if self._pool is None or form != self._form:
            if self._pool is not None and self._pool[0]._gpu >= 0:
                wait_for_gpu(self._pool[0]._gpu)  # it may hold the last reference to factors that a stream reads
            updates = Updates.of(base, _MAX_ADAPTERS, self._threads)
            self._pool = updates, Slots(updates, [self._layer], _factors_of, lambda _, b: {OUTPUT: b})
            self._form = form
        return self._pool

    def _run(self, x: Any, names: Sequence[str] | None) -> Any:
        turn = self._entry.turn
        choices, step, period = self._choices(names), turn.local.step, turn.period()
        # The steps of `generate` repeat one call, and looking over its adapters takes longer than their update does.
        call = period, choices, x.device, not x.numel()
        is_known = call == self._last[0] and not torch.is_grad_enabled()
        if (step is not None and step.whole.is_of_rows) or not (is_known or self._can_run(x, set(choices))):
            if names is None:
                return self._run_peft(x)
            return self._run_peft(x, adapter_names=[name for name in names for _ in range(len(x) // len(names))])
        base = self._layer._modules["base_layer"]
        output = base(x)
        if turn.local.id_rows is not None:
            of_tokens = None if self._pool is None else ids_from_row(turn.local.id_rows.get(self._pool[0]), x)
        else:
            if not is_known:
                self._last = None, ()
                self._last = period and call, self._prepare(x, choices, period)
            of_tokens = self._ids_of_tokens(x, self._last[1])
        if of_tokens is not None and self._pool is not None:
            if base._forward_hooks:  # which may have kept it
                output = output.clone()
            if torch.is_grad_enabled():
                of_tokens = Chosen(of_tokens, self._pool[1].factors(choices))
            with turn.raising_once():
                output = self._pool[0].add(x, output, of_tokens)
        return output

    def _prepare(self, x: Any, choices: list[Choice], period: object) -> tuple[int, ...]:
        """Brings the pool's copies up to date, and gives each choice's id. It is empty if none has an update."""
        turn, distinct = self._entry.turn, list(dict.fromkeys(choices))
        if is_capturing():
            self._entry.guard_graph([name for (names,) in distinct for name in names])
        if distinct == [((),)]:
            return ()
        updates, slots = self._current()
        turn.uses_layer(updates, x.device)
        id_of = dict(zip(distinct, slots.ids(distinct, period), strict=True))
        if is_capturing():
            used = {choice: id for choice, id in id_of.items() if id >= 0}
            turn.guard((self, *used), partial(slots.check_captured, used))
        slots.refresh(distinct, period, None, None)
        return tuple(map(id_of.__getitem__, choices))

    def _ids_of_tokens(self, x: Any, ids: tuple[int, ...]) -> Any:
        if not ids or self._pool is None:
            return None
        local = self._entry.turn.local
        local.note_ids(self._pool[0], ids)
        if len(set(ids)) == 1:
            return ids[0]
        return shaped_ids(ids, x) if local.step is None else local.step.ids_at(ids, self._layer, x)
