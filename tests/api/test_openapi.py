"""The document behind /docs, held against real replies."""

import contextlib
import json

import httpx
import jsonschema_rs
import pytest
import torch

import model
from app.api.openapi import Schemas
from app.api.route_table import ROUTES
from app.commands.launch import launch
from model import Tokenizer
from model.tokenizers.chat_template import with_template
from model.tokenizers.vocabulary import Vocabulary
from tests.scoring.small import TOKENIZER, small_network
from tests.scoring.test_pooling import save_classifier
from tests.steps import random_network
from tests.training.test_example_files import chat

TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3}
SAMPLED = {"max_new_tokens": 3, "do_sample": True, "top_n_tokens": 2, "details": True}
FINITE = {"bad_words": ["!"], "seed": 1}  # the model named "chat" overflows on a "!"
GENERATING = {"/generate", "/v1/completions", "/v1/chat/completions", "/", "/generate_stream"}
NEEDING_TEXT = {
    "/v1/chat/completions",
    "/",
    "/generate_stream",
    "/score",
    "/tokenize",
    "/detokenize",
    "/tokenizer_info",
}


def closed(schema):
    """The same schema, with any field that it does not list forbidden."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    rule = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return rule | {name: closed(value) for name, value in schema.items()}


class Documented:
    """A client that checks each reply against the server's own document."""

    def __init__(self, http):
        self.http = http
        self.document = http.get("/openapi.json").json()

    def call(self, path, body=None, statuses=(200,), **options):
        """Returns the reply, or the events of a stream."""
        method = "get" if body is None else "post"
        url = options.pop("url", path)
        response = self.http.request(method, url, json=body, **options)
        status = response.status_code
        assert status in statuses, response.text
        responses = self.document["paths"][path][method]["responses"]
        media_type = response.headers["content-type"].partition(";")[0]
        schema = (responses.get(str(status)) or responses[f"{status // 100}XX"])["content"][media_type]["schema"]
        if media_type == "text/event-stream":
            lines = [block.removeprefix("data: ") for block in response.text.split("\n\n")[:-1]]
            values = [json.loads(line) for line in lines if line != "[DONE]"]
        else:
            values = [response.json() if media_type == "application/json" else response.text]
        for value in values:
            jsonschema_rs.validate(closed(schema | {"components": self.document["components"]}), value)
        return values

    def run_examples(self, **sampling):
        """Returns the paths of the routes that say that they do not apply. TGI's examples are greedy as they are."""
        skipped = set()
        for path, operations in self.document["paths"].items():
            for method, operation in operations.items():
                if "does not apply" in operation["description"]:
                    skipped.add(path)
                elif method == "post":
                    examples = operation["requestBody"]["content"]["application/json"]["examples"]
                    assert examples
                    for example in examples.values():
                        body = example["value"]
                        self.call(path, body | sampling if "max_tokens" in body else body)
                else:
                    values = {each["name"]: each["example"] for each in operation.get("parameters", [])}
                    self.call(path, url=path.format(**values), params=values)
        return skipped


@contextlib.contextmanager
def documented(*folders):
    with launch(*map(str, folders), "--threads=1") as server, httpx.Client(base_url=server.url, timeout=60) as http:
        yield Documented(http)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    shape = {"width": 32, "layers": 1, "heads": 1}
    overflowing = small_network(tied_head=False)
    overflowing.wte.weight[TOKENIZER.encode("!"), :2] = torch.tensor([3e38, -3e38])  # its square is not finite
    model.save(overflowing, folder / "chat", Tokenizer(with_template(TOKENIZER.vocabulary, TEMPLATE)))
    bases = Tokenizer(Vocabulary.of_characters("ACGT"))
    model.save(random_network(vocab_size=4, context=4, **shape), folder / "bases", bases)
    model.save(random_network(vocab_size=30, context=32, **shape), folder / "ids")
    save_classifier(folder / "classifier")
    return folder


@pytest.fixture(scope="module")
def several(folder):
    with documented(folder / "chat", folder / "classifier") as client:
        yield client


def test_the_examples_work_on_gpt2(http):
    client = Documented(http)
    assert client.run_examples() == {"/classify", "/v1/chat/completions"}
    assert "--chat-template" in client.document["paths"]["/v1/chat/completions"]["post"]["description"]


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        ("bases", {"/classify", "/v1/chat/completions"}),
        ("ids", {"/classify", *NEEDING_TEXT}),
        ("classifier", {"/score", *GENERATING}),
    ],
)
def test_the_examples_suit_the_model(folder, name, skipped):
    with documented(folder / name) as client:
        assert client.run_examples() == skipped


def test_with_several_models_each_example_names_one_that_suits_it(several):
    assert several.run_examples(**FINITE) == set()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "ab", "max_tokens": 3, "logprobs": 2, "echo": True}),
        ("/generate", {"prompt": "ab", "max_tokens": 3, "n": 2, "token_healing": True}),
        ("/generate", {"prompt": "ab", "max_tokens": 0}),
        ("/generate", {"inputs": "ab", "parameters": SAMPLED}),
        ("/", {"inputs": "ab", "parameters": {"max_new_tokens": 3, "details": True}}),
        ("/v1/completions", {"prompt": ["a", "bc"], "max_tokens": 3, "logprobs": 2, "echo": True}),
        ("/v1/completions", {"max_tokens": 3, "stream_options": {"include_usage": True}}),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", CHAT | {"messages": chat(*["hello"] * 9), "truncation": "auto"}),
        ("/v1/chat/completions", CHAT | {"stream_options": {"continuous_usage_stats": True}}),
    ],
)
def test_generated_replies_fit_their_schemas(several, path, body, stream):
    body = body | ({"parameters": body["parameters"] | FINITE} if "inputs" in body else FINITE)
    replies = several.call(path, body | {"stream": stream})
    assert replies
    assert not any("error" in reply for reply in replies)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/",
            {"inputs": "ab", "parameters": SAMPLED | {"best_of": 2, "decoder_input_details": True, "bad_words": ["!"]}},
        ),
        ("/score", {"text": ["a b", ""], "detail": "tokens", "start_token": False}),
        ("/score", {"text": "a b", "detail": "words", "start_token": False}),
        ("/v1/embeddings", {"input": "ab", "encoding_format": "base64"}),
        ("/tokenize", {"prompt": "ab", "return_token_strs": True}),
    ],
)
def test_other_replies_fit_their_schemas(several, path, body):
    assert several.call(path, body)


def test_errors_fit_their_schemas(several):
    several.call("/generate", {"prompt": 1}, statuses=[400])
    several.call("/generate", {"inputs": 1}, statuses=[422])
    several.call("/generate_stream", {}, statuses=[422])
    several.call("/v1/completions", {"model": "other"}, statuses=[404])
    several.call("/info", params={"model": "other"}, statuses=[404])
    several.call("/score", {"text": "a!b"}, statuses=[500])
    for path in ("/", "/metrics", "/v1/models"):
        several.call(path, headers={"host": "other.example"}, statuses=[403])
    overflow = {"logit_bias": {TOKENIZER.encode("!")[0]: 100}}
    for path, body in (("/generate", {"prompt": "a"} | overflow), ("/", {"inputs": "a", "parameters": overflow})):
        # It is the stream's last event, unless it overtakes the first.
        assert "error" in several.call(path, body | {"stream": True}, statuses=[200, 500])[-1]


def test_no_reply_has_the_name_of_a_body():
    schemas = Schemas()
    bodies = dict(schemas.definitions)
    for form in (form for route in ROUTES for form in route.forms):
        schemas.of_replies([*form.replies, form.event])
    assert bodies.items() < schemas.definitions.items()
