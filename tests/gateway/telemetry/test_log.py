"""Whatever goes wrong has one line under its request id, and no line holds a request's text."""

import json
import socket
from http.client import HTTPResponse

import pytest
from aiohttp import web

from gateway import limits
from tests.gateway.conftest import KEY
from tests.gateway.telemetry.lines import lines_of
from tests.support.scripted import Script
from tests.support.turns import tool, turn

PATH = "/v1/chat/completions"
KEYED = {"x-api-key": KEY}
ASKED = {"messages": [{"role": "user", "content": "My private diary says that I love otters."}]}
GOOD = turn("qwen3", "A private thought about sea lions.", "A private answer.")


def post(service, body=ASKED, **headers):
    return service.http.post(PATH, json=body, headers=KEYED | headers)


@pytest.mark.parametrize(
    ("route", "headers", "body", "code"),
    [
        (f"POST {PATH}", {"x-api-key": "private"}, ASKED, "invalid_api_key"),
        (f"POST {PATH}", {"origin": "http://elsewhere.example"}, ASKED, "foreign_origin"),
        (f"POST {PATH}", {}, ASKED | {"temperature": -1}, "invalid_request"),
        (f"POST {PATH}", {}, ASKED | {"tools": [tool("a private name")]}, "invalid_request"),
        (f"POST {PATH}", {}, ["private"], "invalid_request"),
        ("POST /v1/messages", {}, {"messages": [{"role": "private"}]}, "invalid_request"),
        ("POST /v1/responses", {}, {"input": "private " * 40_000}, "context_length_exceeded"),
        ("POST /v1/completions", {}, {"prompt": []}, "invalid_request"),
        ("POST /v1/messages/count_tokens", {}, {}, "invalid_request"),
        ("POST /tokenize", {}, {}, "invalid_request"),
        ("POST /detokenize", {}, {"tokens": "private"}, "invalid_request"),
        ("POST /chat/completions", {}, ASKED, "not_found"),
        ("GET /v1/tapes/guess", {}, None, "not_found"),
        (f"GET {PATH}", {}, None, "method_not_allowed"),
    ],
)
def test_a_refusal_has_one_line(service, route, headers, body, code):
    response = service.http.request(*route.split(), headers=KEYED | headers, json=body)
    [line] = lines_of(service, response.headers["x-request-id"])
    assert (line["code"], line["status"], line["route"]) == (code, response.status_code, route)
    assert "private" not in service.log()


def test_a_refusal_names_the_field(service):
    [line] = lines_of(service, post(service, ASKED | {"top_p": 7}).headers["x-request-id"])
    assert line["param"] == "top_p"


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"GET / HTTP/1.1\r\nx-long: " + b"a" * limits.HEADER_BYTES, "The headers pass"),
        (b"private words\r\n\r\n", "Invalid HTTP"),
    ],
    ids=["long headers", "not HTTP"],
)
def test_what_reaches_no_route_is_refused_with_an_id_too(service, sent, words):
    before = service.metric("burstgate_refusals_total", code="invalid_request")
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as client:
        client.sendall(sent)
        (response := HTTPResponse(client)).begin()
        error = json.load(response)["error"]
    [line] = lines_of(service, response.headers["x-request-id"])
    assert (response.status, error["code"], line["code"]) == (400, *["invalid_request"] * 2)
    assert words in error["message"] and words in line["message"]
    assert service.metric("burstgate_refusals_total", code="invalid_request") == before + 1


def test_a_path_forges_no_line_and_gives_away_no_key(service):
    path = f"/{KEY}/%0A%7B%22forged%22:1%7D%E2%80%A8%C2%85%C2%9B%1B?token=private"
    [line] = lines_of(service, service.http.get(path).headers["x-request-id"])
    assert line["route"] == 'GET /[key]/\n{"forged":1}\u2028\x85\x9b\x1b'
    [written] = [each for each in service.log().splitlines() if "forged" in each]
    assert written.isascii() and written.isprintable() and KEY not in service.log()


def test_a_failover_logs_the_replica_and_its_reason(service, scripted):
    said = 'CUDA out of memory\n{"forged":1} at diary says that I love, thought about sea lions'
    scripted.play(Script(GOOD[:-3], end="error", reason=said), Script(GOOD[-3:]))
    [line] = lines_of(service, post(service).raise_for_status().headers["x-request-id"])
    replica = f"vllm={scripted.url}"
    reason = "The engine reported an internal error. It said: CUDA out of memory\n"
    reason += '{"forged":1} at [...], [...]'
    assert line["failures"] == [{"leg": 0, "replica": replica, "reason": reason}]
    assert (line["verdict"], line["replica"], "code" in line) == ("stop", replica, False)


def test_an_engines_refusal_has_one_line_and_only_its_client_gets_the_quotation(service, scripted):
    scripted.play(Script(end="refuse", reason="Cannot take 'My private diary'"))
    response = post(service)
    assert "My private diary" in response.json()["error"]["message"]
    [line] = lines_of(service, response.headers["x-request-id"])
    [failure] = line["failures"]
    assert (line["code"], response.status_code) == ("invalid_request", 400)
    assert failure["reason"] == "The engine refused the request. It said: Cannot take [...]"
    tape = service.http.get(line["tape"], headers=KEYED).raise_for_status()
    page = service.http.get(line["tape"], headers=KEYED | {"accept": "text/html"})
    assert "invalid_request" in page.raise_for_status().text
    assert "private" not in service.log() + tape.text


def test_a_client_is_told_neither_the_replica_nor_its_reason(service, scripted):
    scripted.play(Script(end="error", reason="Worker 10.1.2.3 died."))
    response = post(service)
    [line] = lines_of(service, response.headers["x-request-id"])
    assert [each["leg"] for each in line["failures"]] == [0, 1, 2]
    assert "Worker 10.1.2.3 died." in line["failures"][0]["reason"]
    assert "10.1.2.3" not in response.text and "127.0.0.1" not in response.text


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (500, "Traceback:\n" + "  in step\n" * 9000 + "MemoryError: full\n", "MemoryError: full"),
        (503, "no healthy upstream", "status 503. It said: no healthy upstream"),
        (500, '{"fault": "oom"}', "It said: {'fault': 'oom'}"),
        (400, "Bad: " + "private diary says " * 99, "refused the request. It said: Bad: [...]"),
    ],
    ids=["traceback", "proxy", "other JSON", "refusal"],
)
def test_a_reason_is_logged_in_any_form(service, scripted, monkeypatch, status, body, words):
    async def perform(*_):
        return web.Response(status=status, text=body)

    monkeypatch.setattr(scripted, "perform", perform)
    [line] = lines_of(service, post(service).headers["x-request-id"])
    reason = line["failures"][0]["reason"]
    assert words in reason and len(reason) < 700 and "private diary" not in reason


def test_each_leg_of_each_choice_has_an_id_of_its_own_at_the_engine(service, scripted):
    scripted.play(Script(end="error"), Script(GOOD))
    for _ in range(2):
        post(service, ASKED | {"n": 2}, **{"x-request-id": "twice"}).raise_for_status()
    ids = [headers["x-request-id"] for headers in scripted.headers]
    assert len(set(ids)) == 5
    assert {"twice-0-0", "twice-1-0"} < {each.partition("-")[2] for each in ids}


PARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ({"traceparent": PARENT, "tracestate": "a=1"}, [PARENT, "a=1"]),
        ({"traceparent": PARENT, "tracestate": b"a=\xff"}, [PARENT, None]),
        ({"traceparent": "nonsense", "tracestate": "a=1"}, [None, None]),
    ],
)
def test_with_tracing_off_a_clients_trace_still_reaches_the_engine(service, scripted, sent, passed):
    scripted.play(Script(GOOD))
    post(service, **sent).raise_for_status()
    assert [scripted.headers[0].get(name) for name in ("traceparent", "tracestate")] == passed
