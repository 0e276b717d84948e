"""As a program: an engine on the CPU, without the server, whose chat format for gpt-oss needs a download."""

import json
import sys
from pathlib import Path

import on_the_cpu
from served import NEW_TOKENS, PROMPT
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

on_the_cpu.prepare()

if __name__ == "__main__":
    folder, options, names = Path(sys.argv[1]), *map(json.loads, sys.argv[2:])
    engine = LLM(str(folder / "model"), **options)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    adapters = [name and LoRARequest(name, ord(name), str(folder / name)) for name in names]
    replies = engine.generate([{"prompt_token_ids": PROMPT}] * len(names), sampling, lora_request=adapters)
    steps = [zip(reply.outputs[0].token_ids, reply.outputs[0].logprobs, strict=True) for reply in replies]
    (folder / "replies").write_text(
        json.dumps([[(token, top[token].logprob) for token, top in each] for each in steps])
    )
    print("Generated", flush=True)
