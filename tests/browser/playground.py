"""The playground as the tests drive it."""

import os
import subprocess
import sys
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.tools import require

PHONE = {"width": 390, "height": 720}
LAPTOP = {"width": 1366, "height": 650}
SCREENS = [PHONE, LAPTOP]


class Tab:
    """A page that records its requests and its errors."""

    def __init__(self, page, url):
        self.page = page
        self.requests = []
        self.errors = []
        self.hosts = {urlsplit(url).netloc}  # that it may call
        self.expected_errors = []  # Chromium logs every refusal
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.goto(url)

    def check(self):
        assert {urlsplit(request.url).netloc for request in self.requests} <= self.hosts
        assert [error for error in self.errors if not any(part in error for part in self.expected_errors)] == []


class Playground(Tab):
    def __getitem__(self, id):
        return self.page.locator(f"#{id}")

    @property
    def text(self):
        return self["output"].text_content()

    @property
    def tokens(self):
        return self.page.locator(".token")

    @property
    def alternatives(self):
        return self["alternatives"].get_by_role("button")

    @property
    def sent(self):
        """The body of the latest /generate."""
        return self.bodies("/generate")[-1]

    @property
    def messages(self):
        return self.page.locator(".message p").all_text_contents()

    def bodies(self, path):
        return [request.post_data_json for request in self.requests if request.url.endswith(path)]

    def set(self, **values):
        for id, value in values.items():
            self[id].fill(str(value))

    def wait(self):
        expect(self["output"]).to_have_attribute("aria-busy", "false")
        return self.text

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        return self.wait()

    def reload(self):
        self.page.reload()
        return self.wait()

    def open_view(self, name):
        link = self.page.get_by_role("link", name=name, exact=True)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")
        return self.wait()

    def pick_model(self, name):
        self["picker"].select_option(name)
        return self.wait()

    def score(self, text):
        self.set(prompt=text)
        return self.click("Score")

    def say(self, message):
        self.set(prompt=message)
        self.press("Enter")
        self.wait()
        return self.messages

    def generate(self, prompt, **settings):
        """Greedily, unless the settings say otherwise."""
        plain = {"max_tokens": 3, "temperature": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
        self.set(**plain | settings, prompt=prompt)
        self.press("Control+Enter")
        return self.wait()

    def branch(self, token, alternative):
        self.tokens.nth(token).hover()
        self.alternatives.nth(alternative).click()
        return self.wait()

    def run_copy(self, language, **env):
        """Copies the latest request as code, and runs that. Returns the code and what it printed."""
        program, *arguments = {
            "curl": ["sh"],
            "Python": [sys.executable, "-"],
            "JavaScript": ["node", "--input-type=module"],
        }[language]
        require("curl" if language == "curl" else program)
        self.click(language)
        expect(self["note"]).to_contain_text(f"Copied as {language}.")
        code = self.page.evaluate("navigator.clipboard.readText()")
        result = subprocess.run([program, *arguments], input=code.encode(), env=os.environ | env, capture_output=True)
        assert result.returncode == 0, result.stderr
        return code, result.stdout.decode().removesuffix("\n")
