"""The `moiety` command: the program that the package holds takes this process over."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "moiety"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, ["moiety", *sys.argv[1:]])


if __name__ == "__main__":
    main()
