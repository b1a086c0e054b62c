"""`LLM`, against the server and under the conditions of a user's own process."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest
import torch

import model
from model import LLM, SamplingParams, UserError
from tests.client import COUNTING, events, post, wait_until
from tests.steps import random_network

ENDLESS = {"max_tokens": 30_000, "sliding_window": True, "ignore_eos": True}
SMALL = {"vocab_size": 50, "context": 32, "width": 32, "layers": 1, "heads": 2}
OPTIONS = [
    {},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.95},
    {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"logit_bias": {11: 5}, "min_tokens": 4, "stop": ",", "include_stop_str_in_output": True},
    {"logit_bias": {13: 8}, "stop_token_ids": [13], "token_healing": True, "truncate_prompt_tokens": 4},
    {"echo": True, "logprobs": 2},
    {"n": 3},
]


@pytest.fixture(scope="module")
def gpt2():
    with LLM("gpt2") as llm:
        yield llm


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with LLM(tiny_folder, max_batch=4, threads=1) as llm:
        yield llm


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def is_idle(llm):
    return not llm._thread.engine.busy and not llm._thread.routes


def test_the_result_has_the_documented_fields(gpt2):
    result = gpt2.generate(COUNTING, max_tokens=3, temperature=0, seed=8)
    assert (result.text, result.token_ids, result.finish_reason) == (" four, five", [1440, 11, 1936], "length")
    assert (result.seed, result.usage.prompt_tokens, result.usage.total_tokens) == (8, 6, 9)
    streamed = gpt2.stream(COUNTING, max_new_tokens=2, temperature=0)
    assert [(event.text, event.token_id) for event in streamed] == [(" four", 1440), (",", 11)]


@pytest.mark.parametrize("options", [*OPTIONS, {"n": 2, "best_of": 4}], ids=str)
def test_it_gives_the_servers_reply(gpt2, http, options):
    options = {"seed": 5, "max_tokens": 8, **options}
    assert as_json(gpt2.generate(COUNTING, **options).as_reply()) == post(http, "/generate", prompt=COUNTING, **options)


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_it_gives_the_servers_events(gpt2, http, options):
    options = {"seed": 5, "max_tokens": 8, **options}
    assert as_json(list(gpt2.stream(COUNTING, **options))) == events(http, "/generate", prompt=COUNTING, **options)[:-1]


def test_a_list_longer_than_the_batch_gives_what_each_prompt_gives_alone_in_order(tiny):
    prompts = [[number] * (1 + number % 7) for number in range(30)]
    params = [SamplingParams(seed=number, max_tokens=number % 5) for number in range(30)]
    together = tiny.generate(iter(prompts), params, top_k=9)
    assert together == [tiny.generate(*pair, top_k=9) for pair in zip(prompts, params, strict=True)]
    streamed = list(tiny.stream(prompts, params, top_k=9))
    texts = ["".join(event.text for event in streamed if event.prompt_index == number) for number in range(30)]
    assert texts == [result.text for result in together]
    assert tiny.generate([]) == []


def test_ids_and_options_may_be_arrays_tensors_and_tuples(tiny):
    expected = tiny.generate([1, 2, 3], seed=1, max_tokens=2, temperature=0.5, stop=["a"])
    options = {"seed": np.int64(1), "max_tokens": 2, "temperature": np.float32(0.5), "stop": ("a",)}
    for ids in ((1, 2, 3), np.arange(1, 4), torch.arange(1, 4), range(1, 4)):
        assert tiny.generate(ids, **options) == expected
    assert tiny.generate(torch.arange(1, 4).repeat(2, 1), **options) == [expected] * 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("hi", 3), "max_tokens=3"),
        (lambda llm: llm.generate(3), "not int"),
        (lambda llm: llm.generate(None), "not NoneType"),
        (lambda llm: llm.generate(b"hi"), "not bytes"),
        (lambda llm: llm.generate([50257]), "outside 0 to 50256"),
        (lambda llm: llm.generate([[0.5]]), "integers"),
        (lambda llm: llm.generate(["hi"] * 99 + [" a" * 2000]), r"`prompt\[99\]` has 2000 tokens"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "1 entries for 2 prompts"),
        (lambda llm: llm.generate("hi", temprature=1), "Did you mean `temperature`"),
        (lambda llm: llm.generate("hi", logprobs=False), "number of alternatives"),
        (lambda llm: llm.generate("hi", penalty_alpha=0.6), "not supported"),
        (lambda llm: llm.generate("hi", zzz=1), "not a known field.$"),
        (lambda llm: llm.stream("hi", top_p=2), "`top_p` is not valid"),
        (lambda llm: llm.stream("hi", best_of=2), "in a stream"),
        (lambda llm: llm.generate(prompts=["a"]), "it takes prompt, params"),
        (lambda llm: llm.perplexity("a b", strid=2), "it takes text, stride"),
        (lambda llm: llm.perplexity({1, 2, 3}), "`text`"),
        (lambda llm: llm.perplexity("a"), "two tokens"),
        (lambda llm: llm.perplexity("a b", stride=2000), "context of 1024"),
        (lambda _: SamplingParams(max_tokens=-1), "`max_tokens` is not valid"),
        (lambda _: LLM("gpt2", thread=2), "Did you mean `threads`"),
        (lambda _: LLM("gpt3"), "gpt2-medium"),
        (lambda _: LLM(torch.nn.Linear(1, 1)), "not a Linear"),
        (lambda _: LLM(random_network(**SMALL), cache_tokens=1), "`cache_tokens` must"),
    ],
)
def test_a_mistake_raises_a_user_error_in_pythons_terms(tiny, call, cause):
    with pytest.raises(UserError, match=cause) as raised:
        call(tiny)
    assert "--" not in str(raised.value)
    assert is_idle(tiny)


def test_threads_share_it_and_get_their_own_results(tiny):
    def ask(seed):
        return tiny.generate("Hello", seed=seed, max_tokens=9), list(tiny.stream("Hi", seed=seed, max_tokens=9))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


def test_an_abandoned_stream_frees_its_work(tiny):
    for _ in tiny.stream(["a"] * 20, **ENDLESS):
        assert not is_idle(tiny)
        break
    wait_until(lambda: is_idle(tiny), seconds=10)


def test_ctrl_c_frees_the_work_and_leaves_it_usable(tiny):
    def interrupt():
        wait_until(lambda: not is_idle(tiny))
        os.kill(os.getpid(), signal.SIGINT)

    expected = tiny.generate("Hello", seed=1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            tiny.generate(["a"] * 20, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(lambda: is_idle(tiny), seconds=10)
    assert tiny.generate("Hello", seed=1) == expected


@pytest.mark.parametrize("plain", [False, True])
def test_a_network_in_training_is_copied_and_the_callers_pytorch_is_left_alone(plain):
    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    network = random_network(**SMALL, dropout=0.5).requires_grad_().train()
    expected = network.generate(torch.tensor([[1, 2]]), 9, temperature=0)[0, 2:].tolist()
    before = (torch.get_num_threads(), threads_of_a_new_thread(), torch.get_rng_state().tolist())
    children = psutil.Process().children()
    with LLM(network, threads=1, plain=plain) as llm:
        assert llm.info.backend.startswith("plain") == plain
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.zero_()
        assert llm.generate([1, 2], max_tokens=9, temperature=0).token_ids == expected
        assert (torch.get_num_threads(), threads_of_a_new_thread(), torch.get_rng_state().tolist()) == before
        assert psutil.Process().children() == children
    assert network.training


def test_closing_or_dropping_it_ends_its_threads():
    before = set(threading.enumerate())
    closed = LLM(random_network(**SMALL))
    stream = closed.stream([1], **ENDLESS)
    next(stream)
    closed.close()
    for call in (lambda: list(stream), lambda: closed.generate([1])):
        with pytest.raises(UserError, match="closed"):
            call()
    LLM(random_network(**SMALL)).generate([1])
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, seconds=10)


def test_an_engine_that_fails_says_why_to_every_caller(monkeypatch):
    with LLM(random_network(**SMALL)) as llm:
        monkeypatch.setattr(llm._thread.engine.backend, "forward_and_draw", lambda _: 1 / 0)
        for _ in range(2):
            with pytest.raises(UserError, match="division by zero"):
                llm.generate([1])


def test_memory_does_not_grow_with_the_list_beyond_the_results():
    def peak_beyond_results(count):
        prompts = [list(range(30))] * count
        tracemalloc.start()
        results = llm.generate(prompts, max_tokens=1)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(results) == count
        return peak - kept

    with LLM(random_network(**SMALL), max_batch=8, threads=1) as llm:
        assert peak_beyond_results(1500) < peak_beyond_results(100) + 100_000  # a request takes over 2,000 bytes


def test_perplexity_is_that_of_the_plain_network():
    network = random_network(**SMALL)
    ids = torch.arange(40)
    logits = torch.cat([network(ids[None, :31])[0], network(ids[None, 10:39])[0, 21:]])
    with LLM(network) as llm:
        result = llm.perplexity(ids.tolist(), stride=10)
    assert (result.tokens, result.scored_tokens) == (40, 39)
    assert result.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, ids[1:])), abs=0.005)


def test_it_works_in_a_jupyter_kernel_with_a_progress_bar_and_an_interrupt(tiny_folder):
    from jupyter_client.manager import start_new_kernel

    def run(code, interrupt_at=None):
        printed = []

        def collect(message):
            content = message["content"]
            printed.append(content.get("text") or content.get("ename", ""))
            if interrupt_at and "".join(printed).count(interrupt_at) == printed[-1].count(interrupt_at) > 0:
                kernel.interrupt_kernel()

        client.execute_interactive(code, output_hook=collect, timeout=120)
        return "".join(printed)

    kernel, client = start_new_kernel(startup_timeout=120)
    try:
        ask = "print(llm.generate('Hello', seed=1, max_tokens=3).token_ids)"
        first = run(f"from model import LLM\nllm = LLM({str(tiny_folder)!r})\n{ask}")
        assert first.startswith("[")
        assert "KeyboardInterrupt" in run("llm.generate(['a'] * 100_000, max_tokens=99)", interrupt_at="/100000")
        assert run(ask) == first
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_script_beside_its_own_model_py_gets_the_library_and_exits_in_mid_stream(tmp_path, tiny_folder):
    (tmp_path / "model.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "script.py").write_text(
        "from gpt2_server import model\n"
        f"stream = model.LLM({str(tiny_folder)!r}).stream('Hello', **{ENDLESS})\n"
        "print(type(next(stream)).__name__)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Event\n", "")


def test_the_public_names_are_there():
    assert all(hasattr(model, name) for name in model.__all__)
