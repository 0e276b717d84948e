"""A published model learns on moiety as it does under plain PEFT."""

import copy

import peft
import torch
import transformers
from models import expert_parameters
from test_transformers import TEXT, checkpoint, load  # noqa: F401
from trainees import backward_passes

import moiety


def loss_curve(model, ids):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=2e-3), []
    for _ in range(6):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_the_loss_curve_is_pefts(checkpoint):  # noqa: F811
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids[:, :24]
    model = load(checkpoint, num_hidden_layers=2)
    model.set_experts_implementation("grouped_mm")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=expert_parameters(model))
    reference = peft.get_peft_model(model, config).train()
    with backward_passes() as seen:
        actual = loss_curve(moiety.accelerate(copy.deepcopy(reference)), ids)
    expected = loss_curve(reference, ids)
    assert seen.count("Experts") == 2 * len(actual)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
