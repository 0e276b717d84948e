"""Includes point one way, as docs/architecture.md says."""

import re

import pytest
from helpers import ROOT

# Besides its own files and the public C++ headers.
MAY_INCLUDE = {
    "include/moiety": [],
    "src/core": [],
    "src/backends/reference": ["core/", "backends/backends.hpp"],
    "src/backends/cpu": ["core/", "backends/backends.hpp", "backends/reference/"],
    "src/backends/cuda": ["core/", "backends/backends.hpp"],
    "src/parallel": ["core/"],
    "src/formats": ["core/"],
    "src/adapters": ["core/", "parallel/"],
    "src/layer": ["core/", "backends/backends.hpp", "parallel/", "formats/", "adapters/"],
    "src/c_api": ["core/", "moiety/moiety.h"],
    "src/bench": ["core/", "backends/", "layer/"],
    "src/cli": ["core/", "formats/", "bench/", "moiety/moiety.h"],
    "python/native": ["moiety/moiety.h"],
}


@pytest.mark.parametrize("part", MAY_INCLUDE)
def test_includes_of(part):
    allowed = (part.removeprefix("src/") + "/", *MAY_INCLUDE[part])
    files = [file for file in (ROOT / part).rglob("*") if file.is_file()]
    assert files
    assert not [
        f"{file.relative_to(ROOT)}: {name}"
        for file in files
        for name in re.findall(r'^#include "(.*/.*)"', file.read_text(), re.MULTILINE)
        if not name.startswith(allowed) and not re.fullmatch(r"moiety/.*\.hpp", name)
    ]


def test_every_part_is_listed():
    parts = {str(file.parent.relative_to(ROOT)) for file in ROOT.glob("src/**/CMakeLists.txt")}
    assert not [part for part in parts if not part.startswith(tuple(MAY_INCLUDE))]


# The folders of a part, lowest first. "" stands for the files at its top.
ORDER_OF_FOLDERS = {
    "parallel": ["", "agreement", "dispatch"],
    "layer": ["checks", "compute", "distributed", ""],
    "formats": ["io", "", "model", "peft", "inspect"],
}


@pytest.mark.parametrize("part", ORDER_OF_FOLDERS)
def test_includes_between_the_folders_of(part):
    def height(name):
        return ORDER_OF_FOLDERS[part].index(name.rpartition("/")[0].partition("/")[0])

    root = ROOT / "src" / part
    assert not [
        f"{file.relative_to(ROOT)}: {part}/{name}"
        for file in root.rglob("*pp")
        for name in re.findall(rf'^#include "{part}/(.*)"', file.read_text(), re.MULTILINE)
        if height(name) > height(str(file.relative_to(root)))
    ]
