"""How long `load_adapter` takes from a trainer's memory, for a model shaped as Qwen3-30B-A3B with fewer layers."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from saving import save_report
from whole_model import ATTENTION, RANK, random_model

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
    config = peft.LoraConfig(r=rank, target_modules=ATTENTION, target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="the model is saved to a temporary folder, 1.2 GB each")
    parser.add_argument("--adapters", type=int, default=256, help="how many to add, at rank 1")
    parser.add_argument("--device", default=moiety.best_device())
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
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
    config = trainer.peft_config["default"]
    times = {
        "a copy of its bytes": median(partial(source.clone().copy_, source)),
        "a replacement from a PEFT model": median(partial(model.load_adapter, trainer, "policy")),
        "a replacement from a state dict": median(partial(model.load_adapter, state, "policy", config=config)),
    }

    model.delete_adapter("policy")
    trainer = trainer_over(trainer.unload(), 1)
    loads = [milliseconds(partial(model.load_adapter, trainer, f"a{n}"), device) for n in range(arguments.adapters)]
    times["a new adapter, among the first"] = statistics.median(loads[:REPEATS])
    times["a new adapter, among the last"] = statistics.median(loads[-REPEATS:])

    settings = {"layers": arguments.layers, "bytes": source.nbytes, "adapters": arguments.adapters}
    settings |= {"resident": len(model.resident_adapters), "repeats": REPEATS}
    print(settings, *(f"{step}: {time_ms:.2f} ms" for step, time_ms in times.items()), sep="\n")
    save_report(arguments.json, [{"step": step, "time_ms": time_ms} for step, time_ms in times.items()], **settings)


if __name__ == "__main__":
    main()
