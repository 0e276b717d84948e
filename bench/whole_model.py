"""Tokens a second of `generate` on a GPU, for a model shaped as Qwen3-30B-A3B with fewer layers and random weights."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from saving import save_report

import moiety

ADAPTERS = [f"adapter{number}" for number in range(8)]
RANK = 16
PROMPT_TOKENS = 32


def random_model(layers: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    model.get_input_embeddings().weight.normal_()  # so that a token's experts depend on it, and a batch reaches most
    return model


def twin(model: Any) -> Any:
    """Another model over the same weights."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight, False) for weight in model.parameters()})


def adapted(model: Any, names: list[str]) -> Any:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, copy.deepcopy(config))
    return model.eval()


def seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def rates(models: dict[str, Any], batch: int, new_tokens: int, repeats: int) -> dict[str, float]:
    """The median of each, from runs that take turns. The time includes the prompt's."""
    prompts = torch.randint(1000, 100_000, (batch, PROMPT_TOKENS), device="cuda")
    names = [ADAPTERS[row % len(ADAPTERS)] for row in range(batch)]

    def generate(label: str) -> None:
        mixed = {"adapter_names": names} if "mixed" in label else {}
        models[label].generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new_tokens,
            do_sample=False,
            **mixed,
        )

    rounds = [{label: seconds(lambda label=label: generate(label)) for label in models} for _ in range(repeats + 1)]
    return {label: batch * new_tokens / statistics.median(times[label] for times in rounds[1:]) for label in models}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        base = random_model(arguments.layers)
        models = {
            "transformers": base,
            "PEFT, 1 adapter": adapted(twin(base), ADAPTERS[:1]),
            "moiety": moiety.accelerate(twin(base)),
            "moiety, 8 mixed": moiety.accelerate(adapted(twin(base), ADAPTERS)),
        }
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft))
    print(f"{torch.cuda.get_device_name()}, {versions}, {arguments.layers} layers\n")
    rows = []
    for batch in arguments.batches:
        rate = rates(models, batch, arguments.new_tokens, arguments.repeats)
        print(f"batch {batch}:", "; ".join(f"{label} {value:,.0f}" for label, value in rate.items()), flush=True)
        rows.append({"batch": batch, "tokens_per_s": rate})
    settings = {"layers": arguments.layers, "new_tokens": arguments.new_tokens, "repeats": arguments.repeats}
    save_report(arguments.json, rows, prompt_tokens=PROMPT_TOKENS, **settings)


if __name__ == "__main__":
    main()
