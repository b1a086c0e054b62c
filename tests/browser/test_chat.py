"""The Chat view. Its model reads a character a token, and has a context of 64."""

import pytest
from playwright.sync_api import expect

from tests.browser.playground import SCREENS


@pytest.fixture
def chat(open_tab, several):
    playground = open_tab(several.url)
    playground.pick_model("chatty")
    playground.open_view("Chat")
    playground["format"].select_option("regex")  # with no space in a reply, the page shows all of it
    playground.set(max_tokens=6, regex="[a-z]+")
    return playground


def sent(chat):
    return [(message["role"], message["content"]) for message in chat.bodies("/chat/completions")[-1]["messages"]]


def hold_requests(chat):
    held = []
    chat.page.route("**/completions", lambda route: held.append(route))
    return held


def test_a_conversation_with_a_system_message(chat):
    chat.set(system="Be brief")
    _, reply = chat.say("<b>Hi</b>")
    expect(chat["prompt"]).to_be_empty()
    expect(chat.page.locator("main b")).to_have_count(0)
    chat.press("a", "Shift+Enter", "b", "Enter", "Enter")
    chat.wait()
    assert sent(chat) == [("system", "Be brief"), ("user", "<b>Hi</b>"), ("assistant", reply), ("user", "a\nb")]
    assert len(chat.messages) == 4
    for language in "Python", "JavaScript":
        assert chat.run_copy(language)[1] == chat.messages[-1]


def test_retry_new_chat_another_model_and_a_reload_lose_nothing(chat):
    chat.set(system="Be brief", temperature=5)
    first = chat.say("Hi")
    chat.set(prompt="Not sent yet")
    chat.click("Retry")
    second = chat.messages
    assert sent(chat) == [("system", "Be brief"), ("user", "Hi")]
    assert second != first
    assert chat.click("New chat") == ""
    chat.click("Reset")

    chat.pick_model("play")
    chat.click("Send")
    expect(chat["problem"]).to_contain_text("play has no chat template")
    chat.open_view("Write")
    chat.reload()
    chat.open_view("Chat")
    expect(chat["prompt"]).to_have_value("Not sent yet")
    expect(chat["system"]).to_have_value("Be brief")
    for earlier in second, first, []:
        chat.click("Undo")
        assert chat.messages == earlier
    expect(chat["prompt"]).to_have_value("Hi")


def test_a_message_stays_in_its_box_until_it_is_answered(chat):
    chat.expected_errors = ["400"]
    for message, problem in ("é", "lacks the character 'é'"), ("a" * 70, "no room for a reply"):
        assert chat.say(message) == []
        expect(chat["problem"]).to_contain_text(problem)
        expect(chat["prompt"]).to_have_value(message)
        expect(chat["prompt"]).to_have_attribute("aria-invalid", "true")

    held = hold_requests(chat)
    chat.set(prompt="Hi")
    chat["submit"].dblclick()
    expect(chat["note"]).to_have_text("Waiting for the server…")
    chat.set(prompt="Hithere")
    [request] = held
    request.continue_()
    chat.wait()
    assert chat.messages[0] == "Hi"
    expect(chat["prompt"]).to_have_value("there")


def test_only_stop_ends_a_reply_early_and_it_keeps_the_reply_so_far(chat):
    """The model is too quick to stop, so the page gets the first three events of its reply, and then silence."""
    chat.page.evaluate("""() => {
        const fetchAll = fetch;
        window.fetch = async (path, options) => {
            const response = await fetchAll(path, options);
            if (!path.endsWith("completions")) return response;
            const events = (await response.text()).split("\\n\\n").slice(0, 3).join("\\n\\n") + "\\n\\n";
            const start = (body) => body.enqueue(new TextEncoder().encode(events));
            return new Response(new ReadableStream({ start }));
        };
    }""")
    chat.set(prompt="Hi")
    chat.press("Enter")
    expect(chat["note"]).to_have_text("Waiting for the server…")
    expect(chat.page.locator(".message")).to_have_count(2)
    chat.set(prompt="Too soon")
    chat.press("Enter")
    expect(chat["prompt"]).to_have_value("Too soon")
    chat.click("Stop")
    expect(chat["note"]).to_have_text("Stopped.")
    assert len(chat.bodies("/chat/completions")) == 1
    _, reply = chat.messages
    assert len(reply) == 3
    chat.reload()
    assert chat.say("Go on")[:2] == ["Hi", reply]


@pytest.mark.parametrize("screen", SCREENS)
def test_a_conversation_that_outgrows_the_context_says_what_is_read(chat, screen):
    chat.page.set_viewport_size(screen)
    for number in "one", "two", "six", "ten":
        chat.say(f"Message {number}")
    # Each turn takes 23 tokens, and the newest with its reply 22.
    expect(chat["note"]).to_contain_text("no longer reads the first 4 messages")
    expect(chat.page.get_by_text("· no longer read")).to_have_count(4)
    assert len(chat.messages) == 8
    for shown in chat["stop"], chat["note"], chat["prompt"], chat["submit"], chat.page.locator(".message").last:
        expect(shown).to_be_in_viewport(ratio=0.99)
