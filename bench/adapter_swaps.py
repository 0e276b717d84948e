"""How long `load_adapter` takes from a trainer's memory, for a model shaped as Qwen3-30B-A3B with fewer layers."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
from whole_model import RANK, random_model

import moiety

REPEATS = 9


def milliseconds(run: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return 1e3 * (time.perf_counter() - start)


def trainer_over(model: Any, rank: int) -> Any:
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=rank, target_modules=attention, target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="the model is saved to a temporary folder, 1.2 GB each")
    parser.add_argument("--adapters", type=int, default=256, help="how many to add, at rank 1")
    parser.add_argument("--device", default=moiety.best_device())
    arguments = parser.parse_args()
    device = arguments.device
    with torch.device(device):
        base = random_model(arguments.layers)
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        model = moiety.load_model(folder, device=device, max_adapters=arguments.adapters, progress=False)

    def median(run: Callable[[], object]) -> float:
        return statistics.median(milliseconds(run, device) for _ in range(REPEATS))

    trainer = trainer_over(base, RANK)
    state = peft.get_peft_model_state_dict(trainer, save_embedding_layers=False)
    source = torch.ones(sum(tensor.nbytes for tensor in state.values()), dtype=torch.uint8, device=device)
    print(f"a copy of {source.nbytes / 1e6:.0f} MB: {median(partial(source.clone().copy_, source)):.2f} ms")
    print(f"a replacement from a model: {median(partial(model.load_adapter, trainer, 'policy')):.2f} ms")
    from_state = partial(model.load_adapter, state, "policy", config=trainer.peft_config["default"])
    print(f"a replacement from a state dict: {median(from_state):.2f} ms")

    model.delete_adapter("policy")
    trainer = trainer_over(trainer.unload(), 1)
    loads = [milliseconds(partial(model.load_adapter, trainer, f"a{n}"), device) for n in range(arguments.adapters)]
    first, last = statistics.median(loads[:REPEATS]), statistics.median(loads[-REPEATS:])
    print(f"a new adapter: {first:.2f} ms at first, and {last:.2f} ms with {arguments.adapters}")


if __name__ == "__main__":
    main()
