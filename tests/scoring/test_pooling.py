"""Embeddings and classes, against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification, pipeline

import model
from model import LLM, UserError
from model.tokenizers import huggingface
from tests.checkpoints.samples import path_of
from tests.checkpoints.tokenizer_kinds import wordpiece
from tests.scoring.small import TOKENIZER

TEXTS = ["a", "the cat sat.", "x" * 32]  # the last fills the context


def save_classifier(folder, vocab_size=TOKENIZER.size, **config):
    torch.manual_seed(0)
    shape = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 1, "initializer_range": 0.2}
    config = GPT2Config(vocab_size=vocab_size, bos_token_id=None, eos_token_id=None, **shape, **config)
    theirs = GPT2ForSequenceClassification(config).eval().requires_grad_(False)
    theirs.transformer.ln_f.weight.uniform_(0.5, 2)[0] = 100  # the kernels rescale so large a channel
    theirs.transformer.ln_f.bias.normal_()
    theirs.score.weight[:, 0] /= 100
    theirs.save_pretrained(folder)
    if vocab_size == TOKENIZER.size:
        huggingface.write(TOKENIZER.vocabulary, folder)
    return theirs


def outputs_of(transformer, ids):
    return transformer(torch.tensor([ids])).last_hidden_state[0]


def unit(vector):
    return (vector / vector.norm()).numpy()


def test_real_embeddings_match_transformers(gpt2, reference):
    text = "“Wait,” she said 🙂. " * 30  # more than one step
    outputs = outputs_of(reference.transformer, gpt2.tokenizer.encode(text))
    np.testing.assert_allclose(gpt2.embed(text), unit(outputs.mean(0)), atol=3e-4)
    np.testing.assert_allclose(gpt2.embed(text, pooling="last"), unit(outputs[-1]), atol=1e-3)
    np.testing.assert_array_equal(gpt2.embed(["Before it", text])[1], gpt2.embed(gpt2.tokenizer.encode(text)))
    assert gpt2.embed([]).shape == (0, 768)


def test_every_back_end_matches_transformers_in_any_company(backend, tmp_path):
    theirs = save_classifier(tmp_path, id2label={0: "bad", 1: "so-so", 2: "good"})
    with LLM(tmp_path, **backend) as llm:
        embeddings = llm.embed(TEXTS)
        results = llm.classify(TEXTS)
        assert llm.classify(TEXTS[1]) == results[1]
        np.testing.assert_array_equal(llm.embed(TEXTS[2]), embeddings[2])
    for text, embedding, result in zip(TEXTS, embeddings, results, strict=True):
        ids = TOKENIZER.encode(text)
        np.testing.assert_allclose(embedding, unit(outputs_of(theirs.transformer, ids).mean(0)), atol=5e-3)
        logits = theirs(torch.tensor([ids])).logits[0]
        assert result.logits == pytest.approx(logits.tolist(), abs=0.02)
        assert result.probs == pytest.approx(logits.softmax(0).tolist(), abs=0.01)
        assert result.label == theirs.config.id2label[int(logits.argmax())]


@pytest.mark.parametrize(
    "config",
    [
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 2, "pad_token_id": TOKENIZER.eos_id, "tie_word_embeddings": False},
    ],
)
def test_rewards_and_labels_are_those_of_transformers_pipeline(config, tmp_path):
    save_classifier(tmp_path, **config)
    text = "a reply<eos>"
    [expected] = pipeline("text-classification", str(tmp_path), top_k=None, device="cpu")([text])
    with LLM(tmp_path, plain=True) as llm:
        result = llm.classify(text)
    expected.sort(key=lambda each: each["label"])
    assert result.probs == pytest.approx([each["score"] for each in expected], abs=1e-4)


def test_a_classifier_reads_the_tokens_that_go_around_a_text(tmp_path):
    wordpiece(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    theirs = save_classifier(tmp_path, len(tokenizer), tokenizer_class="BertTokenizer")
    ids = tokenizer("It rained.")["input_ids"]
    with LLM(tmp_path, plain=True) as llm:
        assert llm.classify("It rained.").logits == pytest.approx(theirs(torch.tensor([ids])).logits[0], abs=1e-4)
        between = outputs_of(theirs.transformer, ids)[1:-1]  # [CLS] is read but not counted, and [SEP] is neither
        np.testing.assert_allclose(llm.embed("It rained."), unit(between.mean(0)), atol=1e-4)


def test_the_classifier_of_raschkas_book_reads_its_padding(tmp_path):
    source = path_of("split-qkv-bare")
    network = model.load(source, heads=4)
    network.lm_head = torch.nn.Linear(network.config.width, 2)
    head = {f"out_head.{name}": value for name, value in network.lm_head.state_dict().items()}
    file = tmp_path / "review_classifier.pth"
    torch.save(torch.load(source) | head, file)
    with pytest.raises(UserError, match="give it as `input_length`"):
        LLM(file, TOKENIZER, heads=4)

    with LLM(file, TOKENIZER, heads=4, input_length=12, labels=["not spam", "spam"], plain=True) as llm:
        for text in ("you won", "you won a large prize today"):
            ids = (TOKENIZER.encode(text) + [TOKENIZER.eos_id] * 12)[:12]
            logits = network(torch.tensor([ids]))[0, -1]
            result = llm.classify(text)
            assert result.logits == pytest.approx(logits.tolist(), abs=1e-4)
            assert result.label == ["not spam", "spam"][logits.argmax()]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "ham", "1": "spam"}, "input_length": 0}))
    with LLM(file, TOKENIZER, heads=4, plain=True) as llm:
        logits = network(torch.tensor([TOKENIZER.encode("you won")]))[0, -1]
        assert llm.classify("you won").label == ["ham", "spam"][logits.argmax()]


def test_a_model_refuses_what_it_has_no_head_for(tiny, tmp_path):
    save_classifier(tmp_path)
    with LLM(tmp_path, plain=True) as llm:
        for call in (llm.generate, llm.score, llm.perplexity):
            with pytest.raises(UserError, match="it is a classifier"):
                call("some text")
    with pytest.raises(UserError, match="has 2 classes"):
        LLM(tmp_path, labels=["only one"])
    with pytest.raises(UserError, match="no classification head"):
        tiny.classify("some text")
    with LLM(model.Bigram(model.Bigram.config_for(TOKENIZER.size)), TOKENIZER) as bigram:
        assert bigram.score("ab").token_count == 2
        with pytest.raises(UserError, match="has no embeddings"):
            bigram.embed("ab")


def test_a_text_is_cut_only_on_request(tiny):
    ids = list(range(1030))
    with pytest.raises(UserError, match=r"`text\[1\]` has 1030 tokens, and 1024 fit"):
        tiny.embed([[1], ids])
    with pytest.raises(UserError, match=r"`text\[1\]` is empty"):
        tiny.embed(["a", ""])
    np.testing.assert_array_equal(tiny.embed(ids, truncate_prompt_tokens=-1), tiny.embed(ids[:1024]))
    np.testing.assert_array_equal(
        tiny.embed(ids, truncate_prompt_tokens=5, truncation_side="left"), tiny.embed(ids[-5:])
    )
