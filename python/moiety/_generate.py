"""`moiety generate`: its arguments, and what it prints. The model is imported only once the arguments are valid."""

from __future__ import annotations

import argparse
import importlib.util
import io
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from . import _native
from ._errors import Error, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from ._transformers.chat import Chat, Reply

LAYOUT = ("orientation", "columns", "gate_up", "pair_order")
_BASE = "__base__"
# Control characters but for tab and line feed, and those that reorder or break lines. Joiners and the like are text.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(message)


def _shown(text: str) -> str:
    return _OBEYED.sub(lambda found: repr(found[0])[1:-1], text)


def _say(message: object) -> None:
    print(f"moiety: {_shown(' '.join(str(message).split()))}", file=sys.stderr)


def _parser() -> Parser:
    parser = Parser(
        prog="moiety generate",
        description="Answer a prompt with each adapter and with the base model, in one batch. Without a prompt, chat.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A checkpoint's folder or hub name. It may be quantised")
    add("prompt", metavar="PROMPT", nargs="?", help="Default: each line of standard input, as a chat")
    add("--adapter", metavar="NAME=SOURCE", action="append", default=[], help="A folder or a hub name. Repeat it")
    add("--no-base", action="store_true", help="Leave out the base model's answer")
    add("--system", metavar="TEXT", help="The chat's system message")
    add("--raw", action="store_true", help="Continue the prompt, without the chat template")
    add("--max-new-tokens", metavar="N", type=int, default=512, help="For each answer. Default: 512")
    add("--temperature", metavar="T", type=float, help="0 for the likeliest tokens. Default: the checkpoint's")
    add("--seed", metavar="N", type=int, help="For sampling")
    add("--json", action="store_true", help="Print a line of JSON for each prompt")
    add("--device", metavar="cpu|cuda|cuda:N", help="Default: a usable GPU, or else the CPU")
    add("--cpu-experts", action="store_true", help="Keep the experts in host memory, and the rest on the GPU")
    add("--dtype", choices=("bf16", "f16", "f32"), help="Default: the checkpoint's")
    add("--quantize", choices=("int4", "int8", "fp8"), help="Round the routed experts as they are loaded")
    for option in LAYOUT:
        add(f"--adapter-{option.replace('_', '-')}", dest=option, metavar="NAME", help="As for moiety run")
    return parser


def _checked_text(text: str, what: str) -> str:
    """Python keeps bytes that it cannot decode as surrogates, which no tokenizer takes."""
    if re.search("[\ud800-\udfff]", text):
        raise InvalidArgumentError(f"{what}: it is not valid {sys.getfilesystemencoding()}")
    return text


def _adapters(flags: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, equals, source = flag.partition("=")
        if not equals or os.path.isdir(flag):  # trainers name folders such as lr=0.001
            name = source = flag
        if not (name and source) or name == _BASE:
            raise InvalidArgumentError(f"--adapter: expected NAME=SOURCE, got {flag!r}")
        if name in adapters:
            raise InvalidArgumentError(f"--adapter: two are called {name!r}")
        adapters[name] = source
    return adapters


def _parse(words: list[str]) -> argparse.Namespace:
    # argparse mishandles "--" among intermixed arguments, so what follows it is set aside.
    end = words.index("--") if "--" in words else len(words)
    given = _parser().parse_intermixed_args(words[:end])
    prompts = [*([] if given.prompt is None else [given.prompt]), *words[end + 1 :]]
    if len(prompts) > 1:
        raise InvalidArgumentError("PROMPT: expected one; put it in quotes")
    given.prompt = _checked_text(prompts[0], "PROMPT") if prompts else None
    given.adapters = _adapters(given.adapter)
    given.layout = {option: getattr(given, option) for option in LAYOUT}
    _native.Layout.of(given.layout)
    _checked_text(given.system or "", "--system")
    for is_wrong, message in [
        (given.prompt == "", "PROMPT: it is empty; to chat, leave it out"),
        (given.max_new_tokens < 1, "--max-new-tokens: expected at least 1"),
        (not 0 <= (given.temperature or 0) < math.inf, "--temperature: expected a number from 0 up"),
        (not 0 <= (given.seed or 0) < 2**64, "--seed: expected a whole number from 0 up, of at most 64 bits"),
        (given.raw and given.system is not None, "--system: it needs the chat template, which --raw leaves out"),
    ]:
        if is_wrong:
            raise InvalidArgumentError(message)
    return given


def _open_chat(given: argparse.Namespace) -> Chat:
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(f"generate needs {' and '.join(missing)}; run: pip install 'moiety[transformers]'")
    import torch
    import transformers

    from ._transformers.chat import Chat

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # it logs files' contents without escaping them
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    loading = {
        "device": given.device,
        "cpu_layers": given.cpu_experts,
        "dtype": {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}.get(given.dtype),
        "quantize": given.quantize,
        "progress": sys.stderr.isatty(),
    }
    chat = Chat(given.model, given.adapters, not given.no_base, given.system, given.raw, loading, given.layout)
    if given.seed is not None:
        torch.manual_seed(given.seed)
    return chat


def _questions() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Ask something. Ctrl-D ends.", file=sys.stderr)
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield _checked_text(line.rstrip("\r\n"), "standard input")


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError:
        _say("cannot write to standard output")
        os._exit(1)  # at exit Python would try again


class _Printer:
    """Prints the answers in order as they grow. They are indented, so that no line of one passes for a heading."""

    def __init__(self) -> None:
        self._row = -1

    def __call__(self, row: int, name: str, more: str) -> None:
        if row != self._row:
            title = "base model" if name == _BASE else _shown(name).replace("\n", "\\n")
            _write(("\n\n" if row else "") + f"[{title}]\n  ")
            self._row = row
        _write(_shown(more).replace("\n", "\n  "))


def _report(reply: Reply, as_json: bool, limit: int) -> None:
    count = sum(answer.tokens for answer in reply.answers)
    if as_json:
        answers = [vars(answer) for answer in reply.answers]
        _write(json.dumps({"answers": answers, "seconds": reply.seconds}) + "\n")
        return
    _write("\n\n")
    cut = sum(not answer.finished for answer in reply.answers)
    print(
        f"{count} tokens in {reply.seconds:.2f} s: {count / reply.seconds:.1f} a second, in a batch of "
        f"{len(reply.answers)}" + (f"; {cut} cut off by --max-new-tokens {limit} or the model's context" * bool(cut)),
        file=sys.stderr,
    )


def _note(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"note: {message}")


def generate(words: list[str]) -> int:
    """Returns the exit status."""
    try:
        given = _parse(words)
    except InvalidArgumentError as error:
        _say(f"{error} (see --help)")
        return 2
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _note
            chat = _open_chat(given)
            for question in _questions() if given.prompt is None else [given.prompt]:
                reply = chat.ask(question, given.max_new_tokens, given.temperature, None if given.json else _Printer())
                _report(reply, given.json, given.max_new_tokens)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except Exception as error:  # a traceback would print what other libraries quote from files as it is
        _say(error if isinstance(error, Error) else f"{type(error).__name__}: {error}")
        return 1
    return 0
