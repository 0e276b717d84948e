"""Tiny whole models with random adapters, and what PEFT gives for them with one adapter at a time."""

import contextlib

import peft
import torch
import transformers
from helpers import CASES, token_error

BASE = "__base__"
NAMES = ["red", BASE, "blue", "red"]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
EXACT = 2e-4  # in f32


def batch(device="cpu"):
    """Four prompts, two of them padded on the left."""
    ids = torch.randint(3, 16, (4, 5), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(5) >= torch.tensor([0, 2, 0, 1])[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def plain(case, dtype=torch.float32, **options):
    folder = CASES / case / "model"
    config = transformers.AutoConfig.from_pretrained(folder)
    text_only = config.get_text_config() is config
    auto = transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText
    if config.model_type == "mistral4":  # which neither of those knows
        auto = transformers.Mistral4ForCausalLM
    return auto.from_pretrained(folder, dtype=dtype, **{"experts_implementation": "eager", **options}).eval()


def expert_parameters(model):
    return sorted(
        {
            name[name.index("experts.") :].replace(".base_layer", "")
            for name, parameter in model.named_parameters()
            if ".experts." in name and parameter.ndim == 3
        }
    )


@torch.no_grad()
def randomize(model, adapter):
    for name, parameter in model.named_parameters():
        if f"lora_B.{adapter}." in name:
            parameter.normal_(std=0.3)


def with_adapters(model, modules=(), parameters=(), ranks=None):
    torch.manual_seed(0)
    targets = {"target_modules": list(modules), "target_parameters": [*expert_parameters(model), *parameters]}
    for name, rank in (ranks or {"red": 2, "blue": 5}).items():
        config = peft.LoraConfig(r=rank, lora_alpha=4, task_type="CAUSAL_LM", **targets)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
        randomize(model, name)
    return model.eval()


@torch.no_grad()
def logits(model, **options):
    """Of the tokens that are no padding; the others' are 1."""
    inputs = batch(model.device)
    return model(**inputs, **options).logits.masked_fill(inputs["attention_mask"][..., None] == 0, 1)


def tokens(model, **options):
    return model.generate(**batch(model.device), **GREEDY, **options)


def forcing(sequences):
    """A logits processor that leaves only these tokens."""
    return lambda ids, scores: torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0)


def one_at_a_time(model, run, names=NAMES, **options):
    results = {}
    for name in set(names):
        if name != BASE:
            model.set_adapter(name)
        with model.disable_adapter() if name == BASE else contextlib.nullcontext():
            results[name] = run(model, **options)
    model.set_adapter(names[0])
    return torch.stack([results[name][row] for row, name in enumerate(names)])


def assert_close(actual, expected, tolerance=EXACT):
    assert token_error(actual, expected) < tolerance


def median_error(actual, expected):
    """In 16 bits a few tokens get other experts."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median(dim=1).values.max()


def assert_differ(first, second):
    assert token_error(first, second) > 0.05
