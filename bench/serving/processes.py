"""Starts, follows and ends the process of a timed engine."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from .engine import FELL_BACK, TOOK_OVER, environment
from .job import Job

TURN_SECONDS = 120


class EngineFailed(Exception):
    pass


class EngineProcess:
    def __init__(self, job: Job, logs: Path, deadline: float) -> None:
        self.job, self.log, self._deadline = job, logs / f"{job}.log", deadline
        self._stopped, self._turns = False, 0
        variables = {"OMP_NUM_THREADS": "4", "TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}
        variables |= environment(job.engine, job.path.with_moiety)
        folders = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        command = [sys.executable, "-m", "serving.timed_process", job.engine, job.weights, job.name, str(job.work)]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)

    def _text(self) -> str:
        return self.log.read_text(errors="replace")

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)  # with its workers

    def _wait_for(self, step: str, deadline: float) -> None:
        while True:
            ended = self._process.poll() is not None
            if self.job.reached(step):
                return
            if ended:
                errors = [line for line in self._text().splitlines() if "Error" in line]
                raise EngineFailed(f"it ended before '{step}': {errors[-1][:300] if errors else 'see its log'}")
            if time.monotonic() > deadline:
                raise EngineFailed(f"the time ran out before '{step}'")
            time.sleep(0.05)

    def wait_until_ready(self) -> None:
        self._wait_for("ready", self._deadline)
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        """Between its turns it is paused, since an idle engine spins on a core and would slow the timed one."""
        self._signal(signal.SIGCONT)
        self.job.announce(f"turn {self._turns}")
        now = time.monotonic()
        # One that hangs must leave the others time to finish.
        self._wait_for(f"done {self._turns}", now + min(TURN_SECONDS, (self._deadline - now) / 2))
        self._signal(signal.SIGSTOP)
        self._turns += 1

    def finish(self) -> list[dict[str, float]]:
        self.job.announce("finish")
        self.take_turn()
        text = self._text()
        if fallbacks := [line for line in text.splitlines() if FELL_BACK in line]:
            raise EngineFailed(fallbacks[0])
        if (TOOK_OVER in text) != self.job.path.with_moiety:
            raise EngineFailed("moiety did not run" if self.job.path.with_moiety else "moiety ran unasked")
        rows: list[dict[str, float]] = json.loads(self.job.rows_file.read_text())
        return rows

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._signal(signal.SIGKILL)
        self._process.wait()
