"""Saves a script's results for `bench/figures`, with the hardware and the versions that they came from."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch


def versions(packages: Sequence[str] = ("torch", "triton", "sglang", "vllm", "transformers", "peft")) -> dict[str, str]:
    found = {}
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def processor() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()  # Arm's kernels give no name


def save_report(path: Path | None, rows: Sequence[Mapping[str, object]], **settings: object) -> None:
    """`path` is the script's `--json`, so None saves nothing."""
    if path is None:
        return
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    report = {"gpu": gpu, "processor": processor(), "versions": versions(), **settings, "rows": rows}
    path.write_text(json.dumps(report, indent=1) + "\n")
