"""Compares what an adapter did to an engine's log-probabilities with what it does in transformers."""

from dataclasses import dataclass

import torch

# More than a batch has requests. To score a prompt, vLLM runs the head's LoRA kernels with a row for each request, and
# so writes past the end of a buffer that has a row for each of that prompt's tokens.
PROMPT_TOKENS = 50
STAGES = {"prefill": slice(PROMPT_TOKENS), "decode": slice(PROMPT_TOKENS, None)}  # prefill gives the first new token
WEAK = 0.9
STRENGTH_TOLERANCE = 0.03  # transformers in bf16 stays within 0.005


@torch.no_grad()
def logprobs(model, tokens):
    logits = model(tokens[:, :-1]).logits.float()
    return logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]


@dataclass(frozen=True)
class Errors:
    base: float
    """The norm of the error without the adapter, over that of the adapter's effect."""
    effect: float
    """The norm of the effect's error, over that of the effect."""
    strength: float
    """By how much the experts' adapters are too strong. Rounding hardly counts, as it points in other directions."""

    def within(self, tolerance):
        return self.base < tolerance and self.effect < tolerance and abs(self.strength) < STRENGTH_TOLERANCE


def errors(replies, base, adapted, weakened):
    """For each stage. `weakened` is the model `adapted` with the experts' adapters at `WEAK` of their strength."""
    fields = ("tokens", "logprobs", "base_logprobs")
    tokens, served, served_base = (torch.tensor([reply[name] for reply in replies]) for name in fields)
    plain, full, weak = (logprobs(model, tokens) for model in (base, adapted, weakened))
    columns = (served_base - plain, (served - served_base) - (full - plain), full - plain, (full - weak) / (1 - WEAK))
    found = {}
    for stage, positions in STAGES.items():
        base_error, error, effect, slope = (each[:, positions].flatten() for each in columns)
        ratios = (base_error.norm() / effect.norm(), error.norm() / effect.norm(), error @ slope / (slope @ slope))
        found[stage] = Errors(*map(float, ratios))
    return found
