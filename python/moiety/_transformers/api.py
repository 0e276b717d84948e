"""The public functions for whole models. torch, transformers and PEFT are imported only when one of them is called."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _native
from .._block import Options, has_hooks, options_to_native
from .._config import Routing
from .._errors import InvalidArgumentError
from .._files import Source, adapter_folder, base_of_adapter, layout_to_native, whole_model_files
from .._layer import loading_to_native
from .._quantize import RoundedFormat
from .registration import register

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .turns.turn import Turn

ModelT = TypeVar("ModelT")

register()


def _loaded_layers(model: Any) -> dict[str, str]:
    """The MoE blocks that `load_model` made, and their devices. It is empty for any other model."""
    import torch

    from .load_model.blocks import LoadedModule

    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model: expected a transformers or PEFT model, got {type(model).__name__}")
    return {path: block.layer.device for path, block in model.named_modules() if isinstance(block, LoadedModule)}


def accelerate(
    model: ModelT,
    /,
    *,
    device: object = None,
    cpu_layers: bool | Iterable[int] = False,
    cuda_graphs: bool = True,
    **options: Unpack[Options],
) -> ModelT:
    """Makes the experts of a transformers or PEFT model run on moiety, in place, and returns the model.

    A PEFT model then takes `adapter_names`, with a name or "__base__" for each sequence. `cpu_layers` puts the experts
    of those layers, or with True of all, on the CPU, and `device` moves everything else. A layer that moiety cannot run
    is left with a warning, and if that is every layer it raises. With `cuda_graphs`, `generate` replays its steps.
    """
    from .accelerate import takeover

    if _loaded_layers(model):
        raise InvalidArgumentError("model: it is from moiety.load_model, and runs on moiety already")
    takeover.accelerate(model, device, cpu_layers, cuda_graphs, options)
    return model


def restore(model: ModelT, /) -> ModelT:
    """Undoes `accelerate`, and returns the model. Experts on the CPU go back to their layer's device."""
    from .accelerate import takeover

    if _loaded_layers(model):
        raise InvalidArgumentError("model: it is from moiety.load_model, and has no other experts to go back to")
    takeover.restore(model)
    return model


def accelerated_layers(model: object, /) -> dict[str, str]:
    """The name of each module that `accelerate` or `load_model` has put on moiety, and its device."""
    from .accelerate import takeover

    return _loaded_layers(model) | takeover.accelerated_layers(model)


def _turn_of(model: object) -> Turn:
    import torch

    from .turns.adoption import turn_of

    turn = turn_of(model) if isinstance(model, torch.nn.Module) else None
    if turn is None:
        raise InvalidArgumentError("model: expected a model from moiety.accelerate or moiety.load_model")
    return turn


def exclusive(model: object, /) -> AbstractContextManager[None]:
    """A context that makes several steps one: other threads' calls and changes of the model wait until it ends."""
    from .turns.turn import Use

    return _turn_of(model).taken(Use.HOLD)


def why_not_captured(model: object, /) -> str | None:
    """Why this thread's last `generate` did not replay its decode steps from a CUDA graph, or None if it did."""
    return _turn_of(model).decoding.reason


@contextmanager
def record_routing(model: object, /) -> Iterator[dict[int, Routing]]:
    """A context that records which experts each token of the model's calls takes. It is also `exclusive`.

    When it ends, its dictionary has a `Routing` for each MoE layer's number, of shape [sequences, tokens, top_k].
    """
    from .common.routing import Recording
    from .routing import taped

    result: dict[int, Routing] = {}
    with exclusive(model), taped(model, accelerated_layers(model), lambda numbers, _: Recording(numbers)) as tape:
        yield result
    result |= tape.result()


@contextmanager
def replay_routing(model: object, routing: Mapping[int, Routing], /) -> Iterator[None]:
    """A context in which the model's tokens take the experts and the weights that `record_routing` gave.

    Tokens beyond the record's end take their own. It is also `exclusive`.
    """
    from .common.routing import Replaying
    from .routing import taped

    with exclusive(model), taped(model, accelerated_layers(model), partial(Replaying, routing)):
        yield


def load_model(
    source: Source,
    /,
    adapters: Mapping[str, Source] | None = None,
    *,
    device: object = None,
    device_map: object = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    cpu_layers: bool | Iterable[int] = False,
    dtype: object = None,
    quantize: RoundedFormat | None = None,
    group_size: int | None = None,
    dequantize_dense: bool = False,
    whole_blocks: bool = True,
    revision: str | None = None,
    subfolder: str = "",
    attn_implementation: str | None = None,
    progress: bool = True,
    max_resident_adapters: int | None = None,
    max_resident_bytes: int | None = None,
    cuda_graphs: bool = True,
    **options: Unpack[Options],
) -> Any:
    """Loads a checkpoint, from a folder or by its hub name, as a transformers model that serves and trains adapters.

    It takes every family that `accelerate` takes. Quantised weights stay packed, or with `dequantize_dense` only those
    of moiety's layers. Every layout of adapter that a `Layer` reads works. `adapters` gives each a name for
    `adapter_names` and `set_adapter`; none is active at first. If `source` is an adapter, its base model is loaded, and
    it is active under the name "default". `cpu_layers` puts the experts of those layers, or with True of all, on the
    CPU. `device_map`, `max_memory` and `attn_implementation` are as in transformers, and the other arguments as in
    `Layer.from_pretrained`. Adapters that do not fit, or exceed `max_resident_adapters` or `max_resident_bytes`, wait
    in host memory until a call needs them. `cuda_graphs` is as for `accelerate`. Without `whole_blocks`, routers and
    shared experts stay transformers' modules, so that later adapters may have DoRA, biases or saved modules there.
    """
    from .load_model import checkpoint, devices, loading, store

    if not isinstance(adapters, Mapping | None):
        raise InvalidArgumentError(f"adapters: expected a mapping from names to folders, got {adapters!r}")
    limits = store.Limits(max_resident_adapters, max_resident_bytes)
    dtype = None if isinstance(dtype, str) and dtype == "auto" else dtype
    # This refuses options that only a single layer takes, such as `shard`, which would give partial sums here.
    layer_options = options_to_native(options) | loading_to_native(dtype, quantize, group_size)
    _native.Layer.check_options(layer_options)
    base = base_of_adapter(source, revision, subfolder)
    if base is not None and "default" in (adapters or {}):
        raise InvalidArgumentError("adapters: 'default' is the name of the adapter that is the source")
    files = whole_model_files(source, revision, subfolder) if base is None else whole_model_files(base, None, "")
    request = devices.Request(device, device_map, max_memory, cpu_layers)
    opened, hook = checkpoint.Checkpoint(*files, whole_blocks), options.get("after_gate_up")
    sources = {
        name: adapter_folder(it, None, "") if isinstance(it, str | os.PathLike) else it
        for name, it in (adapters or {}).items()
    }
    if base is not None:
        sources["default"] = adapter_folder(source, revision, subfolder)
    folders = [it for it in sources.values() if isinstance(it, Path)]
    opened = opened.for_adapters(folders, layout_to_native(None, None, None, None))
    model = loading.load(
        opened, request, dtype, attn_implementation, progress, layer_options, hook, limits, dequantize_dense
    )
    model._selection.turn.cuda_graphs, model._selection.turn.has_hooks = cuda_graphs, has_hooks(options)
    model._base_name = os.fspath(source) if base is None else base
    for name, adapter in sources.items():
        model.load_adapter(adapter, name)
    if base is not None:
        model.set_adapter("default")
    return model
