"""Rewrites the measured passages and the plots of the docs from the runs that `bench/save_run` saved."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from pages import BadPage, pages_with_passages, rewritten
from plots import PLOTS, svg_of
from saved_run import BadRun, SavedRun

PLOTTED_MACHINE = "h100"


def files_of(root: Path) -> dict[Path, str]:
    runs = root / "bench/runs"
    pages = {page: rewritten(page, runs) for page in pages_with_passages(root)}
    plotted = SavedRun(runs / PLOTTED_MACHINE)
    return pages | {root / f"docs/plots/{name}.svg": svg_of(draw(plotted)) for name, draw in PLOTS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/figures", description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", default=Path(__file__).resolve().parents[2])
    try:
        files = files_of(parser.parse_args().checkout)
    except (BadPage, BadRun) as error:
        sys.exit(f"bench/figures: {error}")
    for path, text in files.items():
        path.write_text(text)


main()
