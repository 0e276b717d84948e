"""The process of one engine under test. It follows plan.json in the given folder, and writes there what it saw."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from serving.engine import Setup, engine_class
from serving.replays import replay_times_ms

FOLDER = Path(sys.argv[1])
PLAN = json.loads((FOLDER / "plan.json").read_text())
ENGINE = engine_class(PLAN["engine"])


def serve(engine, batches):
    """Also has the model without adapters read each reply, so that the adapter's effect is known for every token."""
    replies, names = [], []

    def generate():
        for batch in batches:
            adapters = [name and FOLDER / name for name in batch["adapters"]]
            replies.extend(engine.generate_with_logprobs(batch["prompts"], adapters, PLAN["new_tokens"]))
            names.extend(batch["adapters"])

    replays = len(replay_times_ms(engine, generate, FOLDER))
    bases = engine.generate_with_logprobs([reply.tokens for reply in replies], [None] * len(replies), 1)
    rows = zip(names, replies, bases, strict=True)
    seen = [{"adapter": name, **asdict(reply), "base_logprobs": base.logprobs[:-1]} for name, reply, base in rows]
    return {"replays": replays, "replies": seen}


def main():
    setup = PLAN["setup"] | {"adapters": [FOLDER / name for name in PLAN["setup"]["adapters"]]}
    engine = ENGINE(Setup(model=FOLDER / "model", scratch=FOLDER, **setup))
    seen = {}
    for name, phase in PLAN["phases"].items():
        if "update" in phase:
            engine.update_weights(FOLDER / phase["update"])
        seen[name] = serve(engine, phase["batches"])
    (FOLDER / "seen.json").write_text(json.dumps(seen))
    print("the plan is finished")
    signal.pause()  # until the test ends this process and the engine's workers


if __name__ == "__main__":
    main()
