"""Every layout is served like any other model: on the fast path, scored and streamed."""

import httpx
import pytest

from app.commands.launch import launch
from model import LLM
from tests.checkpoints.samples import HEADS, NAMES, expected_of, path_of
from tests.client import generate


@pytest.mark.parametrize("name", NAMES)
def test_the_engine_scores_as_the_checkpoints_own_code_does(name):
    path = str(path_of(name))
    ((ids, _), (logits, _)) = expected_of(name)
    with LLM(path, heads=HEADS.get(name)) as llm:
        assert llm.info.backend.startswith("plain") == (name == "bigram")
        _, *scored = llm.generate(ids, max_tokens=0, echo=True, logprobs=0).prompt_logprobs
    scores = [token.logprob for token in scored]
    assert scores == pytest.approx(logits.log_softmax(1)[range(31), ids[1:]].tolist(), abs=0.02)


@pytest.mark.parametrize(("name", "flags"), [("bigram", []), ("nanogpt", ["--plain"])])
def test_a_model_without_a_tokenizer_streams_token_ids_and_says_so(name, flags):
    path = str(path_of(name))
    ((ids, _), (logits, _)) = expected_of(name)
    with launch(path, *flags) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        reply = generate(http, ids[:9].tolist(), max_tokens=70, sliding_window=True)
        assert (reply["token_ids"][0], len(reply["token_ids"])) == (logits[8].argmax(), 70)
        assert "--tokenizer" in http.post("/generate", json={"prompt": "Hello"}).json()["error"]["message"]
        assert "no tokenizer" in server.log.read_text()
