"""An experts module of transformers, seen as moiety's weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..._config import ExpertsConfig, ExpertWeights
from ..._errors import UnsupportedError
from ..common.grad_mode import changing_weights
from ..common.interface import has_interface
from .activation import activation_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Layout:
    gated: bool
    interleaved: bool  # gate and up alternate
    transposed: bool  # the matrices are [E, in, out]
    biased: bool
    llama4: bool = False  # its own code takes no routing, but every token once for each expert, already weighted

    @classmethod
    def of(cls, module: Any) -> Layout:
        if type(module).__name__ == "Llama4TextExperts":
            return cls(gated=True, interleaved=False, transposed=True, biased=False, llama4=True)
        if not has_interface(module):
            raise UnsupportedError(f"{type(module).__name__} does not use transformers' experts interface")
        return cls(module.has_gate, not module.is_concatenated, module.is_transposed, module.has_bias)

    @property
    def matrices(self) -> tuple[str, str]:
        return ("gate_up_proj" if self.gated else "up_proj", "down_proj")

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*self.matrices, *(f"{name}_bias" for name in self.matrices if self.biased))

    def split(self, name: str, outputs: Any) -> dict[str, Any]:
        """The part of each target in a tensor of the matrix `name`, whose second axis runs over the outputs."""
        if name != "gate_up_proj":
            return {name.removesuffix("_proj"): outputs}
        gate, up = (outputs[:, 0::2], outputs[:, 1::2]) if self.interleaved else outputs.chunk(2, dim=1)
        return {"gate": gate, "up": up}


def check_supported(module: Any, layout: Layout) -> None:
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("it normalises each expert's output")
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


def config_of(module: Any, layout: Layout, top_k: int) -> ExpertsConfig:
    activation = activation_of(module, gated=layout.gated, interleaved=layout.interleaved)
    return ExpertsConfig(top_k, activation, weight_on_input=layout.llama4)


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
