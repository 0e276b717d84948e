"""What moiety knows of PEFT's `ParamWrapper`, which wraps a module once for each parameter that it adapts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..._errors import InvalidArgumentError
from ..common.steps import only_own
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
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # PEFT adds B A to the parameter as it is stored if it has swapped its features, and else the transpose.
    if wrapper._did_swap_in_out_features == transposed:
        a, b = b.mT, a.mT
    return a, b, wrapper.scaling[name]


@contextmanager
def _with_copy_of_parameter(wrapper: Any) -> Iterator[None]:
    """torch counts PEFT's adapting of a parameter as a write, so a backward would refuse the parameter itself."""
    table, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    parameter = table[name]
    try:
        table[name] = parameter.clone()
        yield
    finally:
        table[name] = parameter


def _rows_of(sequences: Any, like: Any) -> Any:
    """From a mask of sequences, one that broadcasts to `like`."""
    return for_rows(sequences.to(like.device), len(like)).view(-1, *[1] * (like.ndim - 1))


def run_for_each_adapter(
    local: Any, wrappers: Sequence[Any], names: Sequence[str], run: Callable[..., Any], *inputs: Any, **keywords: Any
) -> Any:
    """A mixed batch by PEFT's own code. `run` gives a tensor or a tuple of them, with rows in the order of `names`."""
    check_mixable(wrappers)
    merged: list[Any] = []
    for position, name in enumerate(distinct_names(names)):
        is_own = positions_of(local, names, inputs[0].device) == position
        with ExitStack() as adapted:
            for wrapper in wrappers:
                if name in wrapper.lora_A and not wrapper.disable_adapters:
                    adapted.enter_context(wrapper._activate_lora([name]))
                elif torch.is_grad_enabled():
                    adapted.enter_context(_with_copy_of_parameter(wrapper))
            result = run(*[only_own(partial(_rows_of, is_own), it) for it in inputs], **keywords)
        parts = result if isinstance(result, tuple) else (result,)
        merged = [
            torch.where(_rows_of(is_own, part), part, earlier)
            for part, earlier in zip(parts, merged or parts, strict=True)
        ]
    return tuple(merged) if isinstance(result, tuple) else merged[0]


def call_for_each_adapter(local: Any, layer: Any, names: Sequence[str], *inputs: Any, **keywords: Any) -> Any:
    """As `run_for_each_adapter`, for the module inside PEFT's `layer`. Its hooks see one call, of the whole batch.

    It is by such a hook that transformers collects a router's logits for the auxiliary loss.
    """
    wrappers, module = unwrap(layer)
    if not module._forward_hooks:
        return run_for_each_adapter(local, wrappers, names, module, *inputs, **keywords)
    members, own = vars(module), vars(module).get("forward")
    try:
        members["forward"] = partial(run_for_each_adapter, local, wrappers, names, module.forward)
        return module(*inputs, **keywords)
    finally:
        members.pop("forward", None)
        if own is not None:
            members["forward"] = own
