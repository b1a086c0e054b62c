"""Each kind of tokenizer, and a checkpoint's own settings, from prompt to reply, against transformers."""

import json
import subprocess

import httpx
import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from app.commands.launch import COMMAND, launch
from model import LLM, UserError
from tests.checkpoints import tokenizer_kinds
from tests.checkpoints.tokenizer_kinds import KINDS, SENTENCES, decoded, prompt_ids
from tests.client import generate, post

PROMPT = "The miller said"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "skip_special_tokens": False}


def save_model(folder, tokenizer, **generation):
    torch.manual_seed(0)
    shape = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None, **shape)
    config.tokenizer_class = type(tokenizer).__name__
    network = GPT2LMHeadModel(config).eval()
    network.generation_config.update(**generation)
    network.save_pretrained(folder)
    return network


def continuation(network, ids, count=12, **options):
    return network.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)[
        0, len(ids) :
    ].tolist()


def whole_tokens(theirs):
    """Keeps a random network from drawing bytes that make no character, which transformers decodes its own way."""
    broken = [index for index in range(min(len(theirs), 1000)) if "\ufffd" in decoded(theirs, [index])]
    return {"logit_bias": dict.fromkeys(broken, -100)}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp(request.param.__name__))
    theirs = AutoTokenizer.from_pretrained(folder)
    network = save_model(folder, theirs)
    with LLM(folder, plain=True, threads=1) as llm:
        yield llm, theirs, network


def test_the_tokens_are_those_of_transformers(pair):
    llm, theirs, network = pair
    ids = prompt_ids(theirs, PROMPT)
    result = llm.generate(PROMPT, **GREEDY)
    assert (result.token_ids, result.usage.prompt_tokens) == (continuation(network, ids), len(ids))
    assert llm.generate(ids, **GREEDY).token_ids == result.token_ids  # ids get no start token


def test_streams_and_stops_are_in_the_text_that_transformers_decodes(pair):
    llm, theirs, _ = pair
    ids = prompt_ids(theirs, PROMPT)
    options = GREEDY | whole_tokens(theirs) | {"temperature": 3, "seed": 0}
    events = list(llm.stream(PROMPT, **options))
    text = "".join(event.text for event in events)
    assert decoded(theirs, ids) + text == decoded(theirs, ids + [event.token_id for event in events])
    stop = text[len(text) // 2 :][:4]
    assert llm.generate(PROMPT, stop=stop, **options).text == text[: text.index(stop)]


def test_healing_goes_on_from_the_prompts_own_text(pair):
    llm, theirs, _ = pair
    ids = prompt_ids(theirs, PROMPT)
    for seed in range(4):
        result = llm.generate(
            PROMPT, token_healing=True, **GREEDY | {"max_tokens": 1, "temperature": 100, "seed": seed}
        )
        assert decoded(theirs, ids) + result.text == decoded(theirs, ids[:-1] + result.token_ids)


def test_a_prompt_that_is_cut_keeps_its_start_token(pair):
    llm, theirs, _ = pair
    start = llm.tokenizer.start_ids
    result = llm.generate(SENTENCES[0], truncate_prompt_tokens=4, max_tokens=0, echo=True, logprobs=0)
    assert [entry.token_id for entry in result.prompt_logprobs] == start + prompt_ids(theirs, SENTENCES[0])[
        len(start) - 4 :
    ]


def test_end_ids_and_sampling_defaults(tmp_path):
    tokenizer_kinds.word_level(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.encode(PROMPT)
    network = save_model(tmp_path, theirs)
    plain = continuation(network, ids)
    penalised = continuation(network, ids, repetition_penalty=5.0)
    assert plain != penalised
    stated = {"do_sample": False, "repetition_penalty": 5.0, "min_new_tokens": 2, "max_new_tokens": 12}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated | {"eos_token_id": [penalised[3]]}))
    with LLM(tmp_path, plain=True, threads=1) as llm:
        assert llm.generate(PROMPT, ignore_eos=True, min_tokens=0).token_ids == penalised
        assert llm.generate(PROMPT, ignore_eos=True, min_tokens=0, repetition_penalty=1).token_ids == plain
        ended = llm.generate(PROMPT)
        assert (ended.token_ids, ended.finish_reason) == (penalised[:4], "stop")
        assert len(llm.generate(PROMPT, max_tokens=1).token_ids) == 1
        assert len(llm.generate(PROMPT, min_tokens=14).token_ids) == 14
    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(UserError, match=r"generation_config.json.*`top_p`"):
        LLM(tmp_path, plain=True)


TEMPLATE = (
    "{{ cls_token }}{% if tools is not none %}tools{% endif %}"
    "{% for turn in messages %}{{ turn.name | default('it') }} said {{ turn.content }}{{ sep_token }}{% endfor %}"
)


def test_a_wordpiece_model_through_the_server(tmp_path):
    tokenizer_kinds.wordpiece(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    network = save_model(tmp_path, theirs)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 5}')
    prompt = "Café  prices" + " " * 5000 + "東京"  # far more characters than 32 tokens spell
    ids = prompt_ids(theirs, prompt)
    with (
        launch(str(tmp_path), "--plain", "--threads=1") as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert "defaults: " in server.log.read_text()
        assert "max_tokens=5" in server.log.read_text()
        assert generate(http, prompt, **GREEDY)["token_ids"] == continuation(network, ids)

        assert post(http, "/tokenize", prompt=prompt)["tokens"] == ids
        assert post(http, "/tokenize", prompt=prompt, add_special_tokens=False)["tokens"] == ids[1:]
        spelled = [prompt.encode()[token["start"] : token["stop"]] for token in post(http, "/tokenize", inputs=prompt)]
        assert (spelled[0], b"".join(spelled).decode()) == (b"", "Caféprices東京")

        [choice] = post(http, "/v1/completions", prompt=prompt, echo=True, logprobs=0, **GREEDY)["choices"]
        tokens = choice["logprobs"]["tokens"]
        for token, offset in list(zip(tokens, choice["logprobs"]["text_offset"], strict=True))[2:]:
            assert choice["text"][offset:].startswith(token)
        assert post(http, "/v1/completions", prompt=prompt)["usage"]["completion_tokens"] == 5

        messages = [{"role": "user", "name": "miller", "content": "go"}, {"role": "user", "content": "left"}]
        chat_ids = theirs.apply_chat_template(messages)["input_ids"]
        reply = post(http, "/v1/chat/completions", messages=messages, skip_special_tokens=False)
        expected = decoded(theirs, chat_ids + continuation(network, chat_ids, 5))
        assert decoded(theirs, chat_ids) + reply["choices"][0]["message"]["content"] == expected
        assert reply["usage"]["prompt_tokens"] == len(chat_ids)

        def sampled(seed):
            return post(http, "/generate", inputs=prompt, parameters={"do_sample": True, "seed": seed})[
                "generated_text"
            ]

        assert len({sampled(seed) for seed in range(4)}) > 1


def test_perplexity_reads_a_column_from_standard_input(tmp_path):
    tokenizer_kinds.word_level(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([theirs.encode("The miller said<eos>It rained")])
    loss = save_model(tmp_path, theirs)(ids, labels=ids).loss.item()
    command = [*COMMAND, "perplexity", "-", "--column=reply", f"--model={tmp_path}", "--plain", "--threads=1", "--json"]
    output = subprocess.check_output(command, input=b"prompt;reply\r\na;The miller said\r\nb;It rained\r\n")
    assert json.loads(output)["loss"] == pytest.approx(loss, abs=1e-4)
