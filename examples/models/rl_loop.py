"""Reinforcement learning of three adapters at once, on one int4 model that both samples and learns.

The model is tiny, and each adapter is rewarded for another kind of token. All three share every batch.
"""

from pathlib import Path

import peft
import torch

import moiety

MODEL = Path(__file__).parents[2] / "tests/cases/qwen3_moe/model"
STEPS, EPOCHS, SAMPLES, NEW_TOKENS, CLIP = 6, 2, 24, 8, 0.2
REWARDS = {"even": lambda ids: ids % 2 == 0, "odd": lambda ids: ids % 2 == 1, "low": lambda ids: ids < 8}

torch.manual_seed(0)
model = moiety.load_model(MODEL, quantize="int4", group_size=32, progress=False)
for name in REWARDS:
    model.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear"), name)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
names = [name for name in REWARDS for _ in range(SAMPLES)]
prompts = torch.ones(len(names), 1, dtype=torch.long, device=model.device)


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def score(sequences: torch.Tensor) -> torch.Tensor:
    return log_probabilities(model(sequences[:, :-1], adapter_names=names).logits, sequences[:, 1:])


for step in range(STEPS):
    options = {"do_sample": True, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    drawn = model.eval().generate(prompts, adapter_names=names, max_new_tokens=NEW_TOKENS, **options)
    tokens = drawn.sequences[:, 1:]
    rewards = torch.stack(
        [rule(own) for rule, own in zip(REWARDS.values(), tokens.split(SAMPLES), strict=True)]
    ).float()
    advantages = (rewards - rewards.mean((1, 2), keepdim=True)).flatten(0, 1)
    with torch.no_grad():
        old = score(drawn.sequences)

    model.train()
    ratios = []
    for _ in range(EPOCHS):
        ratios.append(ratio := (score(drawn.sequences) - old).exp())
        (-torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    # Sampling runs a token at a time, and torch's own operators then round differently. See docs/training.md.
    gap = (log_probabilities(torch.stack(drawn.logits, 1), tokens) - old).abs().mean()
    means = ", ".join(f"{name} {own.mean():.2f}" for name, own in zip(REWARDS, rewards, strict=True))
    print(f"step {step}: {means}; first ratio {ratios[0].min()} to {ratios[0].max()}; {gap:.4f} from the sampler")
