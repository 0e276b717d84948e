"""Each struct, and each hand-written mirror of one, against the lists in moiety/detail/fields.hpp and names.hpp."""

import dataclasses
import re
from typing import get_args, get_type_hints

import numpy as np
import pytest
from helpers import ROOT, Case

import moiety
from moiety import _config, _native, _parallel

INCLUDE = ROOT / "include" / "moiety"


def code_of(*files):
    return re.sub(r"//.*|(?s:/\*.*?\*/)", "", "".join(file.read_text() for file in files))


CPP, C = code_of(*INCLUDE.glob("*.hpp")), code_of(INCLUDE / "moiety.h")
LISTS = dict(
    re.findall(r"^void for_each_field\((\w+)&.*?\{(.*?)^}", code_of(INCLUDE / "detail/fields.hpp"), re.M | re.S)
)
NAMES = {
    enumeration: re.findall(r'"(\w+)"', names)
    for enumeration, names in re.findall(
        r"names_of\([\w:]*?(\w+)\) {(.*?)}", code_of(INCLUDE / "detail/names.hpp"), re.S
    )
}


def listed(*structs):
    """Without those of the structs inside, and without a prefix such as "router."."""
    return {name for struct in structs for name in re.findall(r'visit\("[\w.]*?(\w+)"', LISTS[struct])}


def members_of(struct, code):
    body = re.search(rf"struct {struct}\b[^;{{]*{{(.*?)^}}", code, re.M | re.S)[1]
    return set(re.findall(r"^  (?!enum )[\w:<>,* ]+ (\w+)(?: = .*)?;", body, re.M))


@pytest.mark.parametrize("struct", sorted(LISTS.keys() - {"LayerWeights", "Quantization"}))
def test_the_list_has_every_member_of(struct):
    assert set(re.findall(r"(?<![\w\"])(?:options|config|layout|activation)\.(\w+)", LISTS[struct])) == members_of(
        struct, CPP
    )


@pytest.mark.parametrize("enumeration", NAMES)
def test_the_names_are_those_of_the_values_in_cpp_and_c(enumeration):
    def bare(name):
        return name.replace("_", "").lower()

    values = re.findall(r"\bk(\w+)", re.search(rf"enum class {enumeration} {{(.*?)}}", CPP, re.S)[1])
    assert list(map(bare, values)) == list(map(bare, NAMES[enumeration]))
    constants = r",\s+".join(rf"\1{name.upper()}" for name in NAMES[enumeration][1:])
    assert re.search(rf"enum {{\s+(MOIETY_\w*){NAMES[enumeration][0].upper()},\s+{constants}\s+}}", C)


@pytest.mark.parametrize(
    ("struct", "lists", "only_in_c", "only_in_cpp"),
    [
        (
            "moiety_options",
            ["Options", "LayerOptions", "LoadOptions"],
            {"hook_user", "local_expert_count", "parallel", "group_size"},
            {"adapter_group"},
        ),
        ("moiety_parallel", ["ParallelOptions"], {"placement_counts"}, set()),
        ("moiety_config", ["Activation", "ExpertsConfig", "RouterConfig"], {"activation"}, {"kind"}),
        ("moiety_adapter_options", ["AdapterLayout"], {"note_user"}, set()),
    ],
)
def test_c_has_and_converts_every_field(struct, lists, only_in_c, only_in_cpp):
    members = members_of(struct, C) - {"struct_size", "reserved"}
    assert members == listed(*lists) - only_in_cpp | only_in_c
    read = re.findall(r"\b(?:c|options)\.(\w+)\b(?! = )", code_of(*(ROOT / "src/c_api").glob("*.cpp")))
    assert not members - set(read)


def test_python_has_every_option():
    assert set(moiety.Options.__annotations__) == listed("Options") - {"adapter_group"}
    assert set(_parallel.ParallelOptions.__annotations__) == listed("ParallelOptions") | {"timeout"}
    assert listed("LayerOptions", "LoadOptions") <= set(moiety.Layer.from_pretrained.__annotations__)
    assert listed("AdapterLayout") <= set(moiety.Layer.load_adapter.__annotations__)


@pytest.mark.parametrize("config", [moiety.Activation, moiety.ExpertsConfig, moiety.RouterConfig])
def test_python_has_every_field_of(config):
    assert {field.name for field in dataclasses.fields(config)} - {"activation"} == listed(config.__name__)


def test_python_has_every_name():
    parallel = get_type_hints(_parallel.ParallelOptions)
    literals = vars(_config) | {name.title(): parallel[name] for name in ("payload", "reduction", "overlap")}
    for enumeration in NAMES.keys() - {"DeviceKind", "DType", "Target", "WeightFormat"}:
        assert list(get_args(literals[enumeration])) == NAMES[enumeration]
    assert ["plain", *get_args(_config.WeightFormat)] == NAMES["WeightFormat"]


def test_the_docs_have_every_option():
    docs = (ROOT / "docs/python.md").read_text() + (ROOT / "docs/parallel.md").read_text()
    assert not [name for name in moiety.LayerOptions.__annotations__ if f"`{name}" not in docs]


def test_the_extension_drops_no_key():
    case = Case()
    layer, arrays = case.load("cpu")._native, {"input": case.x, "output": np.empty_like(case.x)}
    for key, call in {
        "max_adapter": lambda unknown: _native.Layer.read(case.model, case.layer, unknown),
        "size": lambda unknown: _native.Layer.check_options({"quantize": unknown}),
        "router.scoring": lambda unknown: _native.Experts.create(unknown, {}, {}),
        "routed.dwon": lambda unknown: _native.Experts.create({}, unknown, {}),
        "shard": lambda unknown: _native.Experts.create({}, {}, unknown),
        "column": _native.Layout.of,
        "expected_pairs": lambda unknown: layer.forward(arrays | unknown, 0),
    }.items():
        with pytest.raises(moiety.InvalidArgumentError, match=f"^{key}: there is no such field"):
            call({key: 1})


def test_a_bad_name_is_refused_before_the_files_are_looked_for(tmp_path):
    with pytest.raises(moiety.InvalidArgumentError, match="payload: expected one of plain, fp8, nvfp4, got 'int3'"):
        moiety.Layer.from_pretrained(tmp_path, 0, revision="refused for a folder", payload="int3")
