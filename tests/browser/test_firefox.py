"""A short run through each view in Debian's Firefox. Playwright drives only its own build, so this uses Selenium."""

import pytest
from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tests.client import COUNTING
from tests.tools import require

COUNTED = COUNTING + " four, five"


class FirefoxPlayground:
    def __init__(self, driver, url):
        self.driver = driver
        driver.switch_to.new_window("tab")  # which has no stored work
        driver.get(url)
        self.wait()

    def __getitem__(self, id):
        return self.driver.find_element(By.ID, id)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def wait_until(self, condition):
        WebDriverWait(self.driver, timeout=60, poll_frequency=0.05).until(lambda _: condition())

    def wait(self):
        self.wait_until(lambda: self["output"].get_attribute("aria-busy") == "false")
        return self["output"].get_property("textContent")

    def set(self, **values):
        for id, value in values.items():
            self[id].clear()
            self[id].send_keys(str(value))

    def click(self, id):
        self[id].click()
        return self.wait()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def open_view(self, name):
        self[f"{name}-link"].click()
        self.wait_until(lambda: self[f"{name}-link"].get_attribute("aria-current") == "page")
        self.wait()


@pytest.fixture(scope="module")
def firefox():
    options = FirefoxOptions()
    options.binary_location = require("firefox-esr")
    options.add_argument("-headless")
    with Firefox(options, FirefoxService(require("geckodriver"))) as driver:
        yield driver


def test_writing_branching_and_keeping_work(firefox, server):
    page = FirefoxPlayground(firefox, server.url)
    page.set(prompt=COUNTING, max_tokens=3, temperature="0,0", repetition_penalty=1)
    ActionChains(firefox).double_click(page["submit"]).perform()
    assert page.wait() == COUNTED

    page["stop"].send_keys(Keys.TAB)
    page.press(Keys.DOWN, Keys.DOWN, Keys.ENTER)
    branched = page.wait()
    assert branched.startswith(COUNTING + " four,")
    assert not branched.startswith(COUNTED)

    page.all("a.docs")[0].click()
    firefox.back()
    firefox.refresh()
    assert page.wait() == branched
    assert page.click("undo") == COUNTED
    assert page.click("undo") == ""  # the double click made one step


def test_stop_and_a_refused_setting_keep_the_text(firefox, server):
    page = FirefoxPlayground(firefox, server.url)
    page.set(prompt="a a a a a a", max_tokens=30_000, temperature=0, no_repeat_ngram_size=0, repetition_penalty=1)
    page["submit"].click()
    page.wait_until(lambda: page.all(".token"))
    text = page.click("stop")
    assert page["note"].text == "Stopped."
    page.set(top_p=95)
    assert page.click("continue") == text
    assert page["top_p"].get_attribute("aria-invalid") == "true"


def test_scoring(firefox, server):
    page = FirefoxPlayground(firefox, server.url + "/#score")
    text = "She poured herself a cup of gravel.\n“Why?”"
    page.set(prompt=text)
    assert page.click("submit") == text
    assert float(page["perplexity"].text) > 1
    next(token for token in page.all(".token") if token.text == "gravel").click()
    assert "·coffee" in page["alternatives"].text


def test_picking_a_model_and_chatting_in_a_format(firefox, several):
    page = FirefoxPlayground(firefox, several.url)
    Select(page["picker"]).select_by_value("chatty")
    page.wait()
    page.open_view("chat")
    Select(page["format"]).select_by_value("regex")
    page.set(max_tokens=9, regex="Hello", prompt="Hi")
    page.click("submit")
    assert [message.text for message in page.all(".message p")] == ["Hi", "Hello"]
    assert page["prompt"].get_property("value") == ""
