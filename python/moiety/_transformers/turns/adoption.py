"""Puts a model under a turn (see turn.py). `adopt` walks its modules, and replaces methods on those objects alone.

Each module that holds others gets an entry, so that calls take the turn. A model's other methods read or change its
adapters too: `generate`, `set_adapter`, `load_adapter`, `.to()` and so on. The tables below give each of them a handler
that takes the turn for it. PEFT adds modules when it loads an adapter, so every change adopts the model again.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch

from ..._errors import InvalidArgumentError, UnsupportedError
from ..common.interface import has_interface
from ..common.names import BASE, check_list
from ..common.peft_layers import children_of, is_peft, is_peft_layer, modules_under
from .batching.manager import generate_batch, init_continuous_batching
from .entries import Entry
from .generating import generate
from .rollback import undone_on_failure
from .switching import disable_adapter, following_adapters, set_adapter, set_enabled, within
from .turn import Turn, Use

_Handlers = dict[str, Callable[..., Any]]
_PEFT_HOOKS = "_enable_peft_forward_hooks"
_PEFT_MODELS = ("PeftModel", "PeftMixedModel", "BaseTuner")


@torch.compiler.disable
def _change(name: str, entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs a method that changes the model, within the turn. It is undone if it fails."""
    model, turn = entry.module, entry.turn
    if turn.local.changing:
        return method(*arguments, **keywords)

    def change() -> Any:
        if name.startswith("merge") and not (arguments or keywords.get("adapter_names")):
            turn.choices.check_not_deleted()
        with following_adapters(model, turn, name):
            try:
                with undone_on_failure(model, name, arguments, keywords):
                    return method(*arguments, **keywords)
            finally:
                adopt(model, turn)

    return turn.run(Use.CHANGE, change)


@torch.compiler.disable
def _take_names(entry: Entry, keywords: dict[str, Any]) -> None:
    """Checks `adapter_names`, and moves them from the keywords to the thread's own state.

    PEFT would pass them on through hooks on its layers, which all threads see, and which stay if the call raises.
    """
    model, names = entry.module, keywords["adapter_names"]
    tuner = model.base_model if is_peft(model, "PeftModel") else model
    check_list(names)
    if type(tuner).__name__ not in ("LoraModel", "GloraModel", "RoadModel"):
        raise UnsupportedError(f"adapter_names: PEFT cannot mix the adapters of a {type(tuner).__name__}")
    if type(model).__name__ != "LoraModel":
        return
    if unknown := [name for name in names if name != BASE and name not in model.peft_config]:
        raise InvalidArgumentError(f"adapter_names: {unknown[0]!r} is a non-existing adapter")
    adopt(model, entry.turn)  # PEFT's functions may have added layers
    beams = keywords.get("num_beams")
    entry.turn.local.set_names(keywords.pop("adapter_names"), beams if isinstance(beams, int) else 1)


@contextmanager
def _with_names(entry: Entry, method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[None]:
    named = keywords.get("adapter_names") is not None
    with entry.turn.taken(Use.HOLD, named):
        if named:
            _take_names(entry, keywords)
        hooks = method(*arguments, **keywords)
        hooks.__enter__()
        try:
            yield
        finally:
            hooks.__exit__(None, None, None)  # PEFT removes its other hooks only if it sees no exception


def _peft_hooks(entry: Entry, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Replaces the context that PEFT enters around each call to install its hooks."""
    if keywords.get("adapter_names") is None and keywords.get("alora_offsets") is None:
        return method(*arguments, **keywords)
    return _with_names(entry, method, arguments, keywords)


def _replicate(entry: Entry, method: Any, /) -> Any:
    """`DataParallel` copies each module's members, the outermost's first. Ours would call the first GPU's modules."""
    if entry.turn.restore is not None:
        entry.turn.tell_once(
            "DataParallel copies the model in every call, so it runs the code of transformers and PEFT from now on; "
            "to stay on moiety, run a process for each GPU, or set CUDA_VISIBLE_DEVICES to one"
        )
        entry.turn.restore(entry.module)
    return method()


@cache
def _adopt_hotswap() -> None:
    """PEFT's `hotswap_adapter` is a function, so it is replaced in its module. It hands its writes to this one."""
    from peft.utils import hotswap

    write = hotswap.hotswap_adapter_from_state_dict

    @wraps(write)
    def write_within_turn(model: Any, *arguments: Any, **keywords: Any) -> Any:
        entry = _outermost_entry(model)
        if entry is None:
            return write(model, *arguments, **keywords)
        return _change("hotswap", entry, partial(write, model), *arguments, **keywords)

    hotswap.hotswap_adapter_from_state_dict = write_within_turn


_CHANGES = (
    *("add_adapter", "add_weighted_adapter", "delete_adapter", "inject_adapter", "load_adapter", "load_state_dict"),
    *("merge_adapter", "merge_and_unload", "unload", "unmerge_adapter", "resize_token_embeddings", "_apply"),
)
_COMMON: _Handlers = {
    "generate": generate,
    "generate_batch": generate_batch,
    "init_continuous_batching": init_continuous_batching,
    "set_adapter": set_adapter,
    "disable_adapter": disable_adapter,
    **dict.fromkeys(("disable_adapters", "disable_adapter_layers"), partial(set_enabled, False)),
    **dict.fromkeys(("enable_adapters", "enable_adapter_layers"), partial(set_enabled, True)),
    **dict.fromkeys(("active_adapters", "state_dict", "save_pretrained"), partial(within, Use.HOLD)),
}
# A model from `load_model` takes the turn for its adapters' changes by itself, once it has read their files.
_LOADED: _Handlers = {**_COMMON, "load_state_dict": partial(within, Use.CHANGE)}
_HANDLERS: _Handlers = {
    **_COMMON,
    _PEFT_HOOKS: _peft_hooks,
    "_replicate_for_data_parallel": _replicate,
    **{name: partial(_change, name) for name in _CHANGES},
}


def _replace_methods(entry: Entry, handlers: _Handlers) -> None:
    for name, handler in handlers.items():
        if callable(getattr(type(entry.module), name, None)):
            entry.replace(name, handler)


def _adopt(module: Any, turn: Turn, handlers: _Handlers) -> bool:
    """Returns whether the module is or holds a model of PEFT, to which it may pass `adapter_names`."""
    takes_names = is_peft(module, *_PEFT_MODELS)
    is_model = takes_names or hasattr(type(module), "load_adapter")
    if is_peft_layer(module) and not turn.is_loaded:
        _adopt_hotswap()
    for child in children_of(module):
        takes_names |= _adopt(child, turn, handlers)
    is_container = type(module).forward is torch.nn.Module.forward
    if is_model or (module._modules and not is_container) or has_interface(module) or Entry.find(module):
        entry = Entry.of(module, turn)
        entry.takes_names |= takes_names
        if turn.pool_layer is not None and is_peft_layer(module):
            turn.pool_layer(entry)
        if is_model:
            _replace_methods(entry, handlers)
        if "prompt_encoder" in module._modules and "forward" not in vars(module):
            entry.replace("forward", Entry.enter)  # it picks the prompt before it calls any module
    return takes_names


def adopt(model: Any, turn: Turn) -> None:
    _adopt(model, turn, _LOADED if turn.is_loaded else _HANDLERS)
    if (parameter := next(model.parameters(), None)) is not None:
        turn.uses_device(parameter.device)


def _outermost_entry(model: Any) -> Entry | None:
    return next(filter(None, map(Entry.find, modules_under(model))), None)


def turn_of(model: Any) -> Turn | None:
    entry = _outermost_entry(model)
    return entry.turn if entry else None


def peft_models_around(model: Any) -> list[Any]:
    """The `PeftModel`s that hold `model`, where calls with `adapter_names` begin.

    A model has no reference to its wrapper, so the garbage collector is asked for the instances of that class.
    """
    modules = list(modules_under(model))
    if not any(map(is_peft_layer, modules)) or any(is_peft(module, "PeftModel") for module in modules):
        return []
    base = sys.modules["peft"].PeftModel
    instances = (it for it in gc.get_referrers(base, *base.__subclasses__()) if issubclass(type(it), base))
    return [it for it in instances if "_modules" in vars(it) and any(inner is model for inner in modules_under(it))]


def adopt_wrapper(wrapper: Any, inner: Any, by_interface: bool) -> None:
    """Adopts a model of PEFT that is being built around one of ours. `inner` is not yet the wrapper's child."""
    turn = turn_of(inner)
    if not is_peft(wrapper, *_PEFT_MODELS) or (turn.is_loaded if turn else not by_interface):
        return
    turn = turn or Turn()
    with turn.taken(Use.HOLD):
        adopt(inner, turn)
        adopt(wrapper, turn)
