"""The adapters of a model from `load_model`, by name. Its MoE blocks and PEFT's layers all look them up here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..._errors import InvalidArgumentError, UnsupportedError
from ..._gradients import Chosen
from ..._graphs import is_capturing
from ..common.names import BASE, check_count, check_whole_batch
from ..common.peft_layers import refuse_replay
from ..common.steps import holds, run_mixed
from ..common.usage import distinct_names, note_in_torch
from ..turns.turn import Turn


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """CUDA graphs compare this object by identity.

    A replacement that is written over the old adapter's memory keeps it, so graphs go on. Any other makes a new one.
    """

    id: int  # in every MoE layer
    key: str | None  # PEFT's name for its other parts, if it has any
    trainable: torch.nn.Module | None = None  # a `TrainableAdapter`


@dataclass
class Selection:
    """Which adapters a model from `load_model` has, and which its present call uses."""

    turn: Turn = field(default_factory=Turn)
    adapters: dict[str, LoadedAdapter] = field(default_factory=lambda: {BASE: LoadedAdapter(-1, None)})  # resident
    hosted: Collection[str] = ()  # all, resident or in host memory
    trainable: dict[str, torch.nn.Module] = field(default_factory=dict)  # these are always resident
    active: str = BASE
    enabled: bool = True
    was_chosen: bool = False  # whether anyone has called `set_adapter`
    gives_logits: bool = False  # whether any call has asked for the routers' logits
    lacks_jitter: bool = False  # whether the blocks that moiety has replaced would route at random in train()
    block_input: Sequence[int] = ()  # its shape, in a call with names, for a block that is transformers' own

    def __post_init__(self) -> None:
        self.turn.choices.switches = self

    def names(self) -> tuple[str, ...]:
        return () if self.active == BASE else (self.active,)

    def activate(self, names: tuple[str, ...]) -> None:
        self.active = names[0] if names else BASE

    def enable(self, enabled: bool) -> None:
        self.enabled = enabled

    def keeping_trainable(self, names: object = None) -> AbstractContextManager[None]:
        return nullcontext()

    def known(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.hosted, *self.adapters]) if name != BASE]

    def check(self, name: object, argument: str | None) -> None:
        if not isinstance(name, str) or (name not in self.adapters and name not in self.hosted):
            subject = "" if argument is None else f"{argument}: "
            raise InvalidArgumentError(f"{subject}no adapter is called {name!r}; there are {self.known()}")

    def find(self, name: str) -> LoadedAdapter:
        if name not in self.adapters:
            self.check(name, "adapter_names")
            raise InvalidArgumentError(f"adapter {name!r} is not resident; only a call of the model can bring it in")
        return self.adapters[name]

    def for_all(self) -> str | None:
        """The one adapter of the whole batch, or None if it is mixed."""
        if (step := self.turn.local.step) is not None:
            return step.names[0] if len(step.names) == 1 else None
        return self.for_all_rows()

    def for_all_rows(self) -> str | None:
        """The same, outside continuous batching."""
        if not self.enabled:
            return BASE
        names = self.turn.local.names
        if names is None:
            return self.active
        return names[0] if len(set(names)) == 1 else None

    def for_each(self, sequences: int) -> Sequence[str]:
        names = self.turn.local.names_of(sequences)
        check_count(len(names), sequences)
        return names

    def refresh(self, path: str, block: Any, ids: Mapping[str, int]) -> None:
        """Copies the present values of those that train into the block at that path. `ids` are the block's own."""
        for name in ids.keys() & self.trainable.keys():
            if (part := self.trainable[name].parts.get(path)) is not None:
                part.refresh(block, ids[name], self.turn.period())

    def parameters_at(self, path: str) -> list[Any]:
        """Those of any adapter that a call of the block at that path may have to give a gradient."""
        if not torch.is_grad_enabled():
            return []
        parts = [it.parts[path] for it in self.trainable.values() if path in it.parts]
        return [it for part in parts for it in part.parameters() if it.requires_grad]

    def before_decoder(self, decoder: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """The model's own `forward` would not see every call: TRL's trainers skip it."""
        if keywords.get("output_router_logits") or vars(decoder.config).get("output_router_logits"):
            self.gives_logits = True
        if not decoder.training or not self.trainable:
            return
        if self.lacks_jitter and torch.is_grad_enabled():
            raise UnsupportedError(
                "in train() transformers adds noise to this model's routing, and moiety's layers do not; pass "
                "whole_blocks=False to moiety.load_model, or call eval() to train without that noise"
            )
        if self.turn.local.name_count or keywords.get("adapter_names"):
            return
        if not self.was_chosen:
            self.turn.tell_once("no adapter is active, so none will train; call set_adapter")
        elif self.enabled and self.active != BASE and self.active not in self.trainable and torch.is_grad_enabled():
            self.turn.tell_once("the active adapter is not trainable, so none will train; call set_adapter")

    def before_block(self, block: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self.turn.local.name_count:
            self.block_input = (arguments[0] if arguments else keywords["hidden_states"]).shape

    def check_flattened(self, x: Any) -> None:
        """For tokens that such a block has flattened: raises unless each of the call's names has an equal share."""
        local = self.turn.local
        if local.name_count:
            check_whole_batch(self.block_input, x)
            check_count(local.name_count * local.copies_in(self.block_input[0]), self.block_input[0])

    def guard_graph(self, names: Iterable[str]) -> None:
        for name in set(names):
            adapter = self.find(name)
            self.turn.guard(adapter, partial(self._check_captured, name, adapter))

    def _check_captured(self, name: str, adapter: LoadedAdapter) -> None:
        if self.adapters.get(name) is not adapter:
            refuse_replay(
                f"adapter {name!r} was deleted, evicted, or replaced by one with other ranks, scales or targets "
                "outside the MoE blocks"
            )


def check_unnamed(keywords: dict[str, Any]) -> None:
    if keywords.get("adapter_names") is not None:
        raise InvalidArgumentError("adapter_names: only the model that moiety.load_model returned takes it")


def with_factors(block: Any, ids: Any, used: Collection[int]) -> Any:
    """Tells autograd which adapters a tensor of ids holds, so that the others get no gradient."""
    return Chosen(ids, block._factors_of(used)) if torch.is_grad_enabled() else ids


class Follower(torch.nn.Module):
    """The base of mixins for modules outside moiety's layers, which hold a part of some adapters under their keys."""

    _selection: Selection
    _in_tower: bool
    _in_block: bool

    def _in_mixed_step(self) -> bool:
        step = self._selection.turn.local.step
        return step is not None and len(step.names) > 1

    def _run_mixed(self, forward: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
        """`forward` is the mixin's own function. The module's may be that of another mixin, which has run already."""
        selection = self._selection
        local: Any = selection.turn.local
        keys = {name: selection.find(name).key or BASE for name in local.step.names}
        return run_mixed(local, self, keys, lambda x: forward(self, x, *arguments, **keywords), x)

    def _running_names(self, x: Any, *, by_shares: bool = False) -> Sequence[str]:
        """As `_names_for`, or the one adapter that a module around this one is running."""
        selection = self._selection
        name = selection.for_all()
        names = self._names_for(x, by_shares=by_shares) if name is None else [name]
        if not torch.compiler.is_dynamo_compiling() and is_capturing():
            selection.guard_graph(names)
        if selection.turn.local.usage is not None:
            keys = self._keys_of(names)
            if any(holds(self, key) for key in keys):
                note_in_torch(selection.turn.local, (id(self), keys), x.device)
        return names

    def _keys_of(self, names: Sequence[str]) -> tuple[str, ...]:
        """One for each distinct name."""
        return tuple([self._selection.find(name).key or BASE for name in distinct_names(names)])

    def _names_for(self, x: Any, *, by_shares: bool = False) -> Sequence[str]:
        """One for each row of `x`, or one for all. In a block, or with `by_shares`, each may stand for several rows."""
        selection = self._selection
        names: Sequence[str]
        if (name := selection.for_all_rows()) is not None:
            names = [name]
        elif self._in_tower:
            raise UnsupportedError("adapter_names: adapters on a vision or audio tower cannot be mixed in one batch")
        elif self._in_block and x.ndim == 2:
            selection.check_flattened(x)
            names = selection.turn.local.names or ()
        elif by_shares and x.ndim == 2 and len(x) % selection.turn.local.name_count == 0:
            names = selection.turn.local.names or ()  # as for linear attention's norm, which gets a row for each head
        else:
            names = selection.for_each(len(x))
        return names
