"""The JSON files that `bench/save_run` writes."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SHAPES = ("qwen3", "mixtral", "dsv3", "gpt-oss")
TOKENS = (1, 16, 64, 256, 4096)
FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4")
ADAPTERS = 8
OURS = "moiety"


class BadRun(Exception):
    pass


class SavedRun:
    """One machine's folder, which has a file for each measurement."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def holds(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def card(self, file: str = "bf16") -> str:
        """The GPU's short name: H100 for "NVIDIA H100 80GB HBM3"."""
        name: str = self.report(file)["device"]
        return name.removeprefix("NVIDIA ").split()[0]

    def report(self, name: str) -> Row:
        path = self.folder / f"{name}.json"
        try:
            report: Row = json.loads(path.read_text())
            failed = [row for row in report["rows"] + report.get("costs", []) if row.get("error")]
        except (OSError, ValueError, KeyError) as error:
            raise BadRun(f"{path} is not a saved measurement: {error}") from error
        if failed:
            raise BadRun(f"{path}: {failed[0]['shape']} at {failed[0]['tokens']} tokens failed: {failed[0]['error']}")
        return report

    def rows(self, file: str, key: str = "rows", /, **fields: object) -> list[Row]:
        if found := where(self.report(file)[key], **fields):
            return found
        raise BadRun(f"{self.folder / file}.json has no {key} with {fields}")

    def row(self, file: str, key: str = "rows", /, **fields: object) -> Row:
        return self.rows(file, key, **fields)[0]


def where(rows: Iterable[Row], /, **fields: object) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in fields.items())]


def over_floor(row: Row) -> float:
    return float(row["time_us"] / row["floor_us"])


def over_baseline(cost: Row) -> float:
    return float(cost["time_us"] / cost["baseline_us"])


def mean(rows: Iterable[Row], ratio: Callable[[Row], float] = over_floor) -> float:
    return statistics.geometric_mean(map(ratio, rows))


def over_ours(peer: str) -> Callable[[Row], float]:
    return lambda row: row["time_us"][peer] / row["time_us"][OURS]


def fastest_peer_us(row: Row) -> float:
    return float(min(time for name, time in row["time_us"].items() if name != OURS))


def fastest_over_ours(row: Row) -> float:
    return float(fastest_peer_us(row) / row["time_us"][OURS])
