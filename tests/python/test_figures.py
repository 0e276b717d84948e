"""The measured tables and plots of the docs come from the saved run."""

import json
import re
import shutil

import pytest
from helpers import ROOT, python

RUN = ROOT / "bench/runs/h100"


def redraw(run, output):
    return python(ROOT / "bench/figures", run, "--output", output)


def labels(plot):
    """Where matplotlib puts them depends on its version."""
    return {text for text in re.findall(r">([^<]+)</text>", plot.read_text()) if re.search("[a-z]", text)}


def test_the_docs_show_the_saved_run(tmp_path):
    result = redraw(RUN, tmp_path)
    assert result.returncode == 0, result.stderr
    pages, plots = (list(tmp_path.rglob(pattern)) for pattern in ("*.md", "*.svg"))
    assert len(pages) == len(plots) == 3
    for page in pages:
        assert page.read_text() == (ROOT / page.relative_to(tmp_path)).read_text()
    for plot in plots:
        assert labels(plot) == labels(ROOT / plot.relative_to(tmp_path)) != set()


def with_a_failed_case(text):
    report = json.loads(text)
    report["rows"][0]["error"] = "wrong result"
    return json.dumps(report)


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda text: text[:100], "is not a saved measurement"), (with_a_failed_case, "wrong result")]
)
def test_a_bad_run_is_refused_and_nothing_is_written(spoil, cause, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    (run / "adapters.json").write_text(spoil((run / "adapters.json").read_text()))
    result = redraw(run, tmp_path / "output")
    assert result.returncode == 1
    assert "adapters.json" in result.stderr
    assert cause in result.stderr
    assert not (tmp_path / "output").exists()
