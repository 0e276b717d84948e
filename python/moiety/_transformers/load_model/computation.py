"""What `Experts` must compute to stand for an experts module of transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..._config import Activation, ExpertsConfig
from ..._errors import UnsupportedError
from ..._extending import Hook, HookCall
from ..common.experts_module import Layout, config_of


@dataclass(frozen=True)
class Computation:
    config: ExpertsConfig
    own_gating: Any = None  # the module, if its activation is none of moiety's

    def after_gate_up(self, users: Hook | None) -> Hook | None:
        """The module's own activation runs as a hook, after the user's.

        Its result takes the place of up, and 1 that of the gate, so moiety's relu(gate)^2 * up leaves it as it is.
        """
        if (module := self.own_gating) is None:
            return users

        def activate(call: HookCall) -> None:
            if users is not None:
                users(call)
            gate, up = call.values.chunk(2, dim=-1)
            both = call.values if module.is_concatenated else torch.stack([gate, up], dim=-1)
            up.copy_(module._apply_gate(both.reshape(-1, call.values.shape[-1])).view_as(up))
            gate.fill_(1)

        return activate


def computation_of(model: Any, path: str) -> Computation:
    module, block = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    stated = [getattr(neighbour, "top_k", None) for neighbour in (block, *block.children())]
    stated += [getattr(vars(module).get("config"), key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    top_k, layout = next((value for value in stated if type(value) is int), None), Layout.of(module)
    if top_k is None:
        raise UnsupportedError(f"neither the block of {path} nor its config says how many experts a token gets")
    try:
        return Computation(config_of(module, layout, top_k))
    except UnsupportedError as error:
        has_only_experts = module.state_dict().keys() == set(layout.parameters)
        if layout.gated and has_only_experts and not getattr(module, "has_post_expert_norm", False):
            return Computation(ExpertsConfig(top_k, Activation("relu2")), module)
        raise UnsupportedError(f"moiety cannot run {path}: {error}") from None
