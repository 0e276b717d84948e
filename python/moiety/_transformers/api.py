"""The public functions for whole models. torch, transformers and PEFT are imported only when one of them is called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from .._block import Options, options_to_native
from .._errors import InvalidArgumentError
from .._files import Source
from .._quantize import RoundedFormat
from .registration import register

if TYPE_CHECKING:
    from typing_extensions import Unpack

ModelT = TypeVar("ModelT")

register()


def _loaded_layers(model: Any) -> dict[str, str]:
    """The MoE blocks that `load_model` made, and their devices. It is empty for any other model."""
    import torch

    from .load_model.loaded import LoadedBlock

    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model: expected a transformers or PEFT model, got {type(model).__name__}")
    return {path: block.layer.device for path, block in model.named_modules() if isinstance(block, LoadedBlock)}


def accelerate(
    model: ModelT, /, *, device: object = None, cpu_layers: bool | Iterable[int] = False, **options: Unpack[Options]
) -> ModelT:
    """Makes the experts of a transformers or PEFT model run on moiety, in place, and returns the model.

    A PEFT model then takes `adapter_names`, with a name or "__base__" for each sequence. `cpu_layers` puts the experts
    of those layers, or with True of all, on the CPU, and `device` moves everything else. A layer that moiety cannot run
    is left with a warning, and if that is every layer it raises.
    """
    from .accelerate import takeover

    if _loaded_layers(model):
        raise InvalidArgumentError("model: it is from moiety.load_model, and runs on moiety already")
    takeover.accelerate(model, device, cpu_layers, options)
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


def exclusive(model: object, /) -> AbstractContextManager[None]:
    """A context that makes several steps one: other threads' calls and changes of the model wait until it ends."""
    import torch

    from .turns.adoption import turn_of
    from .turns.turn import Use

    turn = turn_of(model) if isinstance(model, torch.nn.Module) else None
    if turn is None:
        raise InvalidArgumentError("model: expected a model from moiety.accelerate or moiety.load_model")
    return turn.taken(Use.HOLD)


def load_model(
    source: Source,
    /,
    adapters: Mapping[str, Source] | None = None,
    *,
    device: object = None,
    cpu_layers: bool | Iterable[int] = False,
    dtype: object = None,
    quantize: RoundedFormat | None = None,
    group_size: int = 128,
    revision: str | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Any:
    """Loads a checkpoint, from a folder or by its hub name, as a transformers model for inference.

    Each MoE block is a `Layer`, so quantised experts stay packed, and every layout of adapter that it reads works.
    `adapters` gives each a name for `adapter_names` and `set_adapter`; none is active at first. `cpu_layers` puts the
    MoE blocks of those layers, or with True of all, on the CPU. `attn_implementation` is transformers', and the other
    arguments are as in `Layer.from_pretrained`.
    """
    from .load_model import loading

    if not isinstance(adapters, Mapping | None):
        raise InvalidArgumentError(f"adapters: expected a mapping from names to folders, got {adapters!r}")
    # This refuses options that only a single layer takes, such as `shard`, which would give partial sums here.
    options_to_native(options)
    layer_options = {"quantize": quantize, "group_size": group_size, **options}
    checkpoint = loading.Checkpoint(source, revision, dtype)
    model = checkpoint.load(device, cpu_layers, attn_implementation, progress, layer_options)
    for name, adapter in (adapters or {}).items():
        model.load_adapter(adapter, name)
    return model
