"""The passages about the experts' GPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from saved_run import (
    ADAPTERS,
    FORMATS,
    OURS,
    SHAPES,
    TOKENS,
    Row,
    SavedRun,
    fastest_over_ours,
    fastest_peer_us,
    mean,
    over_baseline,
    over_floor,
    over_ours,
    where,
)
from text import caption, paragraphs, prose, span, table, versions


def _means(rows: list[Row], ratio: Callable[[Row], float] = over_floor) -> list[str]:
    """For each size of batch, and for all."""
    return [f"{mean(some, ratio):.2f}" for some in (*(where(rows, tokens=tokens) for tokens in TOKENS), rows)]


def _table_of_means(labels: list[str], rows: Iterable[list[str]]) -> str:
    return table(labels, [*TOKENS, "all"], rows)


def _case(row: Row) -> str:
    return f"`{row['shape']}` at {row['tokens']}"


def _device(run: SavedRun, file: str) -> str:
    return caption(run.report(file)["device"])


def headline(run: SavedRun) -> str:
    ours, peers = (run.rows(name, adapters=ADAPTERS) for name in ("bf16", "peers"))
    quantised = span(mean(run.rows(name, adapters=ADAPTERS)) for name in FORMATS)
    return prose(f"""On an {run.card()} in bf16, with 8 adapters mixed in the batch, over four model shapes from 1
        to 4096 tokens, one layer takes **{mean(ours):.2f} times** the floor: the time that the
        hardware needs just to read the weights or multiply by them. That is {mean(peers, over_ours("hooks")):.1f} times
        as fast as SGLang's default path, {mean(peers, fastest_over_ours):.2f} times its best tuned one, and
        {mean(peers, over_ours("peft")):.0f} times transformers with one PEFT adapter. With quantised weights it takes
        {quantised} times their floor.""")


def bf16(run: SavedRun) -> str:
    lines = [
        [name, label, *(f"{run.row('bf16', shape=shape, tokens=n, adapters=count)[key]:.0f}" for n in TOKENS), ""]
        for shape in SHAPES
        for name, label, count, key in (
            (f"`{shape}`", "none", 0, "time_us"),
            ("", "8", ADAPTERS, "time_us"),
            ("", "8, floor", ADAPTERS, "floor_us"),
        )
    ]
    lines.append(["time over floor", "none", *_means(run.rows("bf16", adapters=0))])
    lines.append(["", "8", *(f"**{each}**" for each in _means(run.rows("bf16", adapters=ADAPTERS)))])
    report = run.report("bf16")
    rates = f"it read {report['read_gb_per_s']:.0f} GB/s, and multiplied at {report['matrix_tflop_per_s']:.0f} TFLOP/s"
    return paragraphs(_table_of_means(["shape", "adapters"], lines), caption(report["device"], rates))


def _slower_cases(rows: list[Row]) -> str:
    slower = [f"{_case(row)} by {1 / ratio - 1:.1%}" for row in rows if (ratio := fastest_over_ours(row)) < 1]
    return f"the fastest in {len(rows) - len(slower)} of {len(rows)} cases" + (
        f", and behind in {', '.join(slower)}" if slower else ""
    )


def peers(run: SavedRun) -> str:
    adapted, plain = (run.rows("peers", adapters=count) for count in (ADAPTERS, 0))

    def plain_peer_over_ours(row: Row) -> float:
        return float(fastest_peer_us(where(plain, shape=row["shape"], tokens=row["tokens"])[0]) / row["time_us"][OURS])

    lines = [[f"`{name}`", *_means(adapted, over_ours(name))] for name in adapted[0]["time_us"] if name != OURS]
    lines.append(["the fastest in each case", *_means(adapted, fastest_over_ours)])
    lines.append(["the fastest **with no adapter**", *_means(adapted, plain_peer_over_ours)])
    verdict = f"""With adapters moiety is {_slower_cases(adapted)}. With none it is {mean(plain, fastest_over_ours):.2f}
        times as fast as the fastest peer: it is {_slower_cases(plain)}."""
    report = run.report("peers")
    source = caption(report["device"], *versions(report, *report["versions"]))
    return paragraphs(_table_of_means(["peer"], lines), source, prose(verdict))


def quantised(run: SavedRun) -> str:
    lines = ([f"`{name}`", *_means(run.rows(name, adapters=ADAPTERS))] for name in FORMATS)
    report = run.report("fp8")
    rate = f"it multiplied at {report['fp8_tflop_per_s']:.0f} TFLOP/s in FP8"
    return paragraphs(_table_of_means(["weights"], lines), caption(report["device"], rate))


def longest(run: SavedRun) -> str:
    def line(weights: str, adapters: int) -> list[str]:
        rows = run.rows(f"long-{weights}", adapters=adapters)
        times = (
            f"{run.row(f'long-{weights}', shape=shape, tokens=16384, adapters=adapters)['time_us']:.0f}"
            for shape in SHAPES
        )
        ratios = (f"{mean(where(rows, tokens=tokens)):.2f}" for tokens in (16384, 4096))
        return [f"`{weights}`", str(adapters or "none"), *times, *ratios]

    lines = (line(weights, adapters) for weights in ("bf16", "fp8") for adapters in (0, ADAPTERS))
    columns = [*(f"`{shape}`" for shape in SHAPES), "time over floor", "the same at 4096"]
    return paragraphs(table(["weights", "adapters"], columns, lines), _device(run, "long-bf16"))


def marlin(run: SavedRun) -> str:
    def line(adapters: int) -> list[str]:
        return [str(adapters or "none"), *_means(run.rows("marlin", adapters=adapters), over_ours("marlin"))]

    report = run.report("marlin")
    figures = _table_of_means(["moiety's adapters"], map(line, (ADAPTERS, 0)))
    return paragraphs(figures, caption(report["gpu"], *versions(report, "torch", "sglang")))


def act_order(run: SavedRun) -> str:
    names = {"none": "act-order", "8": "act-order, with adapters"}
    rows = {label: run.rows("costs-int4", "costs", name=name) for label, name in names.items()}
    figures = _table_of_means(["adapters"], ([label, *_means(each, over_baseline)] for label, each in rows.items()))
    cases = [row for each in rows.values() for row in each]
    worst = max(cases, key=over_baseline)
    verdict = f"The worst case is {_case(worst)}, where it adds {over_baseline(worst) - 1:.0%}."
    return paragraphs(figures, _device(run, "costs-int4"), prose(verdict))


def linear(run: SavedRun) -> str:
    calls = ("forward", "add_update", "add_update beside")
    lines = ([f"`{name}`", *_means(run.rows("linear", "costs", name=name), over_baseline)] for name in calls)
    return paragraphs(_table_of_means(["time over cuBLAS's with no adapter"], lines), _device(run, "linear"))


def portable(run: SavedRun) -> str:
    def hooks_over_ours(row: Row) -> float:
        peer = run.row("peers", shape=row["shape"], tokens=row["tokens"], adapters=ADAPTERS)
        return float(peer["time_us"]["hooks"] / row["time_us"])

    rows = {name: run.rows(f"portable-{name}", adapters=ADAPTERS) for name in ("bf16", "int4")}
    lines = [[f"`{name}` over its floor", *_means(each)] for name, each in rows.items()]
    lines.append(["SGLang's `hooks` over `bf16`", *_means(rows["bf16"], hooks_over_ours)])
    slower = [f"{_case(row)} by {1 / ratio - 1:.0%}" for row in rows["bf16"] if (ratio := hooks_over_ours(row)) < 1]
    decode = [pair for pair in zip(*rows.values(), strict=True) if pair[0]["tokens"] <= 256]
    verdict = f"""It is faster than SGLang's default path in {len(rows["bf16"]) - len(slower)} of {len(rows["bf16"])}
        cases{f", and behind in {', '.join(slower)}" if slower else ""}. Up to 256 tokens, int4 is
        {span((plain["time_us"] / packed["time_us"] for plain, packed in decode), 1)} times as fast as bf16."""
    source = caption(run.report("portable-bf16")["device"], *versions(run.report("peers"), "sglang"))
    return paragraphs(_table_of_means(["time of"], lines), source, prose(verdict))


def features(run: SavedRun) -> str:
    def worst(name: str, measurement: str = "costs") -> str:
        row = max(run.rows(measurement, "costs", name=name), key=over_baseline)
        return f"at most {over_baseline(row) - 1:.1%}, for {_case(row)}"

    def extra(name: str) -> str:
        cost = run.row("costs", "costs", name=name)
        return f"{cost['time_us'] - cost['baseline_us']:.1f} µs"

    replace = run.row("costs", "costs", name="replace")
    lines = [
        ["a loaded pool that the batch does not use", worst("idle pool")],
        ["the same in int4", worst("idle pool", "costs-int4")],
        ["routing, `qwen3` at one token", f"{extra('routing')}; {extra('routing, with adapters')} with adapter ids"],
        ["256 slots against 8", worst("256 slots")],
        ["replacing an adapter", f"{replace['time_us']:.0f} µs, where a copy takes {replace['baseline_us']:.0f}"],
    ]
    return paragraphs(table(["cost of", "measured"], [], lines), _device(run, "costs"))


def traffic(run: SavedRun) -> str:
    rows = run.rows("traffic")
    kinds = [kind for kind in dict.fromkeys(row["traffic"] for row in rows) if where(rows, traffic=kind, tokens=4096)]
    lines = [
        [f"`{kind}`", *(span(map(over_floor, where(rows, traffic=kind, tokens=tokens))) for tokens in TOKENS)]
        for kind in kinds
    ]
    return paragraphs(table(["traffic"], TOKENS, lines), _device(run, "traffic"))


def long_batches(run: SavedRun) -> str:
    def line(shape: str) -> list[str]:
        sizes = [run.row("traffic", shape=shape, tokens=tokens, traffic="uniform") for tokens in (1000, 40960)]
        sizes.append(run.row("traffic", shape=shape, traffic="512 MiB workspace"))
        return [f"`{shape}`", *(f"{row['time_us']:.0f}, {row['workspace_bytes'] / 2**20:.0f}" for row in sizes)]

    figures = table(["shape"], ["1000 tokens", "40,960", "40,960 in 512 MiB"], map(line, SHAPES))
    return paragraphs(figures, _device(run, "traffic"))


def tile_choice(run: SavedRun) -> str:
    def over_best(row: Row) -> float:
        return float(row["time_us"] / min(tile["time_us"] for tile in row["tiles"]))

    worst = max(run.rows("traffic"), key=over_best)
    return prose(f"""On an {run.card("traffic")}, the automatic choice is at most {over_best(worst) - 1:.0%} behind the
        best tile shape, for {_case(worst)} with `{worst["traffic"]}`.""")


def slabs(run: SavedRun) -> str:
    def cell(file: str, traffic: str, row: Row) -> str:
        found = run.row(file, shape=row["shape"], tokens=row["tokens"], traffic=traffic)
        return f"{found['time_us']:.0f}, {over_floor(found):.2f}"

    usual = "capacity 4096"
    columns = {
        "bf16, capacity 1024": ("slabs", "capacity 1024"),
        "4096": ("slabs", usual),
        "4096, FP8 input": ("slabs", f"{usual}, FP8 input"),
        "4096, `--weights fp8`": ("slabs-fp8", usual),
    }
    lines = (
        [f"`{row['shape']}`", str(row["tokens"]), *(cell(*column, row) for column in columns.values())]
        for row in run.rows("slabs", traffic=usual)
    )
    return paragraphs(table(["shape", "tokens a rank"], columns, lines), _device(run, "slabs"))


PASSAGES = (
    headline,
    bf16,
    peers,
    quantised,
    longest,
    marlin,
    act_order,
    linear,
    portable,
    features,
    traffic,
    long_batches,
    tile_choice,
    slabs,
)
