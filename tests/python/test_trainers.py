"""Adapters that each trainer's own code wrote, against the logits that the trainer gives. See tests/writers."""

import functools

import pytest
import torch
from helpers import CASES, ROOT, token_error
from safetensors import safe_open
from safetensors.torch import load_file

import moiety

pytestmark = pytest.mark.filterwarnings("error::moiety.AssumptionWarning")

ADAPTERS = ROOT / "tests" / "writers" / "adapters"
FOLDERS = sorted(str(config.parent.relative_to(ADAPTERS)) for config in ADAPTERS.rglob("adapter_config.json"))


@functools.cache
def model_of(case):
    return moiety.load_model(CASES / case / "model", device="cpu", dtype="float32", progress=False)


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_effect_is_the_trainers_own(folder):
    file = ADAPTERS / folder.partition("/")[0] / "expected.safetensors"
    expected, case = load_file(file), safe_open(file, "pt").metadata()["model"]
    model = model_of(case)
    model.load_adapter(ADAPTERS / folder, "it")
    with torch.no_grad():
        base, adapted = (model(expected["tokens"], adapter_names=[name] * 2).logits for name in ("__base__", "it"))
    assert token_error(expected["adapted"], expected["base"]) > 0.05
    assert token_error(adapted - base, expected["adapted"] - expected["base"]) < 2e-3
    assert moiety.inspect(ADAPTERS / folder, model=CASES / case / "model")["refused"] == []
