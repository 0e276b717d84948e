"""`accelerate` and `restore`: finds a model's MoE blocks, and takes them over or gives them back."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .._block import Options, options_to_native
from .._errors import InvalidArgumentError, UnsupportedError
from .block import AcceleratedBlock
from .loaded import LoadedBlock
from .placement import layers_on_cpu
from .weights import changing_weights, has_interface
from .wrappers import unwrap

_PEFT_HOOKS = "_enable_peft_forward_hooks"
_NAMES_HOOK = "_moiety_names_hook"


@dataclass(frozen=True)
class _Found:
    path: str
    block: Any
    name: str

    @property
    def layer(self) -> int:
        return next((int(part) for part in self.path.split(".") if part.isdecimal()), 0)

    @property
    def module(self) -> Any:
        """With PEFT's wrappers."""
        return getattr(self.block, self.name)


def _find_experts(parent: Any, prefix: str = "") -> Iterator[_Found]:
    for name, child in parent.named_children():
        module = unwrap(child)[1]
        if name == "experts" or has_interface(module):
            yield _Found(prefix + name, parent, name)
        else:
            yield from _find_experts(module, f"{prefix}{name}.")


def _tuners(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == "LoraModel"]


@torch.compiler.disable  # the blocks must really have the names while a graph runs, so this is never only traced
def _for_each(blocks: list[Any], method: Callable[[AcceleratedBlock], None]) -> None:
    for block in filter(None, map(AcceleratedBlock.of, blocks)):
        method(block)


@contextmanager
def _peft_hooks(tuner: Any, blocks: list[Any], *arguments: Any, **keywords: Any) -> Iterator[None]:
    """PEFT's own context leaves its hooks after an exception, and later calls would get the failed one's adapters."""
    mixed = keywords.get("adapter_names") is not None
    if mixed and not keywords["adapter_names"]:
        raise InvalidArgumentError("adapter_names: it is empty; expected a name for each sequence")
    hooks = getattr(type(tuner), _PEFT_HOOKS)(tuner, *arguments, **keywords)
    hooks.__enter__()
    try:
        if mixed:
            _for_each(blocks, AcceleratedBlock.take_names)
        yield
    finally:
        hooks.__exit__(None, None, None)
        if mixed:
            _for_each(blocks, AcceleratedBlock.drop_names)


def _refuse_names(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    """transformers' models take any keyword, and would ignore this one."""
    if keywords.get("adapter_names") is not None:
        raise InvalidArgumentError(
            "adapter_names: transformers' own model does not take it; call a PeftModel, or use moiety.load_model"
        )


def _hook_names(model: Any, blocks: list[Any]) -> None:
    tuners = _tuners(model)
    for tuner in tuners:
        vars(tuner)[_PEFT_HOOKS] = partial(_peft_hooks, tuner, blocks)
    if not tuners and _NAMES_HOOK not in vars(model):
        vars(model)[_NAMES_HOOK] = model.register_forward_pre_hook(_refuse_names, with_kwargs=True)


def _unhook_names(model: Any) -> None:
    for module in model.modules():
        vars(module).pop(_PEFT_HOOKS, None)
        if hook := vars(module).pop(_NAMES_HOOK, None):
            hook.remove()


def _place(module: Any, device: Any, on_cpu: set[Any]) -> None:
    """Moves the rest without those, which may not fit there."""
    if module in on_cpu:
        module.to("cpu")
        return
    if device is not None:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
    for child in module.children():
        _place(child, device, on_cpu)


def _return_from_cpu(found: _Found) -> None:
    """transformers' code needs the experts beside their router."""
    own = set(found.module.parameters())
    beside = next((parameter for parameter in found.block.parameters() if parameter not in own), None)
    if beside is not None and all(parameter.is_cpu for parameter in own) and not beside.is_meta:
        found.module.to(beside.device)


def _loaded_layers(model: Any) -> dict[str, str]:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model: expected a transformers or PEFT model, got {type(model).__name__}")
    return {path: block.layer.device for path, block in model.named_modules() if isinstance(block, LoadedBlock)}


def accelerate(model: Any, device: object, cpu_layers: bool | Iterable[int], options: Options) -> None:
    if _loaded_layers(model):
        raise InvalidArgumentError("model: it is from moiety.load_model, and runs on moiety already")
    options_to_native(options)
    everything = list(_find_experts(model))
    if not everything:
        raise UnsupportedError(f"model: {type(model).__name__} has no experts that moiety knows how to run")
    offloaded = layers_on_cpu(cpu_layers, {found.layer for found in everything})
    if offloaded and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise UnsupportedError("cpu_layers: a device_map has placed this model; load it on the CPU, and pass device")
    with changing_weights():
        _place(model, device, {found.module for found in everything if found.layer in offloaded})

    refused: dict[str, list[_Found]] = {}
    for found in everything:
        block = AcceleratedBlock.of(found.block)
        if block is not None and not options:
            block.prepare()
            continue
        if block is not None:
            block.release()
        try:
            AcceleratedBlock(found.block, found.name, options)
        except UnsupportedError as error:
            refused.setdefault(str(error), []).append(found)
            _return_from_cpu(found)
        except InvalidArgumentError:
            if block is not None:  # a bad option must not cost it a layer
                AcceleratedBlock(found.block, found.name, block.experts.options)
            raise

    reasons = "; ".join(
        f"{group[0].path}{f' and {len(group) - 1} more' if group[1:] else ''}: {reason}"
        for reason, group in refused.items()
    )
    taken = len(everything) - sum(map(len, refused.values()))
    if not taken:
        raise UnsupportedError(f"moiety can run none of this model's MoE layers. {reasons}")
    _hook_names(model, [found.block for found in everything])
    if refused:
        warnings.warn(f"moiety left some MoE layers to transformers. {reasons}", stacklevel=3)
    logging.getLogger("moiety").info("took %d of %d MoE layers: %s", taken, len(everything), accelerated_layers(model))


def restore(model: Any) -> None:
    if _loaded_layers(model):
        raise InvalidArgumentError("model: it is from moiety.load_model, and has no other experts to go back to")
    for found in _find_experts(model):
        if block := AcceleratedBlock.of(found.block):
            with changing_weights():
                _return_from_cpu(found)
            block.release()
    _unhook_names(model)


def accelerated_layers(model: Any) -> dict[str, str]:
    loaded = _loaded_layers(model)
    blocks = {found.path: AcceleratedBlock.of(found.block) for found in _find_experts(model)}
    return loaded | {path: str(block.experts.device) for path, block in blocks.items() if block is not None}
