"""For `moiety generate`: one conversation for each adapter and one for the base model, all answered in one batch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import _native
from .._errors import BadFileError, InvalidArgumentError, blamed_on
from .._files import Repository, adapter_folder, base_of_adapter, local_folder, whole_model_files
from .api import load_model
from .common.names import BASE
from .load_model.checkpoint import Checkpoint

Listener = Callable[[int, str, str], None]
"""It gets an answer's row and name, and more of its text. The rows come in order."""


@dataclass(frozen=True)
class Answer:
    adapter: str
    text: str
    tokens: int
    finished: bool  # False if a limit on its length has ended it


@dataclass(frozen=True)
class Reply:
    answers: list[Answer]
    seconds: float


def _tokenizer(source: str, folder: Path, config: str) -> Any:
    """The one that was saved with a model or an adapter, or None."""
    files = ("tokenizer_config.json", "tokenizer.json")
    place: dict[str, Any] = {"pretrained_model_name_or_path": folder}
    if local_folder(source, None, "") is None:
        commit = folder.name  # as the hub's cache names it
        place = {"pretrained_model_name_or_path": source, "revision": commit}
        for file in files:
            Repository(source, commit, "", config).download_if_there(file)
    if not any((folder / file).exists() for file in files):
        return None
    with blamed_on(BadFileError, f"{source}: transformers cannot load its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(**place, trust_remote_code=False)


def _suit_whole_blocks(adapters: Iterable[Path], model: Path, layout: Mapping[str, Any]) -> bool:
    """`load_model` would tell this from its `adapters`, but it takes no layout for them."""
    return Checkpoint(model, None).for_adapters(adapters, _native.Layout.of(dict(layout))).block is not None


class _Conversation:
    def __init__(self, name: str, tokenizer: Any, system: str | None, raw: bool) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.is_raw = raw or not tokenizer.chat_template
        if self.is_raw and system is not None:
            raise InvalidArgumentError("--system: the tokenizer has no chat template")
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def prompt(self, question: str) -> list[int]:
        """Without a chat template there are no roles, so each question is continued by itself."""
        if self.is_raw:
            return list(self.tokenizer(question).input_ids)
        self.messages.append({"role": "user", "content": question})
        with blamed_on(BadFileError, "the tokenizer's chat template fails"):
            return list(self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True).input_ids)


class _Answers(transformers.StoppingCriteria):
    """Collects the new tokens, and ends each row at the stop tokens of its own tokenizer."""

    def __init__(self, conversations: list[_Conversation], stops: list[int], listener: Listener | None) -> None:
        self._conversations, self._listener = conversations, listener
        self._stops = [{*stops, it.tokenizer.eos_token_id} for it in conversations]
        self._tokens: list[list[int]] = [[] for _ in conversations]
        self._finished = [False] * len(conversations)
        self._row, self._told = 0, 0  # the answer that the listener is getting, and how many characters it has

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if not self._finished[row]:
                self._tokens[row].append(token)
                self._finished[row] = token in self._stops[row]
        self._tell(at_end=False)
        return torch.tensor(self._finished, device=input_ids.device)

    def _text(self, row: int) -> str:
        tokens = self._tokens[row][: -1 if self._finished[row] else None]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}  # which would alter told text
        return str(self._conversations[row].tokenizer.decode(tokens, **options))

    def _tell(self, at_end: bool) -> None:
        while self._listener is not None and self._row < len(self._tokens):
            is_whole, text = at_end or self._finished[self._row], self._text(self._row)
            text = text if is_whole else text.rstrip("\ufffd")  # the next token may complete that character
            self._listener(self._row, self._conversations[self._row].name, text[self._told :])
            if not is_whole:
                self._told = max(self._told, len(text))
                return
            self._row, self._told = self._row + 1, 0

    def end(self) -> list[Answer]:
        self._tell(at_end=True)
        return [
            Answer(it.name, self._text(row), len(self._tokens[row]), self._finished[row])
            for row, it in enumerate(self._conversations)
        ]


class Chat:
    def __init__(
        self,
        source: str,
        adapters: Mapping[str, str],
        with_base: bool,
        system: str | None,
        raw: bool,
        loading: Mapping[str, Any],
        layout: Mapping[str, Any],
    ) -> None:
        """`loading` has keywords of `load_model`, and `layout` of `load_adapter`. The slowest to load come last."""
        if (base := base_of_adapter(source, None, "")) is not None:
            source, adapters = base, {source: source, **adapters}
        if not (adapters or with_base):
            raise InvalidArgumentError("--no-base: there is no adapter either")
        folders = {name: adapter_folder(it, None, "") for name, it in adapters.items()}
        model_folder = whole_model_files(source, None, "")[0]
        for file in (model_folder / "config.json", *(it / "adapter_config.json" for it in folders.values())):
            if not file.is_file():
                raise BadFileError(f"{file}: there is no such file")
        # An adapter that was saved with a tokenizer may have tokens or a chat template that the base model lacks.
        own = {name: _tokenizer(it, folders[name], "adapter_config.json") for name, it in adapters.items()}
        own |= {BASE: None} if with_base else {}
        if None in own.values() and (shared := _tokenizer(source, model_folder, "config.json")) is None:
            raise BadFileError(f"{source}: it has no tokenizer")
        self._conversations = [
            _Conversation(name, shared if it is None else it, system, raw) for name, it in own.items()
        ]
        whole_blocks = not folders or _suit_whole_blocks(folders.values(), model_folder, layout)
        self._model = load_model(source, whole_blocks=whole_blocks, **loading)
        for name, folder in folders.items():
            self._model.load_adapter(folder, name, **layout)

    def ask(self, question: str, max_new_tokens: int, temperature: float | None, listener: Listener | None) -> Reply:
        model, prompts = self._model, [it.prompt(question) for it in self._conversations]
        length, context = max(map(len, prompts)), getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        if not all(prompts):
            raise InvalidArgumentError("the prompt has no tokens")
        if context and length >= context:
            raise InvalidArgumentError(f"the prompt has {length} tokens, and the model's context holds {context}")
        stops = model.generation_config.eos_token_id
        answers = _Answers(self._conversations, stops if isinstance(stops, list) else [stops], listener)
        sampling: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
        sampling |= {"temperature": temperature} if temperature else {}

        def padded(rows: list[list[int]]) -> Any:
            return torch.tensor([[0] * (length - len(row)) + row for row in rows], device=model.device)

        start = time.perf_counter()
        model.generate(
            input_ids=padded(prompts),
            attention_mask=padded([[1] * len(prompt) for prompt in prompts]),
            adapter_names=[it.name for it in self._conversations],
            max_new_tokens=min(max_new_tokens, context - length) if context else max_new_tokens,
            stopping_criteria=transformers.StoppingCriteriaList([answers]),
            num_beams=1,
            num_return_sequences=1,
            **sampling,
        )
        seconds = time.perf_counter() - start
        reply = Reply(answers.end(), seconds)
        for conversation, answer in zip(self._conversations, reply.answers, strict=True):
            conversation.messages.append({"role": "assistant", "content": answer.text})
        return reply
