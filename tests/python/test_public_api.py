"""The public surface against its record. After a deliberate change, run this file to write the record anew."""

import inspect
import re
from pathlib import Path

from helpers import ROOT, command, execute

import moiety

RECORD = Path(__file__).with_name("public_api.txt")
HEADERS = ROOT / "include" / "moiety"


def c_declarations():
    text = re.sub(r'/\*.*?\*/|^#.*?$|^extern "C" {$|^}$', "", (HEADERS / "moiety.h").read_text(), flags=re.S | re.M)
    return [" ".join(each.split()) for each in re.findall(r"(?:[^;{]|{[^}]*})+;", text)]


def parameters_of(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(bare))


def python_lines(name, value):
    if inspect.isfunction(value):
        yield name + parameters_of(value)
    elif not inspect.isclass(value) or not value.__module__.startswith("moiety"):
        yield name
    elif issubclass(value, dict):
        yield f"{name}: {', '.join(value.__annotations__)}"
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif issubclass(value, int):
        yield f"{name}: {', '.join(f'{each.name}={each.value}' for each in value.__members__.values())}"
    else:
        made_by_users = re.search(r"Layer|Experts|Communicator", name) or value.__module__ == "moiety._config"
        yield name + (parameters_of(value) if made_by_users else "")
        ours = [base for base in value.__mro__ if base.__module__.startswith("moiety")]
        fields = getattr(value, "__match_args__", ()), getattr(value, "__dataclass_fields__", ())
        for member in sorted({member for base in ours for member in vars(base)} - {*fields[0], *fields[1]}):
            if member == "__call__" or not member.startswith("_"):
                found = getattr(value, member)
                yield f"{name}.{member}" + (parameters_of(found) if callable(found) else "")


def surface():
    lines = ["# C++", *sorted(header.name for header in HEADERS.glob("*.hpp")), "# C", *c_declarations(), "# Python"]
    for name in moiety.__all__:
        lines += python_lines(name, getattr(moiety, name))
    lines.append("# The command")
    for name in ("run", "inspect"):
        lines.append(f"{name} {' '.join(sorted(set(re.findall('--[a-z-]+', command(name, '--help').stdout))))}")
    return lines


def test_the_surface_is_the_recorded_one():
    assert surface() == RECORD.read_text().splitlines()


def test_the_package_shows_only_what_it_lists():
    assert sorted(name for name in vars(moiety) if not name.startswith("_")) == sorted(moiety.__all__)


def test_the_library_exports_the_c_interface_and_its_own_namespace():
    library = Path(moiety.__file__).parent / "lib" / "libmoiety.so"
    symbols = execute("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).stdout.split()
    declared = re.findall(r"\b(moiety_\w+)\(", " ".join(c_declarations()))
    assert sorted(name for name in symbols if not re.match(r"_Z(T[ISV])?NK?6moiety", name)) == sorted(declared)
    assert not [name for name in symbols if "6moiety5bench" in name]


def test_every_environment_variable_is_documented():
    sources = [
        file
        for part in ("src", "python")
        for file in (ROOT / part).rglob("*")
        if file.suffix in (".cpp", ".hpp", ".cu", ".py")
    ]
    variables = {name for file in sources for name in re.findall(r'"(MOIETY_[A-Z0-9_]+)"', file.read_text())}
    assert variables == set(re.findall(r"`(MOIETY_[A-Z0-9_]+)`", (ROOT / "docs/api.md").read_text()))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
