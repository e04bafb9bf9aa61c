"""An error's link to its tape, behind a key: in a browser, and in `burstgate inspect`."""

import os

import pytest

from gateway.commands.inspect import inspect
from gateway.tapes.tape import TapeError
from tests.gateway.conftest import KEY
from tests.support.scripted import Script
from tests.support.service import QUESTION, burstgate
from tests.support.turns import stops_in_reasoning

SECRET = "<b>A private thought</b>"


@pytest.fixture
def path(service, scripted):
    scripted.play(Script(stops_in_reasoning("qwen3", SECRET)))
    body, headers = {"messages": QUESTION}, {"x-api-key": KEY}
    reply = service.http.post("/v1/chat/completions", json=body, headers=headers)
    return reply.json()["error"]["tape"]


def test_without_the_key_a_browser_learns_nothing_of_the_tape(service, path):
    real, invented, other = (
        service.http.get(each, headers={"accept": "text/html"})
        for each in (path, "/v1/tapes/none", "/v1/models")
    )
    assert (real.status_code, real.text) == (401, invented.text) and "<form" in real.text
    for response in (other, service.http.get(path)):
        assert response.json()["error"]["code"] == "invalid_api_key"


def test_the_link_asks_for_the_key_and_then_shows_the_turn(page, service, path):
    page.goto(service.url + path)
    for status, key in (("Enter the API key.", "wrong"), ("The API key is wrong.", KEY)):
        page.get_by_text(status).wait_for()
        page.keyboard.type(key)
        page.keyboard.press("Enter")
    assert page.inner_text("#verdict") == "reasoning_without_output"
    assert SECRET in page.inner_text("#turn")
    assert {*page.urls} == {service.url + path} and KEY not in service.log()
    stored = "JSON.stringify([localStorage, sessionStorage, document.cookie, history.state])"
    assert KEY not in page.evaluate(stored)


def test_the_command_takes_the_link_and_the_key_from_the_environment(service, path):
    result = burstgate("inspect", service.url + path, env=os.environ | {"BURSTGATE_API_KEY": KEY})
    assert "Verdict  reasoning_without_output" in result.stdout, result.stderr


@pytest.mark.parametrize("link", ["{url}/inspector?tape={path}", "{url}/{path}#fault"])
def test_so_it_does_an_address_that_is_copied_from_a_browser(service, path, link, tmp_path):
    inspect(link.format(url=service.url, path=path), tmp_path / "turn.html", api_key=KEY)
    assert "private" in (tmp_path / "turn.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("link", "key", "said"),
    [
        ("{url}{path}", None, "set BURSTGATE_API_KEY"),
        ("{url}{path}", "wrong", "refuses that API key"),
        ("{url}{path}", "two\nlines", "not printable"),
        ("{url}{path}0", KEY, "no such tape"),
        ("{url}/v1/models", KEY, "the error's tape"),
        ("{path}", KEY, "the gateway's address"),
        ("{url}x{path}", KEY, "cannot fetch the tape: Invalid port"),
    ],
)
def test_a_link_that_gives_no_tape_gets_one_line_that_says_why(service, path, link, key, said):
    with pytest.raises(TapeError, match=said):
        inspect(link.format(url=service.url, path=path), None, api_key=key)
