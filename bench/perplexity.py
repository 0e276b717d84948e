"""The perplexity of a model whose experts are quantised at load, in each format: perplexity.py TEXT_FILE

It also gives the KL divergence from the plain model's predictions. That varies less with the text, since rounding can
lower a text's perplexity by chance.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import moiety

WINDOW = 512  # tokens that are predicted together


@torch.no_grad()
def predictions(source: str, windows: torch.Tensor, **options: Any) -> torch.Tensor:
    """The log-probabilities of each window's next tokens."""
    model = moiety.load_model(source, progress=False, **options)
    logits = (model(input_ids=window[None].to(model.device)).logits[0, :-1] for window in windows)
    return torch.stack([it.float().log_softmax(-1).cpu() for it in logits])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--formats", nargs="+", default=["int8", "fp8", "int4:32", "int4:64", "int4:128"], metavar="FORMAT[:GROUP]"
    )
    arguments = parser.parse_args()

    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids
    count = min(len(ids), arguments.tokens) // WINDOW
    if count == 0:
        parser.error(f"at least {WINDOW} tokens are needed")
    windows = torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)
    options = {"device": arguments.device, "dtype": arguments.dtype}
    plain = predictions(arguments.model, windows, **options)

    def report(name: str, found: torch.Tensor) -> None:
        perplexity = (-found.gather(2, windows[:, 1:, None]).mean()).exp()
        divergences = [(first.exp() * (first - second)).sum(-1) for first, second in zip(plain, found, strict=True)]
        print(f"| {name} | {perplexity:.2f} | {torch.cat(divergences).mean():.4f} |", flush=True)

    print(f"{windows.numel()} tokens\n\n| experts | perplexity | KL divergence |\n| --- | ---: | ---: |")
    report("plain", plain)
    for choice in arguments.formats:
        name, _, group = choice.partition(":")
        report(
            choice,
            predictions(arguments.model, windows, quantize=name, group_size=int(group) if group else None, **options),
        )


if __name__ == "__main__":
    main()
