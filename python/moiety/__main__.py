"""The `moiety` command. The program that the package holds takes this process over, but for two subcommands.

`inspect` and `generate` need the hub's client and transformers, so they run here.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

from . import _native
from ._errors import Error, InvalidArgumentError
from ._generate import LAYOUT, Parser, generate
from ._inspect import report_on

_PROGRAM = Path(__file__).parent / "bin" / "moiety"


def _inspect(words: list[str]) -> None:
    """It returns if the arguments are not valid."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--model")
    parser.add_argument("--json", action="store_true")
    for option in LAYOUT:
        parser.add_argument(f"--adapter-{option.replace('_', '-')}", dest=option)
    try:
        given = parser.parse_args(words)
        layout = _native.Layout.of({option: getattr(given, option) for option in LAYOUT})
    except InvalidArgumentError:
        return  # to the program, which has the help and the messages
    try:
        as_json, as_text = report_on(given.folder, given.model, None, "", layout)
    except Error as error:
        sys.exit(f"moiety: {error}")
    try:
        sys.stdout.buffer.write((as_json if given.json else as_text).encode())
        sys.stdout.flush()
    except OSError:
        print("moiety: cannot write to standard output", file=sys.stderr)
        os._exit(1)  # at exit Python would try again
    sys.exit(0)


def _help() -> None:
    """The program's own, whose list of subcommands comes last and lacks `generate`."""
    text = subprocess.run(
        ["moiety", "--help"], executable=_PROGRAM, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(f"{text.rstrip()}\n  {'generate':<28}Answer a prompt with each adapter, or chat")
    sys.exit(0)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    if sys.argv[1:2] == ["inspect"]:
        _inspect(sys.argv[2:])
    if sys.argv[1:2] == ["generate"]:
        sys.exit(generate(sys.argv[2:]))
    if sys.argv[1:] in (["--help"], ["-h"]):
        _help()
    os.execv(_PROGRAM, ["moiety", *sys.argv[1:]])


if __name__ == "__main__":
    main()
