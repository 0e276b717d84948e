"""The examples, and the code in the README and the usage pages."""

import os
import re
import shlex
import sys

import pytest
from helpers import ROOT, command, python
from ranks import World


def blocks(page, languages):
    found = re.findall(rf"^```(?:{languages})\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.fixture
def in_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(example):
    result = python(example)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/linear.md", "docs/python.md", "docs/quantisation.md", "docs/sharding.md", "docs/slabs.md"],
)
def test_python_in(page, in_a_checkout, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # the examples must run without it
    exec(compile("".join(blocks(page, "python")), page, "exec"), {})


def run_the_parallel_page(me):
    code = "".join(blocks("docs/parallel.md", "python")).replace('dist.init_process_group("gloo")', "")
    os.chdir(ROOT)
    names = {}
    exec(compile(code, "docs/parallel.md", "exec"), names)
    return len(names["y"])


def test_python_on_two_ranks():
    world = World(2)
    try:
        assert world.run(run_the_parallel_page) == [0, 5]
    finally:
        world.stop()


@pytest.mark.parametrize("page", ["README.md", "docs/command.md"])
def test_commands_in(page, in_a_checkout):
    lines = [
        line for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines() if line.startswith("moiety ")
    ]
    assert lines
    for line in lines:
        result = command(*shlex.split(line, comments=True)[1:])
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("page", "programs"),
    [
        ("c-and-cpp", ["examples/layer.c", "examples/layer.cpp"]),
        ("extending", ["examples/backend.cpp", "tests/layer/docs_test.cpp"]),
        ("adapters", ["tests/layer/docs_test.cpp"]),
        ("layer", ["tests/layer/docs_test.cpp"]),
    ],
)
def test_excerpts_come_from_programs_that_run(page, programs):
    code = "".join((ROOT / program).read_text() for program in programs)
    for line in "".join(blocks(f"docs/{page}.md", "c|cpp")).splitlines():
        assert line.strip() == "// ..." or line in code


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_in(page):
    prose = re.sub(r"^```.*?^```|^    [^\n]*|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_every_flag_is_documented():
    page = (ROOT / "docs/command.md").read_text()
    for name in ("run", "inspect", "bench"):
        flags = set(re.findall(r"--[a-z-]+", command(name, "--help").stdout)) - {"--help"}
        assert flags
        section = re.search(rf"^## `?(?:moiety )?{name}\b.*?(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)[0]
        assert not [flag for flag in flags if f"`{flag}" not in section]
