"""The passages about what surrounds the experts' kernels: dispatchers, Python, whole models and SGLang."""

from __future__ import annotations

import re

from saved_run import ADAPTERS, OURS, TOKENS, Row, SavedRun, mean, over_baseline, over_ours, where
from text import caption, paragraphs, table, versions

_MODEL_PACKAGES = ("torch", "transformers", "peft")


def _gpu_and_host(report: Row, *packages: str) -> str:
    """The caption of times that depend on the host too."""
    return caption(report["gpu"], report["processor"], *versions(report, *packages))


def dispatch_kernels(run: SavedRun) -> str:
    def cell(name: str) -> str:
        cost = run.row("dispatch", "costs", name=name)
        return f"{cost['time_us']:.0f} ({1 / over_baseline(cost):.0%})"

    steps = {
        "Pack, `plain`": "pack plain",
        "Pack, `fp8`": "pack fp8",
        "Pack, `nvfp4`": "pack nvfp4",
        "Unpack, `fp8`": "unpack fp8",
        "Unpack, `nvfp4`": "unpack nvfp4",
        "Sum the results": "sum plain",
    }
    ways = {"`all_gather`, 8 ranks": "gather", "`all_to_all`, 8 ranks": "8 ranks", "`all_to_all`, 32 ranks": "32 ranks"}
    lines = ([label, *(cell(f"{step}, {way}") for way in ways.values())] for label, step in steps.items())
    return paragraphs(table(["Step"], ways, lines), caption(run.report("dispatch")["device"]))


def dispatch_overhead(run: SavedRun) -> str:
    rows = run.rows("dispatch_overhead")
    baselines = {row["tokens"]: row["baseline_us"] for row in rows}

    def line(dispatcher: str) -> list[str]:
        own = where(rows, dispatcher=dispatcher)
        added = (f"{row['time_us'] - row['baseline_us']:+.0f}" for row in own)
        label = " with ".join(f"`{name}`" for name in dispatcher.split(", "))
        return [label, *added, f"{own[0]['host_us']:.0f}"]

    lines = [["without a group", *(f"{time:.0f}" for time in baselines.values()), ""]]
    lines += map(line, dict.fromkeys(row["dispatcher"] for row in rows))
    columns = [
        *(f"{tokens} tokens" for tokens in baselines),
        f"The host's time for {rows[0]['tokens']}, without a graph",
    ]
    return paragraphs(table(["Dispatcher"], columns, lines), _gpu_and_host(run.report("dispatch_overhead"), "torch"))


def python_overhead(run: SavedRun) -> str:
    calls = {
        "torch tensors": "torch",
        "with a batch axis": "torch, [B, S, H]",
        "with one `int` for the ids": "torch, one id",
        "with `out`": "torch, out=",
        "NumPy arrays": "NumPy",
    }

    def line(label: str, backend: str) -> list[str]:
        added = run.row("python_overhead", backend=backend)["added_us"]
        return [label, *(f"{added[call]:.1f}" if call in added else "" for call in calls.values())]

    figures = table(["layer on"], calls, [line("the CPU", "cpu"), line("the GPU", "cuda")])
    return paragraphs(figures, _gpu_and_host(run.report("python_overhead"), "torch"))


def _of_generate(report: Row) -> str:
    settings = f"""{report["layers"]} layers; {report["new_tokens"]} new tokens after a prompt of
        {report["prompt_tokens"]}; the median of {report["repeats"]} runs"""
    return caption(settings, report["gpu"], report["processor"], *versions(report, *_MODEL_PACKAGES))


def _kind(row: Row) -> str:
    return re.sub(r"^\w+", r"`\g<0>`", row["kind"])


def whole_model(run: SavedRun) -> str:
    report = run.report("whole_model")
    peft, mixed = "PEFT, 1 adapter", "moiety, 8 mixed"
    models = {
        "transformers": "transformers",
        "PEFT, 1 unmerged adapter": peft,
        "moiety": OURS,
        "moiety, 8 adapters mixed": mixed,
    }

    def line(row: Row) -> list[str]:
        rates = row["tokens_per_s"]
        ratios = f"{rates[mixed] / rates[peft]:.2f}", f"{rates[mixed] / rates[OURS]:.0%}"
        return [str(row["batch"]), *(f"{rates[model]:,.0f}" for model in models.values()), *ratios]

    return paragraphs(
        table(["Batch"], [*models, "Mixed over PEFT", "Mixed over none"], map(line, run.rows("whole_model"))),
        _of_generate(report),
    )


def whole_model_replay(run: SavedRun) -> str:
    def line(row: Row) -> list[str]:
        rates = (f"{row['tokens_per_s'][label]:,.0f}" for label in ("captured step", "none", "8 mixed"))
        ratios = (f"{row[ratio]:.0%}" for ratio in ("mixed_over_captured_step", "mixed_over_none"))
        return [_kind(row), str(row["batch"]), *rates, *ratios]

    columns = ["Batch", "A captured step", "No adapter", "8 mixed", "Mixed over the step", "Mixed over none"]
    lines = map(line, run.rows("whole_model-replay"))
    return paragraphs(table(["Model"], columns, lines), _of_generate(run.report("whole_model-replay")))


def whole_model_cpu(run: SavedRun) -> str:
    def line(row: Row) -> list[str]:
        rates = (f"{row['tokens_per_s'][label]:,.0f}" for label in ("none", "16 mixed"))
        return [_kind(row), *rates, f"{row['mixed_over_none']:.0%}"]

    report = run.report("whole_model-cpu")
    return paragraphs(
        table(["Model"], ["No adapter", "16 mixed", "Mixed over none"], map(line, report["rows"])),
        caption(f"{report['layers']} layers", report["processor"], *versions(report, *_MODEL_PACKAGES)),
    )


def adapter_swaps(run: SavedRun) -> str:
    report = run.report("adapter_swaps")
    lines = ([row["step"].replace("a", "A", 1), f"{row['time_ms']:.1f}"] for row in report["rows"])
    settings = f"""{report["layers"]} layers; replacements have {report["bytes"] / 1e6:.0f} MB; {report["adapters"]} new
        adapters of rank 1; the median of {report["repeats"]}"""
    return paragraphs(
        table(["Step"], ["Milliseconds"], lines),
        caption(settings, report["gpu"], report["processor"], *versions(report, *_MODEL_PACKAGES)),
    )


def sglang_plugin(run: SavedRun) -> str:
    report = run.report("sglang_plugin")
    kernels = {OURS: "moiety", "sglang": "SGLang", "virtual": "SGLang, virtual experts"}
    lines = []
    for weights, label in {"plain": "bf16", "fp8": "fp8"}.items():
        for adapters in (ADAPTERS, 0):
            rows = [run.row("sglang_plugin", weights=weights, adapters=adapters, tokens=tokens) for tokens in TOKENS]
            for name in rows[0]["time_us"]:
                times = [f"{row['time_us'][name]:.0f}" for row in rows]
                if name == OURS:
                    lines.append([label, str(adapters or "none"), kernels[name], *times, ""])
                else:
                    lines.append(["", "", kernels[name], *times, f"{mean(rows, over_ours(name)):.2f}"])
    return paragraphs(
        table(["Weights", "Adapters", "Kernels"], [*TOKENS, "Over moiety"], lines),
        caption(report["gpu"], *versions(report, "torch", "triton", "sglang")),
    )


PASSAGES = (
    dispatch_kernels,
    dispatch_overhead,
    python_overhead,
    whole_model,
    whole_model_replay,
    whole_model_cpu,
    adapter_swaps,
    sglang_plugin,
)
