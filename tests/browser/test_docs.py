"""/docs, and the example in docs/playground.md."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from app.commands.launch import launch
from tests.browser.playground import Tab

MANUAL = Path(__file__).parents[2] / "docs" / "playground.md"


def open_route(page, path):
    block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
    block.locator(".opblock-summary-control").click()
    return block


def test_docs_render_offline_and_their_examples_run(open_tab, server):
    page = open_tab(server.url + "/docs/", Tab).page
    block = open_route(page, "/generate")
    expect(block.locator(".responses-table")).to_contain_text('"token_ids"')
    block.get_by_role("button", name="Try it out").click()
    for example, field in (("Example", '"finish_reason"'), ("In TGI's dialect", '"generated_text"')):
        block.locator(".examples-select select").select_option(example)
        block.get_by_role("button", name="Execute").click()
        expect(block.locator(".live-responses-table")).to_contain_text(field)
    expect(open_route(page, "/v1/chat/completions")).to_contain_text("This model has no chat template")
    expect(page.locator(".errors-wrapper")).to_have_count(0)


def test_the_fetch_example_streams_into_a_page_of_an_allowed_origin(open_tab, site, tiny_folder):
    [example] = re.findall(r"```html\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    with launch(str(tiny_folder), "--cors-origin", site.url) as server:
        html = example.replace("http://127.0.0.1:8000", server.url).replace("stream: true", "stream: true, seed: 1")
        (site.folder / "index.html").write_text(html)
        tab = open_tab(site.url, Tab)
        tab.hosts.add(urlsplit(server.url).netloc)
        expect(tab.page.locator("#text")).not_to_be_empty()
        [body] = [request.post_data_json for request in tab.requests if request.method == "POST"]
        whole = httpx.post(server.url + "/generate", json=body | {"stream": False}, timeout=120).json()
        expect(tab.page.locator("#text")).to_have_js_property("textContent", whole["text"])
