"""Runs the model for one call of `generate`: the prompt as transformers does, and then each token from a graph."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ...common.grad_mode import changing_weights
from ...common.peft_layers import OutdatedGraphError
from ...common.usage import Usage
from ..turn import Turn
from . import cache as caches
from .graphs import FixedStep, Graphs
from .survey import Survey, survey

_TENSORS = ("input_ids", "position_ids")


def cache_name_in(keywords: dict[str, Any]) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in keywords else "past_key_values"


class Decoder:
    """If no graph can serve, at once or from some token on, it goes on with transformers' own steps."""

    def __init__(self, model: Any, turn: Turn, found: Survey, config: Any, keywords: dict[str, Any]) -> None:
        self._model, self._turn, self._found, self._config = model, turn, found, config
        self._keywords = keywords  # the model's, as transformers keeps them from step to step
        self._cache_name = cache_name_in(keywords)
        self.cache = keywords[self._cache_name]
        self._keeps_cache = config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)
        self._usage = Usage()
        self._step: FixedStep | None = None
        self._key: Hashable = None
        self._is_first_step = True
        self._replayed = 0  # steps that `_keywords` and `cache` lack

    def prefill(self, input_ids: Any) -> Any:
        turn = self._turn
        turn.local.usage = self._usage
        self._outputs = self._model._prefill(input_ids, self._config, self._keywords, is_first_iteration=True)
        turn.local.usage, self._stamp = Usage(), turn.stamp
        self._advance_keywords(1)
        return self._outputs.logits

    def _advance_keywords(self, tokens: int) -> None:
        for _ in range(tokens):
            self._keywords = self._model._update_model_kwargs_for_generation(self._outputs, self._keywords)

    def _inputs_for(self, input_ids: Any) -> dict[str, Any]:
        return dict(self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._keywords))

    def is_disturbed(self) -> bool:
        """Whether a callback has called or changed the model. Its pools may then hold other adapters."""
        return self._turn.stamp is not self._stamp or bool(self._turn.local.usage and self._turn.local.usage.ids)

    def can_run_ahead(self, is_watched: bool) -> bool:
        """Whether the next step is a mere replay. If anyone could tell that it has run, it must be possible to undo."""
        step = self._step
        if step is None or self.is_disturbed() or self._filled + self._replayed == step.cache.length:
            return False
        return step.cache.can_step_back or not (is_watched or self._keeps_cache)

    def step(self, input_ids: Any) -> Any:
        """The logits after the last of these tokens."""
        if self._is_first_step:
            self._is_first_step = False
            self._begin(input_ids)
        elif self._step is not None and self.is_disturbed():
            self._give_up("a callback has called or changed the model")
        elif self._step is not None and self._filled + self._replayed == self._step.cache.length:
            self._enter(self._leave())
        if self._step is not None and (logits := self._replay(self._step, input_ids)) is not None:
            return logits
        self._outputs = self._model(**self._inputs_for(input_ids), return_dict=True)
        self._advance_keywords(1)
        return self._outputs.logits

    def undo_step(self) -> None:
        """For a replay that was launched ahead. Only `finish` may follow, or a step that finds the model disturbed."""
        self._replayed -= 1

    def finish(self) -> None:
        if self._step is not None:
            if self._keeps_cache:
                caches.refill(self.cache, self._step.cache.states(self._filled + self._replayed))
            if self._step.tokens.is_cuda:  # whoever drops the graph need not know on which stream it ran
                torch.cuda.current_stream(self._step.tokens.device).synchronize()
            self._put_back()

    def _begin(self, input_ids: Any) -> None:
        inputs = self._inputs_for(input_ids)
        inputs.pop(self._cache_name, None)
        self._mask, self._inputs = inputs.pop("attention_mask", None), inputs
        self._filled = self.cache.get_seq_length()
        self._most = self._filled + self._config.max_length - input_ids.shape[1]
        if (obstacle := self._obstacle()) is not None:
            self._turn.decoding.reason = obstacle
            return
        if self._turn.graphs is None or self._turn.graphs.survey != self._found:
            self._turn.graphs = None  # first, so that the new ones get its streams
            self._turn.graphs = Graphs(self._found, self._model.device)
        self._graphs: Graphs = self._turn.graphs
        self._form = (
            tuple((name, it.shape if torch.is_tensor(it) else it) for name, it in inputs.items()),
            caches.form_of(self.cache),
            tuple(self._usage.in_torch),
            any(max(ids) >= 0 for ids in self._usage.ids.values()),
        )
        if (refusal := self._graphs.refusals.get(self._form)) is not None:
            self._turn.decoding.reason = refusal
            return
        states = caches.states_of(self.cache)
        caches.drop_tokens(self.cache)
        self._enter(states)

    def _obstacle(self) -> str | None:
        """Those that show only once the prompt has run."""
        device = self._model.device
        if self.is_disturbed():
            return "a callback has called or changed the model"
        for name, value in self._inputs.items():
            if name not in _TENSORS and not isinstance(value, int | float | str | None):
                return f"each of its steps takes {name}"
        if self._mask is not None and self._mask.shape != (len(self._inputs["input_ids"]), self._filled + 1):
            return "its attention mask does not have one entry for each token"
        if any(len(self._inputs["input_ids"]) % len(ids) for ids in self._usage.ids.values()):
            return "one of its adapted modules does not get equally many rows from each sequence"
        if any(torch.device(layer.device) != device for layer in self._usage.ids):
            return f"some of its experts are not on {device}"
        if not caches.is_even(self.cache):
            return "not all layers of its cache have an entry for each token"
        return caches.why_not_fixed(self.cache)

    def _enter(self, states: caches.States) -> None:
        """Moves the states into the step that has room for them, which is captured later if it is new."""
        filled = self._filled + self._replayed
        length = caches.rounded_length(filled, self._most)
        self._key = length, self._form
        step = self._graphs.take(self._key)
        if step is not None and not step.attributes.items() <= self._found.attributes.items():
            step.graph = None
        with changing_weights():
            if step is None or not self._usage.ids.keys() <= set(step.layers):
                # It keeps the layers of earlier calls, so that adapters with other targets can take turns.
                layers = dict.fromkeys([*(step.layers if step else ()), *self._usage.ids])
                cache = step.cache if step else caches.FixedCache(length, self.cache, self._model.device)
                step = FixedStep(cache, self._inputs, layers, adapted=self._form[-1])
            step.cache.fill(states, filled)
            step.choose(self._usage, self._mask)
        self._step, self._is_checked = step, False
        self._seek(step)

    def _seek(self, step: FixedStep) -> None:
        positions = self._inputs.get("position_ids")
        step.seek(self._filled + self._replayed, None if positions is None else positions + self._replayed)

    def _put_back(self) -> None:
        step, self._step = self._step, None
        assert step is not None
        self._graphs.put_back(self._key, step)

    def _leave(self) -> caches.States:
        assert self._step is not None
        states = self._step.cache.states(self._filled + self._replayed)
        self._put_back()
        return states

    def _give_up(self, reason: str) -> None:
        self._turn.decoding.reason = reason
        caches.refill(self.cache, self._leave())
        self._advance_keywords(self._replayed)

    def _replay(self, step: FixedStep, input_ids: Any) -> Any:
        """None if it has given up. Nothing else can change the model within its turn, so one check serves a call."""
        step.tokens.copy_(input_ids[:, -1:])
        if step.graph is None and not self._capture(step):
            return None
        assert step.graph is not None
        try:
            logits = step.graph.replay(checked=not self._is_checked)
        except OutdatedGraphError:
            step.graph = None
            if not self._capture(step):
                return None
            logits = step.graph.replay(checked=True)  # type: ignore[attr-defined]
        self._is_checked, self._replayed = True, self._replayed + 1
        return logits

    def _capture(self, step: FixedStep) -> bool:
        present = survey(self._model)
        if (present.tensors, present.attributes) != (self._found.tensors, self._found.attributes):
            self._give_up("it keeps state in its modules, outside the cache")
            return False
        try:
            step.capture(self._model, self._turn.local, self._cache_name, self._graphs, present)
        except torch.OutOfMemoryError:
            reason = "there was no memory for a graph"
        except Exception as error:  # a model's code can fail in any way over a cache that it was not written for
            reason = f"its step cannot be captured: {error or type(error).__name__}"
            self._graphs.refuse(self._form, reason)
        else:
            self._seek(step)
            return True
        self._give_up(reason)
        return False
