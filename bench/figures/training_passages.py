"""The passages about training whole models."""

from __future__ import annotations

import re

from saved_run import Row, SavedRun
from text import caption, paragraphs, table, versions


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


PASSAGES = (training_step, sampling_gap, sampling_gap_random)
