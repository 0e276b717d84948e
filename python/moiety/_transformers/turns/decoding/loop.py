"""The loop of `generate` for greedy search and sampling, with the decode step replayed from a CUDA graph.

transformers still prepares the call, and takes this loop as a `custom_generate`. Its own loop asks the GPU whether all
sequences have ended, and only then prepares the next step, so the GPU idles in between. This one launches the next step
first, and reads the answer while that runs. Logits processors, stopping criteria and streamers see no difference.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ...._graphs import is_capturing
from ..entries import Entry
from . import capture
from .cache import why_not_fixed
from .decoder import Decoder, cache_name_in
from .survey import survey

_FEWEST_TOKENS = 8  # a capture costs several plain steps
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_STEPS_OF_GENERATE = ("generate", "_sample")


def _obstacle_in_call(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    model, turn = entry.module, entry.turn
    if not capture.CudaGraph.serves(model.device):
        return f"it is on {model.device}"
    if turn.tape is not None:
        return "its routing is being recorded or replayed"
    if turn.has_hooks:
        return "its layers have a hook"
    if turn.local.usage is not None or is_capturing():
        return "the call is within another one, or within a capture"
    kinds = [it for it in type(model).__mro__ if it is not GenerationMixin and not it.__module__.startswith("moiety.")]
    is_own = any(name in vars(kind) for kind in kinds for name in _STEPS_OF_GENERATE)
    if is_own or model.config.is_encoder_decoder or "prepare_inputs_for_generation" in vars(model):
        return "it generates in a way of its own"
    if len(arguments) > 2:
        return "the call gives options by position"
    for name in ("custom_generate", "assistant_model"):
        if keywords.get(name) is not None:
            return f"the call has {name}"
    options = dict(keywords)
    given = arguments[1] if arguments[1:] else options.pop("generation_config", None)
    config, _ = model._prepare_generation_config(given, **options)
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"the call uses {mode.value}"
    for name in ("cache_implementation", "is_assistant", *_OUTPUTS):
        if getattr(config, name, None) or keywords.get(name):
            return f"the call has {name}"
    return None


def _keep_mode_keywords(entry: Entry, method: Any, custom: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """transformers would withhold the streamer and the tokenizer from a `custom_generate`."""
    return method(None if isinstance(custom, _Loop) else custom, *arguments, **keywords)


@torch.compiler.disable
def with_graphs(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the `generate` of one of transformers' models."""
    turn, keywords = entry.turn, dict(keywords)
    is_wanted = keywords.pop("cuda_graphs", turn.cuda_graphs)
    turn.decoding.reason = _obstacle_in_call(entry, arguments, keywords) if is_wanted else "cuda_graphs is off"
    if turn.decoding.reason is not None:
        return keywords
    entry.replace("_extract_generation_mode_kwargs", _keep_mode_keywords)
    return keywords | {"custom_generate": _Loop(entry)}


class _Readback:
    """Brings small tensors to the host without waiting for work that is launched after them."""

    def __init__(self, *tensors: Any) -> None:
        self._copies = [it.to("cpu", non_blocking=it.is_cuda) for it in tensors]
        self._event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Any]:
        if self._event is not None:
            self._event.synchronize()
        return self._copies


class _Loop:
    def __init__(self, entry: Entry) -> None:
        self._turn = entry.turn

    def _obstacle(self, input_ids: Any, config: Any, keywords: dict[str, Any]) -> str | None:
        if keywords.get("synced_gpus"):
            return "the call has synced_gpus"
        if not config.use_cache or (cache := keywords.get(cache_name_in(keywords))) is None:
            return "it runs without a cache"
        if config.max_length - input_ids.shape[1] < _FEWEST_TOKENS:
            return f"the call asks for fewer than {_FEWEST_TOKENS} tokens"
        return why_not_fixed(cache)

    @torch.compiler.disable
    def __call__(self, model: Any, input_ids: Any, **keywords: Any) -> Any:
        turn, config = self._turn, keywords["generation_config"]
        turn.decoding.reason = self._obstacle(input_ids, config, keywords) or (found := survey(model)).obstacle
        if turn.decoding.reason is not None:
            return type(model)._sample(model, input_ids, **keywords)
        processors, criteria = keywords.pop("logits_processor"), keywords.pop("stopping_criteria")
        streamer = keywords.pop("streamer", None)
        for name in ("generation_config", "synced_gpus", "tokenizer", "assistant_tokenizer"):
            keywords.pop(name, None)
        decoder = Decoder(model, turn, found, config, keywords)
        try:
            result = _decode(decoder, input_ids, processors, criteria, config, streamer)
        finally:
            decoder.finish()
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return result["sequences"]
        cache: Any = {cache_name_in(keywords): decoder.cache}
        return GenerateDecoderOnlyOutput(**result, **cache)


def _sample(scores: Any) -> Any:
    with capture.not_capturing:  # as another model may be, on another thread
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def _decode(decoder: Decoder, sequences: Any, processors: Any, criteria: Any, config: Any, streamer: Any) -> Any:
    kept: dict[str, Any] = {
        name: () if config.return_dict_in_generate and getattr(config, f"output_{name}") else None
        for name in ("scores", "logits")
    }
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = config._pad_token_tensor.to(sequences.device) if pads else None
    ended = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    output = decoder.prefill(sequences)
    while True:
        logits = output[:, -1].to(sequences.device, torch.float32, copy=True)
        scores = processors(sequences, logits)
        for name, values in (("scores", scores), ("logits", logits)):
            if kept[name] is not None:
                kept[name] += (values,)
        tokens = _sample(scores) if config.do_sample else scores.argmax(-1)
        if padding is not None:
            tokens = torch.where(ended, padding, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=-1)
        ended = ended | criteria(sequences, kept["scores"])
        readback = _Readback(ended, *([] if streamer is None else [tokens]))

        is_last = sequences.shape[1] >= config.max_length
        is_ahead = not is_last and decoder.can_run_ahead(is_watched=streamer is not None)
        if is_ahead:
            output = decoder.step(sequences)
        ended_on_host, *tokens_on_host = readback.wait()
        if streamer is not None:
            streamer.put(tokens_on_host[0].clone())  # out of pinned memory, which is scarce
        has_ended = bool(ended_on_host.all())
        if is_ahead and (has_ended or decoder.is_disturbed()):
            decoder.undo_step()
            is_ahead = False
        if has_ended:
            return {"sequences": sequences, **kept}
        if not is_ahead:
            output = decoder.step(sequences)
