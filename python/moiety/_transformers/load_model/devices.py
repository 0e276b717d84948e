"""Which device each part of a model from `load_model` is on, and the moves between them.

Every module runs where its weights are, also on the CPU. transformers' own `device_map` would instead copy such weights
to a GPU for each call, which for experts costs far more than running them in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError, blamed_on
from ..common.placement import layers_on_cpu
from .description import Site

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_MOVES = "_moiety_moves"


@dataclass(frozen=True)
class Request:
    """The arguments of `load_model`."""

    device: object
    device_map: object
    max_memory: Mapping[int | str, int | str] | None
    cpu_layers: bool | Iterable[int]


@dataclass(frozen=True)
class Devices:
    by_path: Mapping[str, Any]  # as a device_map
    cpu_layers: set[int]

    def of(self, path: str) -> Any:
        """By the longest entry that it lies under. None if there is none."""
        while path and path not in self.by_path:
            path = path.rpartition(".")[0]
        return self.by_path.get(path)

    def of_site(self, site: Site) -> Any:
        device = torch.device("cpu") if site.index in self.cpu_layers else self.of(f"{site.path}.experts")
        if device is None:
            raise InvalidArgumentError(f"device_map: it gives no device for {site.path}")
        return device


def _accelerate() -> Any:
    with blamed_on(UnsupportedError, "device_map: it needs the package accelerate, as in transformers"):
        import accelerate.utils
    return accelerate.utils


def _device(name: Any, argument: str) -> Any:
    if name == "disk":
        raise UnsupportedError(f"{argument}: weights cannot stay on the disk; give them 'cpu'")
    with blamed_on(InvalidArgumentError, f"{argument}: {name!r} cannot be used"):
        return torch.empty(0, device=f"cuda:{name}" if type(name) is int else name).device


def fitting_map(
    strategy: str, max_memory: Any, skeleton: Any, packed_bytes: Mapping[str, int], dtype: str
) -> dict[str, Any]:
    """Fills the GPUs and then the CPU with whole layers. Packed modules get stand-ins of their size in `skeleton`."""
    utils = _accelerate()
    for path, size in packed_bytes.items():
        module = skeleton.get_submodule(path)
        module._parameters.pop("weight", None)
        module.register_buffer("stand_in", torch.empty(size, dtype=torch.uint8, device="meta"))
    options = {"no_split_module_classes": list(skeleton._no_split_modules or ()), "dtype": getattr(torch, dtype)}
    with blamed_on(InvalidArgumentError, "max_memory"):
        if strategy != "sequential":
            max_memory = utils.get_balanced_memory(skeleton, max_memory, low_zero="low" in strategy, **options)
        found = dict(utils.infer_auto_device_map(skeleton, max_memory, offload_buffers=True, **options))
    if "disk" in found.values():
        raise OutOfMemoryError("device_map: the model does not fit the GPUs and the CPU together; try quantize")
    return found


def plan(
    request: Request,
    skeleton: Any,
    site_bytes: Mapping[Site, int],
    dense_bytes: Callable[[], dict[str, int]],
    dtype: str,
) -> Devices:
    """`dense_bytes` gives the sizes of the linear modules that stay packed."""
    on_cpu, device_map = layers_on_cpu(request.cpu_layers, {site.index for site in site_bytes}), request.device_map
    is_strategy = isinstance(device_map, str) and device_map in _STRATEGIES
    if request.device is not None and device_map is not None:
        raise InvalidArgumentError("device_map: give it or device, not both")
    if request.max_memory is not None and not is_strategy:
        raise InvalidArgumentError(f"max_memory: it applies where device_map is one of {', '.join(_STRATEGIES)}")
    if not isinstance(request.max_memory, Mapping | None):
        raise InvalidArgumentError(f"max_memory: expected a mapping from devices to sizes, got {request.max_memory!r}")
    if is_strategy:
        sizes = {site.path: 0 if site.index in on_cpu else size for site, size in site_bytes.items()}
        device_map = fitting_map(
            str(device_map), request.max_memory and dict(request.max_memory), skeleton, sizes | dense_bytes(), dtype
        )
    if device_map is None:
        device = _native.best_device() if request.device is None else request.device
        return Devices({"": _device(device, "device")}, on_cpu)
    by_path = device_map if isinstance(device_map, Mapping) else {"": device_map}
    devices = Devices({path: _device(name, "device_map") for path, name in by_path.items()}, on_cpu)
    for name, _ in skeleton.named_parameters(remove_duplicate=False):
        if devices.of(name) is None:
            raise InvalidArgumentError(f"device_map: it gives no device for {name}")
    return devices


@dataclass(frozen=True)
class _Moves:
    """Hooks that bring a module's inputs to its device, and perhaps its output back to its layer's."""

    device: Any
    back_to: Any
    skipped: Any  # the keywords that hold caches, which see to their own devices

    def attach(self, module: Any) -> None:
        vars(module)[_MOVES] = self
        module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        if self.back_to not in (None, self.device):
            module.register_forward_hook(self._after)

    def _before(self, module: Any, arguments: Any, keywords: Any) -> Any:
        return _accelerate().send_to_device((arguments, keywords), self.device, skip_keys=self.skipped)

    def _after(self, module: Any, arguments: Any, output: Any) -> Any:
        return _accelerate().send_to_device(output, self.back_to)


def copy_moves(module: Any, wrapper: Any) -> None:
    """For a layer of PEFT, which uses the module's input and output itself."""
    if (moves := vars(module).get(_MOVES)) is not None:
        _Moves(moves.device, moves.back_to, moves.skipped).attach(wrapper)
        for handle in [key for key, hook in module._forward_hooks.items() if hook == moves._after]:
            del module._forward_hooks[handle]


def _add_moves(module: Any, model: Any, layer_device: Any) -> None:
    devices = list(dict.fromkeys(tensor.device for tensor in (*module.parameters(), *module.buffers())))
    is_called = type(module).forward is not torch.nn.Module.forward
    is_layer = type(module).__name__ in (model._no_split_modules or ())
    if devices and is_called and (len(devices) == 1 or is_layer):
        _Moves(devices[0], layer_device, model._skip_keys_device_placement).attach(module)
    if len(devices) > 1 or not is_called:
        for child in module.children():
            _add_moves(child, model, devices[0] if is_layer else layer_device)


def _to_inputs_device(model: Any, arguments: Any, keywords: Any, output: Any) -> Any:
    """As in transformers, the caller gets the output where it had the input, wherever the head is."""
    utils = _accelerate()
    device = utils.find_device((arguments, keywords))
    return (
        output if device is None else utils.send_to_device(output, device, skip_keys=model._skip_keys_device_placement)
    )


def place(model: Any, devices: Devices) -> None:
    """Moves the model's tensors from the CPU. One that is tied across two devices is copied."""
    first = devices.of(next(model.named_parameters())[0])
    moved: dict[tuple[int, Any], tuple[Any, Any]] = {}
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                device = devices.of(f"{path}.{name}") or first
                if tensor is None or tensor.device == device:
                    continue
                if (id(tensor), device) not in moved:
                    there = tensor.to(device)
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    moved[id(tensor), device] = tensor, torch.nn.Parameter(there, False) if is_parameter else there
                table[name] = moved[id(tensor), device][1]
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        model.hf_device_map = {path: it.index if it.type == "cuda" else it.type for path, it in devices.by_path.items()}
        _add_moves(model, model, None)
        model.register_forward_hook(_to_inputs_device, with_kwargs=True)
