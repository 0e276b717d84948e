"""The passages about long batches and training, beside the peers."""

from __future__ import annotations

from collections.abc import Callable

from saved_run import ADAPTERS, OURS, Row, SavedRun, fastest_peer_us, mean
from text import caption, paragraphs, table, versions


def _peers_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["time_us"] if name != OURS))


def _columns(rows: list[Row]) -> list[str]:
    return [f"`{row['shape']}` {row['tokens']}" for row in rows]


def _cells(rows: list[Row], name: str, baseline_us: Callable[[Row], float]) -> list[str]:
    """Each case's time and any held memory, then the mean over the baseline. A failed case leaves no mean."""

    def cell(row: Row) -> str:
        if name not in row["time_us"]:
            return "failed"
        return f"{row['time_us'][name]:.0f}" + (f", {row['held_mib'][name]:.0f}" if row["held_mib"] else "")

    if any(name not in row["time_us"] for row in rows):
        return [*map(cell, rows), ""]
    return [*map(cell, rows), f"{mean(rows, lambda row: row['time_us'][name] / baseline_us(row)):.2f}"]


def _source(report: Row) -> str:
    return caption(report["device"], *versions(report, *report["versions"]))


def long_peers(run: SavedRun) -> str:
    lines = []
    for weights in ("bf16", "fp8"):
        plain, mixed = (run.rows("peers-long", weights=weights, adapters=count) for count in (0, ADAPTERS))
        lines.append([weights, OURS, "none", *_cells(plain, OURS, fastest_peer_us)])
        lines.append(["", OURS, str(ADAPTERS), *_cells(mixed, OURS, fastest_peer_us)])
        lines += [["", f"`{name}`", "none", *_cells(plain, name, fastest_peer_us)] for name in _peers_in(plain)]
    figures = table(["weights", "contender", "adapters"], [*_columns(plain), "over the fastest peer"], lines)
    return paragraphs(figures, _source(run.report("peers-long")))


def training_peers(run: SavedRun) -> str:
    def floor_us(row: Row) -> float:
        return float(row["floor_us"])

    one, mixed = (run.rows("peers-training", adapters=count) for count in (1, ADAPTERS))
    lines = [
        [OURS, "1", *_cells(one, OURS, floor_us)],
        [OURS, str(ADAPTERS), *_cells(mixed, OURS, floor_us)],
        *([f"`{name}`", "none" if name == "sonic" else "1", *_cells(one, name, floor_us)] for name in _peers_in(one)),
        ["floor", "none", *(f"{floor_us(row):.0f}" for row in one), ""],
    ]
    figures = table(["contender", "adapters"], [*_columns(one), "time over floor"], lines)
    return paragraphs(figures, _source(run.report("peers-training")))


PASSAGES = (long_peers, training_peers)
