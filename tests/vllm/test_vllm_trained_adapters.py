"""vLLM serves what `save_adapter` wrote, over the quantised checkpoint that it was trained on."""

import peft
import pytest
import torch
from checkpoints import Checkpoint, gptq
from loaded import ADAPTERS, TOKENS, Loaded, assert_near, inputs_for
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest

import moiety


@pytest.mark.parametrize("origin", ["new", "loaded"])
def test_it_has_the_effect_that_it_had_in_training(origin, tmp_path):
    checkpoint = Checkpoint(tmp_path, gptq(4, 32))
    model, x = moiety.load_model(checkpoint.path, device="cpu", dtype="float32", progress=False), inputs_for(checkpoint)
    if origin == "new":
        targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
        model.add_adapter(peft.LoraConfig(r=4, **targets), "mine")
    else:  # with a pair for each expert's gate and up, which are saved as one of twice the rank
        checkpoint.adapter("first", 3)
        model.load_adapter(tmp_path / "first", "mine", is_trainable=True)
    block = model.model.layers[0].mlp
    base = block(x[None])[0]
    model.set_adapter("mine")
    block(x[None]).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    model.save_adapter(tmp_path / "mine", "mine")

    loaded, outputs = Loaded(checkpoint, **ADAPTERS, enable_mixed_moe_lora_format=True), []
    request = LoRARequest("mine", 1, str(tmp_path / "mine"), is_3d_lora_weight=True)
    for id in (0, 1):
        loaded.manager.set_active_adapters({request}, LoRAMapping((id,) * TOKENS, (0,), is_prefill=True))
        outputs.append(loaded(x))
    assert_near(outputs[1] - outputs[0], block(x[None])[0] - base)
