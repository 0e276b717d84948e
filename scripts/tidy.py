"""Runs clang-tidy over C++ sources with the flags that a build gives them: tidy.py BUILD_FOLDER SOURCE...

Its time goes to the headers, so the sources that the build compiles as one unit are linted as one. They are pasted into
one file, not included by it, because some checks look at the main file alone.
"""

import bisect
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The check for duplicate includes forgets what it has seen at each macro definition.
SEPARATOR = "#define MOIETY_NEXT_FILE\n"
# clang-tidy ships no omp.h, so it reads the compiler's.
OMP_HEADER = subprocess.check_output([os.environ.get("CXX", "c++"), "-print-file-name=include/omp.h"], text=True)


def members_of(unit: Path) -> list[Path]:
    """The sources that a file of the compilation database stands for."""
    if unit.parent.name != "Unity":
        return [unit.resolve()]
    return [Path(path).resolve() for path in re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE)]


def tidy(database: Path, source: Path, *options: str) -> tuple[int, str]:
    options += (f"--config-file={ROOT / '.clang-tidy'}", f"--extra-arg=-idirafter{Path(OMP_HEADER).parent}")
    command = ["clang-tidy", "--quiet", "-p", database, *options, source]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return result.returncode, result.stdout


def tidy_together(entry: dict[str, str], sources: list[Path]) -> tuple[int, str]:
    """With the command of that entry. Its findings name the sources' own lines."""
    texts = [SEPARATOR + source.read_text() + "\n" for source in sources]
    starts = list(itertools.accumulate((text.count("\n") for text in texts), initial=1))

    def original_place(place: re.Match[str]) -> str:
        index = bisect.bisect(starts, int(place[1])) - 1
        return f"{sources[index]}:{int(place[1]) - starts[index]}"

    with tempfile.TemporaryDirectory() as name:
        folder, unit = Path(name), Path(name, "unit.cpp")
        unit.write_text("".join(texts))
        command = entry["command"].replace(entry["file"], str(unit))
        (folder / "compile_commands.json").write_text(json.dumps([entry | {"file": str(unit), "command": command}]))
        status, output = tidy(folder, unit, f"--extra-arg=-iquote{sources[0].parent}")
    return status, re.sub(rf"{re.escape(str(unit))}:(\d+)", original_place, output)


def main(build: Path, sources: set[Path]) -> int:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = []
        for entry in json.loads((build / "compile_commands.json").read_text()):
            if members := [member for member in members_of(Path(entry["file"])) if member in sources]:
                jobs.append(pool.submit(tidy_together, entry, members))
                sources = sources.difference(members)
        # This build leaves the rest out, so clang-tidy borrows a neighbour's flags.
        jobs += [pool.submit(tidy, build, source) for source in sorted(sources)]
        statuses, outputs = zip(*(job.result() for job in jobs), strict=True)
    print(*outputs, sep="", end="")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]}))
