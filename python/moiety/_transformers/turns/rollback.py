"""Undoes a `load_adapter`, `hotswap_adapter` or `load_state_dict` that fails halfway.

PEFT and torch both write the tensors that fit, and only then raise for the others. That would leave an adapter that is
part old and part new. So the adapter's parameters are cloned before the load, and put back if it raises.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..common.peft_layers import modules_under


def _argument(arguments: tuple[Any, ...], keywords: dict[str, Any], position: int, name: str) -> Any:
    return arguments[position] if len(arguments) > position else keywords.get(name)


def _written(model: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
    """The adapters' parameters that this call may write. The base weights are too large to keep a copy of."""
    if method in ("load_adapter", "hotswap"):
        adapter = _argument(arguments, keywords, 1, "adapter_name") or "default"
        keys = [key for key, _ in model.named_parameters() if adapter in key.split(".")]
    elif method == "load_state_dict":
        state = _argument(arguments, keywords, 0, "state_dict") or ()
        keys = [key for key, _ in model.named_parameters() if key in state]
    else:
        return []
    return [key for key in keys if any(part in key for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))]


@contextmanager
def undone_on_failure(model: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[None]:
    adapters = set(getattr(model, "peft_config", ()))
    saved = []
    for key in _written(model, method, arguments, keywords):
        path, _, name = key.rpartition(".")
        table = model.get_submodule(path)._parameters
        saved.append((table, name, table[name], table[name].detach().clone()))
    tables = [vars(layer)["scaling"] for layer in modules_under(model) if saved and "lora_A" in layer._modules]
    scales = [(table, name, scale, float(scale)) for table in tables for name, scale in table.items()]
    try:
        yield
    except BaseException:
        with torch.inference_mode():  # in which any tensor can be written
            for table, name, parameter, values in saved:
                table[name] = parameter
                if parameter.shape == values.shape:  # in place, for the CUDA graphs that read it
                    parameter.copy_(values)
                else:
                    parameter.data = values
            for table, name, scale, value in scales:
                table[name] = scale.fill_(value) if torch.is_tensor(scale) else scale
        if method == "load_adapter":  # a new name would stay, for an adapter that does nothing
            for adapter in set(getattr(model, "peft_config", ())) - adapters:
                model.delete_adapter(adapter)
        raise
