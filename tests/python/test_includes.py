"""Includes and imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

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


CUDA = ROOT / "src/backends/cuda"
# From the top down. "experts/*" is each path's own folder.
CUDA_FOLDERS = [
    ".",
    "backward",
    "experts/*",
    "experts",
    "linear/fused",
    "linear",
    "route",
    "dispatch",
    "plan",
    "combine",
    "elementwise",
    "lora",
    "gemm",
    "weights",
    "params",
    "runtime",
    "arch",
]


def level_of(cuda_folder):
    return CUDA_FOLDERS.index("experts/*" if cuda_folder.parent == Path("experts") else str(cuda_folder))


def test_includes_within_the_cuda_back_end():
    includes = [
        (file.relative_to(CUDA), Path(name))
        for file in CUDA.rglob("*")
        if file.is_file()
        for name in re.findall(r'^#include "backends/cuda/(.*)"', file.read_text(), re.MULTILINE)
    ]
    assert includes
    assert not [
        f"{file}: {name}"
        for file, name in includes
        if name.parent != file.parent and level_of(name.parent) <= level_of(file.parent)
    ]


TRANSFORMERS = ROOT / "python/moiety/_transformers"
# Besides its own modules. "" stands for the modules at the top.
MAY_IMPORT = {
    "common": [],
    "turns": ["common"],
    "accelerate": ["common", "turns"],
    "load_model": ["common", "turns"],
    "": ["common", "turns", "accelerate", "load_model"],
}


def imports_of(file):
    """The modules of _transformers that a module imports anywhere, even inside a function."""
    package = ".".join(file.relative_to(ROOT / "python").parent.parts)
    names = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [source, *(f"{source}.{alias.name}" for alias in node.names)]
    paths = [ROOT.joinpath("python", *name.split(".")) for name in names]
    files = [file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py")]
    return {file for file in files if file.is_relative_to(TRANSFORMERS) and file.exists()}


def test_imports_of_transformers_point_one_way():
    def folder(file):
        return "".join(file.relative_to(TRANSFORMERS).parent.parts[:1])

    imports = {file: imports_of(file) for file in TRANSFORMERS.rglob("*.py")}
    assert TRANSFORMERS / "accelerate/takeover.py" in imports[TRANSFORMERS / "api.py"]  # inside a function
    assert not [
        f"{file.relative_to(ROOT)}: {other.relative_to(TRANSFORMERS)}"
        for file, others in imports.items()
        for other in others
        if folder(other) not in (folder(file), *MAY_IMPORT[folder(file)])
    ]
    graphlib.TopologicalSorter(imports).prepare()  # raises for a cycle, and names its modules
