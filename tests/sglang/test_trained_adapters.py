"""SGLang's loader takes what `save_adapter` wrote."""

import peft
import pytest
import torch
from test_peft_adapters import CASES, DOWN, UP, loaded, saved

import moiety


@pytest.mark.parametrize("origin", ["new", "loaded"])
@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
def test_it_gets_the_tensors_that_it_gets_from_pefts_files(case, origin, tmp_path):
    config, _ = saved(case, tmp_path / "peft", target_parameters=[UP, DOWN])
    model = moiety.load_model(CASES / case / "model", device="cpu", progress=False)
    if origin == "new":  # it keeps this config, and takes the values in place
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["o_proj"], target_parameters=[UP, DOWN]))
    model.load_adapter(tmp_path / "peft", "default", is_trainable=True)
    model.save_adapter(tmp_path / "ours")
    actual, expected = (loaded(tmp_path / name, config) for name in ("ours", "peft"))
    assert (actual.scaling, actual.config.r) == (expected.scaling, expected.config.r)
    assert {name.rpartition(".")[2] for name in actual.config.target_modules} == set(expected.config.target_modules)
    torch.testing.assert_close(actual.layers[-1].weights, expected.layers[-1].weights, rtol=0, atol=0)
