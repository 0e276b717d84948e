"""The passages about whole engines, from the files engines-ENGINE-LAYERS.json."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator

from saved_run import OURS, BadRun, Row, SavedRun, where
from text import caption, paragraphs, prose, span, table, versions

BATCHES = (1, 16, 64)
ENGINES = {"sglang": "SGLang", "vllm": "vLLM"}

_WITHOUT_ADAPTERS = {"base": "the engine", "moiety-base": "moiety"}
_WITH_ADAPTERS = {"default": "default", "virtual": "virtual experts", OURS: "**moiety**"}
_AT_BATCHES = " / ".join(map(str, BATCHES))

Speed = Callable[[Row], float]
_SPEEDS: dict[str, Speed] = {
    "Decode": lambda row: row["decode_tokens_per_s"],
    "Step": lambda row: 1 / row["step_ms"],
    "Prefill": lambda row: row["prefill_tokens_per_s"],
}


def _reports(run: SavedRun) -> list[Row]:
    reports = [run.report(path.stem) for path in run.folder.glob("engines-*.json")]
    if not reports:
        raise BadRun(f"{run.folder} has no engines-ENGINE-LAYERS.json")
    return sorted(reports, key=lambda report: (report["engine"], -report["layers"]))


def _has_busy_times(reports: Iterable[Row]) -> bool:
    return all("prefill_ms" in row for report in reports for row in report["rows"])


def _by_weights(report: Row) -> dict[str, list[Row]]:
    return {row["weights"]: where(report["rows"], weights=row["weights"]) for row in report["rows"]}


def _each(values: Iterable[float], digits: int) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in values)


def _own_with_adapters(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["path"] not in (OURS, *_WITHOUT_ADAPTERS)]


def _ours_over(rows: list[Row], others: list[Row], speed: Speed) -> list[float]:
    """At each batch size, over the fastest of the others there."""
    ours = where(rows, path=OURS)
    return [speed(row) / max(map(speed, where(others, batch=row["batch"]))) for row in ours]


def _caption(report: Row) -> str:
    return caption(f"{report['layers']} layers", report["gpu"], *versions(report, "torch", "triton", report["engine"]))


def engine_rates(run: SavedRun) -> str:
    def lines(report: Row) -> Iterator[list[str]]:
        for weights, rows in _by_weights(report).items():
            order = [*_WITHOUT_ADAPTERS, "default", *(row["path"] for row in _own_with_adapters(rows)), OURS]
            for path in dict.fromkeys(order):
                if some := where(rows, path=path):
                    yield [
                        weights,
                        "none" if path in _WITHOUT_ADAPTERS else "8",
                        (_WITHOUT_ADAPTERS | _WITH_ADAPTERS).get(path, f"`{path}`"),
                        _each((row["decode_tokens_per_s"] for row in some), 0),
                        _each((row["step_ms"] for row in some), 2),
                        _each((row["prefill_tokens_per_s"] / 1000 for row in some), 1),
                    ]

    columns = [f"Decode, tokens/s at batch {_AT_BATCHES}", "Step, ms", "Prefill, 1000 tokens/s"]
    parts = []
    for report in _reports(run):
        labels = ["Weights", "Adapters", f"Path in {ENGINES[report['engine']]}"]
        parts += [table(labels, columns, lines(report)), _caption(report)]
    return paragraphs(*parts)


def engine_gains(run: SavedRun) -> str:
    """The speed of moiety with adapters, over the engine's."""

    def lines(report: Row) -> Iterator[list[str]]:
        for weights, rows in _by_weights(report).items():
            rivals = {"no adapter": where(rows, path="base"), "fastest with adapters": _own_with_adapters(rows)}
            for label, others in rivals.items():
                if others and where(rows, path=OURS):
                    decode, step, prefill = (_ours_over(rows, others, speed) for speed in _SPEEDS.values())
                    busy = [_ours_over(rows, others, lambda row: 1 / row["prefill_ms"])] if with_busy_times else []
                    cells = [_each(ratios, 2) for ratios in (decode, step, prefill, *busy)]
                    mean = statistics.geometric_mean(step)
                    yield [ENGINES[report["engine"]], str(report["layers"]), weights, label, *cells, f"{mean:.2f}"]

    reports = _reports(run)
    with_busy_times = _has_busy_times(reports)
    prefills = ["Prefill", "Prefill on the device"] if with_busy_times else ["Prefill"]
    columns = [f"Decode at batch {_AT_BATCHES}", "Step", *prefills, "Mean of the steps"]
    rows = (line for report in reports for line in lines(report))
    return paragraphs(table(["Engine", "Layers", "Weights", "Over its"], columns, rows), caption(reports[0]["gpu"]))


def engine_headline(run: SavedRun) -> str:
    """The whole model is not timed on every path, so the default's figure is from a quarter of its layers."""
    whole, quarter = (run.rows(f"engines-sglang-{layers}", weights="bf16") for layers in (48, 12))
    decode, step, prefill = _SPEEDS.values()

    def kept(speed: Speed) -> str:
        return span((100 * ratio for ratio in _ours_over(whole, where(whole, path="base"), speed)), 0)

    fastest = span(_ours_over(whole, _own_with_adapters(whole), decode))
    default = span(_ours_over(quarter, where(quarter, path="default"), step), 1)
    return prose(f"""With moiety, a whole SGLang engine serves 8 mixed adapters at **{kept(decode)}%** of its rate with
        none in decode, and {kept(prefill)}% in prefill. That is for Qwen3-30B-A3B's shape in bf16 on an {run.card()},
        with Triton's attention, in batches of {BATCHES[0]} to {BATCHES[-1]}. It decodes {fastest} times as fast as
        SGLang's fastest path for adapters, and with 12 layers a step is **{default} times** as fast as on SGLang's
        default one.""")


PASSAGES = (engine_rates, engine_gains, engine_headline)
