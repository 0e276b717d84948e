"""The passages about the CPU back end."""

from __future__ import annotations

import statistics

from saved_run import ADAPTERS, FORMATS, Row, SavedRun, over_floor, where
from text import caption, paragraphs, table, versions

INSTRUCTION_SETS = ("amx", "avx512", "avx2")
TOKENS = (1, 16, 256, 2048)
ADAPTED = "moiety, 8 adapters"
WEIGHTS = {"bf16": "bf16", "int4": "int4, groups of 128", "int4-g32": "int4, groups of 32"}


def cpu_floor(run: SavedRun) -> str:
    """A row for each instruction set and format that the run holds."""

    def line(isa: str, weights: str) -> list[str]:
        name = f"{isa}-{weights}"
        cells = {
            row["tokens"]: f"{row['time_us']:.0f} ({over_floor(row):.2f})" for row in run.rows(name, adapters=ADAPTERS)
        }
        rates = f"{run.report(name)['read_gb_per_s']:.0f}", f"{run.report(name)['matrix_tflop_per_s']:.3g}"
        return [f"`{isa}`", weights, *(cells.get(tokens, "") for tokens in TOKENS), *rates]

    lines = [
        line(isa, weights)
        for isa in INSTRUCTION_SETS
        for weights in ("bf16", *FORMATS)
        if run.holds(f"{isa}-{weights}")
    ]
    figures = table(["instruction set", "weights"], [*TOKENS, "GB/s", "TFLOP/s"], lines)
    return paragraphs(figures, caption(run.report("avx2-bf16")["device"]))


def cpu_one_token(run: SavedRun) -> str:
    """On a processor with AMX, which ggml does not use for experts."""
    report = run.report("cpu_one_token")
    contenders = {
        "moiety": "moiety, `amx`",
        **{f"{name} {isa}": f"{name}, `{isa}`" for isa in INSTRUCTION_SETS[1:] for name in ("moiety", "ggml")},
    }

    def line(weights: str) -> list[str]:
        rows = (run.row("cpu_one_token", weights=weights, contender=each) for each in contenders)
        return [WEIGHTS[weights], *(f"{row['time_us'][0]:.0f}" for row in rows)]

    return paragraphs(
        table(["weights"], contenders.values(), map(line, dict.fromkeys(row["weights"] for row in report["rows"]))),
        caption(f"{report['processor']}, {report['threads']} threads", f"ggml {report['ggml'][0].split()[0]}"),
    )


def _mean_us(row: Row) -> float:
    return statistics.geometric_mean(row["time_us"])


def cpu_peers(run: SavedRun) -> str:
    report = run.report("cpu_peers")

    def line(row: Row) -> list[str]:
        weights, contender = row["weights"], row["contender"]
        name, adapters = {ADAPTED: ("moiety", "8"), "peft": ("transformers with PEFT", "1")}.get(
            contender, (contender.split()[0], "none")
        )
        ours = run.row("cpu_peers", weights=weights, contender="moiety")
        times = (f"{time:.0f}" for time in row["time_us"])
        return [WEIGHTS[weights], name, adapters, *times, f"{_mean_us(row) / _mean_us(ours):.2f}"]

    lines = map(line, run.rows("cpu_peers", threads=report["threads"]))
    return paragraphs(
        table(["weights", "contender", "adapters"], [*report["tokens"], "over moiety's with none"], lines),
        caption(
            f"{report['processor']}, {report['threads']} threads",
            *(f"ggml {build}" for build in report["ggml"]),
            *versions(report, "torch", "transformers", "peft"),
        ),
    )


def cpu_threads(run: SavedRun) -> str:
    rows = run.rows("cpu_peers", contender=ADAPTED)
    counts = sorted({row["threads"] for row in rows})

    def line(weights: str) -> list[str]:
        fewest, *others = (_mean_us(where(rows, weights=weights, threads=count)[0]) for count in counts)
        return [WEIGHTS[weights], *(f"{fewest / time:.1f}" for time in others)]

    lines = map(line, dict.fromkeys(row["weights"] for row in rows))
    return paragraphs(
        table([f"speed-up over {counts[0]} thread"], (f"{count} threads" for count in counts[1:]), lines),
        caption(run.report("cpu_peers")["processor"]),
    )


PASSAGES = (cpu_floor, cpu_one_token, cpu_peers, cpu_threads)
