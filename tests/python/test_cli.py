import json
import shutil

import numpy as np
import pytest
import torch
from helpers import HAS_GPU, TOLERANCE, Case, command, python, same, token_error
from safetensors.torch import load, save_file

import moiety

case = Case()
X, IDS = torch.tensor(case.x), torch.tensor(case.ids)


@pytest.fixture
def run(tmp_path):
    """Runs the command over an output file that already exists."""
    output = tmp_path / "out" / "output.safetensors"
    output.parent.mkdir()

    def run(*flags, case=case, adapters=None, replace=None, **tensors):
        output.write_bytes(b"earlier")
        source = tmp_path / "input.safetensors" if tensors else case.file
        if tensors:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, source)
        named = {"--model": case.model, "--layer": case.layer, "--input": source, "--output": output} | (replace or {})
        pairs = [*named.items(), *(("--adapter", path) for path in (case.adapters if adapters is None else adapters))]
        result = command("run", *(word for pair in pairs if pair[1] is not None for word in pair), *flags)
        assert result.stdout == ""
        assert list(output.parent.iterdir()) == [output]
        if result.returncode == 0:
            ((name, result.output),) = load(output.read_bytes()).items()
            assert name == "output"
        else:
            assert output.read_bytes() == b"earlier"
        return result

    return run


def assert_fails(result, message, status=1):
    assert result.returncode == status
    assert result.stderr.startswith("moiety: ")
    assert result.stderr.count("\n") == 1
    assert message in result.stderr


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "olmoe"])
def test_run(run, backend, name):
    case = Case(name)
    result = run("--backend", backend, "--threads", 2, case=case)
    assert (result.returncode, result.stderr) == (0, "")
    assert token_error(result.output, case.output) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_run_keeps_the_dtype_and_ignores_other_tensors(run, backend, dtype):
    other = torch.zeros(1, 1, 1, 1, 2, dtype=torch.float64)
    result = run("--backend", backend, hidden_states=X.to(dtype), adapter_ids=IDS.long(), other=other)
    assert result.output.dtype == dtype
    assert token_error(result.output, case.output) < TOLERANCE


def test_run_without_ids(run):
    for adapters, id in [([case.adapters[2]], 2), ([], -1)]:
        result = run(adapters=adapters, hidden_states=X[id == IDS])
        assert token_error(result.output, case.output[case.ids == id]) < TOLERANCE


def test_run_an_empty_batch(run, backend):
    assert run("--backend", backend, hidden_states=X[:0], adapter_ids=IDS[:0]).output.shape == (0, 64)


def test_run_a_batch_longer_than_one_piece(run):
    output = run(hidden_states=X.repeat(370, 1), adapter_ids=IDS.repeat(370)).output
    assert same(output, run().output.repeat(370, 1))


def test_run_many_adapters_in_f32(run):
    ids = torch.where(IDS < 0, IDS, IDS + 296)
    result = run("--device", "cpu", "--dtype", "f32", adapters=case.adapters * 75, hidden_states=X, adapter_ids=ids)
    assert token_error(result.output, case.output) < 1e-5


def test_gate_up_flag(run):
    oss = Case("gpt_oss_layouts")
    told = run("--adapter-gate-up", "halves", case=oss)
    assert token_error(told.output, oss.output) < TOLERANCE
    assert token_error(run("--adapter-gate-up", "interleaved", case=oss).output, oss.output) > 0.1


def test_layout_flags_settle_what_the_files_do_not_tell(run, square_case_of_unknown_origin):
    square = square_case_of_unknown_origin
    assert_fails(run(case=square), "--adapter-orientation")
    told = run("--adapter-orientation", "standard", "--adapter-columns", "rank_major", case=square)
    assert told.stderr == ""
    assert token_error(told.output, square.output) < TOLERANCE
    grouped = run("--adapter-orientation", "standard", "--adapter-columns", "grouped_by_expert", case=square)
    assert token_error(grouped.output, square.output) > 0.1


def test_notes_and_errors_show_a_path_as_text(run, tmp_path):
    folder = shutil.copytree(Case("mixtral").adapters[-1], tmp_path / "a\x1b[31m\nb")
    noted = run(
        case=Case("mixtral"), adapters=[folder], replace={"--layer": 0}, hidden_states=torch.tensor(Case("mixtral").x)
    )
    assert (noted.returncode, noted.stderr.count("\n")) == (0, 1)
    assert noted.stderr.startswith(f"moiety: note: {tmp_path}/a\\x1b[31m\\nb: ")
    assert_fails(run(adapters=[*case.adapters, folder]), "a\\x1b[31m\\nb")
    assert_fails(run("--dtype", folder.name), "a\\x1b[31m\\nb", status=2)


def test_the_output_never_replaces_an_input(tmp_path):
    sharded = Case("qwen3_next_sharded")
    model, adapter = (shutil.copytree(it, tmp_path / it.name) for it in (sharded.model, sharded.adapters[0]))
    source = tmp_path / "input"
    save_file({"hidden_states": torch.tensor(sharded.x)}, source)
    (tmp_path / "link").symlink_to(model / "config.json")

    def run_into(output):
        inputs = ["--model", model, "--adapter", adapter, "--input", source]
        return command("run", *inputs, "--layer", f"0{sharded.layer}", "--device", "cpu", "--output", output)

    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    before = contents()
    # A model.safetensors would be read in place of the shards.
    for output in [*before, model / ".." / "input", model / "model.safetensors"]:
        assert_fails(run_into(output), "--output: it would overwrite")
    assert contents() == before
    assert [run_into(model / "output.safetensors").returncode for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_states": X}, "has no adapter_ids to say which of the 4 adapters"),
        ({"states": X}, "hidden_states"),
        ({"hidden_states": X.double(), "adapter_ids": IDS}, "F64"),
        ({"hidden_states": X[None], "adapter_ids": IDS}, "hidden_states has shape [1, 45, 64]; expected [T, H]"),
        ({"hidden_states": X[:, :60], "adapter_ids": IDS}, "the model's hidden size is 64"),
        ({"hidden_states": X, "adapter_ids": IDS[1:]}, "adapter_ids has shape [44]; expected [45]"),
        ({"hidden_states": X, "adapter_ids": IDS.float()}, "adapter_ids has dtype F32"),
        ({"hidden_states": X, "adapter_ids": IDS + 1}, "is 4, which is out of range"),
        ({"hidden_states": X, "adapter_ids": IDS - 1}, "is -2, which is out of range"),
        ({"hidden_states": X, "adapter_ids": IDS.long() + 2**32}, "out of range"),
        ({"adapters": []}, "no --adapter was given"),
        ({"adapters": Case("mixtral").adapters + case.adapters}, "mixtral"),
        ({"adapters": [*case.adapters, case.model]}, "adapter_config.json"),
        ({"replace": {"--model": "absent"}}, "absent"),
        ({"replace": {"--layer": 9}}, "9"),
        ({"replace": {"--input": "absent"}}, "absent: no such file"),
        ({"replace": {"--input": case.model / "config.json"}}, "config.json"),
        ({"replace": {"--output": "absent/output"}}, "absent/output: cannot write"),
        ({"replace": {"--output": case.model}}, "cannot write"),
        ({"replace": {"--backend": "fast"}}, "no back end 'fast'"),
        ({"replace": {"--device": "tpu"}}, "expected cpu, cuda or cuda:N"),
        ({"replace": {"--device": "cuda:99"}}, ""),
        ({"replace": {"--device": "cpu", "--backend": "cuda"}}, "'cuda' cannot run"),
        ({"replace": {"--max-rank": 2}}, "rank"),
    ],
)
def test_run_errors(run, arguments, message):
    assert_fails(run(**arguments), message)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        ({"--model": None}, "--model is required"),
        ({"--layer": "one"}, "--layer: expected a whole number"),
        ({"--layer": ""}, "--layer: expected a whole number"),
        ({"--layer": 2**40}, "--layer"),
        ({"--threads": -1}, "--threads"),
        ({"--adapter-columns": "diagonal"}, "expected grouped_by_expert|rank_major"),
        ({"--colour": "red"}, "--colour"),
    ],
)
def test_usage_errors(run, replace, message):
    assert_fails(run(replace=replace), message, status=2)


@pytest.mark.skipif(not HAS_GPU, reason="no GPU that this build can use")
def test_cuda_ids_are_checked_on_the_host(run):
    assert_fails(run("--device", "cuda", hidden_states=X, adapter_ids=IDS + 1), "out of range")


def test_a_hidden_gpu_leaves_the_cpu(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert same(run().output, case.load("cpu")(case.x, case.ids))
    assert_fails(run("--device", "cuda"), "")


def test_help_and_version():
    assert python("-m", "moiety", "--version").stdout == f"moiety {moiety.__version__}\n"
    assert "--adapter DIR" in command("run", "--help").stdout
    assert_fails(command(), "expected a command", status=2)
    assert_fails(command("walk"), "walk", status=2)


def test_inspect():
    assert "qwen3_moe" in command("inspect", case.model).stdout
    assert json.loads(command("inspect", case.model, "--json").stdout) == moiety.inspect(case.model)
    report = json.loads(command("inspect", "--json", case.adapters[1], "--model", case.model).stdout)
    assert report == moiety.inspect(case.adapters[1], model=case.model)
    assert_fails(command("inspect", "absent"), "absent")


def test_bench():
    result = command("bench", "--device", "cpu", "--shape", "4x2x64x32", "--tokens", "1,3", "--json")
    rows = json.loads(result.stdout)["rows"]
    assert {row["tokens"] for row in rows} == {1, 3}
    assert np.all([row["time_us"] > 0 and row["floor_us"] > 0 for row in rows])
    assert_fails(command("bench", "--shape", "round"), "round")
