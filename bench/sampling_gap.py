"""How far the log-probabilities of `generate` are from those of one forward over the same tokens, and why.

torch picks its kernels by the shapes, so one token rounds differently alone and among others. Each kind of operation
that sums is switched to float64, whose errors vanish when its result is rounded to the model's dtype.
"""

from __future__ import annotations

import argparse
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from saving import save_report
from torch.utils._pytree import tree_map
from training_step import as_loaded
from whole_model import random_model

import moiety

OPERATIONS = ("attention", "projections", "head", "norms")
PROMPTS = ["The history of the", "def mean(values):", "A good recipe for", "In the year that"]


class InFloat64(torch.overrides.TorchFunctionMode):
    def __init__(self, operations: Collection[str], head: Any) -> None:
        super().__init__()
        self._operations, self._head = operations, head
        self._weights: dict[Any, Any] = {}

    def _kind_of(self, function: Any, arguments: Any) -> str | None:
        if function is torch.nn.functional.linear:
            return "head" if arguments[1] is self._head else "projections"
        return {"scaled_dot_product_attention": "attention", "mean": "norms"}.get(getattr(function, "__name__", ""))

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter):
            return self._weights[value] if value in self._weights else self._weights.setdefault(value, value.double())
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kind_of(function, args) not in self._operations:
            return function(*args, **(kwargs or {}))
        wide, keywords = tree_map(self._widened, (args, kwargs or {}))
        return function(*wide, **keywords).to(args[0].dtype)


def gaps(model: Any, prompts: Any, new_tokens: int, exact: Collection[str]) -> Any:
    torch.manual_seed(0)
    options = {"do_sample": True, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with InFloat64(exact, model.get_output_embeddings().weight) if exact else nullcontext(), torch.no_grad():
        drawn = model.generate(prompts, max_new_tokens=new_tokens, cuda_graphs=not exact, **options)
        whole = model(drawn.sequences[:, :-1]).logits[:, -new_tokens:]
    tokens = drawn.sequences[:, -new_tokens:, None]
    first, second = (it.float().log_softmax(-1).gather(-1, tokens) for it in (torch.stack(drawn.logits, 1), whole))
    return (first - second).abs()


def published(name: str, quantize: Any) -> tuple[Any, Any]:
    """The model, with a random adapter, and its prompts."""
    model = moiety.load_model(name, quantize=quantize, progress=False)
    targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    model.add_adapter(peft.LoraConfig(r=16, lora_alpha=2, init_lora_weights=False, **targets), "policy")
    model.set_adapter("policy")
    encoded = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    return model, torch.tensor([ids[: min(map(len, encoded))] for ids in encoded], device=model.device)


def shaped_as_qwen3(layers: int) -> tuple[Any, Any]:
    with torch.device(moiety.best_device()):
        return as_loaded(random_model(layers), is_int4=False), torch.randint(100_000, (len(PROMPTS), 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--random", type=int, metavar="LAYERS", help="in its place, a model that needs no files")
    parser.add_argument("--quantize", choices=("int4", "int8", "fp8"))
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    name = f"{arguments.random} random layers of Qwen3-30B-A3B's shape" if arguments.random else arguments.model
    model, prompts = shaped_as_qwen3(arguments.random) if arguments.random else published(name, arguments.quantize)

    rows = []
    for left in (OPERATIONS, *([it] for it in OPERATIONS), ()):
        gap = gaps(model, prompts, arguments.new_tokens, [it for it in OPERATIONS if it not in left])
        figures = {"mean": gap.mean().item(), "max": gap.max().item(), "equal": (gap == 0).float().mean().item()}
        print(f"as torch runs it: {', '.join(left) or 'nothing'};", *(f"{key} {it:.4f}" for key, it in figures.items()))
        rows.append({"as_torch_runs_it": list(left), **figures})
    save_report(arguments.json, rows, model=name, quantize=arguments.quantize, tokens=gap.numel())


if __name__ == "__main__":
    main()
