"""Plain LoRA on a linear module of a model from `load_model`. It runs on moiety, and needs no layer of PEFT."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _handles
from ..._config import Lora
from ..._graphs import is_capturing
from ..common.names import BASE, shaped_ids
from ..common.updates import MAX_RANK, OUTPUT, Updates, can_update
from ..common.usage import ids_from_row
from ..turns.compiling import module_forward
from .dense_lora import DenseLora
from .packed_linear import PackedLinear
from .selection import Follower, check_unnamed, with_factors

A, B = "lora_A.weight", "lora_B.weight"
_ALIGNED = 8  # elements; a GPU reads factors in place only if their rows start at multiples of 16 bytes


def can_pool(module: Any, lora: DenseLora) -> bool:
    own = next(kind for kind in type(module).__mro__ if not issubclass(kind, Follower))
    if (
        getattr(own, "forward", None) not in (torch.nn.Linear.forward, PackedLinear.forward)
        or not 0 < lora.rank <= MAX_RANK
    ):
        return False
    outputs, inputs = module.weight.shape
    shapes = {name: it.shape for name, it in lora.tensors.items()}
    is_plain = shapes == {A: (lora.rank, inputs), B: (outputs, lora.rank)}
    return is_plain and (module.weight.is_meta or can_update(module.weight.device, module.weight.dtype))


def _aligned_copy(factor: Any, like: Any) -> Any:
    rows, columns = factor.shape
    return torch.zeros(rows, -(-columns // _ALIGNED) * _ALIGNED, dtype=like.dtype, device=like.device)[
        :, :columns
    ].copy_(factor)


class Pool:
    """One module's factors, by their adapters' keys. The kernels read them in place, so a swap is one copy."""

    def __init__(self, module: Any, path: str, max_adapters: int, threads: int) -> None:
        self._module, self._path, self.turn = module, path, module._selection.turn
        self.updates = Updates.of(module, max_adapters, threads)
        self.factors: dict[str, dict[str, Any]] = {}
        self.scaling: dict[str, float] = {}
        self.ids: dict[str, int] = {}  # also of those that train, which keep their own factors
        self.dropouts: dict[str, float] = {}
        self._outputs = len(module.weight)
        self._handle = _handles.handle_for(self)
        self.turn.uses_layer(self.updates, module.weight.device)

    def add(self, key: str, id: int, lora: DenseLora) -> None:
        self.factors[key] = own = {name: _aligned_copy(lora.tensors[name], self._module.weight) for name in (A, B)}
        self.scaling[key], self.ids[key] = lora.scale, id
        self.updates._attach_unwatched(id, {OUTPUT: Lora(own[A], own[B], lora.scale)})

    def drop(self, key: str | None) -> None:
        if key in self.ids and self.ids[key] in self.updates.adapters:  # after Ctrl-C it may be half there
            self.updates.unload_adapter(self.ids[key])
        for table in (self.ids, self.scaling, self.factors, self.dropouts):
            table.pop(key or BASE, None)

    def __call__(self, x: Any, output: Any) -> Any:
        if self.dropouts and self._module.training:
            x = self._dropped_out(x)
        if torch.compiler.is_compiling():
            parameters = self._module._selection.parameters_at(self._path)
            updated = module_forward(self.turn, self._handle, output.detach(), [x], True, x.device, parameters)
            # The operator gives the update's gradients alone. Adding zero passes the base product its own.
            return updated + (output - output.detach()) if output.requires_grad else updated
        return self._in_turn(x, output)

    @torch.compiler.disable
    def _dropped_out(self, x: Any) -> Any:
        """Each sequence at the rate of its own adapter."""
        rates = [self.dropouts.get(self._module._selection.find(it).key, 0.0) for it in self._module._names_for(x)]
        if len(set(rates)) == 1:
            return torch.nn.functional.dropout(x, rates[0])
        shares = zip(x.tensor_split(len(rates)), rates, strict=True)
        return torch.cat([torch.nn.functional.dropout(share, rate) for share, rate in shares])

    def run_untraced(self, output: Any, x: Any, *, adapted: bool) -> Any:
        """For the operator, which may not write to its inputs. With gradients it needs a call even for no update."""
        updated = self._in_turn(x, copy := output.clone())
        return self.updates.add(x, copy, -1) if updated is copy and torch.is_grad_enabled() else updated

    def prepare_replay(self, output: Any, x: Any, *, adapted: bool) -> tuple[int, ...]:
        """For the compiler's graphs; see compiling.py."""
        names = self._module._names_for(x)
        return tuple(map(self._prepare(names).__getitem__, names))

    def _prepare(self, names: Sequence[str]) -> dict[str, int]:
        """Gives each name's id, with the present values of its adapter."""
        selection = self._module._selection
        id_of = {name: self.ids.get(selection.find(name).key, -1) for name in set(names)}
        if selection.trainable:
            selection.refresh(self._path, self.updates, id_of)
        return id_of

    @torch.compiler.disable
    def _in_turn(self, x: Any, output: Any) -> Any:
        return self.turn.run_layer(functools.partial(self._run, x, output))

    def _run(self, x: Any, output: Any) -> Any:
        # An adapter's own head may have another size. Its LoRA is then merged into it.
        if not x.numel() or output.shape[-1] < self._outputs or (ids := self._ids(x)) is None:
            return output
        with self.turn.raising_once():
            if output.shape[-1] == self._outputs:
                return self.updates.add(x, output, ids)
            updated = self.updates.add(x, output[..., : self._outputs].clone(), ids)
        return torch.cat([updated, output[..., self._outputs :]], -1)

    def _ids(self, x: Any) -> Any:
        """None if no token has an update. A module around this one may be running one adapter over all tokens."""
        if (rows := self.turn.local.id_rows) is not None:
            return ids_from_row(rows.get(self.updates), x)
        selection, step = self._module._selection, self.turn.local.packed_step()
        names = self._module._names_for(x) if step is None else step.names
        if is_capturing():
            selection.guard_graph(names)
        id_of = self._prepare(names)
        ids = tuple(map(id_of.__getitem__, names))
        if max(ids) < 0:
            return None
        self.turn.local.note_ids(self.updates, ids)
        if len(id_of) == 1:
            return ids[0]
        of_tokens = shaped_ids(ids, x) if step is None else step.ids_at(ids, self._module, x)
        return with_factors(self.updates, of_tokens, ids) if selection.trainable else of_tokens


class Pooled(Follower):
    """A mixin for a `torch.nn.Linear` of the model."""

    pool: Pool

    def forward(self, x: Any, **keywords: Any) -> Any:
        check_unnamed(keywords)
        return self.pool(x, super().forward(x))


@functools.cache
def _pooled(module_class: Any) -> type:
    return type(module_class.__name__, (Pooled, module_class), {})


def pool_of(module: Any, path: str, members: Mapping[str, object], max_adapters: int, threads: int) -> Pool:
    """The module gets one if it has none. `members` are a `Follower`'s."""
    if not isinstance(module, Pooled):
        vars(module).update(members)
        vars(module)["pool"] = Pool(module, path, max_adapters, threads)
        kind: Any = type(module)
        module.__class__ = _pooled(kind)
    pool: Pool = module.pool
    return pool
