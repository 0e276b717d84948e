"""Chats with a model and with each of its adapters at once: every answer to a question comes from one batch.

python examples/models/chat.py ibm-granite/granite-3.1-1b-a400m-instruct pirate=./pirate poet=./poet
"""

import argparse
import sys

import transformers

import moiety

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a folder or a hub name; it may be quantised")
parser.add_argument("adapters", nargs="*", metavar="NAME=ADAPTER")
parser.add_argument("--max-new-tokens", type=int, default=128)
arguments = parser.parse_args()
if not all("=" in adapter for adapter in arguments.adapters):
    parser.error("give each adapter as NAME=ADAPTER")

model = moiety.load_model(arguments.model, dict(adapter.split("=", 1) for adapter in arguments.adapters))
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
chats: dict[str, list[dict[str, str]]] = {name: [] for name in ["__base__", *model.adapters]}

print("Ask something. Ctrl-D ends.")
for question in sys.stdin:
    for chat in chats.values():
        chat.append({"role": "user", "content": question.strip()})
    prompts = tokenizer.apply_chat_template(
        list(chats.values()), add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.generate(**prompts, adapter_names=list(chats), max_new_tokens=arguments.max_new_tokens)
    answers = tokenizer.batch_decode(tokens[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
    for (name, chat), answer in zip(chats.items(), answers, strict=True):
        chat.append({"role": "assistant", "content": answer})
        print(f"{name}: {answer}")
