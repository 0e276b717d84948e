"""The process of one timed engine: python -m serving.timed_process ENGINE WEIGHTS PATH FOLDER."""

from __future__ import annotations

import json
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from .engine import Engine, Setup, engine_class
from .job import Job
from .random_model import VOCABULARY, fill_weights
from .replays import replay_times_ms

BATCHES = (1, 16, 64)
PREFILL_PROMPT, DECODE_PROMPT = 512, 128
DECODE_STEPS, TIMED_REPLAYS, REPEATS = 64, 20, 3

JOB = Job(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
ENGINE = engine_class(JOB.engine)


def seconds(engine: Engine, batch: int, prompt: int, new_tokens: int) -> float:
    """The adapters are dealt to the requests in turn."""
    draw = random.Random(batch * prompt)
    prompts = [draw.choices(range(VOCABULARY), k=prompt) for _ in range(batch)]
    adapters = (JOB.adapters or [None]) * batch
    start = time.perf_counter()
    engine.generate(prompts, adapters[:batch], new_tokens)
    return time.perf_counter() - start


def measure(engine: Engine, batch: int) -> dict[str, float]:
    def best(prompt: int, new_tokens: int, repeats: int) -> float:
        return min(seconds(engine, batch, prompt, new_tokens) for _ in range(repeats))

    prefill = best(PREFILL_PROMPT, 1, REPEATS if batch > 1 else 4 * REPEATS)
    # The difference of two lengths leaves out the prompt, and the steps in which the batch is still filling.
    decode = best(DECODE_PROMPT, 8 + DECODE_STEPS, 2) - best(DECODE_PROMPT, 8, REPEATS)
    steps = replay_times_ms(engine, partial(seconds, engine, batch, DECODE_PROMPT, TIMED_REPLAYS + 6), JOB.scratch)
    return {
        "batch": batch,
        "decode_tokens_per_s": batch * DECODE_STEPS / decode,
        "step_ms": statistics.median(steps[-TIMED_REPLAYS:]),
        "prefill_tokens_per_s": batch * PREFILL_PROMPT / prefill,
    }


def main() -> None:
    setup = Setup(
        model=JOB.model,
        scratch=JOB.scratch,
        adapters=JOB.adapters,
        decode_graphs=BATCHES,
        prefill_graphs=(512, 2048, 8192),
        kv_tokens=20480,
        fill_weights=partial(fill_weights, JOB.weights),
        before_loading=partial(JOB.wait_for, "load"),
        options=JOB.options,
    )
    engine = ENGINE(setup)
    for batch in BATCHES:  # compiles the kernels, and loads the adapters
        seconds(engine, batch, PREFILL_PROMPT, 1)
        seconds(engine, batch, DECODE_PROMPT, 4)
    JOB.announce("ready")
    JOB.wait_for("time")
    JOB.rows_file.write_text(json.dumps([measure(engine, batch) for batch in BATCHES]))
    JOB.announce("done")


if __name__ == "__main__":
    main()
