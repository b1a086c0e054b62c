"""The model picker, on a server of several models."""

import httpx
import pytest
from playwright.sync_api import expect


@pytest.fixture
def playground(open_tab, several):
    return open_tab(several.url)


def test_everything_follows_the_picker_and_a_reload_keeps_it(playground):
    expect(playground["picker"].locator("option")).to_have_text(["tiny", "chatty", "letters", "play", "sentiment"])
    expect(playground["model"]).to_contain_text("1024 tokens")
    expect(playground["chat-link"]).to_be_hidden()
    playground.set(top_k=7)
    playground.pick_model("chatty")
    playground.reload()
    expect(playground["picker"]).to_have_value("chatty")
    expect(playground["model"]).to_contain_text("64 tokens")
    expect(playground["chat-link"]).to_be_visible()
    expect(playground["max_tokens"]).to_have_value("400")
    expect(playground["top_k"]).to_have_value("7")

    shown = playground.generate("Hello,", temperature=1, max_tokens=8)
    code, printed = playground.run_copy("Python")
    assert '"model": "chatty"' in code
    assert "Hello," + printed == shown


@pytest.mark.parametrize("action", ["Continue", "Retry", "branch"])
def test_another_model_reads_the_text_and_not_the_ids(playground, action):
    playground.pick_model("letters")
    text = playground.generate("abc")
    assert playground.pick_model("tiny") == text
    expect(playground["note"]).to_contain_text("written by letters, and tiny will go on")
    after = playground.branch(token=1, alternative=1) if action == "branch" else playground.click(action)
    assert playground.sent["model"] == "tiny"
    assert after.startswith(playground.sent["prompt"])
    assert len(playground.sent["prompt"]) == {"Continue": 6, "Retry": 3, "branch": 5}[action]
    assert playground.click("Undo") == text


def test_a_classifier_is_explained(playground):
    playground.pick_model("sentiment")
    expect(playground["note"]).to_contain_text("sentiment is a classifier")
    expect(playground["score-link"]).to_be_hidden()


def test_a_character_model_is_offered_the_examples_that_it_can_read(playground):
    playground.pick_model("play")
    playground.set(max_tokens=2)
    for view, count in ("Write", 4), ("Score", 4):
        playground.open_view(view)
        examples = playground["examples"].get_by_role("button")
        expect(examples).to_have_count(count)
        for name in examples.all_text_contents():
            assert playground.click(name).startswith(playground["prompt"].input_value())
            expect(playground["problem"]).to_be_hidden()
    playground.pick_model("tiny")
    playground.open_view("Write")
    playground.pick_model("letters")
    expect(playground["examples"]).to_be_hidden()


def test_scores_follow_the_model_or_say_whose_they_are(playground, several):
    playground.expected_errors = ["400"]
    playground.open_view("Score")
    playground.score("To be.")
    playground.pick_model("play")
    [score] = httpx.post(several.url + "/score", json={"model": "play", "text": "To be."}, timeout=120).json()["scores"]
    expect(playground["perplexity"]).to_have_text(f"{score['perplexity']:.1f}")
    expect(playground.tokens).to_have_text(list("To be."))

    assert playground.pick_model("letters") == "To be."
    expect(playground["problem"]).to_have_text(
        "This model's vocabulary lacks the character 'T': remove it from the text."
    )
    expect(playground["note"]).to_contain_text("These scores are by play, not by letters.")


def test_a_first_token_with_nothing_before_it_has_no_score(playground):
    playground.pick_model("letters")
    playground.open_view("Score")
    playground.score("abc")
    expect(playground["scored"]).to_have_text("2")
    playground.tokens.first.hover()
    expect(playground["alternatives"]).to_contain_text("no score")
    playground.score("a")
    expect(playground["perplexity"]).to_have_text("\N{EN DASH}")


def test_an_empty_prompt_is_refused_in_the_pages_words(open_tab, several):
    playground = open_tab(several.url)
    playground.expected_errors = ["400"]
    playground.pick_model("letters")
    playground.generate("")
    expect(playground["problem"]).to_contain_text("The prompt is empty")
