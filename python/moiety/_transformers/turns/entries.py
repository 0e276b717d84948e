"""Makes a call of any of a model's modules take the model's turn, and gives PEFT's layers the call's adapter names.

Users call inner modules too, such as the decoder alone, so a lock on the outermost `forward` would not be enough. Each
module that holds others gets an `Entry`, which replaces `_call_impl` on that one object. `Module.__call__` looks that
up, so the turn covers the module's hooks too, and `forward` stays free for libraries that replace it or inspect it.

PEFT would pass `adapter_names` to its layers through hooks, which every thread's calls see. Here the entry of each such
layer takes the names from the calling thread's own state, and passes them as an argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch

from ..._errors import InvalidArgumentError
from ..._graphs import is_capturing
from ..common.names import BASE
from ..common.peft_layers import CapturedLayer, is_peft, is_peft_layer
from ..common.steps import Step, holds, run_mixed
from ..common.usage import distinct_names, note_in_torch
from .turn import Turn, Use, runs_around_compiled_code

_ATTRIBUTE = "_moiety_entry"
FINDS_NAMES = "_moiety_finds_names"
"""True on a layer of PEFT that reads the call's names from the turn, and is not to be passed them."""


class Method:
    """Replaces a method of one module. `handler` gets the module's entry, the original method, and the arguments.

    It is a class and not a closure, so that a copy or a pickle of the model calls the copy's modules.
    """

    def __init__(self, entry: Entry, name: str, handler: Callable[..., Any]) -> None:
        self._entry, self._name, self._handler = entry, name, handler
        self.replaced = vars(entry.module).get(name)

    @property
    def __self__(self) -> Any:
        return self._entry.module

    @property
    def __wrapped__(self) -> Any:
        module = self._entry.module
        return partial(getattr(type(module), self._name), module) if self.replaced is None else self.replaced

    @runs_around_compiled_code
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._handler(self._entry, self._unwrapped, *arguments, **keywords)

    @runs_around_compiled_code
    def _unwrapped(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*arguments, **keywords)
        module = self._entry.module
        return getattr(type(module), self._name)(module, *arguments, **keywords)


class Entry:
    def __init__(self, module: Any, turn: Turn) -> None:
        self.module, self.turn = module, turn
        self.takes_names = False
        self.max_adapters: float = math.inf  # in one call
        self.pooled: Any = None  # for a layer of PEFT, a `forward` that runs it on moiety
        self._is_adapted = is_peft_layer(module)
        self._mixes = is_peft(module, "LoraLayer", "AuxiliaryTrainingWrapper")
        self._parametrizes = is_peft(module, "ParamWrapper")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.turn.modules.add(self.module)

    @staticmethod
    def find(module: Any) -> Entry | None:
        found: Entry | None = vars(module).get(_ATTRIBUTE)
        return found

    @staticmethod
    def of(module: Any, turn: Turn | None = None) -> Entry:
        """The module's entry, which it gets if it has none. From now on it takes `turn`, if one is given."""
        entry = Entry.find(module)
        if entry is None:
            entry = vars(module).setdefault(_ATTRIBUTE, Entry(module, turn or Turn()))
        if "_call_impl" not in vars(module):
            if vars(module).get("_compiled_call_impl") is not None:  # `module.compile()` bypasses our `_call_impl`
                entry.replace("_compiled_call_impl", Entry.enter)
            vars(module)["_call_impl"] = entry.call
        entry.turn = turn or entry.turn
        entry.turn.modules.add(module)
        return entry

    def replace(self, name: str, handler: Callable[..., Any]) -> None:
        if not isinstance(vars(self.module).get(name), Method):
            vars(self.module)[name] = Method(self, name, handler)

    def remove(self) -> None:
        members = vars(self.module)
        for name, member in list(members.items()):
            if isinstance(member, Method) and member.replaced is not None:
                members[name] = member.replaced
            elif isinstance(member, Method) or name in (_ATTRIBUTE, "_call_impl"):
                del members[name]
        self.turn.modules.discard(self.module)

    @runs_around_compiled_code
    def call(self, /, *arguments: Any, **keywords: Any) -> Any:
        module = self.module
        return self.enter(partial(type(module)._call_impl, module), *arguments, **keywords)

    @runs_around_compiled_code
    def is_named(self, keywords: dict[str, Any]) -> bool:
        """Whether a call has `adapter_names`. It raises for a module that would take the keyword and ignore it."""
        if keywords.get("adapter_names") is None:
            return False
        if not (self.takes_names or self._is_adapted):
            raise InvalidArgumentError(
                f"adapter_names: {type(self.module).__name__} does not take it; call a PeftModel, or the model that "
                "moiety.load_model returned"
            )
        return True

    @runs_around_compiled_code
    def enter(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls `method` within the turn. If the module is a layer of PEFT, it also gets the names of this call."""
        named, local = "adapter_names" in keywords and self.is_named(keywords), self.turn.local
        traced = torch.compiler.is_dynamo_compiling()
        if not (traced or local.calling):
            use = Use.CALL if not torch.is_grad_enabled() else Use.MODEL_FORWARD if self.takes_names else Use.FORWARD
            return self.turn.run(use, partial(self.enter, method, *arguments, **keywords), named)
        if not self._is_adapted:
            return method(*arguments, **keywords)
        if getattr(self.module, FINDS_NAMES, False):
            return self._run_whole(method, *arguments, **keywords)
        if self._mixes and local.name_count and not named and local.step is None:
            x = arguments[0] if arguments else next(iter(keywords.values()))
            keywords["adapter_names"] = local.names_of(x.shape[0])
        if self.pooled is not None and "forward" in vars(self.module):
            return method(*arguments, **keywords)
        return self.run_in_torch(method, *arguments, **keywords)

    @runs_around_compiled_code
    def run_in_torch(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """For a layer of PEFT whose adapters run its own code."""
        local, names = self.turn.local, keywords.get("adapter_names")
        if local.step is not None:
            return self._enter_step(method, *arguments, **keywords)
        if not torch.compiler.is_dynamo_compiling() and is_capturing():
            self.guard_graph(names)
        if local.usage is not None:
            self._note_usage(names, next(it for it in (*arguments, *keywords.values()) if torch.is_tensor(it)).device)
        if names is None or not arguments or not self._mixes_by_masks(names, arguments, keywords):
            return self._run_whole(method, *arguments, **keywords)
        try:
            local.step = Step.of_rows(local, keywords.pop("adapter_names"), arguments[0].device)
            return self._enter_step(method, *arguments, **keywords)
        finally:
            local.step = None

    def _note_usage(self, names: Sequence[str] | None, device: Any) -> None:
        layer = self.module
        chosen = tuple(layer.active_adapters) if names is None else distinct_names(names)
        if names is not None and not any(holds(layer, name) for name in chosen):
            chosen = ()
        state = layer._disable_adapters, tuple(vars(layer).get("merged_adapters", ())), self.turn.changes
        note_in_torch(self.turn.local, (id(layer), names is None, chosen, state), device)

    def _mixes_by_masks(self, names: Sequence[str], arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
        """Whether to run each adapter over the whole batch, and keep its own rows.

        PEFT's own way to mix indexes by lists, which no CUDA graph can capture. It refuses DoRA and most kinds of saved
        module, and takes one only if all of the adapters have saved it.
        """
        layer, members, x = self.module, vars(self.module), arguments[0]
        if self._parametrizes or len(names) != len(x) or members["_disable_adapters"] or members.get("merged_adapters"):
            return False
        if self.turn.local.id_rows is not None:
            return True
        if not is_peft(layer, "AuxiliaryTrainingWrapper"):
            return any(members.get("use_dora", {}).get(name) for name in names)
        if type(layer.original_module) in (torch.nn.Linear, torch.nn.Embedding):
            active = layer.active_adapters
            return not active or any(it != BASE and it not in layer._adapters for it in (*active, *names))
        # A module that holds others and gets more than the tokens, as attention does, may write to a cache.
        return not layer.original_module._modules or len(arguments) + len(keywords) == 2

    @runs_around_compiled_code
    def _run_whole(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._parametrizes:
            return method(*arguments, **keywords)
        # PEFT parametrises the weights with the adapter for the length of this call, so a fork must wait for its end.
        with self.turn.unfinished:
            return method(*arguments, **keywords)

    def _enter_step(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """For a layer of PEFT in a step of continuous batching. Each of the step's adapters becomes its active one."""
        layer, local = self.module, cast(Any, self.turn.local)
        x, *others = arguments or [keywords.pop(next(iter(keywords)))]

        def run(x: Any) -> Any:
            [name], before = local.step.names, (layer._active_adapter, layer._disable_adapters)
            applies = name != BASE and (is_peft(layer, "BaseTunerLayer") or name in layer._adapters)
            try:
                layer._active_adapter, layer._disable_adapters = [name] if applies else [], False
                return method(x, *others, **keywords)
            finally:
                layer._active_adapter, layer._disable_adapters = before

        keys = {name: name for name in local.step.names}
        if not torch.compiler.is_dynamo_compiling() and is_capturing():
            self.guard_graph(local.step.names)
        with nullcontext() if torch.compiler.is_dynamo_compiling() else self.turn.unfinished:
            return run(x) if len(keys) == 1 else run_mixed(local, layer, keys, run, x)

    def guard_graph(self, names: Sequence[str] | None) -> None:
        """Makes the CUDA graph that is being captured refuse a replay once this layer's adapters are replaced."""
        used = frozenset(self.module.active_adapters if names is None else names)
        self.turn.guard((self, used), CapturedLayer(self.module, used).check)


def guard_compiled_layers(turn: Turn) -> None:
    """Guards all of PEFT's layers for a graph that captures compiled code, in which their entries do not run."""
    with turn.taken(Use.REPLAY):
        for module in turn.modules:
            if is_peft_layer(module) and not getattr(module, FINDS_NAMES, False):
                Entry.of(module).guard_graph(turn.local.names)
