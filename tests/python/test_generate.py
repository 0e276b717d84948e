"""`moiety generate`. Most tests run it in this process, which has imported transformers already."""

import io
import json
import re
import shutil
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from helpers import NEEDS_GPU, ROOT, Case, python
from models import BASE, plain
from tenants import folders, serving

from moiety._generate import generate

TEMPLATE = (
    "{% for message in messages %}{{ 'w1' if message.role == 'user' else 'w4' }} {{ message.content }} {% endfor %}"
)
WORDS = [f"w{id}" for id in range(32)]


def save_tokenizer(folder, words=WORDS, template=TEMPLATE, eos=2):
    vocabulary = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, words[3])
    )
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = tokenizers.AddedToken(words[eos], single_word=True, special=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token=end)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def copy_of(folder, to):
    return shutil.copytree(folder, to, copy_function=shutil.copyfile)


@pytest.fixture
def model(tmp_path):
    save_tokenizer(copy_of(Case().model, tmp_path / "model"))
    return tmp_path / "model"


@pytest.fixture
def run(model, capsys, monkeypatch):
    def run(*words, typed="", device="cpu", **adapters):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        flags = [f"--adapter={name}={source}" for name, source in adapters.items()]
        dtype = ["--dtype=f32"] if device == "cpu" else []
        capsys.readouterr()
        status = generate([str(model), f"--device={device}", *dtype, "--max-new-tokens=5", *flags, *map(str, words)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def by_peft():
    model = serving("peft")

    def answer(name, prompt):
        ids = torch.tensor([[WORDS.index(word) for word in prompt.split()]])
        model.set_adapter("red" if name == BASE else name)
        (model.base_model.disable_adapter_layers if name == BASE else model.base_model.enable_adapter_layers)()
        tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, eos_token_id=2)
        return " ".join(WORDS[token] for token in tokens[0, ids.shape[1] :] if token != 2)

    return answer


def texts(line):
    return {answer["adapter"]: answer["text"] for answer in json.loads(line)["answers"]}


def test_a_prompt(run, by_peft):
    status, out, err = run("w5 w6", red=folders()["red"], blue=folders()["blue"])
    red, blue, base = answers = [by_peft(name, "w1 w5 w6") for name in ("red", "blue", BASE)]
    assert len(set(answers)) == 3
    assert (status, out) == (0, f"[red]\n  {red}\n\n[blue]\n  {blue}\n\n[base model]\n  {base}\n\n")
    assert re.fullmatch(r"\d+ tokens in [\d.]+ s: [\d.]+ a second, in a batch of 3; \d cut off .*\n", err)


def test_a_chat_keeps_each_adapters_own_history(run, by_peft):
    status, out, _ = run("--json", "--system=w9", typed="w5 w6\n\nw7\n", red=folders()["red"])
    first, second = map(texts, out.splitlines())
    assert (status, list(first)) == (0, ["red", BASE])
    for name in first:
        assert first[name] == by_peft(name, "w4 w9 w1 w5 w6")
        assert second[name] == by_peft(name, f"w4 w9 w1 w5 w6 w4 {first[name]} w1 w7")


def test_an_adapters_own_tokenizer_gives_its_template_and_its_end(run, by_peft, tmp_path):
    *start, end = by_peft("blue", "w8 w7 w9 w5").split()[:2]
    assert end not in [*start, "w5", "w7", "w8", "w9"]
    blue = copy_of(folders()["blue"], tmp_path / "lr=0.1")
    save_tokenizer(blue, template="w8 w7 w9 {{ messages[0].content }}", eos=WORDS.index(end))
    _, out, _ = run("--json", "--adapter", blue, "--no-base", "--", "w5", red=folders()["red"])
    assert texts(out) == {"red": by_peft("red", "w1 w5"), str(blue): " ".join(start)}


@torch.no_grad()
def test_an_adapter_may_replace_a_router(run, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp.gate"])
    trained = peft.get_peft_model(plain("qwen3_moe"), config)
    for name, parameter in trained.named_parameters():
        if "modules_to_save" in name:
            parameter.normal_()
    trained.save_pretrained(tmp_path / "router")
    tokens = trained.generate(input_ids=torch.tensor([[1, 5, 6]]), max_new_tokens=5, eos_token_id=2)[0, 3:]
    answers = texts(run("--json", "w5 w6", router=tmp_path / "router")[1])
    assert answers["router"] == " ".join(WORDS[token] for token in tokens if token != 2) != answers[BASE]


def test_sampling_follows_the_seed(run, by_peft):
    first, again, other = (texts(run("w5", "--raw", "--json", "--temperature=9", f"--seed={n}")[1]) for n in (1, 1, 2))
    assert first == again != other
    assert texts(run("w5", "--raw", "--json", "--temperature=0")[1]) == {BASE: by_peft(BASE, "w5")}


def test_no_text_reaches_the_terminal_as_a_command(run, model):
    save_tokenizer(model, [f"{id}\x1b[2J\x9b\r\u202e\n[red]\u200dé" for id in range(32)])
    status, out, err = run("hello", **{"a\x1b]0;\n": folders()["red"]})
    assert status == 0
    assert "\\x1b[2J\\x9b\\r\\u202e\n  [red]\u200dé" in out
    assert [line for line in out.split("\n") if line.startswith("[")] == ["[a\\x1b]0;\\n]", "[base model]"]
    save_tokenizer(model, template="{{ raise_exception('\x1b[2J') }}")
    assert not re.search("[\x1b\x9b\r\u202e]", out + err + run("hello")[2] + run("--\x1b")[2])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["a", "b"], 2, "unrecognized arguments: b"),
        ([""], 2, "PROMPT: it is empty"),
        (["\udcff"], 2, "PROMPT: it is not valid"),
        (["--adapter=a=x", "--adapter=a=y"], 2, "two are called 'a'"),
        (["--adapter=a="], 2, "expected NAME=SOURCE"),
        (["--max-new-tokens=0"], 2, "at least 1"),
        (["--temperature=nan"], 2, "--temperature"),
        (["--adapter-columns=sideways"], 2, "sideways"),
        (["--adapter=a=./absent"], 1, "absent/adapter_config.json"),
        (["--no-base"], 1, "no adapter"),
        (["w5 " * 40_000], 1, "40001 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(run, words, status, message):
    result = run(*words)
    assert result[:2] == (status, "")
    assert re.fullmatch(f"moiety: .*{re.escape(message)}.*\n", result[2])


def test_a_model_without_a_tokenizer(run, model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert run("w5") == (1, "", f"moiety: {model}: it has no tokenizer\n")


def test_without_torch_it_says_what_to_install(model):
    program = "import sys; sys.modules['torch'] = None; from moiety.__main__ import main; main()"
    result = python("-c", program, "generate", model, "w5")
    assert result.returncode == 1
    assert result.stderr == "moiety: generate needs torch; run: pip install 'moiety[transformers]'\n"


def test_the_help_and_the_page_have_it():
    assert re.search(r"^  bench .*\n  generate ", python("-m", "moiety", "--help").stdout, re.MULTILINE)
    section = (ROOT / "docs/command.md").read_text().partition("## `moiety generate`")[2].partition("\n## ")[0]
    flags = set(re.findall(r"--[a-z-]+", python("-m", "moiety", "generate", "--help").stdout)) - {"--help"}
    assert flags
    assert not [flag for flag in flags if f"`{flag}" not in section]


@NEEDS_GPU
@pytest.mark.parametrize("flags", [[], ["--cpu-experts"], ["--quantize=int8", "--dtype=f16"]], ids=str)
def test_on_a_gpu(run, flags):
    status, out, err = run("w5 w6", "--json", *flags, device="cuda", red=folders()["red"], again=folders()["red"])
    assert status == 0, err
    assert texts(out)["red"] == texts(out)["again"] != texts(out)[BASE]
