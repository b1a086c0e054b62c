"""The playground on servers with a key, a character vocabulary or no tokenizer, and the code that it copies."""

import json
import string
import subprocess
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from app.commands.launch import COMMAND, launch
from model.checkpoints import save_folder
from tests.browser.playground import SCREENS
from tests.steps import random_network
from tests.vocabularies import characters_of

KEY = "open-sesame"
AWKWARD = "It's \"$HOME\" `id` $(id) ${x} \\n \\ ''' !! %s\n\ttrue é 🦊 \u2028 </script> an"


@pytest.fixture(scope="module")
def keyed_server(tiny_folder):
    with launch(str(tiny_folder), "--api-key", KEY) as launched:
        yield launched


@pytest.fixture
def locked(open_tab, keyed_server):
    playground = open_tab(keyed_server.url)
    playground.expected_errors = ["401"]
    expect(playground["problem"]).to_contain_text("needs an API key")
    return playground


def enter_key(playground, key):
    expect(playground["key"]).to_be_focused()
    playground.set(key=key)
    playground.press("Enter")


def small_server(folder, vocabulary, *flags):
    save_folder(random_network(vocab_size=27, context=16, width=32, layers=1, heads=2), vocabulary, folder)
    return launch(str(folder), "--plain", *flags)


def test_the_key_is_asked_for_and_kept(locked):
    enter_key(locked, "wrong")
    expect(locked["problem"]).to_contain_text("did not accept")
    enter_key(locked, KEY)
    expect(locked["prompt"]).to_be_focused()
    expect(locked["problem"]).to_be_hidden()
    locked.page.reload()
    locked.generate("Hello,")
    expect(locked.tokens).to_have_count(3)


def test_the_page_and_its_key_work_where_storage_is_blocked(locked):
    locked.page.add_init_script("""Object.defineProperty(window, "sessionStorage", {
        get() { throw new DOMException("Access is denied", "SecurityError"); },
    })""")
    locked.page.reload()
    enter_key(locked, KEY)
    locked.generate("Hello,")
    expect(locked.tokens).to_have_count(3)


@pytest.mark.parametrize("screen", SCREENS)
def test_a_key_counts_as_soon_as_it_is_typed(locked, screen):
    locked.page.set_viewport_size(screen)
    enter_key(locked, "sésame")
    expect(locked["problem"]).to_contain_text("ASCII")
    for shown in locked["problem"], locked["key"]:
        expect(shown).to_be_in_viewport(ratio=1)
    locked.generate("Hello,", key=KEY)
    expect(locked.tokens).to_have_count(3)


def test_another_model_goes_on_from_the_text_and_not_the_ids(playground, server, keyed_server):
    text = playground.generate("Hello,")

    def forward(route):
        url = route.request.url.replace(server.url, keyed_server.url)
        route.fulfill(response=route.fetch(url=url, headers={"Authorization": f"Bearer {KEY}"}))

    name = playground["model"].text_content()
    playground.page.route("**/*", forward)
    assert playground.click("Continue").startswith(text)
    assert playground.sent["prompt"] == text
    expect(playground["model"]).not_to_have_text(name)
    expect(playground["note"]).to_contain_text("no longer has gpt2")


def test_a_model_retrained_with_another_vocabulary_goes_on_from_the_text(open_tab, tmp_path):
    with small_server(tmp_path / "model", characters_of(string.ascii_lowercase + " ")) as server:
        playground = open_tab(server.url)
        playground["format"].select_option("regex")
        text = playground.generate("abc", regex="[a-z]+")
    same_port = f"--port={urlsplit(server.url).port}"
    with small_server(tmp_path / "again" / "model", characters_of(string.ascii_lowercase + "~"), same_port):
        playground.reload()
        expect(playground["note"]).to_contain_text("written by an earlier model")
        assert playground.click("Continue").startswith(text)
        assert playground.sent["prompt"] == text


@pytest.mark.parametrize("language", ["curl", "Python", "JavaScript"])
def test_copied_code_gives_the_same_text_and_holds_no_key(locked, language):
    enter_key(locked, KEY)
    expect(locked["prompt"]).to_be_focused()
    shown = locked.generate(AWKWARD, temperature=1, max_tokens=5)
    code, printed = locked.run_copy(language, GPT2_API_KEY=KEY)
    assert KEY not in code
    assert AWKWARD + (json.loads(printed)["text"] if language == "curl" else printed) == shown


def test_copying_works_without_the_clipboard_api(playground):
    playground.generate("Hello,")
    playground.page.evaluate("navigator.clipboard.writeText = undefined")
    _, printed = playground.run_copy("Python")
    assert "Hello," + printed == playground.text


def test_a_character_model_writes_past_its_context(open_tab, tmp_path):
    with small_server(tmp_path / "model", characters_of(string.ascii_lowercase + " ")) as server:
        playground = open_tab(server.url)
        playground.expected_errors = ["400"]
        expect(playground["no_repeat_ngram_size"]).to_have_value("0")
        expect(playground["examples"]).to_be_hidden()  # each has a capital letter
        first = playground.generate("ab ", max_tokens=10)
        assert "sliding_window" not in playground.sent
        playground.click("Continue")
        text = playground.click("Continue")
        assert text.startswith(first) and len(text) == len(first) + 20
        expect(playground["note"]).to_contain_text("context of 16 tokens")
        playground.generate("aB")
        expect(playground["problem"]).to_contain_text("lacks the character 'B'")
        expect(playground["prompt"]).to_have_attribute("aria-invalid", "true")
        playground.generate("")
        expect(playground["problem"]).to_contain_text("no end-of-text token")


def test_a_freshly_trained_model_writes_what_it_learned(open_tab, tmp_path):
    (file := tmp_path / "text.txt").write_text("abcdefg " * 500)
    flags = "--layers=1", "--width=32", "--heads=2", "--context=16", "--steps=100", "--device=cpu"
    subprocess.run([*COMMAND, "train", file, f"--out={tmp_path / 'model'}", *flags], check=True)
    with launch(str(tmp_path / "model")) as server:
        text = open_tab(server.url).generate("abc", max_tokens=21)
    assert text == "abcdefg " * 3


def test_a_model_without_a_tokenizer_reads_and_writes_ids(open_tab, tmp_path):
    with small_server(tmp_path / "model", None) as server:
        playground = open_tab(server.url)
        playground.generate("words")
        expect(playground["problem"]).to_contain_text("must be token ids")
        for needs_text in "examples", "score-link", "chat-link":
            expect(playground[needs_text]).to_be_hidden()
        shown = [int(id) for id in playground.generate("[1, 2 3]").split()]
        assert shown == [1, 2, 3, *json.loads(playground.run_copy("Python")[1])]
        branched = [int(id) for id in playground.branch(token=1, alternative=1).split()]
        assert playground.sent["prompt"] == branched[:5] != shown[:5]
