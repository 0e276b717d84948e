"""Whom `set_adapter` and the other switches affect: threads, pools' jobs, asyncio tasks and batching managers."""

import asyncio
import contextvars
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import peft.functional
import pytest
import torch
from helpers import NEEDS_GPU
from models import BASE, plain
from tenants import (
    KINDS,
    PATIENCE,
    answer,
    batching,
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
BOTH_KINDS = pytest.mark.parametrize("kind", ["accelerate", "load_model"])


@pytest.fixture(params=KINDS)
def model(request):
    peft_answers()
    return serving(request.param)


def gets(model, name=None):
    return whose(answer(model, name))


def ask(pool, function, *arguments):
    return pool.submit(function, *arguments).result(PATIENCE)


def test_a_thread_keeps_its_choice_and_one_without_follows_the_latest(model):
    with ThreadPoolExecutor(1) as red, ThreadPoolExecutor(1) as blue:
        ask(red, model.set_adapter, "red")
        ask(blue, model.set_adapter, "blue")
        assert [ask(pool, gets, model) for pool in (red, red, blue, red, blue)] == ["red", "red", "blue", "red", "blue"]
        assert elsewhere(gets, model) == "blue"
        ask(red, model.set_adapter, "red")
        assert (elsewhere(gets, model), ask(blue, gets, model)) == ("red", "blue")


def test_jobs_keep_the_choice_and_the_block_that_they_were_started_with(model):
    jobs, threads, answers, names = [], [], {}, ["red", "blue", BASE]
    model.register_forward_hook(lambda *call: answers.update({threading.current_thread().name: whose(call[2].logits)}))

    def streamed(name):
        thread = threading.Thread(target=model, kwargs={"input_ids": prompts(model)}, name=name)
        threads.append(thread)
        thread.start()

    def start_jobs(name):
        jobs.append(pool.submit(lambda: (gets(model), gets(model), streamed(f"of a job {name}"))[:2]))
        streamed(name)

    with ThreadPoolExecutor(2) as pool, moiety.exclusive(model):  # so no job runs before the last choice
        for name in names[:2]:
            model.set_adapter(name)
            start_jobs(name)
        with model.disable_adapter():
            start_jobs(BASE)
        model.set_adapter("red")
    for thread in threads:
        thread.join(PATIENCE)
    assert [job.result() for job in jobs] == [(name, name) for name in names]
    assert [answers[name] for name in names] == [answers[f"of a job {name}"] for name in names] == names


def test_a_tenants_helper_thread_is_not_moved_by_another_tenant(model):
    with ThreadPoolExecutor(1) as other:

        def helper():
            first = gets(model)
            ask(other, model.set_adapter, "red")
            return first, gets(model)

        def tenant():
            model.set_adapter("blue")
            return elsewhere(helper)

        ask(other, model.set_adapter, "red")
        assert elsewhere(tenant) == ("blue", "blue")


def test_a_worker_follows_the_thread_that_started_it(model):
    jobs, answers = queue.Queue(), queue.Queue()
    model.set_adapter("red")
    worker = start(lambda: [answers.put(gets(model)) for _ in iter(jobs.get, None)])
    for name in ("blue", "red", "blue"):
        model.set_adapter(name)
        jobs.put(True)
        assert answers.get(timeout=PATIENCE) == name
    jobs.put(None)
    worker.result(PATIENCE)


def test_one_request_of_a_server_can_switch_it_for_those_that_do_not_choose(model):
    model.set_adapter("red")

    async def request(name=None):
        if name is not None:
            model.set_adapter(name)
        return await asyncio.to_thread(gets, model)

    async def server():
        return [await asyncio.create_task(request(name)) for name in (None, "blue", None)]

    assert elsewhere(asyncio.run, server()) == ["red", "blue", "blue"]


def test_asyncio_tasks_keep_their_choices(model):
    async def tenant(name):
        model.set_adapter(name)
        await asyncio.sleep(0)
        return gets(model), await asyncio.to_thread(gets, model), gets(model)

    async def both():
        return await asyncio.gather(tenant("red"), tenant("blue"))

    assert asyncio.run(both()) == [("red",) * 3, ("blue",) * 3]


def test_a_task_can_choose_in_a_job_and_start_jobs_for_several_choices(model):
    async def tenant(name, everyone):
        await asyncio.to_thread(model.set_adapter, name)
        everyone.append(name)
        while len(everyone) < 2:
            await asyncio.sleep(0.001)
        return await asyncio.to_thread(gets, model)

    def later(go):
        assert go.wait(PATIENCE)
        return gets(model)

    async def server():
        everyone, go, jobs = [], threading.Event(), []
        tenants = await asyncio.gather(tenant("red", everyone), tenant("blue", everyone))
        for name in ("red", "blue"):
            model.set_adapter(name)
            jobs.append(asyncio.create_task(asyncio.to_thread(later, go)))
            await asyncio.sleep(0)
        go.set()
        return tenants, await asyncio.gather(*jobs)

    assert asyncio.run(server()) == (["red", "blue"], ["red", "blue"])


def test_a_program_with_one_thread_sees_what_its_coroutine_chose(model):
    async def choose():
        model.set_adapter("blue")

    model.set_adapter("red")
    asyncio.run(choose())
    assert gets(model) == "blue"


def test_a_generators_block_holds_wherever_it_is_resumed(model):
    def stream():
        with model.disable_adapter():
            yield from (gets(model) for _ in range(2))
        yield gets(model)

    steps = stream()
    got = [(elsewhere(contextvars.Context().run, next, steps), gets(model)) for _ in range(3)]
    assert got == [(BASE, "red"), (BASE, "red"), ("red", "red")]


def test_a_jobs_choice_does_not_stay_with_its_worker(model):
    with ThreadPoolExecutor(2) as pool:
        ask(pool, model.set_adapter, "blue")
        elsewhere(model.set_adapter, "red")
        assert {ask(pool, gets, model) for _ in range(4)} == {"red"}


def test_disable_adapter_covers_its_own_thread_and_what_that_starts(model):
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as shared:
        inside, leave = threading.Event(), threading.Event()

        def disabled():
            with model.disable_adapter():
                got = [gets(model), gets(model, "blue"), elsewhere(gets, model), ask(shared, gets, model)]
                inside.set()
                assert leave.wait(PATIENCE)
                return [*got, gets(model)]

        future = other.submit(disabled)
        assert inside.wait(PATIENCE)
        # The block has started this pool's worker, which must not keep it for others' jobs.
        outside = [gets(model), gets(model, "blue"), ask(shared, gets, model)]
        disable_for_a_call(model)
        leave.set()
        assert (future.result(PATIENCE), outside) == ([BASE] * 5, ["red", "blue", "red"])
        assert ask(shared, gets, model) == ask(other, gets, model) == "red"


def test_disabling_without_a_block_is_a_choice_too(model):
    is_peft = isinstance(model, peft.PeftModel)
    disable = model.disable_adapter_layers if is_peft else model.disable_adapters
    enable = model.enable_adapter_layers if is_peft else model.enable_adapters
    with ThreadPoolExecutor(1) as base, ThreadPoolExecutor(1) as blue:
        ask(blue, model.set_adapter, "blue")
        ask(base, model.set_adapter, "red")
        ask(base, disable)
        assert [ask(pool, gets, model) for pool in (blue, base, blue)] == ["blue", BASE, "blue"]
        assert (elsewhere(gets, model), elsewhere(gets, model, "blue")) == (BASE, "blue")
        ask(base, enable)
        assert [ask(pool, gets, model) for pool in (blue, base)] == ["blue", "red"]


def test_a_thread_is_told_its_own_active_adapter(model):
    def active():
        with moiety.exclusive(model):
            return model.active_adapters if isinstance(model, peft.PeftModel) else model.active_adapters()

    model.set_adapter("red")
    elsewhere(model.set_adapter, "blue")
    assert (active(), elsewhere(active)) == (["red"], ["blue"])


def test_adapters_from_transformers_own_load_adapter():
    model = plain("qwen3_moe")
    for name in ("red", "blue"):
        model.load_adapter(str(folders()[name]), name)
    model.set_adapter("red")
    expected = {"red": answer(model)}
    model.set_adapter("blue")
    expected["blue"] = answer(model)
    moiety.accelerate(model).set_adapter("red")
    elsewhere(model.set_adapter, "blue")
    torch.testing.assert_close({"red": answer(model), "blue": elsewhere(answer, model)}, expected, atol=1e-3, rtol=0)
    assert not torch.allclose(*expected.values(), atol=1e-2)


def test_another_threads_merge_does_not_reach_this_ones_adapter():
    model = serving("accelerate")
    model.set_adapter("red")
    elsewhere(lambda: (model.set_adapter("blue"), model.merge_adapter()))
    assert (gets(model), elsewhere(gets, model)) == ("red", "blue")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_sampler_does_not_disturb_a_trainer(reentrant):
    model = serving("accelerate").train()
    model.set_adapter("red")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()

    def sample():
        model.set_adapter("blue")
        with model.disable_adapter():
            answer(model)
        answer(model)

    def gradients(meanwhile):
        model.zero_grad()
        loss = model(input_ids=prompts(model), use_cache=False).logits.sum()
        meanwhile()
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}

    alone = gradients(lambda: None)
    assert len(alone) == 16
    torch.testing.assert_close(gradients(lambda: elsewhere(sample)), alone, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_checkpointed_step_can_be_exclusive(device):
    model = serving("accelerate", device).train()
    model.set_adapter("red")
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        with moiety.exclusive(model):
            model(input_ids=prompts(model), use_cache=False).logits.sum().backward()

    elsewhere(step)
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 16


def test_prompt_tuning_is_a_choice_too():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(plain("qwen3_moe"), config, "red")
    model.add_adapter("blue", config)
    red = answer(moiety.accelerate(model.eval()))
    model.set_adapter("red")
    assert not torch.allclose(elsewhere(lambda: (model.set_adapter("blue"), answer(model)))[1], red)
    with torch.no_grad():
        assert torch.equal(model.forward(input_ids=prompts(model)).logits, red)


def test_a_deletion_is_not_passed_over_by_a_merge_or_a_choice_of_several():
    model = serving("accelerate")
    model.base_model.set_adapter(["red", "blue"])
    elsewhere(lambda: (model.set_adapter("blue"), model.delete_adapter("red")))
    for attempt in (lambda: answer(model), model.merge_and_unload):
        with pytest.raises(moiety.InvalidArgumentError, match="'red'"):
            attempt()


def test_a_choice_survives_a_switch_that_fails_and_one_that_goes_round_the_model():
    model = serving("accelerate")
    model.set_adapter("red")
    with pytest.raises(ValueError, match="typo"):
        model.set_adapter("typo")
    assert gets(model) == "red"
    peft.functional.set_adapter(model, "blue")
    assert gets(model) == "blue"
    elsewhere(model.set_adapter, "red")
    assert gets(model) == "blue"


def test_no_other_adapter_takes_the_place_of_an_active_one_that_is_deleted(model):
    elsewhere(model.delete_adapter, "red")
    model.load_adapter(folders()["green"], "green")
    for call in (answer, inner_answers):
        with pytest.raises(moiety.InvalidArgumentError, match="'red'"):
            call(model)
    assert gets(model, "green") == "green"
    disable_for_a_call(model)
    model.set_adapter("blue")
    assert gets(model) == "blue"


def test_a_choice_does_not_pass_to_a_later_adapter_of_the_same_name(model):
    model.set_adapter("red")

    def replace():
        model.set_adapter("blue")
        model.delete_adapter("red")
        model.load_adapter(folders()["green"], "red")
        return gets(model)

    assert elsewhere(replace) == "blue"
    with pytest.raises(moiety.InvalidArgumentError, match="'red'"):
        answer(model)


@BOTH_KINDS
def test_a_choice_does_not_keep_its_model_alive(kind):
    model = serving(kind)
    model.set_adapter("blue")
    disable_for_a_call(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def greedy(model, name, prompt):
    ids = torch.tensor([prompt])
    options = {"adapter_names": [name], "max_new_tokens": 5, "eos_token_id": -1}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def served(manager, prompt):
    manager.add_request(prompt)
    return manager.get_result(timeout=PATIENCE).generated_tokens


@BOTH_KINDS
def test_generate_batch_is_one_turn(kind):
    model = serving(kind)
    [prompt] = prompts(model).tolist()

    def generate_batch():
        [result] = model.generate_batch([prompt], **batching(progress_bar=False)).values()
        return result.generated_tokens

    red, base = (greedy(model, name, prompt) for name in ("red", BASE))
    assert red != base
    with model.disable_adapter():
        assert generate_batch() == base
    with paused_halfway(model, generate_batch) as call:
        others = meanwhile(model.set_adapter, "blue"), meanwhile(answer, model, BASE)
    assert call.result() == red
    assert whose(others[1].result(PATIENCE)) == BASE


def test_a_kept_batching_manager_does_not_outlive_its_choice_or_the_weights():
    """It holds cached prefixes, and on a GPU graphs."""
    model = serving("load_model")

    def manager():
        model.generate_batch([[1, 5]], **batching(progress_bar=False, persistent_manager=True))
        return model._cached_continuous_batching_manager

    first = manager()
    assert manager() is first
    model.set_adapter("blue")
    second = manager()
    model.load_adapter(folders()["green"], "blue")
    assert manager() is second
    model.load_state_dict(model.state_dict())
    assert len({id(first), id(second), id(manager())}) == 3


@BOTH_KINDS
def test_a_running_manager_serves_only_the_adapter_that_it_was_made_for(kind):
    model, prompt = serving(kind), [1, 5, 6, 9]
    red, blue = (greedy(model, name, prompt) for name in ("red", "blue"))
    assert red != blue
    model.set_adapter("red")
    with model.continuous_batching_context_manager(**batching()) as manager:
        elsewhere(model.set_adapter, "blue")
        assert served(manager, prompt) == served(manager, prompt) == red
        with pytest.raises(moiety.InvalidArgumentError, match=r"\['red'\].*\['blue'\]"):
            elsewhere(served, manager, prompt)
        with model.disable_adapter(), pytest.raises(moiety.InvalidArgumentError, match="manager"):
            served(manager, prompt)
