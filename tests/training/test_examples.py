"""What a run learns from examples: the server's own tokens, and of those only the responses."""

import signal
import tracemalloc

import msgspec
import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoTokenizer

import model
from model import Tokenizer, UserError
from model.data.examples import Example
from model.tokenizers.chat_template import with_template
from model.tokenizers.vocabulary import Vocabulary
from model.training.chat import ChatEncoder, for_chat
from model.training.corpus import NOT_LEARNED
from model.training.example_corpus import ExampleCorpus
from model.training.start import corpus_of
from model.training.texts import TrainingTexts
from tests.training.runs import FIXTURES, before_step, contents, run
from tests.training.test_example_files import as_lines, chat
from tests.vocabularies import characters_of

EXAMPLES = FIXTURES / "instructions.jsonl"
END = "<|endoftext|>"
EACH = "{% for m in messages %}"
SPACED = EACH + "{{ m.role }}: {{ m.content | trim }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def gpt2():
    return model.load_tokenizer("gpt2").vocabulary


def encoded(vocabulary, messages, context=1024, end_ids=()):
    """The tokenizer, and for each response the ids before it and its own."""
    tokenizer = Tokenizer(for_chat(vocabulary, end_ids))
    responses = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    found = []
    for ids, learned in ChatEncoder(tokenizer, [tokenizer.eos_id, *end_ids], context).encode(
        Example(messages, responses)
    ):
        edges = np.flatnonzero(np.diff([False, *learned, False]))
        found += [(ids[:start], ids[start:stop]) for start, stop in edges.reshape(-1, 2)]
    return tokenizer, found


def corpus_for(record, path):
    with TrainingTexts([path], None, path.parent) as texts:
        return corpus_of(record, texts, path.parent)


def test_a_batch_is_the_saved_template_s_conversation_with_only_the_responses_as_targets(tmp_path):
    conversations = [[{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello", "Né?", "Yes")], chat("a", "b")]
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_lines({"messages": messages} for messages in conversations))
    record = run(tmp_path / "out", [path], tokenizer="gpt2", context=64, steps=1, batch_size=2, validation=0)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs, targets = corpus_for(record, path).training_batch(None, step=0)
    learned = [theirs.decode(row[row != NOT_LEARNED]) for row in targets]
    for messages, responses in zip(conversations, [f"Hello{END}Yes{END}", f"b{END}"], strict=True):
        ids = theirs.apply_chat_template(messages)["input_ids"]
        row = learned.index(responses)
        assert inputs[row, : len(ids) - 1].tolist() == ids[:-1]
        assert targets[row, len(ids) - 2] == ids[-1]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (None, ["\nHello ", "ing"]),  # in the whole text, the two line breaks would be one token
        (SPACED, [" Hello", " ing"]),
        (EACH + "{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}", ["\nHello ", "ing"]),
        ("{{ messages[-1].content }}{{ ' ->' if add_generation_prompt }}", ["\nHello ", "ing"]),
    ],
)
def test_each_response_follows_the_prompt_that_is_served_and_ends(template, written, gpt2):
    messages = chat("Hi", "\nHello ", "walk", "ing")
    tokenizer, found = encoded(with_template(gpt2, template), messages)
    assert [prompt for prompt, _ in found] == [tokenizer.encode_chat(messages[:1]), tokenizer.encode_chat(messages[:3])]
    assert [tokenizer.decode(response) for _, response in found] == [text + END for text in written]


def test_a_response_that_has_its_end_token_gets_no_second(gpt2):
    tokenizer, [(_, response)] = encoded(gpt2, chat("a", "b" + END))
    assert tokenizer.decode(response) == "b" + END


def test_a_template_s_own_end_token_is_kept():
    library = tokenizers.Tokenizer.from_str(characters_of("ab\n", END).definition)
    library.add_special_tokens(["<stop>"])
    vocabulary = Vocabulary.of(library, {"eos_token": END}, EACH + "{{ m.content }}<stop>\n{% endfor %}")
    tokenizer, [(_, response)] = encoded(vocabulary, chat("a", "b"), end_ids=[library.token_to_id("<stop>")])
    assert tokenizer.decode(response) == "b<stop>"


def test_bert_s_tokens_start_the_prompt_and_end_the_response(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nuser\nassistant\n:\na\nb\n")
    _, found = encoded(model.load_tokenizer(tmp_path).vocabulary, chat("a", "b"))
    assert found == [([2, 5, 7, 8, 6, 7], [9, 3])]


def test_the_work_for_each_response_does_not_grow_with_the_turns_before_it(gpt2, monkeypatch):
    lengths = []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    tokenizer, found = encoded(gpt2, chat(*["a", "b"] * 100), context=30)
    assert len(found) == 100
    assert max(lengths) < 2 * len(tokenizer.decode(found[-1][0]))


def test_a_long_conversation_loses_its_oldest_turns_as_it_would_when_served(gpt2):
    system = [{"role": "system", "content": "Be brief."}]
    messages = chat("a", "b", "c", "d", "e", "f")
    tokenizer, found = encoded(gpt2, system + messages, context=30)
    kept = [messages[:1], messages[:3], messages[2:5]]
    assert [prompt for prompt, _ in found] == [tokenizer.encode_chat(system + each) for each in kept]


def test_a_response_that_cannot_fit_is_left_out_and_counted(tmp_path, caplog):
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_lines({"prompt": "a", "completion": "b" * length} for length in (10, 11, 50)))
    record = run(tmp_path / "out", [path], context=30, steps=1, validation=0)  # the template takes 19, and the end 1
    assert "with their prompt: 2. The longest needs 70" in caplog.text
    assert len(corpus_for(record, path).training) == 1
    with pytest.raises(UserError, match="No example to train on fits the context of 29"):
        run(tmp_path / "other", [path], context=29)


def test_an_epoch_has_each_example_once_and_none_that_is_held_out(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_lines({"prompt": "a", "completion": letter} for letter in "bcdefghijk"))
    record = run(tmp_path / "out", [path], context=None, steps=1, batch_size=4, validation=0.2)
    corpus = corpus_for(record, path)

    def responses(*batches):
        return Tokenizer(record.vocabulary).decode(torch.cat([targets[:, -2] for _, targets in batches]))

    epochs = [responses(corpus.training_batch(None, step), corpus.training_batch(None, step + 1)) for step in (0, 2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list("bcdefghi")
    assert epochs[0] != epochs[1]
    assert responses(*corpus.validation_batches()) == "jk"


def test_the_validation_loss_is_the_mean_over_the_responses_tokens(tmp_path):
    pairs = [("a", "b"), ("bbb", "aaaaaaa"), ("ab", "ba")] * 2
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_lines({"prompt": prompt, "completion": response} for prompt, response in pairs))
    record = run(tmp_path / "out", [path], context=64, batch_size=2, validation=0.5)
    network = model.load(tmp_path / "out")
    tokenizer = model.load_tokenizer(tmp_path / "out")
    losses = []
    for prompt, response in pairs[3:]:
        ids = torch.tensor(tokenizer.encode_chat(chat(prompt)) + tokenizer.encode(response + END))
        each = torch.nn.functional.cross_entropy(network(ids[None, :-1])[0], ids[1:], reduction="none")
        losses += each[-len(response) - 1 :].tolist()
    assert record.validation_losses[6] == pytest.approx(np.mean(losses), abs=1e-5)


def test_a_resumed_run_writes_the_same_bytes(tmp_path, monkeypatch):
    (template := tmp_path / "spaced.jinja").write_text(SPACED)
    flags = {"context": 64, "batch_size": 3, "dropout": 0.1, "validation": 0.2, "chat_template": str(template)}
    run(tmp_path / "whole", [EXAMPLES], **flags)
    with monkeypatch.context() as patch:
        before_step(patch, 4, lambda _: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            run(tmp_path / "stopped", [EXAMPLES], **flags)
    template.unlink()
    run(tmp_path / "stopped", [EXAMPLES], resume=True)
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")
    assert model.load_tokenizer(tmp_path / "stopped").chat_template == SPACED

    tuned = run(tmp_path / "tuned", [EXAMPLES], model=str(tmp_path / "whole"), validation=0)
    assert (tuned.vocabulary.chat_template, tuned.recipe.context) == (SPACED, 64)


def test_the_examples_are_not_held_in_memory(tmp_path):
    record = run(tmp_path / "out", [EXAMPLES], tokenizer="gpt2", context=1024, steps=1, validation=0)
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_lines([{"prompt": " elephants" * 400, "completion": " elephants" * 400}] * 1000))
    tokenizer = Tokenizer(record.vocabulary)
    tracemalloc.start()
    with TrainingTexts([path], None, tmp_path) as texts:
        corpus = ExampleCorpus(texts, ChatEncoder(tokenizer, [], 1024), record.recipe, tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(corpus.training) == 1000
    assert peak < 3_000_000


@pytest.mark.parametrize("kind", [{"context": 64, "width": 32}, {"bigram": True}])
def test_a_model_with_no_end_token_gets_one_and_learns_to_stop(tmp_path, kind):
    (tmp_path / "text.txt").write_text("User:\nAssistant: a b\n" * 200)
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"prompt": "a", "completion": "b"}] * 10))
    before = run(tmp_path / "endless", [tmp_path / "text.txt"], **kind).vocabulary
    assert before.eos_id is None
    tuning = {"steps": 60, "save_every": 60, "learning_rate": 0.02}
    after = run(tmp_path / "out", [tmp_path / "a.jsonl"], model=str(tmp_path / "endless"), **tuning).vocabulary
    assert after.pieces == [*before.pieces, END.encode()]
    with model.LLM(tmp_path / "out", plain=True) as llm:
        result = llm.generate(llm.tokenizer.encode_chat(chat("a")), temperature=0)
    assert (result.text, result.finish_reason) == ("b", "stop")


def test_an_end_token_that_only_the_model_s_config_names_is_written_by_the_template():
    named = characters_of("UserAistan:\nb", END)
    unnamed = msgspec.structs.replace(named, special_tokens={})
    messages = chat("a", "b", "a", "b")
    assert encoded(unnamed, messages, end_ids=[named.eos_id])[1] == encoded(named, messages)[1]


def test_what_cannot_be_trained_says_why(tmp_path):
    with pytest.raises(UserError, match="too few examples to hold some out"):
        run(tmp_path / "out", [EXAMPLES], context=64)
    with pytest.raises(UserError, match=r"the response 'two': .* lacks the character 'U'"):
        run(tmp_path / "out", [EXAMPLES], model=str(FIXTURES / "format-1-characters"))
