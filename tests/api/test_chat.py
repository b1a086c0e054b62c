"""From examples to a chat: a tiny model is trained, served, and asked through OpenAI's client."""

import json
import random
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel

import model
from app.commands.launch import launch
from model import LLM, UserError
from model.tokenizers.chat_template import drop_oldest_turns, read_template
from tests.steps import random_network
from tests.training.runs import run
from tests.training.test_example_files import as_lines, chat

SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "hen": "cluck"}
ANSWERS = SOUNDS | {"json": '{"legs":4}'}
CONTEXT = 96
SYSTEM = [{"role": "system", "content": "go"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    pairs = list(ANSWERS.items())
    choose = random.Random(0).choice
    records = []
    for question, answer in pairs * 10:
        records.append({"prompt": question, "completion": answer})
        records.append({"instruction": question, "input": "", "output": answer})
        records.append({"messages": chat(*choose(pairs[:4]), question, answer)})
    (folder / "sounds.jsonl").write_bytes(as_lines(records))
    threads = torch.get_num_threads()
    shape = {"layers": 2, "width": 48, "heads": 4, "context": CONTEXT}
    run(folder / "tuned", [folder / "sounds.jsonl"], steps=250, save_every=250, learning_rate=0.005, **shape)
    torch.set_num_threads(threads)
    return folder / "tuned"


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def completions(tuned):
    with launch(str(tuned), "--threads=1") as server, client_of(server) as client:
        yield client.chat.completions


@pytest.mark.parametrize("history", [[], chat("dog", "woof")])
def test_it_answers_and_stops(completions, history):
    for question, answer in ANSWERS.items():
        request = {"model": "tuned", "messages": history + chat(question), "temperature": 0}
        [choice] = completions.create(**request).choices
        assert (choice.message.content, choice.finish_reason) == (answer, "stop")
        assert "".join(chunk.choices[0].delta.content for chunk in completions.create(**request, stream=True)) == answer


def test_the_client_parses_a_reply_into_a_pydantic_model(completions):
    class Animal(BaseModel):
        legs: int

    class Other(BaseModel):  # which the model never saw
        clucks: Literal["hen", "cow"]

    options = {"model": "tuned", "messages": chat("json"), "temperature": 0}
    assert completions.parse(response_format=Animal, **options).choices[0].message.parsed == Animal(legs=4)
    assert isinstance(completions.parse(response_format=Other, **options).choices[0].message.parsed, Other)


def test_a_bad_schema_is_blamed_on_the_response_format(completions):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nothing"}}}
    with pytest.raises(openai.BadRequestError, match="`response_format` is not valid") as raised:
        completions.create(model="tuned", messages=chat("json"), response_format=response_format)
    assert raised.value.param == "response_format"


def test_the_library_gives_the_same_answer(tuned):
    with LLM(tuned, threads=1) as llm:
        result = llm.generate(llm.tokenizer.encode_chat(chat("cow")), temperature=0)
        assert (result.text, result.finish_reason) == ("moo", "stop")
        for wrong in ("cow", [], [{"role": "user"}], [{"role": "user", "content": 1}]):
            with pytest.raises(UserError, match="`messages`"):
                llm.tokenizer.encode_chat(wrong)
    with pytest.raises(UserError, match="no chat template"):
        model.load_tokenizer("gpt2").encode_chat(chat("cow"))


def test_a_long_history_loses_whole_turns_only_if_that_is_asked_for(completions, tuned):
    messages = SYSTEM + chat(*["hen", "cluck"] * 200, "dog", "woof", "cat")
    with pytest.raises(openai.BadRequestError, match="`truncation`") as refusal:
        completions.create(model="tuned", messages=messages)
    assert refusal.value.code == "context_length_exceeded"

    options = {"model": "tuned", "seed": 1, "logprobs": True}
    exact_room = CONTEXT - len(model.load_tokenizer(tuned).encode_chat(SYSTEM + messages[-5:]))
    for max_tokens, kept in ((exact_room, 5), (exact_room + 1, 3), (None, 3), (4096, 3), (CONTEXT - 1, 1)):
        options["max_tokens"] = max_tokens
        cut = completions.create(messages=messages, extra_body={"truncation": "auto"}, **options)
        expected = completions.create(messages=SYSTEM + messages[-kept:], **options)
        assert (cut.choices, cut.usage.prompt_tokens) == (expected.choices, expected.usage.prompt_tokens)
        assert cut.dropped_messages == len(messages) - len(SYSTEM) - kept
        assert not hasattr(expected, "dropped_messages")
    with pytest.raises(openai.BadRequestError, match="no room"):
        completions.create(model="tuned", messages=chat("dog", "woof", "cat" * 40), extra_body={"truncation": "auto"})


@pytest.mark.parametrize(
    ("roles", "room", "kept"),
    [("uauau", 5, "01234"), ("suauau", 5, "0345"), ("sauau", 4, "0234"), ("uasuuauu", 5, "267"), ("suaa", 1, "0123")],
)
def test_which_messages_are_kept(roles, room, kept):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": names[role], "content": str(index)} for index, role in enumerate(roles)]
    assert "".join(each["content"] for each in drop_oldest_turns(messages, lambda some: len(some) <= room)) == kept


def test_the_server_s_template_and_truncation_apply_to_every_model(tuned, tmp_path):
    model.save(random_network(width=16, layers=1, heads=1, context=CONTEXT), tmp_path / "bare", tokenizer="gpt2")
    (tmp_path / "lines.jinja").write_text(TEMPLATE)
    flags = [f"--chat-template={tmp_path / 'lines.jinja'}", "--chat-truncation=auto", "--threads=1"]
    messages = chat(*["cat" * 100, "meow"], "dog")
    with launch(str(tmp_path / "bare"), str(tuned), *flags) as server, client_of(server) as client:
        for name, prompt_tokens in (("bare", 2), ("tuned", 4)):  # "dog\n"
            request = {"model": name, "messages": messages, "max_tokens": 1}
            assert client.chat.completions.create(**request).usage.prompt_tokens == prompt_tokens
            with pytest.raises(openai.BadRequestError, match="no room"):
                client.chat.completions.create(**request, extra_body={"truncation": "disabled"})


def test_a_template_s_file_is_checked(tmp_path):
    (settings := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert read_template(settings) == TEMPLATE
    with pytest.raises(UserError, match=r"a\.jinja"):
        read_template(tmp_path / "a.jinja")
    for name, text, cause in (
        ("a.jinja", "\n{% for %}", "Line 2 of"),
        ("a.jinja", "User: {prompt}", "not a chat template"),
        ("a.json", "{}", "no chat_template"),
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match=cause):
            read_template(tmp_path / name)
