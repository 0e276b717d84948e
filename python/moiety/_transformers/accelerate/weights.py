"""An experts module of transformers, seen as moiety's weights."""

from __future__ import annotations

from typing import Any

import torch

from ..._config import ExpertWeights
from ..._errors import UnsupportedError
from ..common.experts_module import Layout
from ..common.grad_mode import changing_weights

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_supported(module: Any, layout: Layout) -> None:
    if getattr(module, "_is_expert_parallel", False):
        raise UnsupportedError("transformers has spread it over several processes")
    for name in layout.parameters:
        parameter = module._parameters.get(name)
        if parameter is None:
            raise UnsupportedError(f"its {name} is no plain parameter")
        if type(parameter.detach()) is not torch.Tensor or parameter.dtype not in _FLOATS:
            raise UnsupportedError(
                f"its {name} is a {type(parameter).__name__} of {parameter.dtype}, where plain float32, float16 or "
                "bfloat16 is needed; moiety.load_model loads quantised checkpoints"
            )
        if parameter.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"its {name} is on the device '{parameter.device.type}'")


def weights_in_place(module: Any, layout: Layout) -> ExpertWeights:
    """The kernels need contiguous inputs, so a transposed parameter gets new strides. It keeps its shape and values."""
    parts: dict[str, Any] = {}
    with changing_weights():
        for name in layout.matrices:
            parameter = module._parameters[name]
            matrices = parameter.detach().mT if layout.transposed else parameter.detach()
            if matrices.stride(2) != 1:
                matrices = matrices.contiguous()
                parameter.data = matrices.mT if layout.transposed else matrices
            parts |= layout.split(name, matrices)
            if layout.biased:
                biases = layout.split(name, module._parameters[f"{name}_bias"].detach())
                parts |= {f"{target}_bias": bias for target, bias in biases.items()}
    return ExpertWeights(**parts)


def restore_strides(module: Any, layout: Layout) -> None:
    with changing_weights():
        for name in layout.matrices:
            parameter = module._parameters.get(name)
            if parameter is not None and not parameter.is_contiguous():
                parameter.data = parameter.detach().contiguous()
