"""Swaps an adapter at each step, as reinforcement learning does. A tiny model is rewarded for even tokens.

A learner trains the adapter with transformers and PEFT. A sampler on moiety gets the new weights, in memory, and draws
from the adapter and from the base model in one batch.
"""

from pathlib import Path

import peft
import torch
import transformers

import moiety

MODEL = Path(__file__).parents[2] / "tests/cases/qwen3_moe/model"
STEPS, SAMPLES, NEW_TOKENS = 12, 32, 6
DEVICE = moiety.best_device()


def load() -> peft.PeftModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE)
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return peft.get_peft_model(model, config, "policy").eval()


torch.manual_seed(0)
learner, sampler = load(), moiety.accelerate(load())
optimizer = torch.optim.Adam([weight for weight in learner.parameters() if weight.requires_grad], lr=0.03)
names = ["policy"] * SAMPLES + ["__base__"] * SAMPLES
prompts = torch.ones(len(names), 1, dtype=torch.long, device=DEVICE)

for step in range(STEPS):
    weights = peft.get_peft_model_state_dict(learner, adapter_name="policy", save_embedding_layers=False)
    peft.set_peft_model_state_dict(sampler, weights, adapter_name="policy")

    tokens = sampler.generate(
        prompts, adapter_names=names, do_sample=True, max_new_tokens=NEW_TOKENS, eos_token_id=None
    )
    reward, base_reward = (tokens[:, 1:] % 2 == 0).float().split(SAMPLES)
    print(f"step {step:2}: reward {reward.mean():.2f}, and {base_reward.mean():.2f} without the adapter")

    drawn = tokens[:SAMPLES]
    log_chances = learner(drawn[:, :-1]).logits.float().log_softmax(-1).gather(-1, drawn[:, 1:, None])[..., 0]
    (-(reward - reward.mean()) * log_chances).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
