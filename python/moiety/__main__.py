"""The `moiety` command. The program that the package holds takes this process over, except for `inspect`."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _native
from ._errors import Error, InvalidArgumentError
from ._inspect import report_on

_LAYOUT = ("orientation", "columns", "gate_up", "pair_order")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(message)


def _inspect(words: list[str]) -> None:
    """Runs here because it needs the hub's client and transformers. It returns if the arguments are not valid."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--model")
    parser.add_argument("--json", action="store_true")
    for option in _LAYOUT:
        parser.add_argument(f"--adapter-{option.replace('_', '-')}", dest=option)
    try:
        given = parser.parse_args(words)
        layout = _native.Layout.of({option: getattr(given, option) for option in _LAYOUT})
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


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    if sys.argv[1:2] == ["inspect"]:
        _inspect(sys.argv[2:])
    os.execv(Path(__file__).parent / "bin" / "moiety", ["moiety", *sys.argv[1:]])


if __name__ == "__main__":
    main()
