"""Tokens a second of `generate`, for a model shaped as Qwen3-30B-A3B with fewer layers and random weights.

peft: on a GPU, against transformers and PEFT, with adapters on the experts and without graphs.
replay: on a GPU, with adapters on attention too, against no adapters and against one captured step of the base model.
cpu: one decode step of 16 sequences with 16 such adapters, against one with none.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peft
import torch
import transformers
from saving import save_report

import moiety

ADAPTERS = [f"adapter{number}" for number in range(8)]
RANK = 16
PROMPT_TOKENS = 32
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SHAPE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


def random_model(layers: int, shape: Mapping[str, int] = SHAPE) -> Any:
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, norm_topk_prob=True, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    model.get_input_embeddings().weight.normal_()  # so that a token's experts depend on it, and a batch reaches most
    return model


def twin(model: Any) -> Any:
    """Another model over the same weights."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight, False) for weight in model.parameters()})


def adapted(model: Any, names: list[str], modules: Sequence[str] = ()) -> Any:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=list(modules), target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, copy.deepcopy(config))
    return model.eval()


def seconds(run: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def rates(models: dict[str, Any], batch: int, new_tokens: int, repeats: int) -> dict[str, float]:
    """The median of each, from runs that take turns. The time includes the prompt's."""
    prompts = torch.randint(1000, 100_000, (batch, PROMPT_TOKENS)).to(next(iter(models.values())).device)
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


def against_peft(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with torch.device("cuda"):
        base = random_model(arguments.layers)
        models = {
            "transformers": base,
            "PEFT, 1 adapter": adapted(twin(base), ADAPTERS[:1]),
            "moiety": moiety.accelerate(twin(base), cuda_graphs=False),
            "moiety, 8 mixed": moiety.accelerate(adapted(twin(base), ADAPTERS), cuda_graphs=False),
        }
    for batch in arguments.batches:
        yield {"batch": batch, "tokens_per_s": rates(models, batch, arguments.new_tokens, arguments.repeats)}


def kinds(layers: int, names: list[str], device: str) -> Iterator[tuple[str, Any, Any]]:
    """Each way to run a model, without adapters and with them."""
    with torch.device(moiety.best_device()):  # a CPU draws random numbers slowly
        base = random_model(layers).to(device)
        trained = adapted(twin(base), names, ATTENTION).to(device)
    yield "accelerate", moiety.accelerate(twin(base)), moiety.accelerate(trained)
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        for quantize in (None, "int4"):
            model = moiety.load_model(folder, device=device, quantize=quantize, progress=False)
            for name in names:
                model.load_adapter(trained, name)
            yield f"load_model {quantize or 'bf16'}", model, model


@torch.no_grad()
def captured_step_rate(model: Any, batch: int, new_tokens: int) -> float:
    """With transformers' own static cache, and nothing but replays on the clock."""
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT_TOKENS + new_tokens + 2)
    prompts = torch.randint(1000, 100_000, (batch, PROMPT_TOKENS), device="cuda")
    model(prompts, past_key_values=cache, logits_to_keep=1)
    step = partial(model, prompts[:, -1:].clone(), past_key_values=cache)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(new_tokens):
        graph.replay()
    end.record()
    end.synchronize()
    return float(batch * new_tokens / (start.elapsed_time(end) / 1e3))


def against_a_captured_step(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for kind, base, model in kinds(arguments.layers, ADAPTERS, "cuda"):
        for batch in arguments.batches:
            rate = rates({"none": base, "8 mixed": model}, batch, arguments.new_tokens, arguments.repeats)
            rate["captured step"] = captured_step_rate(base, batch, arguments.new_tokens)
            yield {
                "kind": kind,
                "batch": batch,
                "tokens_per_s": rate,
                "mixed_over_captured_step": rate["8 mixed"] / rate["captured step"],
                "mixed_over_none": rate["8 mixed"] / rate["none"],
                "why_not_captured": moiety.why_not_captured(model),
            }


def step_in_generate(model: Any, prompts: Any, **names: Any) -> float:
    times: list[float] = []
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    model.generate(input_ids=prompts, max_new_tokens=4, do_sample=False, streamer=streamer, **names)
    return statistics.median(after - before for before, after in itertools.pairwise(times[1:]))


@torch.no_grad()
def step_as_a_call(model: Any, prompts: Any, **names: Any) -> float:
    """`accelerate` then copies the factors that the step reads, which `generate` does only once."""
    cache = transformers.DynamicCache(config=model.config)
    model(input_ids=prompts, past_key_values=cache, logits_to_keep=1, **names)
    return seconds(partial(model, input_ids=prompts[:, -1:], past_key_values=cache, **names))


def on_the_cpu(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    names = [f"adapter{number}" for number in range(16)]
    # After a longer prompt, torch would copy the frozen head once for each sequence.
    prompts = torch.randint(1000, 100_000, (len(names), 1))
    for kind, base, model in kinds(arguments.layers, names, "cpu"):
        for way, step in {"in generate": step_in_generate, "as a call": step_as_a_call}.items():
            rounds = [
                (step(base, prompts), step(model, prompts, adapter_names=names)) for _ in range(arguments.repeats + 1)
            ]
            none, mixed = (len(names) / statistics.median(times) for times in zip(*rounds[1:], strict=True))
            rate = {"none": none, "16 mixed": mixed}
            yield {
                "kind": f"{kind}, {way}",
                "batch": len(names),
                "tokens_per_s": rate,
                "mixed_over_none": mixed / none,
            }


TABLES = {"peft": against_peft, "replay": against_a_captured_step, "cpu": on_the_cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", choices=TABLES, default="peft")
    parser.add_argument("--layers", type=int, default=12, help="load_model needs a temporary folder, 1.2 GB for each")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--new-tokens", type=int, help="24 for peft, and 100 for replay")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    arguments.new_tokens = arguments.new_tokens or {"peft": 24, "replay": 100, "cpu": 1}[arguments.table]

    torch.manual_seed(0)
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft))
    device = "CPU" if arguments.table == "cpu" else torch.cuda.get_device_name()
    print(f"{device}, {versions}, {arguments.layers} layers\n")
    rows = []
    for row in TABLES[arguments.table](arguments):
        figures = [f"{label} {value:,.1f}" for label, value in row["tokens_per_s"].items()]
        figures += [f"{key.replace('_', ' ')} {value:.0%}" for key, value in row.items() if "_over_" in key]
        figures += filter(None, [row.get("why_not_captured")])
        print(f"{row.get('kind', '')} batch {row['batch']}:".lstrip(), "; ".join(figures), flush=True)
        rows.append(row)
    settings = {"layers": arguments.layers, "new_tokens": arguments.new_tokens, "repeats": arguments.repeats}
    settings["threads"] = torch.get_num_threads()
    save_report(arguments.json, rows, prompt_tokens=PROMPT_TOKENS, **settings)


if __name__ == "__main__":
    main()
