"""The measured tables and plots of the docs come from the saved runs."""

import json
import re
import shutil

import pytest
from helpers import ROOT, python

PASSAGE = re.compile(r"^(<!-- figures.*?\n).*?(<!-- end -->)", re.DOTALL | re.MULTILINE)


def pages(root):
    return {page.relative_to(root): page.read_text() for page in (root / "README.md", *root.glob("docs/*.md"))}


@pytest.fixture
def checkout(tmp_path):
    """The saved runs, and the docs without their figures and plots."""
    shutil.copytree(ROOT / "bench/runs", tmp_path / "bench/runs")
    (tmp_path / "docs/plots").mkdir(parents=True)
    for name, text in pages(ROOT).items():
        (tmp_path / name).write_text(PASSAGE.sub(r"\1\2", text))
    return tmp_path


def redraw(checkout):
    return python(ROOT / "bench/figures", checkout)


def labels(root):
    """Of each plot. Where matplotlib puts them depends on its version."""
    texts = {plot.name: re.findall(r">([^<]+)</text>", plot.read_text()) for plot in root.glob("docs/plots/*.svg")}
    return {name: {text for text in found if re.search("[a-z]", text)} for name, found in texts.items()}


def test_the_docs_show_the_saved_runs(checkout):
    assert pages(checkout) != pages(ROOT)
    result = redraw(checkout)
    assert result.returncode == 0, result.stderr
    assert pages(checkout) == pages(ROOT)
    assert labels(checkout) == labels(ROOT)
    assert all(labels(checkout).values())


def test_a_page_can_show_two_machines(checkout):
    report = json.loads((checkout / "bench/runs/h100/bf16.json").read_text())
    for machine, time_us in (("one", 111111), ("other", 222222)):
        report["device"], report["rows"][0]["time_us"] = f"the {machine} card", time_us
        (checkout / "bench/runs" / machine).mkdir()
        (checkout / "bench/runs" / machine / "bf16.json").write_text(json.dumps(report))
    page = checkout / "docs/new.md"
    page.write_text("<!-- figures: bf16 one -->\n<!-- end -->\nAnd:\n<!-- figures: bf16 other -->\n<!-- end -->\n")
    assert redraw(checkout).returncode == 0
    assert re.search("111111.*the one card.*And:.*222222.*the other card", page.read_text(), re.DOTALL)


def with_a_failed_case(text):
    report = json.loads(text)
    report["rows"][0]["error"] = "wrong result"
    return json.dumps(report)


@pytest.mark.parametrize(
    ("file", "spoil", "cause"),
    [
        ("bench/runs/h100/adapters.json", lambda text: text[:100], "adapters.json is not a saved measurement"),
        ("bench/runs/h100/adapters.json", with_a_failed_case, "adapters.json: .* wrong result"),
        ("README.md", lambda text: text.replace("headline h100", "headline"), "README.md: .* must name a passage"),
        ("README.md", lambda text: text.replace(" headline h100", " headline a100"), "a100/bf16.json is not a saved"),
        ("docs/traffic.md", lambda text: text.replace("<!-- end -->", "", 1), "traffic.md: .* has no <!-- end -->"),
    ],
)
def test_a_bad_run_or_marker_is_refused_and_nothing_is_written(file, spoil, cause, checkout):
    (checkout / file).write_text(spoil((checkout / file).read_text()))
    before = pages(checkout)
    result = redraw(checkout)
    assert result.returncode == 1
    assert re.search(cause, result.stderr)
    assert pages(checkout) == before
    assert not labels(checkout)
