"""Several models on one port."""

from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest

import model
from app.commands.launch import launch
from app.server.engine_process import Turns
from app.server.served_models import parse_models
from app.settings import ServerSettings
from model import LLM, UserError
from model.engine.config import EngineConfig
from tests.client import metric, post, wait_until
from tests.faults.wire import ENDLESS, ask
from tests.steps import random_network

COPIES = 8


@pytest.fixture(scope="module")
def folders(tiny_folder, tmp_path_factory):
    parent = tmp_path_factory.mktemp("several")
    model.save(random_network(seed=1, width=16, layers=1, heads=1, context=64), parent / "other", tokenizer="gpt2")
    model.save(random_network(vocab_size=30, width=16, layers=1, heads=1), parent / "ids")
    return {"tiny": tiny_folder, "poems": parent / "other", "ids": parent / "ids"}


@pytest.fixture(scope="module")
def several(folders):
    arguments = [str(folders["tiny"]), f"poems={folders['poems']}", str(folders["ids"])]
    arguments += [f"copy/{number}={folders['tiny']}" for number in range(COPIES)]
    with launch(*arguments, "--threads=1") as server, httpx.Client(base_url=server.url, timeout=60) as http:
        yield server, http


def test_each_route_uses_the_model_that_is_named(several, folders):
    _, http = several
    options = {"max_tokens": 5, "seed": 1}
    with LLM(folders["poems"]) as llm:
        expected = llm.generate("Hello", **options).text
    assert post(http, "/generate", model="poems", prompt="Hello", **options)["text"] == expected
    assert post(http, "/generate", prompt="Hello", **options) == post(
        http, "/generate", model="tiny", prompt="Hello", **options
    )
    assert post(http, "/generate", prompt="Hello", **options)["text"] != expected
    reply = post(http, "/v1/completions", model="poems", prompt="Hello", **options)
    assert (reply["model"], reply["choices"][0]["text"]) == ("poems", expected)
    [reply] = post(http, "/", model="poems", inputs="Hello", parameters={"do_sample": True, **options})
    assert reply["generated_text"] == expected
    assert post(http, "/tokenize", model="poems", prompt="a")["max_model_len"] == 64
    assert http.post("/detokenize", json={"model": "ids", "tokens": [1]}).status_code == 400
    assert http.get("/info?model=ids").json()["vocab_size"] == 30
    assert http.get("/tokenizer_info?model=poems").json()["model_max_length"] == 64


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's opinion of completions
def test_models_are_listed_and_an_unknown_one_is_a_404_that_lists_them(several):
    server, _ = several
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client:
        assert [card.id for card in client.models.list()][:4] == ["tiny", "poems", "ids", "copy/0"]
        assert client.models.retrieve("copy/1").id == "copy/1"
        for call in (
            lambda: client.models.retrieve("gpt2"),
            lambda: client.completions.create(model="gpt2", prompt="a"),
        ):
            with pytest.raises(openai.NotFoundError, match="tiny, poems, ids") as raised:
                call()
            assert raised.value.code == "model_not_found"


def test_metrics_and_the_log_tell_them_apart_and_they_share_no_prefix(several):
    server, http = several
    for name in ("copy/2", "copy/3", "copy/3"):
        post(http, "/generate", model=name, prompt=list(range(40)), max_tokens=1)
    for name, read, hits in (("copy/2", 40, 0), ("copy/3", 80, 39), ("copy/4", 0, 0)):
        assert metric(http, "vllm:prompt_tokens_total", model_name=name) == read
        assert metric(http, "vllm:prefix_cache_hits_total", model_name=name) == hits
    wait_until(lambda: server.log.read_text().count("model=copy/3") == 2)


def test_a_busy_model_holds_up_no_other(several):
    server, http = several
    with ask(server, ENDLESS | {"model": "copy/5"}):
        wait_until(lambda: metric(http, "vllm:num_requests_running", model_name="copy/5") == 8)
        assert len(post(http, "/generate", model="ids", prompt=[1], max_tokens=50)["token_ids"]) == 50


def test_a_further_tiny_model_costs_little_memory(several, folders):
    def megabytes(server):
        return sum(child.memory_info().rss for child in psutil.Process(server.process.pid).children()) / 1e6

    with launch(str(folders["tiny"]), "--threads=1") as alone:
        assert megabytes(several[0]) - megabytes(alone) < 60 * (COPIES + 2)  # a server of its own takes over 300


def test_engines_get_equal_time_and_idleness_earns_none():
    class Fake(SimpleNamespace):
        __hash__ = object.__hash__
        __eq__ = object.__eq__

    slow = Fake(busy=True, step=0.1)
    quick = Fake(busy=False, step=0.001)
    turns = Turns([slow, quick])
    spent = {slow: 0, quick: 0}
    for turn in range(3000):
        quick.busy = turn >= 1000
        engine = turns.next()
        turns.charge(engine, engine.step)
        spent[engine] += engine.step * quick.busy
    assert spent[slow] == pytest.approx(spent[quick], abs=0.2)


def test_a_path_that_exists_is_a_path_whatever_is_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("epoch=3.ckpt", "my model"):
        (tmp_path / name).mkdir()

    def parse(*arguments, **flags):
        return parse_models(ServerSettings(model=list(arguments), **flags), EngineConfig())

    assert parse() == [(None, "gpt2")]
    assert parse("epoch=3.ckpt", "best=epoch=3.ckpt") == [(None, "epoch=3.ckpt"), ("best", "epoch=3.ckpt")]
    assert parse("my", "model") == [(None, "my model")]  # as GPT2_MODEL="my model" arrives
    with pytest.raises(UserError, match="--tokenizer describes one model"):
        parse("a", "b", tokenizer="gpt2")


def test_two_models_of_one_name_are_refused(folders):
    with pytest.raises(UserError, match="Two models are called ids"), launch(str(folders["ids"]), str(folders["ids"])):
        pass
