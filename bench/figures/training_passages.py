"""The passages about training."""

from __future__ import annotations

import re

from saved_run import ADAPTERS, Row, SavedRun, mean
from text import caption, paragraphs, table, versions


def training(run: SavedRun) -> str:
    baseline = {(row["shape"], row["tokens"]): row["time_us"] for row in run.rows("training", adapters=1)}

    def line(label: str, name: str, adapters: int) -> list[str]:
        rows = run.rows(name, adapters=adapters)
        over_first = mean(rows, lambda row: row["time_us"] / baseline[row["shape"], row["tokens"]])
        times = [f"{row['time_us']:.0f} ({row['forward_us']:.0f})" for row in rows]
        return [label, str(adapters), *times, f"{mean(rows):.2f}", f"{over_first:.2f}"]

    names = {
        "bf16": "training",
        "int4": "training-int4",
        "mxfp4": "training-mxfp4",
        "bf16, portable kernel": "training-portable",
    }
    lines = [line(label, name, adapters) for label, name in names.items() for adapters in (1, ADAPTERS)]
    columns = [*(f"`{shape}` {tokens}" for shape, tokens in baseline), "time over floor", "over the first row"]
    return paragraphs(table(["weights", "adapters"], columns, lines), caption(run.report("training")["device"]))


def training_step(run: SavedRun) -> str:
    def line(row: Row) -> list[str]:
        return [
            re.sub(r"^(accelerate|load_model)", r"`\1`", row["kind"]),
            f"{row['layers']}, checkpointed" if row["checkpointing"] else str(row["layers"]),
            f"{row['ms']:.0f}",
            f"{row['speedup']:.2f}" if "speedup" in row else "",
            f"{row['peak_gb']:.1f}" if "peak_gb" in row else "",
        ]

    report = run.report("training_step")
    settings = "{} sequences of {} tokens; the median of {} steps".format(*report["batch"], report["repeats"])
    return paragraphs(
        table(["Model", "Layers"], ["Milliseconds", "Speed over PEFT's", "Peak GB"], map(line, report["rows"])),
        caption(settings, report["gpu"], report["processor"], *versions(report, "torch", "transformers", "peft")),
    )


def _gaps(report: Row) -> str:
    def line(row: Row) -> list[str]:
        left = row["as_torch_runs_it"]
        label = "Everything" if len(left) > 1 else f"Only the {left[0]}" if left else "None of those"
        return [label, f"{row['mean']:.4f}", f"{row['max']:.3f}", f"{row['equal']:.0%}"]

    return paragraphs(
        table(["Left as torch runs it"], ["Mean gap", "Greatest", "Equal tokens"], map(line, report["rows"])),
        caption(
            report["model"],
            f"{report['tokens']} sampled tokens",
            report["gpu"] or report["processor"],
            *versions(report, "torch", "transformers"),
        ),
    )


def sampling_gap(run: SavedRun) -> str:
    return _gaps(run.report("sampling_gap"))


def sampling_gap_random(run: SavedRun) -> str:
    return _gaps(run.report("sampling_gap-random"))


PASSAGES = (training, training_step, sampling_gap, sampling_gap_random)
