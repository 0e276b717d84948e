"""What moiety knows of PEFT's `ParamWrapper`, which wraps a module once for each parameter that it adapts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ..._errors import InvalidArgumentError
from ..common.usage import distinct_names, for_rows, positions_of


def is_wrapper(module: Any) -> bool:
    return type(module).__name__ == "ParamWrapper"


def unwrap(module: Any) -> tuple[list[Any], Any]:
    """PEFT's layers from the outside in, and the module inside them."""
    wrappers = []
    while "base_layer" in module._modules:
        wrappers.append(module)
        module = module._modules["base_layer"]
    return wrappers, module


def active_adapters(wrapper: Any) -> tuple[str, ...]:
    """Those that the wrapper adds to its parameter in a call without `adapter_names`."""
    if wrapper._disable_adapters:
        if wrapper.merged_adapters:
            wrapper.unmerge()
        return ()
    return () if wrapper.merged_adapters else tuple(wrapper.active_adapters)


def check_mixable(wrappers: Sequence[Any]) -> None:
    for wrapper in wrappers:
        if wrapper.merged_adapters:
            raise InvalidArgumentError("adapter_names: an adapter is merged; call unmerge_adapter first")


def factors_of(wrapper: Any, name: str, transposed: bool) -> tuple[Any, Any, Any]:
    """Views of an adapter's A and B, and its scale, for a parameter that is [E, in, out] if `transposed`."""
    a = wrapper.lora_A[name].weight.detach().unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.detach().unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # PEFT adds B A to the parameter as it is stored if it has swapped its features, and else the transpose.
    if wrapper._did_swap_in_out_features == transposed:
        a, b = b.mT, a.mT
    return a, b, wrapper.scaling[name]


def run_for_each_adapter(local: Any, wrappers: Sequence[Any], names: Sequence[str], run: Callable[[], Any]) -> Any:
    """A mixed batch by PEFT's own code. `run` gives a tensor or a tuple of them, with rows in the order of `names`."""
    check_mixable(wrappers)
    merged: list[Any] = []
    for position, name in enumerate(distinct_names(names)):
        with ExitStack() as adapted:
            for wrapper in wrappers:
                adapted.enter_context(wrapper._activate_lora([] if wrapper.disable_adapters else [name]))
            result = run()
        parts = result if isinstance(result, tuple) else (result,)
        rows = for_rows(positions_of(local, names, parts[0].device) == position, len(parts[0]))
        merged = [
            torch.where(rows.view(-1, *[1] * (part.ndim - 1)), part, earlier)
            for part, earlier in zip(parts, merged or parts, strict=True)
        ]
    return tuple(merged) if isinstance(result, tuple) else merged[0]
