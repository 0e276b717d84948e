import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import moiety

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
HAS_GPU = moiety.best_device() != "cpu"
NEEDS_GPU = pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")
TOLERANCE = 0.02


def host(array):
    return array.detach().cpu().double().numpy() if isinstance(array, torch.Tensor) else np.asarray(array, np.float64)


def token_error(actual, expected):
    """The greatest relative error of a token, since one figure for a whole tensor can hide a wrong row."""
    actual, expected = host(actual), host(expected)
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def same(first, second):
    return np.array_equal(host(first), host(second))


def execute(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)


def python(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


def command(*arguments):
    return execute(Path(moiety.__file__).parent / "bin" / "moiety", *arguments)


def edited_adapter(source, folder, **settings):
    """A copy, with these keys set in its config."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


class Case:
    """A tiny checkpoint with adapters, and the output that transformers and PEFT give."""

    def __init__(self, name="qwen3_moe"):
        folder = CASES / name
        description = json.loads((folder / "case.json").read_text())
        self.model, self.layer, self.file = folder / "model", description["layer"], folder / "expected.safetensors"
        self.adapters = [folder / "adapters" / adapter for adapter in description["adapters"]]
        tensors = load_file(self.file)
        self.x, self.ids, self.output = tensors["hidden_states"], tensors["adapter_ids"], tensors["output"]

    def load(self, backend, **options):
        layer = moiety.Layer.from_pretrained(self.model, layer=self.layer, backend=backend, **options)
        for adapter in self.adapters:
            layer.load_adapter(adapter)
        return layer


class Rig:
    def __init__(self, backend, kind):
        self.backend, self.kind = backend, kind
        self.device = "cuda" if backend == "cuda" else "cpu"

    def array(self, values):
        """A copy, as this rig's callers hold it."""
        return np.array(values) if self.kind == "numpy" else torch.tensor(np.array(values), device=self.device)

    def weight(self, values):
        """An f16 copy on the back end's device."""
        half = values.astype(np.float16)
        return torch.tensor(half, device="cuda") if self.device == "cuda" else self.array(half)


class Problem:
    """Random gated experts that f16 holds exactly, and their output in plain NumPy."""

    TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 12, 4, 2, 64, 32

    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.gate_up = self.random(self.EXPERTS, 2 * self.WIDTH, self.HIDDEN)
        self.down = self.random(self.EXPERTS, self.HIDDEN, self.WIDTH)
        self.x = self.random(self.TOKENS, self.HIDDEN) * np.float32(8)
        self.ids = np.array([self.generator.permutation(self.EXPERTS)[: self.TOP_K] for _ in self.x])
        self.weights = self.generator.uniform(0.25, 1, self.ids.shape).astype(np.float32)

    def random(self, *shape):
        return (self.generator.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float16).astype(np.float32)

    def adapter(self, rank=4):
        shapes = {"gate": (self.WIDTH, self.HIDDEN), "up": (self.WIDTH, self.HIDDEN), "down": (self.HIDDEN, self.WIDTH)}
        return {
            target: moiety.Lora(self.random(self.EXPERTS, rank, inputs), self.random(self.EXPERTS, outputs, rank), 0.75)
            for target, (outputs, inputs) in shapes.items()
        }

    def expert_weights(self, rig):
        return moiety.ExpertWeights.fused(rig.weight(self.gate_up), rig.weight(self.down))

    def experts(self, rig, **options):
        options.setdefault("backend", rig.backend)
        return moiety.Experts(moiety.ExpertsConfig(self.TOP_K), self.expert_weights(rig), **options)

    def inputs(self, rig):
        return rig.array(self.x), moiety.Routing(rig.array(self.ids), rig.array(self.weights))

    def terms(self, adapter=None):
        matrices = {"gate": self.gate_up[:, : self.WIDTH], "up": self.gate_up[:, self.WIDTH :], "down": self.down}
        for target, lora in (adapter or {}).items():
            matrices[target] = matrices[target] + lora.scale * host(lora.b) @ host(lora.a)
        gate, up = (np.einsum("tkih,th->tki", matrices[name][self.ids], host(self.x)) for name in ("gate", "up"))
        outputs = np.einsum("tkhi,tki->tkh", matrices["down"][self.ids], gate / (1 + np.exp(-gate)) * up)
        return outputs * self.weights[..., None]

    def expected(self, adapter=None):
        return self.terms(adapter).sum(1)

    def effect_error(self, experts, rig, adapter_id, adapter):
        effect = host(experts(*self.inputs(rig), adapter_id)) - host(experts(*self.inputs(rig)))
        return token_error(effect, self.expected(adapter) - self.expected())
