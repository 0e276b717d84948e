"""Finds the generated passages of the docs, and writes them again.

A passage lies between the lines `<!-- figures: NAME MACHINE -->` and `<!-- end -->`. NAME is the function that writes
it, and MACHINE the folder of the saved run that it shows.
"""

from __future__ import annotations

import re
from pathlib import Path

import cpu_passages
import engine_passages
import kernel_passages
import peer_passages
import system_passages
import training_passages
from saved_run import SavedRun

_JOBS = (kernel_passages, peer_passages, cpu_passages, system_passages, engine_passages, training_passages)
PASSAGES = {write.__name__: write for job in _JOBS for write in job.PASSAGES}

_START, _END = "<!-- figures", "<!-- end -->"
_MARKER = re.compile(rf"{_START}: (?P<name>\w+) (?P<machine>[\w.-]+) -->")


class BadPage(Exception):
    pass


def pages_with_passages(root: Path) -> list[Path]:
    return [page for page in (root / "README.md", *sorted(root.glob("docs/*.md"))) if _START in page.read_text()]


def rewritten(page: Path, runs: Path) -> str:
    text, *pieces = re.split(rf"^({_START}.*)\n", page.read_text(), flags=re.MULTILINE)
    for line, rest in zip(pieces[::2], pieces[1::2], strict=True):
        marker = _MARKER.fullmatch(line)
        if not marker or marker["name"] not in PASSAGES:
            raise BadPage(f"{page}: {line} must name a passage and a machine. The passages are {', '.join(PASSAGES)}")
        if _END not in rest:
            raise BadPage(f"{page}: {line} has no {_END}")
        passage = PASSAGES[marker["name"]](SavedRun(runs / marker["machine"]))
        text += f"{line}\n{passage}\n{rest[rest.index(_END) :]}"
    return text
