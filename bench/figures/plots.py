"""The plots of the docs, as SVG."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from functools import partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from saved_run import ADAPTERS, OURS, SHAPES, TOKENS, SavedRun, fastest_peer_us, mean, where

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666"  # told apart by all eyes


def _log_x(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel(label)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _lines(run: SavedRun, tokens: int, shape: str) -> dict[str, float]:
    """Each line's time for a case."""
    adapted, plain = (run.row("peers", shape=shape, tokens=tokens, adapters=count) for count in (ADAPTERS, 0))
    return {
        "SGLang as shipped, 8 adapters": adapted["time_us"]["hooks"],
        "fastest tuned peer, 8 adapters": fastest_peer_us(adapted),
        "fastest tuned peer, no adapter": fastest_peer_us(plain),
        "moiety, 8 adapters": adapted["time_us"][OURS],
        "floor, 8 adapters": adapted["floor_us"],
    }


def _draw_lines(axes: Axes, points: list[dict[str, float]]) -> None:
    styles = ((ORANGE, "s-", 1.4), (PURPLE, "^-", 1.4), (GREEN, "v--", 1.2), (BLUE, "o-", 2.4), (GREY, ":", 1.6))
    for name, (color, form, width) in zip(points[0], styles, strict=True):
        axes.plot(TOKENS, [point[name] for point in points], form, color=color, lw=width, ms=4, label=name)
    _log_x(axes, TOKENS, "tokens in the batch")


def headline(run: SavedRun) -> Figure:
    def over_floor(tokens: int) -> dict[str, float]:
        cases = [_lines(run, tokens, shape) for shape in SHAPES]
        return {name: mean(cases, partial(_over_last, name)) for name in cases[0]}

    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    _draw_lines(axes, [over_floor(tokens) for tokens in TOKENS])
    title = f"One MoE layer in bf16 on an {run.card()}, mean of four shapes"
    axes.set(ylabel="time over floor (lower is faster)", title=title)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _over_last(name: str, times: dict[str, float]) -> float:
    return times[name] / list(times.values())[-1]


def time_by_tokens(run: SavedRun) -> Figure:
    figure = Figure((9, 7), layout="constrained")
    for shape, axes in zip(SHAPES, figure.subplots(2, 2).flat, strict=True):
        axes.set(title=shape, ylabel="µs", yscale="log")
        _draw_lines(axes, [_lines(run, tokens, shape) for tokens in TOKENS])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def cost_of_adapters(run: SavedRun) -> Figure:
    rows = run.rows("adapters")

    def growth(key: str, tokens: int, adapters: int, rank: int) -> float:
        def of_shape(row: dict[str, object]) -> float:
            return float(row[key] / where(rows, shape=row["shape"], tokens=tokens, adapters=0)[0][key])

        return mean(run.rows("adapters", tokens=tokens, adapters=adapters, traffic=f"rank {rank}"), of_shape)

    sweeps = {
        "adapters of rank 16 in the batch": {count: (count, 16) for count in (1, 2, 4, 8, 16, 32, 64)},
        "rank of 8 adapters": {rank: (ADAPTERS, rank) for rank in (8, 16, 32, 64, 128)},
    }
    figure = Figure((9, 3.8), layout="constrained")
    for (label, sweep), axes in zip(sweeps.items(), figure.subplots(1, 2, sharey=True), strict=True):
        for tokens, color in zip((1, 16, 256, 4096), (GREEN, PURPLE, BLUE, ORANGE), strict=True):
            times, floors = ([growth(key, tokens, *case) for case in sweep.values()] for key in ("time_us", "floor_us"))
            axes.plot(list(sweep), times, "o-", color=color, ms=4, label=f"{tokens} token{'s' * (tokens > 1)}")
            axes.plot(list(sweep), floors, ":", color=color)
        _log_x(axes, list(sweep), label)
    axes.plot([], ":", color=GREY, label="the floor's own growth")
    figure.axes[0].set_ylabel("time over that with no adapter")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


PLOTS: dict[str, Callable[[SavedRun], Figure]] = {
    "headline": headline,
    "time-by-tokens": time_by_tokens,
    "cost-of-adapters": cost_of_adapters,
}


def svg_of(figure: Figure) -> str:
    """The same run gives the same bytes, and text stays text."""
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "moiety", "svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
