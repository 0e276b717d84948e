"""Threads that share a whole model, and calls and changes that fail: each tenant gets its own answer."""

import contextlib
import copy
import faulthandler
import inspect
import io
import itertools
import multiprocessing
import random
import shutil
import sys
import threading

import peft
import pytest
import torch
from helpers import NEEDS_GPU, token_error
from models import BASE, plain
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file, save_file
from tenants import (
    KINDS,
    PATIENCE,
    answer,
    decoder_of,
    disable_for_a_call,
    elsewhere,
    folders,
    inner_answers,
    meanwhile,
    paused_halfway,
    peft_answers,
    prompts,
    serving,
    start,
    whose,
)

import moiety

pytestmark = pytest.mark.filterwarnings("ignore::moiety.AssumptionWarning", "ignore:Adapter .* was active")
STRIDE = 40  # the interruptions are up to so many steps apart
BOTH_KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])


@pytest.fixture(params=KINDS)
def model(request):
    peft_answers()
    return serving(request.param)


def test_calls_do_not_get_the_names_of_one_in_progress(model):
    alone = inner_answers(model)
    with paused_halfway(model, lambda: answer(model, "blue")) as blue:
        others = [meanwhile(answer, model, name) for name in (BASE, "red", None)]
        inner = meanwhile(inner_answers, model)
    assert [whose(each.result(PATIENCE)) for each in (blue, *others)] == ["blue", BASE, "red", "red"]
    torch.testing.assert_close(inner.result(PATIENCE), alone, rtol=0, atol=0)


def negate_exclusively(model):
    with moiety.exclusive(model), torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.neg_()


CHANGES = {
    "replace": lambda model: model.load_adapter(folders()["rose"], "red"),
    "delete": lambda model: model.delete_adapter("red"),
    "set_adapter": lambda model: model.set_adapter("blue"),
    "disable_adapter": disable_for_a_call,
    "load_state_dict": lambda model: model.load_state_dict({key: -it for key, it in model.state_dict().items()}),
    "exclusive": negate_exclusively,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_waits_for_the_call_in_progress(model, change):
    with paused_halfway(model, lambda: answer(model)) as call:
        changed = meanwhile(CHANGES[change], model)
    assert whose(call.result()) == "red"
    changed.result(PATIENCE)


def test_a_hotswap_waits_for_the_call_in_progress():
    model = serving("accelerate")
    with paused_halfway(model, lambda: answer(model)) as call:
        swapped = meanwhile(hotswap_adapter, model, folders()["rose"], "red", "cpu")
    swapped.result(PATIENCE)
    assert (whose(call.result()), whose(answer(model))) == ("red", "rose")


def test_generate_is_one_turn(model):
    def generate():
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(input_ids=prompts(model), **options).logits)

    alone = generate()
    with paused_halfway(model, generate) as call:
        changed = meanwhile(CHANGES["replace"], model)
    changed.result(PATIENCE)
    assert torch.equal(call.result(), alone)
    assert whose(answer(model)) == "rose"


def test_a_busy_thread_does_not_keep_others_out(model):
    calls, done = itertools.count(), threading.Event()

    def serve():
        while not done.is_set():
            answer(model, "blue")
            next(calls)

    busy = start(serve)
    for _ in range(20):
        model.set_adapter("red")
    done.set()
    busy.result(PATIENCE)
    assert next(calls) < 100


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_a_call_that_raises_leaves_nothing_behind(model, error):
    def fail(*_):
        raise error

    with decoder_of(model).layers[1].register_forward_pre_hook(fail):
        for call in (model, model.forward, model.generate):
            with pytest.raises(error), torch.no_grad():
                call(input_ids=prompts(model), adapter_names=["blue"])
        with pytest.raises(error), model.disable_adapter():
            answer(model)
    assert whose(answer(model)) == whose(elsewhere(answer, model)) == "red"


def interrupted(function, step):
    """Raises KeyboardInterrupt where Python could, at a start or return of a call in moiety. False past the last."""
    steps = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_code.co_filename.startswith(moiety.__path__[0])
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if ours and (event == "c_return" or (event == "call" and not is_generator)) and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@BOTH_KINDS
def test_an_interrupted_call_leaves_nothing_behind(kind):
    model, stride = serving(kind), random.Random(0)
    assert whose(answer(model, "blue")) == "blue"
    step = 0
    while interrupted(lambda: answer(model, "blue"), step):
        assert whose(elsewhere(answer, model)) == whose(answer(model)) == "red", step
        step += stride.randint(1, STRIDE)
    assert step > 100


@pytest.mark.parametrize(("kind", "new"), [("accelerate", "rose"), ("load_model", "rose"), ("load_model", "green")])
def test_an_interrupted_replacement_leaves_the_old_adapter_or_the_new(kind, new):
    model, stride, seen = serving(kind), random.Random(0), set()
    step = 0
    while interrupted(lambda: model.load_adapter(folders()[new], "red"), step):
        seen.add(whose(elsewhere(answer, model)))
        assert seen <= {"red", new}, step
        model.load_adapter(folders()["red"], "red")
        step += stride.randint(1, 3 * STRIDE)
    while new not in seen:  # few steps follow the switch to the new one, and the strides may have passed them all
        model.load_adapter(folders()["red"], "red")
        step -= 5
        if interrupted(lambda: model.load_adapter(folders()[new], "red"), step):
            assert whose(answer(model)) == new, step
            seen.add(new)
    assert seen == {"red", new}
    assert whose(answer(model, "blue")) == "blue"


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Its last tensor has the wrong shape."""
    folder = shutil.copytree(folders()["rose"], tmp_path_factory.mktemp("broken") / "adapter")
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(tensors | {max(tensors): tensors[max(tensors)][1:].clone()}, folder / "adapter_model.safetensors")
    return folder


def test_a_load_that_fails_changes_nothing(model, broken):
    parameters = len(list(model.parameters()))
    for name in ("red", "new"):
        with pytest.raises((moiety.BadFileError, RuntimeError), match=r"size mismatch|shape"):
            model.load_adapter(broken, name)
    assert whose(answer(model)) == "red"
    assert len(list(model.parameters())) == parameters
    with pytest.raises(moiety.InvalidArgumentError, match="'new'"):
        answer(model, "new")


def test_a_state_dict_that_does_not_fit_changes_nothing(broken):
    model = serving("accelerate")
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.set_peft_model_state_dict(model, load_file(broken / "adapter_model.safetensors"), "red")
    assert whose(answer(model)) == "red"


def test_a_hotswap_that_fails_changes_nothing(tmp_path):
    model, folder = serving("accelerate"), shutil.copytree(folders()["rose"], tmp_path / "adapter")
    tensors = load_file(folder / "adapter_model.safetensors")
    last = max(key for key in tensors if "lora_A" in key)
    save_file(tensors | {last: tensors[last][1:, 1:].clone()}, folder / "adapter_model.safetensors")
    config = peft.LoraConfig.from_pretrained(folder)
    config.lora_alpha *= 2
    config.save_pretrained(folder)
    with pytest.raises(RuntimeError, match="size"):
        hotswap_adapter(model, folder, "red", "cpu")
    assert whose(answer(model)) == "red"


def test_running_out_of_memory_in_the_last_layer_keeps_the_old_adapter(monkeypatch):
    model = serving("load_model")
    first, last = (layer.mlp.layer for layer in model.model.layers)
    before = first.adapters, first.adapter_bytes()

    def refuse(adapter):
        raise moiety.OutOfMemoryError

    monkeypatch.setattr(last, "_stage_adapter", refuse)
    with pytest.raises(moiety.OutOfMemoryError):
        model.load_adapter(folders()["green"], "red")
    assert whose(answer(model)) == "red"
    assert (first.adapters, first.adapter_bytes()) == before


def test_what_cannot_honour_names_refuses_them(model):
    decoder, x, names = decoder_of(model), torch.ones(1, 4, 64), {"adapter_names": ["blue"]}
    for attempt in [
        lambda: decoder(prompts(model), **names),
        lambda: decoder.layers[0](x, position_embeddings=decoder.rotary_emb(x, torch.arange(4)[None]), **names),
        lambda: decoder.layers[0].mlp(x, **names),
    ]:
        with pytest.raises(moiety.Error, match="adapter_names: "):
            attempt()


def test_an_adapter_type_that_peft_cannot_mix_is_refused():
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    model = moiety.accelerate(peft.get_peft_model(plain("qwen3_moe"), config).eval())
    with pytest.raises(moiety.UnsupportedError, match=r"adapter_names: .*IA3Model"):
        answer(model, BASE)


def test_accelerating_the_model_inside_pefts_covers_that_too():
    model = serving("peft")
    moiety.accelerate(model.get_base_model())
    with paused_halfway(model, lambda: answer(model, "blue")) as blue:
        other = meanwhile(answer, model, BASE)
    assert (whose(blue.result()), whose(other.result(PATIENCE))) == ("blue", BASE)


def test_peft_over_experts_implementation():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(plain("qwen3_moe", experts_implementation="moiety"), config).eval()
    adapted = answer(model)
    assert whose(adapted) is None
    with paused_halfway(model, lambda: answer(model, "default")) as call:
        other = meanwhile(answer, model, BASE)
    torch.testing.assert_close(call.result(), adapted)
    assert whose(other.result(PATIENCE)) == BASE


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_nothing_of_another_threads_call(duplicate):
    model = serving("accelerate")

    def call():
        with model.disable_adapter():
            return answer(model)

    for busy in (lambda: answer(model, "blue"), call):
        with paused_halfway(model, busy):
            decoder_of(model).layers[1]._forward_pre_hooks.clear()  # the pause cannot be copied
            twin = duplicate(model)
            assert [whose(elsewhere(answer, twin, name)) for name in (None, "blue")] == ["red", "blue"]
    with paused_halfway(twin, lambda: answer(twin, "blue")):
        other = meanwhile(answer, twin)
    assert whose(other.result(PATIENCE)) == "red"
    assert moiety.accelerated_layers(twin)


def serve_in_a_child(model):
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
    assert whose(answer(model)) == "red"
    on_the_cpu = {"torch_device": "cpu"} if isinstance(model, peft.PeftModel) else {}  # a child cannot use CUDA
    model.load_adapter(folders()["green"], "green", **on_the_cpu)
    assert whose(elsewhere(answer, model, "green")) == "green"


@BOTH_KINDS
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_has_the_turn(kind):
    model = serving(kind)
    peft_answers()

    def call():
        with model.disable_adapter():
            return answer(model, "blue")

    with paused_halfway(model, call):
        waiting = meanwhile(answer, model)
        child = multiprocessing.get_context("fork").Process(target=serve_in_a_child, args=(model,))
        child.start()
        child.join()
    assert (child.exitcode, whose(waiting.result(PATIENCE))) == (0, "red")


@NEEDS_GPU
@BOTH_KINDS
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_data_loader_forks_beside_a_model_on_the_gpu(kind):
    model = serving(kind, "cuda")
    before = answer(model)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
    assert torch.equal(answer(model), before)


@BOTH_KINDS
@pytest.mark.parametrize("way", ["torch.compile", "compile", "function"])
def test_compiled_code_does_not_get_the_names_of_a_call_in_progress(kind, way):
    torch.compiler.reset()
    model, options = serving(kind), {"fullgraph": True, "backend": "eager"}
    if way == "compile":
        model.compile(**options)
    fast = {
        "torch.compile": torch.compile(model, **options),
        "compile": model,
        "function": torch.compile(lambda input_ids: model(input_ids=input_ids), **options),
    }[way]
    call = torch.no_grad()(lambda: fast(input_ids=prompts(model)).logits)
    assert whose(call()) == "red"

    def eager_blue():
        with torch.no_grad():
            return model.forward(input_ids=prompts(model), adapter_names=["blue"]).logits

    with paused_halfway(model, eager_blue) as blue:
        decoder_of(model).layers[1]._forward_pre_hooks.clear()  # the pause cannot be compiled
        other = meanwhile(call)
    assert (whose(blue.result()), whose(other.result(PATIENCE))) == ("blue", "red")


@BOTH_KINDS
def test_a_change_waits_for_a_compiled_model(kind):
    torch.compiler.reset()
    model, changes = serving(kind), []

    def backend(graph, _):
        def run(*inputs):
            changes.append(meanwhile(CHANGES["replace"], model))
            return graph(*inputs)

        return run

    assert whose(answer(torch.compile(model, fullgraph=True, backend=backend))) == "red"
    changes[0].result(PATIENCE)
    assert whose(answer(model)) == "rose"


@BOTH_KINDS
def test_a_compiled_function_raises_if_another_thread_changes_the_model_under_it(kind):
    torch.compiler.reset()
    model, changes, graphs = serving(kind), [], []

    def backend(graph, _):
        def run(*inputs):
            while changes:
                elsewhere(changes.pop(), model)
            return graph(*inputs)

        graphs.append(graph)
        return run

    fast = torch.compile(lambda input_ids: model(input_ids=input_ids).logits, fullgraph=True, backend=backend)
    with torch.no_grad():
        assert whose(fast(prompts(model))) == "red"
        changes.append(CHANGES["replace"])
        with pytest.raises(moiety.InvalidArgumentError, match="exclusive"):
            fast(prompts(model))
        assert whose(fast(prompts(model))) == "rose"
        assert len(graphs) == 1
        model.set_adapter("red")
        elsewhere(model.set_adapter, "blue")
        with moiety.exclusive(model):
            assert whose(fast(prompts(model))) == "rose"


class Service:
    """Tenants' threads use one model, while another replaces red, and loads and deletes guest."""

    ROUNDS = 12

    def __init__(self, kind, device, broken):
        self.on_gpu, self.broken = device == "cuda", broken
        # Without graphs the pool is also too small for all tenants.
        options = {"max_adapters": 2} if kind == "accelerate" and not self.on_gpu else {}
        self.model = serving(kind, device, **options)
        self.x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)).to(device, self.model.dtype)
        self.requests = [self.forward, self.generate, self.choose, self.disable]
        # Each name's adapters so far, with None while it is deleted, and how many of those are surely in place.
        self.history = {"red": ["red"], "blue": ["blue"], BASE: [BASE], "guest": [None]}
        self.settled = dict.fromkeys(self.history, 1)
        self.alone = self._answers_alone(serving(kind, device))

    def _answers_alone(self, model):
        model.load_adapter(folders()["rose"], "rose")
        model.load_adapter(folders()["green"], "green")
        names = (*folders(), BASE)
        with torch.no_grad():
            requests = (*self.requests, self.step)
            return {(request.__name__, name): request(model, name).cpu() for request in requests for name in names}

    def forward(self, model, name):
        return model(input_ids=prompts(model, 2), adapter_names=[name, "blue"]).logits

    def generate(self, model, name):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(input_ids=prompts(model), adapter_names=[name], **options).logits)

    def choose(self, model, name):
        if name == BASE:
            return self.disable(model, name)
        model.set_adapter(name)
        return model(input_ids=prompts(model)).logits

    def disable(self, model, name):
        with model.disable_adapter():
            return model(input_ids=prompts(model)).logits

    def step(self, model, name):
        """What a graph captures: attention's adapter and the experts', in every layer."""
        with moiety.exclusive(model), model.disable_adapter() if name == BASE else contextlib.nullcontext():
            if name != BASE:
                model.set_adapter(name)
            parts = [(layer.self_attn.q_proj, layer.mlp) for layer in decoder_of(model).layers]
            return torch.cat([part(self.x) for pair in parts for part in pair], -1)

    def captured(self, name):
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            self.step(self.model, name)
            with torch.cuda.graph(graph):
                output = self.step(self.model, name)

        def step(model, name):
            graph.replay()
            return output.clone()

        return step

    def check(self, request, name):
        first = self.settled[name] - 1
        try:
            result = request(self.model, name).cpu()
        except moiety.InvalidArgumentError:
            assert None in self.history[name][first:]
            return
        allowed = [self.alone[request.__name__, each] for each in self.history[name][first:] if each is not None]
        if self.on_gpu:
            assert any(token_error(result, each) < 0.01 for each in allowed), (request.__name__, name)
        else:
            assert any(torch.equal(result, each) for each in allowed), (request.__name__, name)

    def on_own_stream(self, work, seed, *arguments):
        stream = torch.cuda.stream(torch.cuda.Stream()) if self.on_gpu else contextlib.nullcontext()
        with stream, torch.no_grad():
            draw = random.Random(seed)
            for _ in range(self.ROUNDS):
                work(draw, *arguments)

    def serve(self, draw, name, requests):
        self.check(draw.choice(requests), name)

    def fail(self, draw):
        name = draw.choice(["red", "blue"])
        with pytest.raises((ValueError, RuntimeError, moiety.Error)):
            draw.choice(
                [
                    lambda: self.model(input_ids=prompts(self.model, 2), adapter_names=[name] * 3),
                    lambda: self.model(input_ids=prompts(self.model), adapter_names=["typo"]),
                    lambda: self.model(
                        input_ids=prompts(self.model), labels=prompts(self.model, 3), adapter_names=[name]
                    ),
                    lambda: self.model.load_adapter(self.broken, name),
                ]
            )()

    def change(self, draw):
        name = draw.choice(["red", "guest"])
        history = self.history[name]
        if name == "red":
            history.append("rose" if history[-1] == "red" else "red")
        else:
            history.append(draw.choice(["green", "rose"]) if history[-1] is None else None)
        if history[-1] is None:
            self.model.delete_adapter(name)
        else:
            self.model.load_adapter(folders()[history[-1]], name)
        self.settled[name] = len(history)


@BOTH_KINDS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_every_answer_is_the_tenants_own_while_others_load_replace_delete_and_fail(kind, device, broken):
    service = Service(kind, device, broken)
    jobs = [(service.change,), (service.fail,), (service.serve, "guest", [service.forward, service.generate])]
    for name in ("red", "blue", BASE):
        step = service.captured(name) if service.on_gpu else service.step
        jobs.append((service.serve, name, [*service.requests, step, step]))
    if service.on_gpu:
        torch.cuda.synchronize()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        futures = [start(service.on_own_stream, work, seed, *rest) for seed, (work, *rest) in enumerate(jobs)]
        for future in futures:
            future.result(3 * PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    assert {"rose", None} < {*service.history["red"], *service.history["guest"][1:]}
