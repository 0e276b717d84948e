"""What an experts module of transformers computes, and how it lays its weights out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..._config import ExpertsConfig
from ..._errors import UnsupportedError
from .activation import activation_of
from .interface import has_interface


def is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def forward_llama4(block: Any, hidden_states: Any) -> tuple[Any, Any]:
    """Llama 4's own block sends every token to every expert. This one gives them a routing, as others do."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits


@dataclass(frozen=True)
class Layout:
    gated: bool
    interleaved: bool  # gate and up alternate
    transposed: bool  # the matrices are [E, in, out]
    biased: bool
    llama4: bool = False  # its own code takes no routing, but every token once for each expert, already weighted

    @classmethod
    def of(cls, module: Any) -> Layout:
        if is_llama4(module):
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


def config_of(module: Any, layout: Layout, top_k: int) -> ExpertsConfig:
    """Raises if moiety cannot compute what the module does."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("it normalises each expert's output")
    activation = activation_of(module, gated=layout.gated, interleaved=layout.interleaved)
    return ExpertsConfig(top_k, activation, weight_on_input=layout.llama4)
