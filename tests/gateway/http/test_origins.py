"""`--allow-origin`, as a real browser enforces it."""

import pytest
from pydantic import ValidationError

from gateway.settings import Settings
from tests.gateway.apis.wire import says
from tests.gateway.conftest import KEY
from tests.support.service import QUESTION

APP = "vscode-webview://0a1b2c"
# With the headers that OpenAI's and Anthropic's SDKs add, each of which a preflight asks about.
CALL = """async ([url, key, body]) => {
  const headers = {"content-type": "application/json", "authorization": `Bearer ${key}`,
                   "x-stainless-lang": "js", "anthropic-version": "2023-06-01"};
  try {
    const response = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
    return {status: response.status, text: await response.text(),
            headers: Object.fromEntries(response.headers)};
  } catch (error) { return {blocked: error.name}; }
}"""


@pytest.fixture
def site(scripted):
    """Any other server's address will do for a page's origin."""
    return scripted.url


@pytest.fixture
def service(gateway, site):
    return gateway("qwen3", "--api-key", KEY, "--allow-origin", f"{site}/", "--allow-origin", APP)


def call(page, service, key=KEY, route="chat/completions", **body):
    body = {"messages": QUESTION, "max_tokens": 99, **body}
    return page.evaluate(CALL, [f"{service.url}/v1/{route}", key, body])


def test_an_allowed_page_reads_streams_and_errors(page, site, service, scripted):
    page.goto(f"{site}/v1/models")
    scripted.play(says("Hm.", "Sunny"))
    for route in ("chat/completions", "messages"):
        streamed = call(page, service, route=route, stream=True)
        assert "Sunny" in streamed["text"] and streamed["headers"]["x-request-id"]
    assert "invalid_api_key" in call(page, service, key="wrong")["text"]
    scripted.play(says("Nothing to say."))
    failed = call(page, service)
    assert (failed["status"], failed["headers"]["x-should-retry"]) == (502, "true")


def test_any_other_page_is_blocked_even_with_the_key(page, site, service, scripted):
    page.goto(f"{site.replace('127.0.0.1', 'localhost')}/v1/models")
    scripted.play(says("Hm.", "Sunny"))
    assert call(page, service) == {"blocked": "TypeError"} and scripted.requests == []


def test_an_app_is_admitted_by_its_whole_origin_and_the_403_names_the_flag(service):
    def preflight(origin):
        asked = {"method": "POST", "headers": "x-api-key", "private-network": "true"}
        headers = {f"access-control-request-{name}": value for name, value in asked.items()}
        return service.http.options("/v1/messages", headers={"origin": origin, **headers})

    admitted = preflight(APP)
    assert admitted.is_success and admitted.headers["access-control-allow-origin"] == APP
    assert "access-control-allow-credentials" not in admitted.headers
    for origin in (f"{APP}d", APP[:-1], f"{APP}:1", "null", "*", ""):
        response = preflight(origin)
        assert response.status_code == 403 and "--allow-origin" in response.text
        assert "access-control-allow-origin" not in response.headers


def test_an_origin_may_be_given_as_an_address_bar_shows_it(monkeypatch):
    given = "HTTPS://Chat.Example:443/, http://[::1]:8080 http://a:80 https://a:80 file:// app://."
    monkeypatch.setenv("BURSTGATE_ALLOW_ORIGIN", given)
    assert Settings().allow_origin == [
        *("https://chat.example", "http://[::1]:8080", "http://a", "https://a:80"),
        *("file://", "app://."),
    ]


@pytest.mark.parametrize("given", ["localhost:3000", "http://a/chat", "https://*.example"])
def test_what_no_browser_would_send_is_a_mistake(given):
    with pytest.raises(ValidationError, match="is not an origin"):
        Settings(allow_origin=[given])


@pytest.mark.parametrize("given", ["*", "null"])
def test_what_admits_any_page_needs_a_key(given):
    assert Settings(allow_origin=[given], api_key=KEY).allow_origin == [given]
    with pytest.raises(ValidationError, match="need --api-key"):
        Settings(allow_origin=[given])
