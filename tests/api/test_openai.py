"""The OpenAI dialect, through the real clients."""

import shutil

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from app.commands.launch import launch
from tests.client import COUNTING, events, post

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's opinion of completions

TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
  {% if message.role == 'escape' %}{{ message.__class__.__mro__[1].__subclasses__() }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_completion(client):
    reply = client.completions.create(model="any", prompt=COUNTING, max_tokens=3, temperature=0, user="someone")
    assert (reply.model, reply.object, reply.usage.total_tokens) == ("gpt2", "text_completion", 9)
    assert [(c.index, c.text, c.finish_reason, c.logprobs) for c in reply.choices] == [
        (0, " four, five", "length", None)
    ]
    assert client.completions.create(model="any", prompt=COUNTING, temperature=0).usage.completion_tokens == 16


def test_the_model_is_listed_with_a_tokenizer_that_clients_can_load(client):
    [model] = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("gpt2", "openai-community/gpt2", 1024)
    assert client.models.retrieve("gpt2") == client.models.retrieve("openai-community/gpt2") == model


@pytest.mark.parametrize("prompts", [["The", "A cat"], [[464], [32, 3797]]])
def test_choices_come_in_order_and_as_they_would_alone(client, prompts):
    options = {"model": "gpt2", "n": 2, "seed": 5, "max_tokens": 4}
    choices = client.completions.create(prompt=prompts, **options).choices
    alone = [
        choice.text for prompt in prompts for choice in client.completions.create(prompt=prompt, **options).choices
    ]
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(alone))
    twice = client.completions.create(prompt=[prompts[0]] * 2, **options).choices
    assert len({choice.text for choice in twice}) == 4


def test_a_stream_ends_with_the_reason_then_the_usage(client):
    options = {"stream": True, "stream_options": {"include_usage": True}, "stop": "e, si"}
    *chunks, last = client.completions.create(model="gpt2", prompt=COUNTING, temperature=0, **options)
    assert [chunk.choices[0].text for chunk in chunks] == [" four", ",", " fiv", "", ""]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


def test_running_usage(http):
    options = {"continuous_usage_stats": True}
    *chunks, _ = events(http, "/v1/completions", prompt=COUNTING, max_tokens=3, temperature=0, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3]


def test_scoring_as_evaluation_suites_do_it(client):
    """They need exactly prompt + 1 entries even when the new token ends the text, and compare floats for equality."""
    prompt = [9690, 329, 3555, 0, 198, 198, 14592]  # Thanks for reading!\n\nAdvertisements
    reply = client.completions.create(model="gpt2", prompt=[prompt], temperature=0, max_tokens=1, logprobs=1, echo=True)
    [choice] = reply.choices
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason) == ("Thanks for reading!\n\nAdvertisements", "stop")
    assert scores.tokens == ["Thanks", " for", " reading", "!", "\n", "\n", "Advertisements", "<|endoftext|>"]
    assert scores.text_offset == [0, 6, 10, 18, 19, 20, 21, 35]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[4:] == [max(top.values()) for top in scores.top_logprobs[4:]]


@pytest.mark.parametrize(("prompt", "offsets"), [("🌍 a", [0, 0, 0, 1, 3]), ("", [0, 0])])
def test_offsets_index_the_text(http, prompt, offsets):
    [choice] = post(http, "/v1/completions", prompt=prompt, max_tokens=1, echo=True, logprobs=0)["choices"]
    assert choice["logprobs"]["text_offset"] == offsets


def test_a_large_scored_stream_has_what_the_whole_reply_has(http):
    body = {"prompt": " a" * 100, "n": 32, "max_tokens": 1, "echo": True, "logprobs": 20, "seed": 1}
    chunks = [chunk["choices"][0] for chunk in events(http, "/v1/completions", **body)[:-1]]
    assert sorted(chunks, key=lambda chunk: chunk["index"]) == post(http, "/v1/completions", **body)["choices"]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_streamed_logprobs_join_to_the_whole(http, max_tokens):
    body = {"prompt": COUNTING, "max_tokens": max_tokens, "echo": True, "logprobs": 2, "n": 2, "seed": 1}
    chunks = [chunk["choices"][0] for chunk in events(http, "/v1/completions", **body)[:-1]]
    for whole in post(http, "/v1/completions", **body)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        for name, values in whole["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == values


@pytest.mark.parametrize(
    "option",
    [
        {"suffix": "x"},
        {"prompt_logprobs": 0},
        {"use_beam_search": True},
        {"do_sample": False},
    ],
    ids=str,
)
def test_a_known_option_that_is_not_built_is_refused(client, option):
    with pytest.raises(openai.BadRequestError, match="not supported") as raised:
        client.completions.create(model="gpt2", prompt="a", extra_body=option)
    assert [raised.value.param] == list(option)


def test_errors_have_openais_codes_and_name_the_prompt(client):
    with pytest.raises(openai.BadRequestError, match=r"`prompt\[1\]` has 2000 tokens") as raised:
        client.completions.create(model="gpt2", prompt=["a", " a" * 2000, "b"])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "prompt")


def test_parts_of_characters_are_named_by_their_bytes(http):
    body = {"prompt": "🌍🌍🌍", "temperature": 0, "logprobs": 5, "max_tokens": 2}
    [choice] = post(http, "/v1/completions", **body)["choices"]
    second = choice["logprobs"]["top_logprobs"][1]
    assert list(second.values()) == pytest.approx([-0.014, -5.470, -5.738, -6.417, -6.601], abs=0.03)
    assert choice["logprobs"]["tokens"] == [r"bytes:\xf0\x9f", r"bytes:\x8c"]
    first, second = post(http, "/generate", **body)["logprobs"]
    assert (first["bytes"], second["top_logprobs"][0]["bytes"]) == ([0xF0, 0x9F], [0x8C])


def test_neutral_and_unknown_options_are_let_through(http):
    neutral = {"suffix": None, "use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "made_up": 1}
    assert post(http, "/v1/completions", max_tokens=1, temperature=0, **neutral)["choices"][0]["text"] == "\n"


def test_langchain(server):
    from langchain_openai import OpenAI

    llm = OpenAI(base_url=server.url + "/v1", api_key="unused", temperature=0, max_tokens=3)
    assert llm.batch([COUNTING, "A, B, C,"]) == [" four, five", " D, E"]
    assert "".join(llm.stream(COUNTING, stop=["five"])) == " four, "


def test_chat_without_a_template_points_to_completions(client):
    with pytest.raises(openai.BadRequestError, match="/v1/completions"):
        client.chat.completions.create(model="gpt2", messages=[{"role": "user", "content": "Hi"}])


def test_chat_renders_the_template_as_transformers_does_in_a_sandbox(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    messages = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "Héllo {{ 1 + 1 }}"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    with launch(str(folder)) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        expected = post(http, "/generate", prompt=prompt, max_tokens=4, seed=1, logprobs=2)
        create = openai.OpenAI(base_url=server.url + "/v1", api_key="unused", http_client=http).chat.completions.create
        options = {"model": "any", "max_completion_tokens": 4, "seed": 1}
        reply = create(messages=messages, logprobs=True, top_logprobs=2, **options)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected["text"], len(prompt))
        scores = reply.choices[0].logprobs.content
        assert [(s.logprob, len(s.top_logprobs)) for s in scores] == [(e["logprob"], 2) for e in expected["logprobs"]]

        in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        deltas = [chunk.choices[0].delta for chunk in create(messages=in_parts, stream=True, **options)]
        assert ("".join(delta.content for delta in deltas), deltas[0].role) == (expected["text"], "assistant")

        for role, cause in (("tool", "no tools here"), ("escape", "unsafe")):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(messages=[{"role": role, "content": ""}], **options)
