"""One MoE block of a transformers model, with its experts on moiety. Its router and shared expert stay as they are.

PEFT wraps the experts module once for each parameter that it adapts, and each wrapper would add its update to the
weights of all experts in every call. The outermost wrapper's `forward` is replaced, so that a call skips them and gives
the factors to moiety. PEFT may add or remove wrappers later, so a hook on the block looks for that before each call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..._block import Options
from ..._errors import UnsupportedError
from ..common.experts_module import forward_llama4
from ..common.names import check_count, check_whole_batch
from ..common.peft_layers import is_peft
from ..turns.entries import FINDS_NAMES, Entry
from ..turns.turn import Turn, Use
from .experts import BY_INTERFACE, ModuleExperts
from .patches import Patches, has_own_forward
from .weights import check_supported
from .wrappers import call_for_each_adapter, run_for_each_adapter, unwrap

_ATTRIBUTE = "_moiety_block"


def _places(parent: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each module under `parent` that PEFT has wrapped or could wrap, with its own parent and its name there."""
    for name, child in parent.named_children():
        yield parent, name, child
        yield from _places(unwrap(child)[1])


class AcceleratedBlock:
    def __init__(self, block: Any, name: str, options: Options, turn: Turn) -> None:
        """Takes over the experts that are the block's child `name`, or raises and leaves the block as it was."""
        module = unwrap(getattr(block, name))[1]
        self.experts = ModuleExperts(module, options, turn)
        check_supported(module, self.experts.layout)
        if not (has_own_forward(block) and has_own_forward(module)):
            raise UnsupportedError("another library has replaced its forward method")
        self._block, self._name = block, name
        self._input_shape: Sequence[int] = ()
        self._patches, self._wrapper_patches = Patches(), Patches()
        self._hook = block.register_forward_pre_hook(self._before_block, with_kwargs=True)
        vars(block)[_ATTRIBUTE] = self
        Entry.of(block, turn)
        vars(module).pop(BY_INTERFACE, None)
        self._patches.add(module, "forward", self.experts.forward)
        self._patches.add(module, "_apply", self.experts.moved)
        if self.experts.layout.llama4:
            self._patches.add(block, "forward", partial(forward_llama4, block))
        try:
            self.prepare()
        except BaseException:
            self.release()
            raise

    @staticmethod
    def of(block: Any) -> AcceleratedBlock | None:
        found: AcceleratedBlock | None = vars(block).get(_ATTRIBUTE)
        return found

    def prepare(self) -> None:
        self._adopt_wrappers()
        self.experts.prepare()

    def release(self) -> None:
        self._hook.remove()
        self._patches.undo()
        self._wrapper_patches.undo()
        self.experts.release()
        del vars(self._block)[_ATTRIBUTE]

    @torch.compiler.disable  # traced changes would take effect only after the graph has run
    def _adopt_wrappers(self) -> None:
        """Replaces the `forward` of PEFT's layers. They stay in the model, since PEFT finds its adapters by them."""
        places = list(_places(self._block))
        outermost = getattr(self._block, self._name)
        wrappers, module = unwrap(outermost)
        if module is not self.experts.module:
            raise UnsupportedError("the block's experts were replaced; call moiety.restore(model) before doing that")
        if wrappers != list(self.experts.wrappers):
            self.experts.set_wrappers(wrappers)
        self._wrapper_patches.undo()
        for _, _, child in places:
            if "lora_A" in child._modules:
                forward = self._forward_experts if child is outermost else self._forward_neighbour
                self._wrapper_patches.add(child, "forward", partial(forward, child))
            elif is_peft(child, "ModulesToSaveWrapper"):
                self._wrapper_patches.add(child, "forward", partial(self._forward_saved, child))
        if wrappers:
            self._wrapper_patches.add(outermost, FINDS_NAMES, True)
        self._places = places

    def _before_block(self, block: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        # All threads share the shape, and compiled code without names may be running outside the turn.
        if self.experts.turn.local.name_count or not torch.compiler.is_dynamo_compiling():
            self._input_shape = (arguments[0] if arguments else keywords["hidden_states"]).shape
        for parent, name, child in self._places:
            if parent._modules[name] is not child:
                self._adopt_wrappers()
                break

    def _check_names(self, count: int, x: Any) -> None:
        shape = self._input_shape
        check_whole_batch(shape, x)
        if count * (self.experts.turn.local.copies or 1) != shape[0]:
            check_count(count, shape[0])

    def _forward_experts(self, wrapper: Any, x: Any, *routing: Any, adapter_names: Sequence[str] | None = None) -> Any:
        turn = self.experts.turn
        if adapter_names is not None:
            return turn.run(Use.CALL, partial(self._forward_named, wrapper, adapter_names, x, *routing), named=True)
        if turn.local.name_count:
            self._check_names(turn.local.name_count, x)
        if not self.experts.needs_original(x, *routing):
            return self.experts(x, *routing)
        if names := turn.local.names:
            return run_for_each_adapter(turn.local, self.experts.wrappers, names, self.experts.original, x, *routing)
        return type(wrapper).forward(wrapper, x, *routing)

    def _forward_named(self, wrapper: Any, names: Sequence[str], *inputs: Any) -> Any:
        self.experts.turn.local.set_names(names, copies=1)
        return self._forward_experts(wrapper, *inputs)

    def _forward_neighbour(self, layer: Any, x: Any, *others: Any, **keywords: Any) -> Any:
        """An adapted router or shared expert. PEFT cannot mix adapters on parameters, or on flattened sequences."""
        names, entry = keywords.pop("adapter_names", None), Entry.find(layer)
        pooled = None if entry is None else entry.pooled
        if names is not None and (hasattr(layer, "parameter_name") or x.ndim == 2):
            self._check_names(len(names), x)
            if hasattr(layer, "parameter_name"):
                return call_for_each_adapter(self.experts.turn.local, layer, names, x, *others, **keywords)
            if pooled is not None and not (others or keywords or torch.compiler.is_compiling()):
                return pooled.run_flattened(x, names)
            names = [name for name in names for _ in range(len(x) // len(names))]
        if names is not None:
            keywords["adapter_names"] = names
        if pooled is not None:
            return pooled(x, *others, **keywords)
        return type(layer).forward(layer, x, *others, **keywords)

    def _forward_saved(self, layer: Any, x: Any, *others: Any, **keywords: Any) -> Any:
        """A saved router or shared expert, which may get flattened sequences."""
        names, forward = keywords.get("adapter_names"), partial(type(layer).forward, layer)
        if names is None or x.ndim != 2 or len(names) == len(x):
            return forward(x, *others, **keywords)
        self._check_names(len(names), x)
        keywords["adapter_names"] = [name for name in names for _ in range(len(x) // len(names))]
        return Entry.of(layer).run_in_torch(forward, x, *others, **keywords)
