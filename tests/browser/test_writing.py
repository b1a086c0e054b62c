"""Generating, stopping, continuing and branching, with the real GPT-2."""

import math
import re

import pytest
from playwright.sync_api import expect

from tests.client import COUNTING, metric, post, wait_until


def ids_of(http, text):
    return post(http, "/tokenize", prompt=text)["tokens"]


def replay(http, playground):
    """The reply to the page's latest request."""
    return post(http, "/generate", **playground.sent | {"stream": False})


def assert_exact(http, playground):
    """The page shows the tokens that the model last read and wrote."""
    ids = playground.sent["prompt"] + replay(http, playground)["token_ids"]
    assert playground.text == post(http, "/detokenize", tokens=ids)["prompt"]


def test_generate_continue_undo_and_edit(playground, http):
    expect(playground["prompt"]).to_be_focused()
    expect(playground["model"]).to_contain_text("gpt2")
    playground.wait()
    for not_needed in "picker", "chat-link", "key":
        expect(playground[not_needed]).to_be_hidden()
    assert playground.generate(COUNTING) == COUNTING + " four, five"
    assert playground.tokens.all_text_contents() == ["four", ",", "five"]
    expect(playground["first-token"]).to_have_text(re.compile(r"^\d+ ms$"))
    expect(playground["count"]).to_have_text("6 + 3")

    assert playground.click("Continue") == COUNTING + " four, five, six,"
    assert playground.sent["prompt"] == ids_of(http, COUNTING + " four, five")
    assert playground.click("Undo") == COUNTING + " four, five"
    playground.click("Edit")
    playground.press("Meta+Enter")
    assert playground.wait() == COUNTING + " four, five, six,"
    playground.press("Control+Shift+Enter")
    assert playground.wait() == COUNTING + " four, five, six, seven, eight"


def test_retry_draws_a_new_seed_unless_it_is_kept(playground):
    playground.set(max_tokens=12)
    playground.page.locator(".slider", has_text="Temperature").locator("[type=range]").fill("1.5")
    first = playground.click("Story")
    request = playground.sent
    assert request["temperature"] == 1.5
    assert first.startswith(request["prompt"])
    second = playground.click("Retry")
    assert second != first
    assert playground.sent | {"seed": request["seed"]} == request
    playground.click(str(playground.sent["seed"]))
    assert playground.click("Retry") == second


def test_stop_keeps_the_text_and_frees_the_request(playground, http):
    def aborted():
        return metric(http, "vllm:request_success_total", finished_reason="abort")

    before = aborted()
    playground.set(prompt="a a a a a a", max_tokens=30_000, temperature=0, no_repeat_ngram_size=0, repetition_penalty=1)
    playground.press("Control+Enter")
    expect(playground.tokens.nth(2)).to_be_visible()
    expect(playground["stop"]).to_be_enabled()
    expect(playground["rate"]).to_have_text(re.compile(r"^\d+$"))
    playground.press("Escape")
    text = playground.wait()
    wait_until(lambda: aborted() == before + 1 and metric(http, "vllm:num_requests_running") == 0)
    assert playground.text == text
    expect(playground["note"]).to_contain_text("Stopped.")
    playground.set(max_tokens=2)
    assert playground.click("Continue") == text + " a a"


def test_tints_and_alternatives_are_the_models_and_a_click_branches(playground, http):
    playground.generate("My favourite colour is the one that")
    *_, scored = replay(http, playground)["logprobs"]
    tints = [token.evaluate("token => getComputedStyle(token).backgroundColor") for token in playground.tokens.all()]
    assert len(set(tints)) == 3
    playground.tokens.last.hover()
    shown = [f"{top['token'].replace(' ', '·')}{math.exp(top['logprob']):.1%}" for top in scored["top_logprobs"]]
    expect(playground.alternatives).to_have_text(shown)

    kept = playground.text.removesuffix(scored["token"])
    playground.branch(token=2, alternative=2)
    assert playground.sent["prompt"] == [*ids_of(http, kept), scored["top_logprobs"][2]["token_id"]]
    assert_exact(http, playground)


def test_the_keyboard_alone_can_branch(playground):
    playground.generate(COUNTING)
    playground["stop"].focus()
    playground.press("Tab", "End", "ArrowLeft", "ArrowLeft", "ArrowRight")
    expect(playground.page.locator(".token.current")).to_have_text(",")
    playground.press("ArrowDown", "ArrowDown")
    picked = playground.alternatives.nth(1).locator("span").text_content().replace("·", " ")
    playground.press("Enter")
    playground.wait()
    assert playground.tokens.all_text_contents()[:2] == ["four", picked.removeprefix(" ")]
    expect(playground["output"]).to_be_focused()
    playground.press("Home", "Tab")
    expect(playground["continue"]).to_be_focused()
    expect(playground["alternatives"]).to_be_hidden()


@pytest.mark.parametrize(
    ("prompt", "whole"),
    [
        (COUNTING + " ", COUNTING + " four"),
        ("One, two, thr", COUNTING[:-1]),
        ("“One, two, three, ", "“One, two, three, four"),  # the quotation mark is two tokens
    ],
)
def test_a_healed_prompt_is_continued_exactly(playground, http, prompt, whole):
    playground["healing"].set_checked(not prompt.endswith(" "))  # a space is healed in any case
    assert playground.generate(prompt, max_tokens=1) == whole
    playground.click("Continue")
    assert playground.sent["prompt"] == ids_of(http, whole)
    assert_exact(http, playground)


def test_an_empty_prompt_keeps_its_start_token(playground):
    first = playground.generate("", max_tokens=2)
    both = playground.click("Continue")
    assert len(both) > len(first) > 0
    assert playground.generate("", max_tokens=4) == both


def test_the_end_of_the_text_is_shown_and_can_be_passed(playground, http):
    prompt = "The Associated Press contributed to this report."
    assert playground.generate(prompt) == prompt + "<|endoftext|>"
    expect(playground["note"]).to_contain_text("ended the text")
    playground.click("Continue")
    assert_exact(http, playground)


def test_characters_that_span_tokens_stay_whole(playground, http):
    prompt = "🦊🦊🦊🦊🦊"  # three tokens each
    assert playground.generate(prompt, max_tokens=6) == prompt + "🦊🦊"
    assert playground.generate(prompt, max_tokens=4) == prompt + "🦊\ufffd"
    playground.set(max_tokens=1)
    playground.click("Continue")
    playground.set(max_tokens=4)
    assert playground.click("Continue") == prompt + "🦊🦊🦊"
    playground.branch(token=2, alternative=1)  # another last byte
    assert not playground.text.startswith(prompt + "🦊")
    assert_exact(http, playground)


def test_markup_stays_text(playground):
    prompt = '<img src="x" onerror="alert(1)">' + "<b>x</b>" * 4
    assert playground.generate(prompt, max_tokens=10).startswith(prompt + " </div>")
    playground.click("Continue")
    playground.click("Edit")
    playground.click("Generate")
    playground.click("curl")
    expect(playground["snippet"]).to_contain_text("<b>x</b>")
    expect(playground.page.locator("main :is(img, b)")).to_have_count(0)


def test_problems_are_shown_plainly(playground):
    playground.expected_errors = ["ERR_INTERNET_DISCONNECTED"]
    playground.generate(COUNTING, seed=1.5)
    expect(playground["problem"]).to_contain_text("whole number")
    playground.page.context.set_offline(True)
    playground.generate(COUNTING, seed=1)
    expect(playground["problem"]).to_contain_text("cannot be reached")
    playground.page.context.set_offline(False)
    assert playground.generate(COUNTING) == COUNTING + " four, five"
    expect(playground["problem"]).to_be_hidden()


@pytest.mark.parametrize(
    ("ending", "message"),
    [('data: {"error": {"message": "The engine has stopped."}}\n\n', "engine has stopped"), ("data: {", "was lost")],
)
def test_a_stream_that_fails_keeps_its_text(playground, ending, message):
    def cut_short(route):
        route.fulfill(body=route.fetch().text().split("\n\n")[0] + "\n\n" + ending)

    playground.page.route("**/generate", cut_short)
    assert playground.generate(COUNTING) == COUNTING + " four"
    expect(playground["problem"]).to_contain_text(message)


def test_a_dark_phone(open_tab, server, playground):
    screen = {"width": 340, "height": 700}
    phone = open_tab(server.url, viewport=screen, is_mobile=True, has_touch=True, color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert phone.page.evaluate(background) != playground.page.evaluate(background)
    before = phone.generate("_" * 200 + COUNTING, max_tokens=8)
    phone.tokens.last.tap()
    panel = phone["alternatives"].bounding_box()
    assert 0 <= panel["x"] <= screen["width"] - panel["width"]
    assert 0 <= panel["y"] <= screen["height"] - panel["height"]
    phone.alternatives.nth(1).tap()
    assert not phone.wait().startswith(before)
    assert phone.page.evaluate("document.documentElement.scrollWidth") == screen["width"]
