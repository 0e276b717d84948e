"""Rewrites the measured tables and the plots of the docs from a run that `bench/save_run` saved."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from plots import PLOTS, svg_of
from saved_run import BadRun, SavedRun
from tables import PASSAGES

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "docs/performance.md", "docs/traffic.md")
PASSAGE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def files_from(run: SavedRun) -> dict[str, str]:
    def rewritten(found: re.Match[str]) -> str:
        return f"{found[1]}{PASSAGES[found[2]](run)}\n{found[3]}"

    pages = {page: PASSAGE.sub(rewritten, (ROOT / page).read_text()) for page in PAGES}
    return pages | {f"docs/plots/{name}.svg": svg_of(draw(run)) for name, draw in PLOTS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/figures", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", default=ROOT / "bench/runs/h100", help="its folder")
    parser.add_argument("--output", type=Path, default=ROOT, metavar="FOLDER", help="write there, not in place")
    options = parser.parse_args()
    try:
        files = files_from(SavedRun(options.run))
    except BadRun as error:
        sys.exit(f"bench/figures: {error}")
    for name, text in files.items():
        (options.output / name).parent.mkdir(parents=True, exist_ok=True)
        (options.output / name).write_text(text)


main()
