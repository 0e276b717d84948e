"""A back end in NumPy. It knows nothing of adapters, and gets them by calling the two hooks."""

from pathlib import Path

import numpy as np

import moiety

CASE = Path(__file__).parents[1] / "tests/cases/qwen3_moe"


class NumPyRunner(moiety.Runner):
    def __init__(self, weights: moiety.Tensors) -> None:
        self.weights = weights

    def run(self, call: moiety.Call) -> None:
        x, ids = call.batch["input"].astype(np.float32), call.batch["expert_ids"]
        if "expert_map" in call.batch:
            ids = np.where(ids < 0, -1, call.batch["expert_map"][ids])

        gate_up = np.concatenate([self.weights["routed.gate"][ids], self.weights["routed.up"][ids]], axis=2)
        values = np.einsum("tkih,th->tki", gate_up, x)
        call.after_gate_up(x, values)

        gate, up = np.split(values, 2, axis=2)
        hidden = gate / (1 + np.exp(-gate)) * up
        values = np.einsum("tkhi,tki->tkh", self.weights["routed.down"][ids], hidden)
        call.after_down(hidden, values)

        terms = values * call.batch["expert_weights"][..., None]
        call.batch["output"][...] = np.where(ids[..., None] < 0, 0, terms).sum(axis=1)


class NumPyBackend(moiety.Backend):
    name = "numpy"

    def why_not(self, problem: moiety.Problem) -> str | None:
        if problem.device != "cpu":
            return "it runs on the CPU"
        if problem.config != moiety.ExpertsConfig(problem.config.top_k):
            return "it computes plain SwiGLU only"
        if set(problem.weights) != {"routed.gate", "routed.up", "routed.down"}:
            return "it needs a gate, and has no biases and no shared expert"
        return None

    def prepare(self, problem: moiety.Problem) -> moiety.Runner:
        return NumPyRunner(problem.weights)


def run(backend: str) -> np.ndarray:
    layer = moiety.Layer.from_pretrained(CASE / "model", layer=1, device="cpu", dtype="float32", backend=backend)
    adapter = layer.load_adapter(CASE / "adapters/fused_r4")
    return layer(np.random.default_rng(0).standard_normal((4, 64), dtype=np.float32), [adapter, -1, -1, adapter])


moiety.register_backend(NumPyBackend())
np.testing.assert_allclose(run("numpy"), run("cpu"), atol=1e-4)
print("The NumPy back end agrees with the built-in one, adapters included.")
