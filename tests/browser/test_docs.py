"""/docs, and the example in docs/playground.md."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from app.api.app import ROUTES
from app.commands.launch import launch
from tests.browser.playground import Tab

MANUAL = Path(__file__).parents[2] / "docs" / "playground.md"


def test_docs_render_offline_with_an_example_of_every_body(open_tab, server):
    page = open_tab(server.url + "/docs", Tab).page
    posts = {path: bodies for path, _, bodies in ROUTES if bodies}
    expect(page.locator(".opblock-post")).to_have_count(len(posts))
    for path, bodies in posts.items():
        block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
        block.locator(".opblock-summary-control").click()
        for body in bodies:
            block.locator(".examples-select select").select_option(body.__name__)
            example = body.example
            shown = block.locator(".body-param__example")
            expect(shown).to_contain_text(f'"{next(iter(example))}"')
            assert json.loads(shown.text_content()) == example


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
