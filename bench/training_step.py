"""A whole training step of a model shaped as Qwen3-30B-A3B, with random weights that are made on the device.

A step is the forward, the backward and Adam's, for one adapter of rank 16 on the experts and on attention.

times: with fewer layers, beside PEFT's. Then with all layers and checkpointing; in bf16 those would leave no room to
  train, so they repeat the weights of the first ones, each with its own adapter.
memory: the peak of that deeper model in int4, where no two layers share memory.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from saving import save_report
from whole_model import ATTENTION, RANK, SHAPE, adapted, random_model, seconds, twin

import moiety
from moiety._transformers.load_model.checkpoint import Checkpoint
from moiety._transformers.load_model.loading import assemble
from moiety._transformers.load_model.store import Limits

Row = dict[str, Any]

GROUP_SIZE = 128
LIMIT = 40e9
TINY = SHAPE | {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 16, "head_dim": 8, "vocab_size": 256}


def in_int4(weight: Any) -> moiety.Quantized:
    """Rounded on its own device, since a CPU would take minutes."""
    groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(-1) / 7).to(weight.dtype)
    codes = (groups / scales[..., None] + 8).round().to(torch.uint8).flatten(-2)
    return moiety.Quantized("int4", codes[..., ::2] | codes[..., 1::2] << 4, scales, group_size=GROUP_SIZE)


def layer_of(block: Any, config: Any, is_int4: bool) -> moiety.Layer:
    """In bf16 it reads the block's own weights."""
    routing = moiety.LayerConfig(
        moiety.RouterConfig(renormalize=True), moiety.ExpertsConfig(config.num_experts_per_tok)
    )
    router = moiety.RouterWeights(block.gate.weight)
    if not is_int4:
        routed = moiety.ExpertWeights.fused(block.experts.gate_up_proj, block.experts.down_proj)
        return moiety.Layer(routing, moiety.LayerWeights(router, routed))
    gate, up = block.experts.gate_up_proj.chunk(2, 1)
    matrices = {"gate": in_int4(gate), "up": in_int4(up), "down": in_int4(block.experts.down_proj)}
    layer = moiety.Layer(routing, moiety.LayerWeights(router, moiety.ExpertWeights(**matrices)))
    if gate.is_cuda:  # it has repacked them, and after a load from files only that copy is left
        layer._release_weights([tensor for it in matrices.values() for tensor in (it.codes, it.scales)])
    return layer


def as_loaded(model: Any, is_int4: bool) -> Any:
    """What `load_model` would make of the model's checkpoint, which is too large to write, with a new adapter."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        checkpoint = Checkpoint(Path(folder), None)
    layers = {}
    for site in checkpoint.sites:
        layers[site] = layer_of(model.get_submodule(site.path), model.config, is_int4)
        model.set_submodule(site.path, torch.nn.Identity())
    model = assemble(checkpoint, model, layers, Limits(None, None), threads=0)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=ATTENTION, target_parameters=experts, init_lora_weights=False)
    model.add_adapter(config, "trained")
    model.set_adapter("trained")
    return model


def checks(model: Any, tokens: Any) -> Row:
    """Figures that must agree with PEFT's, in int4 roughly, and whether gradients change any bit of the logits."""
    with torch.no_grad():
        sampled = model.eval()(input_ids=tokens, use_cache=False).logits
    output = model.train()(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    norm = torch.nn.utils.get_total_norm([it.grad for it in model.parameters() if it.requires_grad])
    model.zero_grad()
    return {"loss": output.loss.item(), "gradient_norm": norm.item(), "same_bits": torch.equal(output.logits, sampled)}


def stepper(model: Any, tokens: Any) -> Callable[[], None]:
    optimizer = torch.optim.Adam([it for it in model.train().parameters() if it.requires_grad], lr=1e-5)

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(step: Callable[[], None], repeats: int) -> Row:
    step()
    return {"ms": 1e3 * statistics.median(seconds(step) for _ in range(repeats))}


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def base_model(layers: int, shape: Mapping[str, int], device: Any) -> Any:
    torch.manual_seed(0)
    with device:
        return random_model(layers, shape)


def deepened(model: Any, layers: int) -> Any:
    own = model.model.layers
    own.extend([twin(own[number % len(own)]) for number in range(len(own), layers)])
    model.config.num_hidden_layers = layers
    return model


KINDS: dict[str, Callable[[Any], Any]] = {
    "PEFT": lambda model: adapted(model, ["trained"], ATTENTION),
    "accelerate": lambda model: moiety.accelerate(adapted(model, ["trained"], ATTENTION)),
    "load_model bf16": partial(as_loaded, is_int4=False),
    "load_model int4": partial(as_loaded, is_int4=True),
}


def beside_peft(base: Any, kinds: Iterable[str], checkpointing: bool, tokens: Any, repeats: int) -> Iterator[Row]:
    settings, peft_ms = {"layers": base.config.num_hidden_layers, "checkpointing": checkpointing}, None
    for kind in ("PEFT", *kinds):
        torch.manual_seed(0)  # so that all have the same adapter
        with tokens.device:
            model = KINDS[kind](twin(base))
        if checkpointing:
            model.gradient_checkpointing_enable()
        row = checks(model, tokens) | timed(stepper(model, tokens), repeats)
        peft_ms = peft_ms or row["ms"]
        yield {"kind": kind, **settings, **row, "speedup": peft_ms / row["ms"]}
        del model
        release()


def times(arguments: argparse.Namespace, shape: Mapping[str, int], tokens: Any) -> Iterator[Row]:
    base = base_model(arguments.layers, shape, tokens.device)
    yield from beside_peft(base, list(KINDS)[1:], False, tokens, arguments.repeats)
    yield from beside_peft(deepened(base, arguments.all_layers), ["accelerate"], True, tokens, arguments.repeats)


def fits(step: Callable[[], None], limit: float) -> bool:
    """Whether it also runs when torch may reserve no more than that, which takes in the allocator's waste."""
    release()
    torch.cuda.set_per_process_memory_fraction(max(limit, 0) / torch.cuda.mem_get_info()[1])
    try:
        step()
    except torch.OutOfMemoryError:
        return False
    return True


def memory(arguments: argparse.Namespace, shape: Mapping[str, int], tokens: Any) -> Iterator[Row]:
    model = deepened(base_model(arguments.layers, shape, tokens.device), arguments.all_layers)
    for name, weight in model.named_parameters():
        if ".experts." not in name:  # the experts get memory of their own as they are rounded
            weight.data = weight.data.clone()
    torch.manual_seed(0)
    with tokens.device:
        model = as_loaded(model, is_int4=True)
    release()
    model.gradient_checkpointing_enable()
    row: Row = {"kind": "load_model int4", "layers": arguments.all_layers, "checkpointing": True}
    row |= checks(model, tokens)
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    row |= timed(step := stepper(model, tokens), arguments.repeats)
    if tokens.is_cuda:
        free, total = torch.cuda.mem_get_info()
        outside = total - free - torch.cuda.memory_reserved()  # packed experts, adapters' copies and CUDA's own
        row |= {"peak_gb": (outside + torch.cuda.max_memory_allocated()) / 1e9, "outside_torch_gb": outside / 1e9}
        row["fits_in_40_gb"] = fits(step, LIMIT - outside)
    yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("times", "memory"))
    parser.add_argument("--layers", type=int, default=12, help="without checkpointing")
    parser.add_argument("--all-layers", type=int, default=48, help="with checkpointing")
    parser.add_argument("--batch", type=int, nargs=2, default=[4, 1024], metavar=("SEQUENCES", "TOKENS"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="small matrices, to try the script on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokens = torch.randint(256 if arguments.tiny else 100_000, arguments.batch, device=moiety.best_device())
    rows = []
    for measure in (it for it in (times, memory) if arguments.only in (None, it.__name__)):
        for row in measure(arguments, TINY if arguments.tiny else SHAPE, tokens):
            print(
                ", ".join(f"{key} {it:.4g}" if type(it) is float else f"{key} {it}" for key, it in row.items()),
                flush=True,
            )
            rows.append(row)
            save_report(arguments.json, rows, batch=arguments.batch, rank=RANK, repeats=arguments.repeats)
        release()


if __name__ == "__main__":
    main()
