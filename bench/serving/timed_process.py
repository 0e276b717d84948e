"""The process of one timed engine: python -m serving.timed_process ENGINE WEIGHTS PATH FOLDER."""

from __future__ import annotations

import itertools
import json
import random
import statistics
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .busy_time import busy_ms
from .engine import Engine, Setup, engine_class
from .job import Job
from .random_model import VOCABULARY, fill_weights
from .replays import replay_times_ms

BATCHES = (1, 16, 64)
PREFILL_PROMPT, DECODE_PROMPT = 512, 128
FILLING_STEPS, DECODE_STEPS, TIMED_REPLAYS = 8, 64, 10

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


@dataclass
class Times:
    """Of one batch size, in every round so far."""

    batch: int
    prefills: list[float] = field(default_factory=list)
    short_decodes: list[float] = field(default_factory=list)
    long_decodes: list[float] = field(default_factory=list)
    steps_ms: list[float] = field(default_factory=list)

    def add_round(self, engine: Engine) -> None:
        run = partial(seconds, engine, self.batch)
        self.prefills += [run(PREFILL_PROMPT, 1) for _ in range(1 if self.batch > 1 else 8)]
        self.short_decodes.append(run(DECODE_PROMPT, FILLING_STEPS))
        self.long_decodes.append(run(DECODE_PROMPT, FILLING_STEPS + DECODE_STEPS))
        replays = replay_times_ms(engine, partial(run, DECODE_PROMPT, FILLING_STEPS + TIMED_REPLAYS), JOB.scratch)
        self.steps_ms += replays[-TIMED_REPLAYS:]

    def finish(self, engine: Engine) -> dict[str, float]:
        prefill = partial(seconds, engine, self.batch, PREFILL_PROMPT, 1)
        # The difference of two lengths leaves out the prompt, and the steps in which the batch is still filling.
        decode = min(self.long_decodes) - min(self.short_decodes)
        return {
            "batch": self.batch,
            "decode_tokens_per_s": self.batch * DECODE_STEPS / decode,
            "step_ms": statistics.median(self.steps_ms),
            "prefill_tokens_per_s": self.batch * PREFILL_PROMPT / min(self.prefills),
            "prefill_ms": statistics.median(busy_ms(engine, prefill, JOB.scratch) for _ in range(3)),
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
    times = [Times(batch) for batch in BATCHES]
    for turn in itertools.count():
        JOB.wait_for(f"turn {turn}")
        if JOB.reached("finish"):
            JOB.rows_file.write_text(json.dumps([each.finish(engine) for each in times]))
        else:
            for each in times:
                each.add_round(engine)
        JOB.announce(f"done {turn}")


if __name__ == "__main__":
    main()
