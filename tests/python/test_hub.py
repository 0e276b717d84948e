"""Hub names, with the real client against a hub on loopback."""

import hashlib
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from helpers import CASES, ROOT, TOLERANCE, Case, python
from safetensors.torch import load_file, save
from test_generate import save_tokenizer

import moiety

case = Case()
COMMITS = {"main": "a" * 40, "old": "b" * 40}
WEIGHTS = "adapter_model.safetensors"
FACTOR_SHAPES = {"a": (4, 24), "b": (64, 4)}  # of down, at the rank of the second adapter


def sharded_model():
    """Layer 1's block spans two shards. Its attention and the other layer lie in others."""
    shards = {}
    for name, tensor in load_file(case.model / "model.safetensors").items():
        in_block = ".layers.1.mlp." in name
        shard = ("down" if "down_proj" in name else "up") if in_block else "attention" if ".1." in name else "rest"
        shards.setdefault(f"{shard}.safetensors", {})[name] = tensor
    index = {"weight_map": {name: shard for shard, tensors in shards.items() for name in tensors}}
    return {
        "config.json": (case.model / "config.json").read_bytes(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        **{shard: save(tensors) for shard, tensors in shards.items()},
    }


def files_in(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if everything := re.fullmatch(r"/api/models/(.+?)/tree/main", urlsplit(self.path).path):
            return self.list_folder(everything[1], COMMITS["main"], None)
        if listed := re.fullmatch(r"/api/models/(.+?)/tree/(\w+)/?(.*)", unquote(urlsplit(self.path).path)):
            return self.list_folder(*listed.groups())
        match = re.fullmatch(r"/(.+?)/resolve/(.+?)/(.+)", unquote(urlsplit(self.path).path))
        name, revision, file = match.groups() if match else ("", "", "")
        commit = COMMITS.get(revision, revision)
        files = self.server.repositories.get((name, commit))
        content = (files or {}).get(file)
        if file in self.server.failing:
            return self.send_error(self.server.failing[file])
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content or b"")))
        if content is None:
            self.send_header("X-Error-Code", "RepoNotFound" if files is None else "EntryNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        if self.command == "GET" and content is not None:
            if "Range" not in self.headers:
                self.server.downloaded.add(f"{name}/{file}")
            self.wfile.write(content)

    def list_folder(self, name, commit, folder):
        if "the list" in self.server.failing:
            return self.send_error(self.server.failing["the list"])
        paths = [path for path in self.server.repositories[name, commit] if folder in (None, os.path.dirname(path))]
        content = json.dumps([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloaded, server.failing = set(), {}
    server.repositories = {
        ("org/model", COMMITS["main"]): sharded_model(),
        ("org/model", COMMITS["old"]): files_in(case.model),
        ("org/adapter", COMMITS["main"]): files_in(case.adapters[1]) | files_in(case.adapters[3], "steps/10/"),
        ("org/pickled", COMMITS["main"]): {"adapter_config.json": b"{}", "adapter_model.bin": b""},
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}

    def run(program, **variables):
        """The client reads its settings on import, so each program has a process of its own."""
        preamble = f"""
import moiety, numpy, safetensors.numpy
tensors = safetensors.numpy.load_file({str(case.file)!r})
def check(layer, id, id_in_case):
    x, y = (tensors[name][tensors["adapter_ids"] == id_in_case] for name in ("hidden_states", "output"))
    assert numpy.linalg.norm(layer(x, id) - y) < {TOLERANCE} * numpy.linalg.norm(y)
"""
        return python("-c", preamble + program, env=environment | variables)

    server.run = run
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield server
    server.shutdown()
    server.server_close()


def test_downloads_only_what_the_layer_needs_and_then_works_offline(hub):
    program = """
layer = moiety.Layer.from_pretrained("org/model", layer=1, device="cpu")
check(layer, layer.load_adapter("org/adapter"), 1)
"""
    result = hub.run(program)
    assert result.returncode == 0, result.stderr
    assert hub.downloaded == {
        "org/model/config.json",
        "org/model/model.safetensors.index.json",
        "org/model/up.safetensors",
        "org/model/down.safetensors",
        "org/adapter/adapter_config.json",
        "org/adapter/adapter_model.safetensors",
    }
    hub.repositories.clear()
    result = hub.run(program, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr


def test_a_whole_model_takes_every_shard(hub):
    result = hub.run("""
for revision in ("main", "old"):
    folder, fetch_weights = moiety._files.whole_model_files("org/model", revision, "")
    fetch_weights()
    assert not moiety.inspect(folder)["missing_files"]
""")
    assert result.returncode == 0, result.stderr
    assert hub.downloaded == {f"org/model/{file}" for file in [*sharded_model(), *files_in(case.model)]}


def test_generate_takes_hub_names_and_an_adapters_own_tokenizer(hub, tmp_path):
    for name, letter in (("org/model", "m"), ("org/adapter", "a")):
        save_tokenizer(tmp_path / letter, [f"{letter}{id}" for id in range(32)])
        hub.repositories[name, COMMITS["main"]] |= files_in(tmp_path / letter)
    result = hub.run("""
from moiety._generate import generate
exit(generate(["org/model", "--adapter", "mine=org/adapter", "hello", "--max-new-tokens=2"]))
""")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"\[mine]\n  a\d+ a\d+\n\n\[base model]\n  m\d+ m\d+\n\n", result.stdout)


def test_inspect_downloads_no_weights_and_says_what_it_says_of_folders(hub):
    folders = {name: CASES / name / "model" for name in ("quant_nvfp4_modelopt", "quant_ct_int4_asym_act_order")}
    folders |= {"sharded": CASES / "qwen3_next_sharded" / "model", "adapter": case.adapters[3], "base": case.model}
    hub.repositories |= {(f"org/{name}", COMMITS["main"]): files_in(folder) for name, folder in folders.items()}
    result = hub.run(f"""
import json, sys, moiety.__main__
print(json.dumps([moiety.inspect(f"org/{{name}}") for name in {list(folders)}]), flush=True)
sys.argv[1:] = ["inspect", "org/adapter", "--model", "org/base", "--json"]
moiety.__main__.main()
""")
    assert result.returncode == 0, result.stderr
    reports, checked = map(json.loads, result.stdout.split("\n", 1))
    assert reports == [moiety.inspect(folder) | {"folder": f"org/{name}"} for name, folder in folders.items()]
    assert checked == moiety.inspect(case.adapters[3], model=case.model) | {
        "folder": "org/adapter",
        "model": "org/base",
    }
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


def test_a_model_whose_quantisation_is_in_a_file_of_its_own(hub):
    files = files_in(CASES / "quant_nvfp4_modelopt" / "model")
    config = {key: value for key, value in json.loads(files["config.json"]).items() if key != "quantization_config"}
    hub.repositories["org/nvfp4", COMMITS["main"]] = files | {"config.json": json.dumps(config).encode()}
    result = hub.run('moiety.Layer.from_pretrained("org/nvfp4", layer=0, device="cpu")')
    assert result.returncode == 0, result.stderr


def test_an_adapter_as_a_models_source_and_the_parent_of_a_trainers_saves(hub):
    files = files_in(case.adapters[3], "checkpoint-500/")
    config = json.loads(files["checkpoint-500/adapter_config.json"]) | {"base_model_name_or_path": "org/model"}
    hub.repositories["org/run", COMMITS["main"]] = files | {
        "checkpoint-500/adapter_config.json": json.dumps(config).encode()
    }
    hub.repositories["org/with_config", COMMITS["main"]] = files_in(case.adapters[3]) | {"config.json": b"{}"}
    result = hub.run("""
assert moiety.inspect("org/with_config")["kind"] == "adapter"
print(moiety.load_model("org/run", subfolder="checkpoint-500", device="cpu", progress=False).active_adapters())
moiety.load_model("org/run")
""")
    assert result.stdout.strip() == "['default']", result.stderr
    assert "give the subfolder that has it: checkpoint-500" in result.stderr.splitlines()[-1]


def test_revision_and_subfolder(hub):
    result = hub.run("""
layer = moiety.Layer.from_pretrained("org/model", layer=1, device="cpu", revision="old")
check(layer, layer.load_adapter("org/adapter", subfolder="steps/10"), 3)
""")
    assert result.returncode == 0, result.stderr
    assert "org/model/model.safetensors" in hub.downloaded


def test_errors_name_the_cause_and_download_no_weights(hub):
    result = hub.run(f"""
local = moiety.Layer.from_pretrained({str(case.model)!r}, 1, "cpu")
for attempt in [
    lambda: moiety.Layer.from_pretrained("org/absent", 1),
    lambda: moiety.Layer.from_pretrained("org/model", 7),
    lambda: local.load_adapter("org/pickled"),
]:
    try:
        attempt()
    except moiety.Error as error:
        print(error)
""")
    absent, no_such_layer, pickled = result.stdout.splitlines()
    assert absent.startswith("org/absent: it is no local folder, and the hub gave no config.json")
    assert "7" in no_such_layer
    assert "pickled .bin files are not read" in pickled
    assert not any(file.endswith((".safetensors", ".bin")) for file in hub.downloaded)


def test_a_failed_request_is_no_absent_file(hub):
    program = """
import time
time.sleep = lambda seconds: None  # the client backs off for half a minute
from moiety._files import adapter_folder, model_folder, whole_model_files
try:
    print({})
except moiety.BadFileError as error:
    print(error)
"""
    for file, status, call in [
        ("generation_config.json", 503, "whole_model_files('org/model', None, '')"),
        ("hf_quant_config.json", 403, "model_folder('org/model', 1, 'old', '')"),
        ("fused_expert_lora.safetensors", 500, "adapter_folder('org/adapter', None, '')"),
    ]:
        hub.failing = {file: status, "the list": 404}  # a list would show that the file is absent
        assert f"the hub gave no {file}" in hub.run(program.format(call)).stdout


def test_a_mirror_may_answer_for_an_absent_file_with_a_bare_404(hub):
    hub.failing = dict.fromkeys(["hf_quant_config.json", "adapter_config.json"], 404)
    program = 'print(moiety.Layer.from_pretrained("org/model", layer=1, device="cpu").hidden_size)'
    assert hub.run(program).stdout.strip() == "64"


def test_every_file_that_bears_on_the_output_is_downloaded(hub):
    factors = {f"layers.1.experts.down_lora_{side}": torch.ones(8, *shape) for side, shape in FACTOR_SHAPES.items()}
    attention = {name: it for name, it in load_file(case.adapters[1] / WEIGHTS).items() if "q_proj" in name}
    two_files = {WEIGHTS: save(attention), "fused_expert_lora.safetensors": save(factors)}
    hub.repositories["org/two_files", COMMITS["main"]] = files_in(case.adapters[1]) | two_files
    hub.repositories["org/both", COMMITS["main"]] = files_in(case.model) | files_in(case.adapters[1])
    result = hub.run("""
layer = moiety.Layer.from_pretrained("org/model", layer=1, device="cpu")
x = tensors["hidden_states"]
assert not numpy.allclose(layer(x, layer.load_adapter("org/two_files")), layer(x))
moiety.Layer.from_pretrained("org/both", layer=1, device="cpu")
""")
    assert "beside the checkpoint" in result.stderr.splitlines()[-1]
    assert "org/both/model.safetensors" not in hub.downloaded


def test_a_second_file_of_factors_is_refused_as_in_a_folder(hub):
    router = {"base_model.model.model.layers.1.mlp.gate.lora_A.weight": torch.ones(4, 64)}
    torch.save(router, pickled := io.BytesIO())
    others = {"router.safetensors": save(router), "router_lora.pt": pickled.getvalue()}
    for number, file in enumerate(others):
        hub.repositories[f"org/a{number}", COMMITS["main"]] = files_in(case.adapters[1], "x/") | {
            f"x/{file}": others[file]
        }
    harmless = files_in(case.model) | {"optimizer.pt": pickled.getvalue()}
    hub.repositories["org/a2", COMMITS["main"]] = files_in(case.adapters[1]) | harmless
    result = hub.run(f"""
layer = moiety.Layer.from_pretrained({str(case.model)!r}, 1, "cpu")
for name in ("org/a0", "org/a1"):
    try:
        layer.load_adapter(name, subfolder="x")
    except moiety.Error as error:
        print(error)
check(layer, layer.load_adapter("org/a2"), 1)
""")
    assert result.returncode == 0, result.stderr
    for file, line in zip(others, result.stdout.splitlines(), strict=True):
        assert f"{file}: it is a second file of factors" in line
    assert not hub.downloaded & {f"org/a2/{file}" for file in harmless}


def test_a_mirror_need_not_list_files_but_a_list_that_fails_is_an_error(hub):
    program = f"""
import time
time.sleep = lambda seconds: None
layer = moiety.Layer.from_pretrained({str(case.model)!r}, 1, "cpu")
check(layer, layer.load_adapter("org/adapter"), 1)
"""
    hub.failing = {"the list": 503}
    assert "the hub gave no list of its files" in hub.run(program).stderr
    for status in (404, 503):  # the second load is from the cache
        hub.failing = {"the list": status}
        result = hub.run(program)
        assert result.returncode == 0, result.stderr


def test_trainers_own_files_are_downloaded_and_gguf_is_named(hub):
    for name in ("mlx_qwen3_moe", "automodel_fused"):
        hub.repositories[f"org/{name}", COMMITS["main"]] = files_in(ROOT / "tests" / "writers" / "adapters" / name)
    hub.repositories["org/gguf", COMMITS["main"]] = {"Q4/model.gguf": b"GGUF"}
    hub.repositories["org/described", COMMITS["main"]] = {"config.json": sharded_model()["config.json"], "a.gguf": b""}
    result = hub.run("""
import pytest
layer = moiety.Layer.from_pretrained("org/model", layer=1, device="cpu")
for name in ("org/mlx_qwen3_moe", "org/automodel_fused"):
    layer.load_adapter(name)
for name in ("org/gguf", "org/described"):
    with pytest.raises(moiety.UnsupportedError, match="GGUF.*original checkpoint"):
        moiety.Layer.from_pretrained(name, layer=1)
""")
    assert result.returncode == 0, result.stderr
    assert "org/automodel_fused/automodel_peft_config.json" in hub.downloaded
