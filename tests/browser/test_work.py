"""The playground loses no work, misreads no input, and keeps what matters in sight."""

import pytest
from playwright.sync_api import expect

from tests.browser.playground import SCREENS
from tests.client import COUNTING

COUNTED = COUNTING + " four, five"
ENDLESS = {"max_tokens": 30_000, "temperature": 0, "no_repeat_ngram_size": 0, "repetition_penalty": 1}
FILL_STORAGE = """() => {
    sessionStorage.setItem("room", "x".repeat(4000));
    for (let size = 1 << 23; size; size >>= 1) try { sessionStorage.setItem(size, "x".repeat(size)) } catch {}
    sessionStorage.removeItem("room");
}"""
HOLD_THE_FIRST_STREAM_OPEN = """() => {
    const original = fetch;
    window.fetch = async (path, request) => {
        if (path !== "generate") return original(path, request);
        window.fetch = original;
        const events = await (await original(path, request)).arrayBuffer();
        const start = (stream) => {
            stream.enqueue(new Uint8Array(events));
            request.signal.addEventListener("abort", () => stream.error(request.signal.reason));
        };
        return new Response(new ReadableStream({ start }));
    };
}"""


def test_work_outlives_a_reload_and_a_visit_to_another_page(playground):
    playground["healing"].check()
    playground.generate(COUNTING, top_p="0,5")
    playground.set(prompt="The next idea")
    playground.page.reload()
    playground.page.get_by_role("link", name="API docs").click()
    playground.page.wait_for_url("**/docs")
    playground.page.go_back()
    expect(playground["output"]).to_have_text(COUNTED)
    expect(playground["prompt"]).to_have_value("The next idea")
    expect(playground["top_p"]).to_have_value("0,5")
    expect(playground["healing"]).to_be_checked()
    assert playground.click("Retry") == COUNTED
    expect(playground["note"]).to_contain_text("The same text again")
    assert playground.click("Continue") == COUNTED + ", six,"


def test_undo_and_redo_outlive_a_reload(playground):
    playground.generate(COUNTING)
    longer = playground.click("Continue")
    playground.click("Undo")
    assert playground.reload() == COUNTED
    assert playground.click("Redo") == longer
    expect(playground.tokens).to_have_count(6)
    playground.click("Undo")
    assert playground.click("Undo") == ""


def test_a_step_that_was_undone_outlives_the_next_request(playground):
    playground.generate(COUNTING)
    playground.click("Continue")
    playground.set(prompt="My own paragraph")
    playground.click("Undo")
    playground.click("Continue")
    assert playground.click("Undo") == COUNTED
    playground.click("Undo")
    expect(playground["prompt"]).to_have_value("My own paragraph")


def test_a_setting_outlives_a_reload_where_it_is_the_default(open_tab, several):
    playground = open_tab(several.url)
    playground.set(no_repeat_ngram_size=0)
    playground.pick_model("letters")
    playground.reload()
    playground["picker"].select_option(index=0)
    expect(playground["max_tokens"]).to_have_value("100")
    expect(playground["no_repeat_ngram_size"]).to_have_value("0")
    playground.click("Reset")
    playground.reload()
    playground.pick_model("letters")
    expect(playground["max_tokens"]).to_have_value("400")


def test_a_stream_that_is_slow_to_close_does_not_end_the_next_request(playground):
    playground.page.evaluate(HOLD_THE_FIRST_STREAM_OPEN)
    playground.set(prompt=COUNTING, **ENDLESS | {"max_tokens": 3})
    playground.press("Control+Enter")
    expect(playground["output"]).to_have_text(COUNTED)
    assert playground.click("Continue") == COUNTED + ", six,"


def test_a_text_too_large_to_store_with_its_alternatives_is_still_kept(playground):
    playground.generate(COUNTING, max_tokens=13)
    text = playground.text
    playground.page.evaluate(FILL_STORAGE)
    playground.page.reload()
    expect(playground["lead"]).to_have_text(text)
    assert playground.click("Continue").startswith(text + ",")


def test_the_browser_asks_before_it_drops_work_that_cannot_be_stored(playground):
    playground.click("Reset")  # it asks only somebody who has used the page
    playground.page.evaluate(FILL_STORAGE)
    playground.set(prompt="word " * 2000)
    with playground.page.expect_event("dialog") as asked:
        playground.page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()


def test_a_replaced_prompt_comes_back(playground):
    playground.set(prompt="My own paragraph", max_tokens=2)
    story = playground.click("Story")
    playground.click("Edit")
    expect(playground["prompt"]).to_have_value(story)
    playground.press("Control+z", "Control+z")
    expect(playground["prompt"]).to_have_value("My own paragraph")
    assert playground.text == ""
    assert playground.click("Redo") == story
    playground["prompt"].focus()
    playground.press("End", "x", "Control+z")  # typing is the browser's to undo
    assert playground.text == story
    assert story.startswith(playground["prompt"].input_value())


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("top_p", "95", "Top-p is not valid"),
        ("max_tokens", "0", "Length must be a whole number, 1 or more"),
        ("max_tokens", "1,000", "Length must be a whole number"),
        *[("temperature", value, "Temperature must be a number") for value in ("", "-", "1e999")],
    ],
)
def test_a_refused_setting_is_marked_and_the_text_is_kept(playground, field, value, message):
    playground.expected_errors = ["400"]
    playground.generate(COUNTING)
    assert playground.generate("Another prompt", **{field: value}) == COUNTED
    expect(playground["problem"]).to_contain_text(message)
    expect(playground[field]).to_have_attribute("aria-invalid", "true")
    playground.click("Reset")
    expect(playground["problem"]).to_be_hidden()
    expect(playground.page.locator("[aria-invalid]")).to_have_count(0)
    assert playground.click("Undo") == ""  # the refusal added no step


def test_a_decimal_comma_is_a_point(playground):
    playground.generate(COUNTING, temperature=" 0,7")
    assert playground.sent["temperature"] == 0.7


def test_a_double_click_and_a_late_stop_start_nothing(playground):
    playground.set(prompt=COUNTING, max_tokens=3)
    playground["submit"].dblclick(delay=200)
    text = playground.wait()
    playground["stop"].click(force=True)
    assert playground.wait() == text
    assert len(playground.bodies("/generate")) == 1


@pytest.mark.parametrize("prompt", ["Dear Ann", "The answer is 4"])
def test_the_last_word_is_left_as_typed(playground, prompt):
    playground.generate(prompt)
    expect(playground["lead"]).to_have_text(prompt)
    assert "token_healing" not in playground.sent


@pytest.mark.parametrize(
    ("prompt", "added"), [("The Associated Press contributed to this report.", ""), ("🦊🦊🦊🦊🦊", "🦊")]
)
def test_edit_leaves_out_the_end_token_and_half_characters(playground, prompt, added):
    assert playground.generate(prompt, max_tokens=4) != prompt + added
    playground.click("Edit")
    expect(playground["prompt"]).to_have_value(prompt + added)


def test_escape_closes_the_alternatives_before_it_stops(playground):
    playground.set(prompt="a a a a a a", **ENDLESS)
    playground.press("Control+Enter")
    playground.tokens.first.hover()
    expect(playground["alternatives"]).to_be_visible()
    playground.press("Escape")
    expect(playground["alternatives"]).to_be_hidden()
    expect(playground["output"]).to_have_attribute("aria-busy", "true")
    playground.press("Escape")
    expect(playground["note"]).to_contain_text("Stopped.")


@pytest.mark.parametrize("screen", SCREENS)
def test_a_long_prompt_leaves_stop_the_notice_and_the_new_text_in_view(open_tab, server, screen):
    tab = open_tab(server.url, viewport=screen)
    tab.set(prompt=" a" * 1430, **ENDLESS)
    tab.press("Control+Enter")
    expect(tab["note"]).to_contain_text("context of 1024 tokens")
    for shown in tab["stop"], tab["note"]:
        expect(shown).to_be_in_viewport()
    tab.click("Stop")
    expect(tab["note"]).to_contain_text("context of 1024 tokens")
    expect(tab.tokens.last).to_be_in_viewport()

    tab["stop"].focus()
    tab.press("Tab")
    expect(tab.page.locator(".token.current")).to_be_in_viewport()
    panel = tab["alternatives"].bounding_box()
    assert panel["y"] + panel["height"] <= tab["continue"].bounding_box()["y"]


def test_a_text_that_nears_the_contexts_end_slides_before_the_last_positions(playground):
    """distilgpt2 nearly always ends a text there, in the middle of a sentence."""
    playground.generate(" a" * 1013, max_tokens=3)
    assert "sliding_window" not in playground.sent
    expect(playground["note"]).to_be_empty()
    playground.click("Continue")
    assert playground.sent["sliding_window"]
    expect(playground["note"]).to_contain_text("reads only its last 512 to 1016")


def test_a_stalled_server_is_mentioned(playground):
    held = []
    playground.page.route("**/generate", lambda route: held.append(route))
    playground.set(prompt=COUNTING, max_tokens=3, temperature=0, repetition_penalty=1)
    playground.press("Control+Enter")
    expect(playground["note"]).to_have_text("Waiting for the server…")
    held[0].continue_()
    assert playground.wait() == COUNTED
    expect(playground["note"]).to_be_empty()


def test_a_flood_of_tokens_is_laid_out_by_the_frame_and_not_by_the_token(playground):
    def repeat_the_first_event(route):
        event = route.fetch().text().split("\n\n")[0]
        route.fulfill(body=f"{event}\n\n" * 5000 + "data: [DONE]\n\n")

    playground.page.route("**/generate", repeat_the_first_event)
    devtools = playground.page.context.new_cdp_session(playground.page)
    devtools.send("Performance.enable")
    assert playground.generate(COUNTING) == COUNTING + " four" * 5000
    counts = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    assert 0 < counts["LayoutCount"] < 500
    expect(playground.page.locator(".block")).to_have_count(5)  # only the last is laid out again
    select_all = "output => (getSelection().selectAllChildren(output), String(getSelection()))"
    assert playground["output"].evaluate(select_all) == playground.text
