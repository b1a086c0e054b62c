"""The Score view, with the real GPT-2."""

import math

import pytest
from playwright.sync_api import expect

from tests.browser.playground import SCREENS
from tests.client import COUNTING, post

ODD = "She poured herself a cup of gravel."


@pytest.fixture
def scoring(open_tab, server):
    return open_tab(server.url + "/#score")


def score_of(http, text):
    return post(http, "/score", text=text, detail="tokens")["scores"][0]


def test_the_figures_and_the_alternatives_are_the_models(scoring, http):
    assert scoring.score(ODD) == ODD
    score = score_of(http, ODD)
    expect(scoring["perplexity"]).to_have_text(f"{score['perplexity']:.1f}")
    assert float(scoring.run_copy("JavaScript")[1]) == score["perplexity"]

    gravel = score["tokens"][-2]
    expect(scoring["surprises"].get_by_role("button").first).to_contain_text("·gravel")
    scoring["surprises"].get_by_role("button").first.click()
    expect(scoring["alternatives"]).to_contain_text(
        f"{-gravel['logprob'] / math.log(2):.1f} bits · rank {gravel['rank']}"
    )
    before = "<|endoftext|>" + ODD.removesuffix(" gravel.")
    [expected] = post(http, "/generate", prompt=before, max_tokens=1, logprobs=5)["logprobs"]
    names = [top["token"].replace(" ", "·") for top in expected["top_logprobs"]]
    expect(scoring["alternatives"].locator(".bar span")).to_have_text([*names, "·gravel"])


def test_colour_is_not_the_only_cue_and_the_keyboard_reaches_every_token(scoring):
    scoring.score(ODD)
    expect(scoring.tokens.get_by_text("gravel")).to_have_css("border-bottom-style", "solid")
    expect(scoring.tokens.get_by_text("of", exact=True)).to_have_css("border-bottom-style", "none")
    scoring["stop"].focus()
    scoring.press("Tab")
    expect(scoring.page.locator(".token.current")).to_have_text("She")
    scoring.press("End", "ArrowLeft", "ArrowDown", "Enter")
    expect(scoring["alternatives"].locator(".in-text")).to_contain_text("gravel")
    assert scoring.wait() == ODD


def test_characters_of_several_tokens_and_markup_are_shown_as_typed(scoring, http):
    text = "🦊 said “<b>hi</b>”  to 👩‍🚀\n\n\tend <|endoftext|> "
    assert scoring.score(text) == text
    expect(scoring.tokens).to_have_count(score_of(http, text)["token_count"])
    expect(scoring.page.locator(".columns b")).to_have_count(0)
    scoring["stop"].focus()
    scoring.press("Tab", "ArrowRight")
    expect(scoring["alternatives"]).to_contain_text("Part of 🦊")
    expect(scoring["alternatives"].locator(".in-text")).to_contain_text("<a6>")


def test_a_text_longer_than_the_context_is_scored_whole_and_its_figures_are_in_sight(open_tab, several):
    playground = open_tab(several.url)
    playground.pick_model("play")
    playground.open_view("Score")
    text = "To be, or not to be. " * 60
    for screen in SCREENS:
        playground.page.set_viewport_size(screen)
        assert playground.score(text) == text
        expect(playground["note"]).to_contain_text("context of 64 tokens")
        for shown in playground["note"], playground["perplexity"], playground["score-legend"], playground.tokens.first:
            expect(shown).to_be_in_viewport(ratio=1)

    # The tints come from one request and the perplexity from another, so both have to read the same windows.
    scored, echoed = (request.response().json() for request in playground.requests[-2:])
    logprobs = [token["logprob"] for token in echoed["prompt_logprobs"][1:]]
    assert logprobs == pytest.approx([token["logprob"] for token in scored["scores"][0]["tokens"]], abs=1e-4)


def test_scores_outlive_a_refusal_another_view_and_a_reload(scoring):
    scoring.score(ODD)
    for text, message in ("", "nothing to score"), (" a" * 20_001, "has 20001 tokens"):
        assert scoring.score(text) == ODD
        expect(scoring["problem"]).to_contain_text(message)
    scoring.set(prompt="Another text")
    expect(scoring["note"]).to_contain_text("before you changed it")

    assert scoring.open_view("Write") == ""
    written = scoring.generate(COUNTING)
    assert scoring.reload() == written
    assert scoring.open_view("Score") == ODD
    expect(scoring.tokens).to_have_count(8)
    assert scoring.click("From Write") == written
    assert scoring.click("Undo") == ODD
    expect(scoring["prompt"]).to_have_value("Another text")
