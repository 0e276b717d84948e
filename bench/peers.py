"""Times moiety and its peers, in one process and on the same inputs.

docs/performance.md says what each suite needs and how each peer is run.
"""

from __future__ import annotations

import argparse
import faulthandler
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

STARTED = time.monotonic()  # the imports below take seconds, which count against the budget

import torch  # noqa: E402
from comparison import COMPILING_SHARE, Comparison  # noqa: E402
from workload import SHAPES  # noqa: E402


def suite_called(name: str) -> type[Comparison]:
    suite: type[Comparison] = getattr(import_module(f"{name}_comparison"), f"{name.title()}Comparison")
    return suite


def parse_options() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    def counts(text: str) -> list[int]:
        return [int(count) for count in names(text)]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=("standard", "long", "training"), default="standard")
    parser.add_argument("--shape", type=names, metavar="NAME,...", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--tokens", type=counts, metavar="N,...")
    parser.add_argument("--backend", default="auto", help="moiety's, such as cuda-sm80")
    parser.add_argument("--quick", action="store_true", help="qwen3 at few tokens, to try the set-up")
    parser.add_argument("--skip", type=names, default=[], metavar="NAME,...", help="columns to leave out, or 'tuned'")
    parser.add_argument("--budget-seconds", type=float, default=180, help="cases past it are left out, and named")
    parser.add_argument(
        "--stage",
        choices=("both", "compile", "time"),
        default="both",
        help="'compile' only fills the peers' caches on disk, and may share the GPU; 'time' relies on them",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each case")
    options = parser.parse_args()
    suite = suite_called(options.suite)
    options.shape = options.shape or (["qwen3"] if options.quick else suite.SHAPES)
    options.tokens = options.tokens or (suite.QUICK_TOKENS if options.quick else suite.TOKENS)
    if unknown := set(options.shape) - set(SHAPES):
        parser.error(f"--shape: expected {', '.join(SHAPES)}, got {', '.join(sorted(unknown))}")
    if min(options.tokens) < 1:
        parser.error(f"--tokens: expected 1 or more, got {min(options.tokens)}")
    if options.suite == "standard" and options.stage != "both":
        parser.error("--stage: the standard suite tunes between its rounds of compiling, so it has only 'both'")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return options


def main() -> int:
    options = parse_options()
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.budget_seconds + 20, exit=True)  # says where a kernel hangs
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    comparison = suite_called(options.suite)(options, torch.device("cuda", torch.cuda.current_device()), STARTED)
    try:
        if options.stage != "time":
            comparison.prepare()
        if options.stage != "compile":
            comparison.measure_all()
        elif time.monotonic() > comparison.deadline(COMPILING_SHARE):
            comparison.report.problems.append("out of time: some kernels were not compiled")
    except Exception as error:
        traceback.print_exc(limit=-5)
        comparison.report.problems.append(f"stopped early: {error}")
    comparison.save()
    comparison.progress("done")
    print(comparison.report.text(), flush=True)
    return 1 if comparison.report.problems else 0


if __name__ == "__main__":
    sys.exit(main())
