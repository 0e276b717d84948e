"""`accelerate` and `restore`: finds a model's MoE blocks, and takes them over or gives them back."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._block import Options, has_hooks, options_to_native
from ..._errors import InvalidArgumentError, UnsupportedError
from ..common.grad_mode import changing_weights
from ..common.interface import has_interface
from ..common.placement import layers_on_cpu
from ..turns.adoption import adopt, peft_models_around, turn_of
from ..turns.entries import Entry
from ..turns.turn import Turn, Use
from .block import AcceleratedBlock
from .dense import pool_layer
from .experts import BY_INTERFACE
from .wrappers import unwrap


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


def _place(module: Any, device: Any, on_cpu: set[Any]) -> None:
    """Moves the modules in `on_cpu` to the CPU and the rest to `device`, where the whole model may not fit."""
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


def _take_blocks(everything: list[_Found], options: Options, turn: Turn) -> dict[str, list[_Found]]:
    """Accelerates each block, and returns those that it cannot, grouped by the reason."""
    refused: dict[str, list[_Found]] = {}
    for found in everything:
        block = AcceleratedBlock.of(found.block)
        if block is not None and not options:
            block.prepare()
            continue
        if block is not None:
            block.release()
        try:
            AcceleratedBlock(found.block, found.name, options, turn)
        except UnsupportedError as error:
            refused.setdefault(str(error), []).append(found)
            _return_from_cpu(found)
        except InvalidArgumentError:
            if block is not None:  # after a bad option, the block keeps the options that it had
                AcceleratedBlock(found.block, found.name, block.experts.options, turn)
            raise
    return refused


def _leave_if_idle(turn: Turn) -> None:
    """Gives the model its own methods back if none of its blocks runs on moiety."""
    modules = list(turn.modules)
    if not any(map(AcceleratedBlock.of, modules)):
        for module in modules:
            vars(module).pop(BY_INTERFACE, None)
            Entry.of(module).remove()


def accelerate(
    model: Any, device: object, cpu_layers: bool | Iterable[int], cuda_graphs: bool, options: Options
) -> None:
    options_to_native(options)
    everything = list(_find_experts(model))
    if not everything:
        raise UnsupportedError(f"model: {type(model).__name__} has no experts that moiety knows how to run")
    offloaded = layers_on_cpu(cpu_layers, {found.layer for found in everything})
    if offloaded and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise UnsupportedError("cpu_layers: a device_map has placed this model; load it on the CPU, and pass device")
    turn = turn_of(model) or Turn()

    def take_over() -> dict[str, list[_Found]]:
        try:
            turn.pool_layer = partial(pool_layer, options.get("threads", 0))
            turn.restore, turn.cuda_graphs = restore, cuda_graphs
            if options:
                turn.has_hooks = has_hooks(options)
            for outermost in peft_models_around(model) or [model]:
                adopt(outermost, turn)
            with changing_weights():
                _place(model, device, {found.module for found in everything if found.layer in offloaded})
            adopt(model, turn)  # which notes the device
            return _take_blocks(everything, options, turn)
        finally:
            _leave_if_idle(turn)

    refused = turn.run(Use.CHANGE, take_over)
    reasons = "; ".join(
        f"{group[0].path}{f' and {len(group) - 1} more' if group[1:] else ''}: {reason}"
        for reason, group in refused.items()
    )
    taken = len(everything) - sum(map(len, refused.values()))
    if not taken:
        raise UnsupportedError(f"moiety can run none of this model's MoE layers. {reasons}")
    if refused:
        warnings.warn(f"moiety left some MoE layers to transformers. {reasons}", stacklevel=3)
    logging.getLogger("moiety").info("took %d of %d MoE layers: %s", taken, len(everything), accelerated_layers(model))


def restore(model: Any) -> None:
    turn = turn_of(model) or Turn()
    with turn.taken(Use.CHANGE):
        for found in _find_experts(model):
            if block := AcceleratedBlock.of(found.block):
                with changing_weights():
                    _return_from_cpu(found)
                block.release()
        _leave_if_idle(turn)


def accelerated_layers(model: Any) -> dict[str, str]:
    blocks = {found.path: AcceleratedBlock.of(found.block) for found in _find_experts(model)}
    return {path: str(block.experts.device) for path, block in blocks.items() if block is not None}
