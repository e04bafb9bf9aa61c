"""What a user does on the playground, and sees there."""

import pytest

from tests.support import turns
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script

expect = pytest.importorskip("playwright.sync_api").expect

PHONE = {"width": 390, "height": 700}
LAPTOP = {"width": 1366, "height": 650}


def says(reasoning, content="", calls=(), **options):
    return Script(turns.turn("qwen3", reasoning, content, calls), **options)


def prompt_of(request):
    return vocabulary("qwen3").decode(request["prompt"])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text="Hello"):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def verdict(page):
    return page.locator(".assistant").last.locator("footer b")


def ask(page, text="Hello"):
    """Send a message and wait until its turn has ended. Gives the request's body."""
    with page.expect_request("**/v1/chat/completions") as sent:
        send(page, text)
    expect(verdict(page)).to_be_visible()
    return sent.value.post_data_json
