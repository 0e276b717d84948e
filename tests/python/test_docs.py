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
    "page", ["README.md", "docs/python.md", "docs/quantisation.md", "docs/sharding.md", "docs/slabs.md"]
)
def test_python_in(page, in_a_checkout, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # the examples must run without it
    exec(compile("".join(blocks(page, "python")), page, "exec"), {})


def run_the_parallel_page(me):
    code = "".join(blocks("docs/parallel.md", "python")).replace('dist.init_process_group("gloo")', "")
    os.chdir(ROOT)
    names = {}
    exec(compile(code, "docs/parallel.md", "exec"), names)
    return f"| 32 | {names['step_us'](32, 128, 128):,} |"


def test_python_on_two_ranks():
    world = World(2)
    try:
        assert world.run(run_the_parallel_page)[0] in (ROOT / "docs/parallel.md").read_text()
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


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_excerpts_come_from_the_examples(language):
    example = (ROOT / f"examples/layer.{language}").read_text()
    for line in "".join(blocks("docs/c-and-cpp.md", language)).splitlines():
        assert line == "// ..." or line in example


def test_every_flag_is_documented():
    page = (ROOT / "docs/command.md").read_text()
    for name in ("run", "inspect", "bench"):
        flags = set(re.findall(r"--[a-z-]+", command(name, "--help").stdout)) - {"--help"}
        assert flags
        assert not [flag for flag in flags if f"`{flag}" not in page]
