"""Writing to a pattern or a JSON schema."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.playground import SCREENS
from tests.client import COUNTING

SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 99}, "pet": {"enum": [None, True]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}


def test_a_pattern_holds_for_generate_and_its_retry_and_is_kept(playground):
    playground["format"].select_option("regex")
    playground["healing"].check()  # the server refuses it beside a pattern
    assert playground.generate("One, two, three", regex=" (nine|ten)!", max_tokens=9).endswith("!")
    expect(playground["note"]).to_have_text("The text fits the pattern.")
    playground.click("Reset")
    playground.reload()
    expect(playground["regex"]).to_be_visible()
    assert re.fullmatch("One, two, three (nine|ten)!", playground.click("Retry"))

    playground.set(max_tokens=2)
    playground.click("Continue")
    assert "regex" not in playground.sent
    assert 50256 not in playground.sent["prompt"]
    expect(playground["note"]).to_contain_text("do not keep to the format")


def test_a_schema_gives_json_and_says_when_that_was_cut_short(playground):
    playground["format"].select_option("json_schema")
    playground.generate("Ann: ", json_schema=json.dumps(SCHEMA), max_tokens=2)
    expect(playground["note"]).to_contain_text("raise Length")
    playground.set(max_tokens=30)
    written = playground.click("Retry").removeprefix("Ann: ")
    assert list(json.loads(written)) == ["age", "pet"]
    assert playground.run_copy("Python")[1] == written


def test_a_schemas_keys_keep_the_order_in_which_they_were_typed(playground):
    playground["format"].select_option("json_schema")
    keys = '{"b": {"const": 1}, "1": {"const": 2}}'
    schema = f'{{"type": "object", "properties": {keys}, "required": ["b", "1"]}}'
    written = playground.generate("Ann: ", json_schema=schema, max_tokens=30).removeprefix("Ann: ")
    assert list(json.loads(written).items()) == [("b", 1), ("1", 2)]


def test_a_model_with_no_end_token_keeps_the_last_character_of_a_match(open_tab, several):
    playground = open_tab(several.url)
    playground.pick_model("letters")
    playground["format"].select_option("regex")
    assert playground.generate("a", regex="xyz", max_tokens=9) == "axyz"
    playground.click("Edit")
    expect(playground["prompt"]).to_have_value("axyz")


def test_a_repeat_is_blamed_on_the_seed_only_if_that_was_kept(playground):
    playground["format"].select_option("regex")
    playground.generate("Well?", regex=" yes", temperature=1, seed=1)
    playground.click("Retry")
    expect(playground["note"]).to_contain_text("a kept seed")
    playground.set(seed=2)
    playground.click("Retry")
    expect(playground["note"]).to_contain_text("even with a new seed")


def test_a_pattern_with_a_character_that_the_model_lacks_is_marked(open_tab, several):
    playground = open_tab(several.url)
    playground.expected_errors = ["400"]
    playground.pick_model("letters")
    playground["format"].select_option("regex")
    assert playground.generate("a", regex="X") == ""
    expect(playground["problem"]).to_contain_text("The pattern cannot be followed: the model has no token")
    expect(playground["regex"]).to_have_attribute("aria-invalid", "true")


@pytest.mark.parametrize("screen", SCREENS)
def test_a_bad_format_is_marked_in_sight_and_the_text_is_kept(open_tab, server, screen):
    playground = open_tab(server.url, viewport=screen)
    playground.expected_errors = ["400"]
    text = playground.generate(COUNTING)
    for field, value, message in [
        ("regex", "", "The pattern is empty"),
        ("regex", "(a", "^The pattern is not valid: unclosed group.$"),
        ("json_schema", "{type: 1}", "The schema is not JSON"),
        ("json_schema", '{"const": 9007199254740993}', "9007199254740993 is too large"),
        ("json_schema", "[]", "The schema must be a JSON object"),
        ("json_schema", '{"type": "strng"}', "The schema is not valid: .*strng"),
    ]:
        playground["format"].select_option(field)
        assert playground.generate("Another prompt", **{field: value}) == text
        expect(playground["problem"]).to_have_text(re.compile(message))
        expect(playground[field]).to_have_attribute("aria-invalid", "true")
        for shown in playground["problem"], playground[field]:
            expect(shown).to_be_in_viewport(ratio=0.99)
    playground["format"].select_option("Any text")
    expect(playground["problem"]).to_be_hidden()
