"""The Markdown that passages are made of."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from saved_run import Row

_SPELLINGS = {
    "triton": "Triton",
    "sglang": "SGLang",
    "vllm": "vLLM",
    "peft": "PEFT",
    "axolotl": "Axolotl",
    "sonic-moe": "SonicMoE",
    "quack-kernels": "QuACK",
}


def table(labels: list[str], columns: Iterable[object], rows: Iterable[list[str]]) -> str:
    """`labels` head the columns of words, and `columns` those of numbers, which are aligned right."""
    headings = list(map(str, columns))
    lines = [labels + headings, ["---"] * len(labels) + ["---:"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def prose(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(parts)


def span(values: Iterable[float], digits: int = 2) -> str:
    """From the least to the greatest."""
    ordered = [f"{value:.{digits}f}" for value in sorted(values)]
    return " to ".join(dict.fromkeys(ordered[:1] + ordered[-1:]))


def versions(report: Row, *packages: str) -> list[str]:
    return [f"{_SPELLINGS.get(name, name)} {report['versions'][name]}" for name in packages]


def caption(*facts: str) -> str:
    """The line under a table that names its hardware and versions."""
    return prose(f"*{'; '.join(facts)}.*")
