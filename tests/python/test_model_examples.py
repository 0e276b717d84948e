"""The examples and the page on whole models. They run in this process, which has imported transformers already."""

import io
import re
import runpy
import shutil
import sys

import pytest
import tokenizers
import transformers
from helpers import ROOT, Case
from test_docs import blocks

EXAMPLES = ROOT / "examples" / "models"


def test_chat(tmp_path, monkeypatch, capsys):
    case = Case()
    folder = shutil.copytree(case.model, tmp_path / "model", copy_function=shutil.copyfile)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(32)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}w1 {{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", chat_template=template
    ).save_pretrained(folder)
    adapters = [f"first={case.adapters[1]}", f"second={case.adapters[3]}"]
    monkeypatch.setattr(sys, "argv", ["chat.py", str(folder), *adapters, "--max-new-tokens=5"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("w5 w6\nw7\n"))
    runpy.run_path(str(EXAMPLES / "chat.py"))
    names, answers = zip(*re.findall(r"^(\w+): (.*)", capsys.readouterr().out, re.MULTILINE), strict=True)
    assert names == ("__base__", "first", "second") * 2
    assert len(set(answers[:3])) > 1


def test_rl_loop_learns(capsys):
    runpy.run_path(str(EXAMPLES / "rl_loop.py"))
    steps = re.findall(r"even (\S+), odd (\S+), low (\S+); first ratio (\S+) to (\S+);", capsys.readouterr().out)
    assert len(steps) == 6
    assert all(step[3:] == ("1.0", "1.0") for step in steps)
    assert all(float(last) > float(first) + 0.2 for first, last in zip(steps[0][:3], steps[-1][:3], strict=True))


@pytest.mark.parametrize("page", ["docs/transformers.md", "docs/training.md"])
def test_the_page(page, tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    exec(compile("".join(blocks(page, "python")), page, "exec"), {})
