"""The comparison's results, as a table and as JSON."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from workload import ADAPTERS, Rates

OURS = "moiety"
MIXED = f"{OURS}+{ADAPTERS}"  # with so many adapters, where it takes turns with itself with fewer


@dataclass
class Row:
    shape: str
    tokens: int
    adapters: int
    floor_us: float | None
    time_us: dict[str, float] = field(default_factory=dict)  # of those whose output was right
    settings: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    weights: str = "bf16"
    held_mib: dict[str, float] = field(default_factory=dict)  # between a forward and its backward

    def with_ours(self, ours: str, **changes: Any) -> Row:
        """The row in which `ours` stands for moiety, beside the same peers."""

        def chosen(values: dict[str, Any]) -> dict[str, Any]:
            peers = {name: value for name, value in values.items() if name not in (OURS, MIXED)}
            return ({OURS: values[ours]} if ours in values else {}) | peers

        fields = {name: chosen(getattr(self, name)) for name in ("time_us", "settings", "errors", "held_mib")}
        return replace(self, **fields, **changes)

    def fastest_peer(self) -> str | None:
        return min((name for name in self.time_us if name != OURS), key=self.time_us.__getitem__, default=None)

    def speedup(self) -> float | None:
        """The fastest correct peer's time over moiety's."""
        peer = self.fastest_peer()
        return self.time_us[peer] / self.time_us[OURS] if peer and OURS in self.time_us else None

    def cell(self, name: str) -> str:
        if name not in self.time_us:
            return "FAILED" if name in self.errors else "-"
        return f"{self.time_us[name]:.1f}" + (f" ({self.held_mib[name]:.0f} MiB)" if name in self.held_mib else "")


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _mean(ratios: list[float], rows: list[Row]) -> str:
    if not ratios:
        return "-"
    return f"{statistics.geometric_mean(ratios):.2f}" + ("" if len(ratios) == len(rows) else f" (of {len(ratios)})")


def _table(rows: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in (*row.time_us, *row.errors)))
    lines = [["shape", "tokens", "floor", *names, "speedup"]]
    for row in rows:
        times = [_number(row.floor_us, 1), *map(row.cell, names)]
        lines.append([row.shape, str(row.tokens), *times, _number(row.speedup(), 2)])
    over_floor = [
        _mean([row.time_us[name] / row.floor_us for row in rows if name in row.time_us and row.floor_us], rows)
        for name in names
    ]
    speedups = [speedup for row in rows if (speedup := row.speedup())]
    lines.append(["geomean", "/floor", "", *over_floor, _mean(speedups, rows)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]


def _verdict(rows: list[Row], cases: int) -> str:
    speedups = [(row, speedup) for row in rows if (speedup := row.speedup())]
    slower = [f"{row.shape} T={row.tokens} ({row.fastest_peer()}, {value:.3f})" for row, value in speedups if value < 1]
    verdict = f"{OURS} is slower than the fastest correct peer in {len(slower)} of {len(speedups)} cases"
    uncompared = f"; {cases - len(speedups)} more were NOT COMPARED" if len(speedups) < cases else ""
    return verdict + (": " + ", ".join(slower) if slower else "") + uncompared


@dataclass
class Report:
    device: str
    cases: int
    versions: dict[str, str]
    rates: Rates | None = None
    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [", ".join([self.device, *(f"{name} {version}" for name, version in self.versions.items())])]
        if self.rates:
            lines.append(f"reads {self.rates.read_gb_per_s:.0f} GB/s, {self.rates.matrix_tflop_per_s:.0f} TFLOP/s")
        for weights, adapters in sorted({(row.weights, row.adapters) for row in self.rows}):
            rows = [row for row in self.rows if (row.weights, row.adapters) == (weights, adapters)]
            title = f"{weights}, {OURS} with {adapters} adapters, in µs"
            lines += ["", f"{title}; speedup is the fastest correct peer's time over {OURS}'s"]
            lines += [*_table(rows), _verdict(rows, self.cases)]
        return "\n".join([*lines, *(f"PROBLEM: {problem}" for problem in self.problems)])

    def write_json(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
