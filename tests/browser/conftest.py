import contextlib
import functools
import string
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from app.commands.launch import launch
from model.checkpoints import save_folder
from model.tokenizers.chat_template import with_template
from tests.browser.playground import Playground
from tests.scoring.test_pooling import save_classifier
from tests.steps import random_network
from tests.tools import require
from tests.vocabularies import characters_of

PLAY_CHARACTERS = string.ascii_letters + "\n !$&',-.3:;?"  # those of Tiny Shakespeare
TEMPLATE = "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}a:"

PATIENCE_MS = 120_000  # only keeps a failure from hanging

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session", autouse=True)
def chromium():
    """Comes first, so that no server is started for tests that then skip."""
    return require("chromium")


@pytest.fixture(scope="package")
def browser(chromium):
    """Not for the whole session: while Playwright runs, its event loop keeps other tests from starting theirs."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """Opens a URL. Afterwards, every tab must have kept to its origins and logged no error that was not expected."""
    tabs = []
    with contextlib.ExitStack() as contexts:

        def open_tab(url, kind=Playground, **options):
            context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
            context.set_default_timeout(PATIENCE_MS)
            tabs.append(kind(contexts.enter_context(context).new_page(), url))
            return tabs[-1]

        yield open_tab
        for tab in tabs:
            tab.check()


@pytest.fixture
def playground(open_tab, server):
    return open_tab(server.url)


@pytest.fixture(scope="package")
def several(tiny_folder, tmp_path_factory):
    """A server of quick random models. Only `chatty` has a chat template, and it never ends a reply."""
    parent = tmp_path_factory.mktemp("several")
    vocabularies = {
        "play": characters_of(PLAY_CHARACTERS),
        "letters": characters_of(string.ascii_lowercase),
        "chatty": with_template(characters_of(string.ascii_letters + string.punctuation + " \n"), TEMPLATE),
    }
    for name, vocabulary in vocabularies.items():
        network = random_network(vocab_size=vocabulary.size, context=64, width=32, layers=1, heads=2)
        save_folder(network, vocabulary, parent / name)
    save_classifier(parent / "sentiment")
    with launch(str(tiny_folder), *map(str, sorted(parent.iterdir())), "--plain", "--threads=1") as launched:
        yield launched


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """Somebody's web app: a folder, served from an origin of its own."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "favicon.ico").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{files.server_port}")
        files.shutdown()
