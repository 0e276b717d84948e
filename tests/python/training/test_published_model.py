"""A published model learns on moiety as it does under plain PEFT."""

import copy

import peft
import torch
import transformers
from models import expert_parameters
from test_transformers import TEXT, checkpoint, load  # noqa: F401
from trainees import backward_passes, loss_curve

import moiety


def curve_of(model, ids):
    return loss_curve(model, ids, torch.optim.Adam(model.parameters(), lr=2e-3), 6)


def test_the_loss_curve_is_pefts(checkpoint):  # noqa: F811
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids[:, :24]
    model = load(checkpoint, num_hidden_layers=2)
    model.set_experts_implementation("grouped_mm")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=expert_parameters(model))
    reference = peft.get_peft_model(model, config).train()
    with backward_passes() as seen:
        actual = curve_of(moiety.accelerate(copy.deepcopy(reference)), ids)
    expected = curve_of(reference, ids)
    assert seen.count("Experts") == 2 * len(actual)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
