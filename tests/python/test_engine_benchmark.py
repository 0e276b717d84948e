"""How `bench/engines.py` schedules engines. Their processes are real, and the engines in them are mocks."""

import argparse
import json
import subprocess

import engines
import pytest
import torch
from serving import processes
from serving.busy_time import _covered
from serving.job import Job
from serving.paths import PATHS

# A step is the number of its round, so that the median tells how many rounds there were.
MOCK_ENGINE = """
import runpy, sys, time
from serving import busy_time, engine, replays

class Mock:
    rounds = 0

    def __init__(self, setup):
        setup.before_loading()

    def generate(self, prompts, adapters, new_tokens):
        time.sleep(new_tokens * 1e-3)

def steps(mock, work, scratch):
    mock.rounds += work.args[1] == 1
    if mock.rounds == 2 and sys.argv[3] == "default":
        raise RuntimeError("out of memory")
    if mock.rounds == 2 and sys.argv[3] == "virtual":
        time.sleep(1000)
    return [mock.rounds]

engine.engine_class, replays.replay_times_ms, busy_time.busy_ms = lambda name: Mock, steps, lambda *_: 7.0
runpy.run_module("serving.timed_process", run_name="__main__")
"""


@pytest.fixture
def options(tmp_path):
    file = tmp_path / "engines.json"
    return argparse.Namespace(engine="sglang", layers=1, seconds=600, logs=tmp_path, json=file, resume=False)


def test_an_engine_that_fails_or_hangs_leaves_the_others_their_rounds(options, tmp_path, monkeypatch):
    popen = subprocess.Popen

    def start(command, **more):
        return popen([command[0], "-c", MOCK_ENGINE, *command[3:]], **more)

    monkeypatch.setattr(processes, "subprocess", argparse.Namespace(Popen=start))
    monkeypatch.setattr(processes, "TURN_SECONDS", 15)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9, 80e9))
    monkeypatch.setattr(engines, "write_adapters", lambda *_: None)
    monkeypatch.setattr(engines, "START", engines.time.monotonic())
    jobs = [Job("sglang", "bf16", name, tmp_path) for name in ("virtual", "default", "base")]
    engines.run(jobs, options, engines.Results(options))

    report = json.loads(options.json.read_text())
    assert report["failures"] == {
        "sglang-bf16-virtual": "the time ran out before 'done 1'",
        "sglang-bf16-default": "it ended before 'done 1': RuntimeError: out of memory",
    }
    rows = [(row["path"], row["batch"], row["step_ms"], row["prefill_ms"]) for row in report["rows"]]
    assert rows == [("base", batch, (1 + engines.ROUNDS) / 2, 7.0) for batch in (1, 16, 64)]


def test_moiety_shares_a_wave_with_its_closest_rivals(tmp_path):
    jobs = [Job("sglang", weights, name, tmp_path) for weights in ("bf16", "int4", "mxfp4") for name in PATHS["sglang"]]
    jobs = [job for job in jobs if job.weights in job.path.weights]
    waves = engines.waves_of(jobs, layers=12, free_bytes=80e9)
    assert [job for wave in waves for job in wave] == jobs
    for weights, rival in {"bf16": "lora_triton", "int4": "virtual", "mxfp4": "lora_marlin"}.items():
        together = {Job("sglang", weights, name, tmp_path) for name in ("moiety", "base", rival)}
        assert any(together <= set(wave) for wave in waves), weights


def test_a_file_is_not_resumed_on_another_gpu(options, monkeypatch):
    options.json.write_text(json.dumps({"engine": "sglang", "layers": 1, "gpu": "NVIDIA H200", "rows": []}))
    options.resume = True
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    with pytest.raises(SystemExit, match="another GPU, NVIDIA H200"):
        engines.Results(options)


def test_kernels_that_overlap_count_once():
    assert _covered([(5, 6), (0, 2), (1, 3), (1, 2)]) == 4
