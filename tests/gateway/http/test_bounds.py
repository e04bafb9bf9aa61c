"""Bad, large and unusual requests, and the guards in front of the routes."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
from sse_starlette import EventSourceResponse

from engine_adapter.protocol import Description
from gateway import limits
from gateway.apis import chat
from gateway.http.endpoint import _stream
from gateway.models.checkpoint import load_checkpoint
from gateway.models.served import ModelBackend
from gateway.request.request import check_request
from gateway.settings import Settings
from parsers.caches import CACHES, only_quick_work
from parsers.schemas.checks import SCHEMA_BYTES
from tests.gateway.telemetry.lines import lines_of
from tests.support.checkpoints import folder, vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION, events, wait_until
from tests.support.turns import TOOLS, tool, turn

GOOD = turn("qwen3", "secret-thought", "secret-answer")
PATH = "/v1/chat/completions"
GUARDED = ("qwen3", "--api-key", "hunter2", "--max-concurrency", "2", "--client-timeout", "2")
KEY = {"authorization": "Bearer hunter2"}


def strict(declared):
    return {"function": declared["function"] | {"strict": True}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ({"top_p": 1.5}, "top_p"),
        ({"n": limits.CHOICES + 1}, "n"),
        ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
        ({"stop": "x" * (limits.STOP_STRING + 1)}, "stop[0]"),
        ({"tools": [tool(f"t{n}") for n in range(limits.TOOLS + 1)]}, "tools"),
        ({"tools": [strict(tool("big", a={"description": "x" * SCHEMA_BYTES}))]}, "tools"),
        ({"tools": [tool("a b")]}, "tools"),
        ({"tools": [tool("twin"), tool("twin")]}, "tools"),
        ({"tools": [strict(tool("odd", a={"type": "wheel"}))]}, "tools"),
        ({"tools": [tool("big", a={"description": "x" * limits.ALL_SCHEMAS_BYTES})]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "launch"}}}, "tool_choice"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"burstgate": {"recovr": 1}}, "burstgate.recovr"),
        ({"metadata": nested(limits.NESTING)}, "body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_its_field(gateway, body, param):
    response = gateway("qwen3").post(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["retryable"]) == (400, param, False)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"a":NaN}']
)
def test_a_body_that_is_no_json_object_is_a_400(gateway, content):
    assert gateway("qwen3").http.post(PATH, content=content).status_code == 400


def test_an_oversized_body_is_a_413_with_or_without_a_length(gateway):
    megabyte = b" " * (1 << 20)
    for content in (megabyte * 33, (megabyte for _ in range(33))):
        response = gateway("qwen3").http.post(PATH, content=content)
        assert response.status_code == 413
        assert response.json()["error"]["message"].startswith("prompt is too long")


def test_an_overlong_prompt_is_refused_in_the_words_that_agents_look_for(gateway):
    error = gateway("qwen3").post(messages=[{"role": "user", "content": "a b " * 3_000_000}]).json()
    assert error["error"]["code"] == "context_length_exceeded"
    assert error["error"]["message"].startswith("prompt is too long")


def test_max_tokens_is_cut_to_what_the_context_leaves(gateway, scripted):
    scripted.play(Script(GOOD))
    assert gateway("qwen3").chat(max_tokens=10**12).verdict == "stop"
    (leg,) = scripted.requests
    assert len(leg["prompt"]) + leg["max_tokens"] == scripted.context_length


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_body_with_a_bom_crlf_and_half_an_emoji_is_read(gateway, scripted, encoding):
    scripted.play(Script(GOOD))
    text = json.dumps({"messages": [{"role": "user", "content": "\\ud83d 🦦 \ud83d!"}]}, indent=1)
    content = text.replace("\n", "\r\n").encode(encoding)
    assert gateway("qwen3").http.post(PATH, content=content).status_code == 200
    assert "\\ud83d 🦦 \ufffd!" in vocabulary("qwen3").decode(scripted.requests[0]["prompt"])


def test_every_response_has_a_request_id_and_only_a_safe_one_is_echoed(gateway):
    def id_for(path, offered):
        headers = gateway("qwen3").http.get(path, headers={"x-request-id": offered}).headers
        assert headers["request-id"] == headers["x-request-id"]
        return headers["x-request-id"]

    for path in ("/health", "/nowhere", PATH):
        assert id_for(path, "trace-7") == "trace-7"
        assert id_for(path, '"> <b').startswith("req_")


def test_the_key_guards_every_model_route_and_no_other(gateway):
    http = gateway(*GUARDED).http
    for path in ("chat/completions", "responses", "messages", "messages/count_tokens", "models"):
        for headers in ({}, {"authorization": "Bearer hunter"}, {"x-api-key": "é".encode()}):
            assert http.post(f"/v1/{path}", json={}, headers=headers).status_code == 401
    for headers in (KEY, {"x-api-key": "hunter2"}):
        assert http.get("/v1/models", headers=headers).status_code == 200
    assert all(http.get(path).is_success for path in ("/health", "/ready", "/metrics"))


def raw_request(service, length, body=b"", key="hunter2"):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.settimeout(30)
    client.connect(("127.0.0.1", service.port))
    head = (
        f"POST {PATH} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n\r\n"
    )
    client.sendall(head.encode() + body)
    return client


@pytest.mark.parametrize(("key", "status"), [("wrong", b"401"), ("hunter2", b"408")])
def test_a_body_is_not_awaited_without_a_key_nor_for_ever_with_one(gateway, key, status):
    with raw_request(gateway(*GUARDED), 100, key=key) as client:
        assert client.recv(12).endswith(status)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nhost"])
def test_headers_are_not_awaited_for_ever(gateway, sent):
    with socket.create_connection(("127.0.0.1", gateway(*GUARDED).port), timeout=30) as client:
        client.sendall(sent)
        assert client.recv(1) == b""


def test_a_refusal_for_a_limit_is_logged_with_that_limit(gateway):
    service = gateway(*GUARDED)
    with (
        raw_request(service, 100) as first,
        raw_request(service, 100),
        socket.create_connection(("127.0.0.1", service.port), timeout=30) as slow,
    ):
        slow.sendall(b"POST / HTTP/1.1\r\nx-request-id: slow-headers\r\nhost: a\r\nx")
        wait_until(lambda: service.metric("burstgate_requests_running") == 2)
        full = service.http.post(PATH, json={}, headers=KEY)
        (late := HTTPResponse(first)).begin()
        assert slow.recv(1) == b""
    for request_id, code, words in [
        (full.headers["x-request-id"], "overloaded", "limit of 2 requests"),
        (late.headers["x-request-id"], "request_timeout", "body"),
        ("slow-headers", "request_timeout", "headers"),
    ]:
        [line] = lines_of(service, request_id)
        assert line["code"] == code and words in line["message"]


def test_endless_headers_are_cut_off(gateway):
    with socket.create_connection(("127.0.0.1", gateway("qwen3").port), timeout=30) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nx-long: " + b"a" * limits.HEADER_BYTES)
        assert client.recv(12).endswith(b"400")


def test_a_client_that_stops_reading_loses_its_stream_and_its_slot(gateway, scripted):
    service = gateway(*GUARDED)
    wide = vocabulary("qwen3").encode("=" * 64)
    scripted.play(Script(wide * 30_000, burst=1, end="hang"))
    body = json.dumps({"messages": QUESTION, "stream": True, "logprobs": True}).encode()
    with raw_request(service, len(body), body):
        wait_until(lambda: scripted.requests)
        wait_until(lambda: service.metric("burstgate_requests_running") == 0, 60)
        wait_until(lambda: scripted.active == 0)


def test_a_disconnect_is_noticed_when_there_is_always_news():
    """That is a busy gateway, which sockets cannot be relied on to make."""
    sent, waits = [], []

    def news(sender):
        waits.append(asyncio.Future())
        return waits[-1]

    async def send(message):
        sent.append(message)
        assert len(sent) < 1000

    async def receive():
        await asyncio.sleep(0)
        return {"type": "http.disconnect"}

    async def respond():
        exchange = SimpleNamespace(done=False, usage=int, take=dict, news=news)
        writer = SimpleNamespace(open=lambda _: b"open", heartbeat=lambda: b"beat")
        response = EventSourceResponse(_stream(exchange, None, writer, None, None, send), ping=0)
        running = asyncio.create_task(response({"type": "http", "method": "POST"}, receive, send))
        while not running.done():
            if waits and not waits[-1].done():
                waits[-1].set_result(None)
            await asyncio.sleep(0)
        await running

    asyncio.run(respond())
    assert 1 < len(sent) < 20


def test_an_offer_of_http2_is_ignored(gateway, scripted):
    scripted.play(Script(GOOD))
    offer = {"connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "http2-settings": "AAMA"}
    for _ in range(2):
        reply = gateway("qwen3").http.post(PATH, headers=offer, json={"messages": QUESTION})
        assert reply.json()["choices"][0]["message"]["content"] == "secret-answer"


def test_a_page_on_another_origin_cannot_drive_the_gateway(gateway, scripted):
    service = gateway("qwen3")
    scripted.play(Script(GOOD))

    def status(**headers):
        return service.http.post(PATH, json={"messages": QUESTION}, headers=headers).status_code

    assert status(origin="https://example.com") == status(origin="null") == 403
    assert status(origin="http://rebound.example:80", host="rebound.example:80") == 403
    assert not scripted.requests
    assert status(origin=service.url) == 200


def test_load_past_the_limit_is_a_retryable_429_and_slots_come_back(gateway, scripted):
    service, gate = gateway(*GUARDED), threading.Event()
    scripted.play(Script(GOOD, gate=gate))

    def post():
        return service.http.post(PATH, json={"messages": QUESTION}, headers=KEY)

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(post), pool.submit(post)]
        wait_until(lambda: scripted.active == 2)
        refused = post()
        gate.set()
    assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "true")
    assert [each.result().status_code for each in running] == [200, 200]
    wait_until(lambda: service.metric("burstgate_requests_running") == 0)
    assert post().status_code == 200


def test_a_turn_is_counted_and_logged_without_its_text(gateway, scripted):
    service = gateway(*GUARDED)
    wait_until(lambda: service.metric("burstgate_requests_running") == 0)
    names = [("burstgate_turns_total", {"verdict": "stop", "format": "qwen3"})]
    names += [("burstgate_failovers_total", {}), ("burstgate_bursts_total", {"size": "2"})]
    before = [service.metric(name, **labels) for name, labels in names]
    scripted.play(Script(GOOD[:2], end="error"), Script(GOOD[2:], burst=9999))
    body = {"messages": [{"role": "user", "content": "secret-question"}]}
    service.http.post(PATH, json=body, headers={**KEY, "x-request-id": "find-me"})
    wait_until(lambda: "find-me" in service.log())
    (line,) = [json.loads(line) for line in service.log().splitlines() if "find-me" in line]
    assert (line["verdict"], line["legs"]) == ("stop", ["start", "failover"])
    assert [service.metric(name, **labels) - 1 for name, labels in names] == before
    assert "secret" not in service.log() and "hunter2" not in service.log()


@pytest.mark.parametrize("path", [PATH, "/v1/responses", "/v1/messages"])
def test_too_many_messages_are_refused_unread_in_the_words_that_agents_look_for(gateway, path):
    unreadable = [0] * (limits.MESSAGES + 1)
    body = {"input": unreadable} if "resp" in path else {"messages": unreadable, "max_tokens": 9}
    error = gateway("qwen3").http.post(path, json=body).json()["error"]
    assert error["message"] == "prompt is too long: it has more than 50,000 messages."


def test_a_body_of_millions_of_values_is_refused_unread(gateway):
    assert gateway("qwen3").http.post(PATH, content=b"[]," * 3_000_000).status_code == 413


def test_bodies_count_against_their_total_until_their_responses_end(gateway, scripted):
    service = gateway("qwen3", "--max-body-bytes", "3000", "--max-total-body-bytes", "5000")
    large, gate = {"user": "x" * 2600}, threading.Event()
    scripted.play(Script(GOOD, gate=gate), Script(GOOD))
    with (
        socket.create_connection(("127.0.0.1", service.port)) as idle,
        ThreadPoolExecutor() as pool,
    ):
        idle.sendall(f"POST {PATH} HTTP/1.1\r\nhost: a\r\ncontent-length: 3000\r\n\r\n".encode())
        first = pool.submit(service.post, **large)
        try:
            wait_until(lambda: scripted.requests)
            refused, small = service.post(**large), service.post()
        finally:
            gate.set()
        assert (refused.status_code, refused.json()["error"]["retryable"]) == (429, True)
        assert small.status_code == first.result().status_code == 200
    wait_until(lambda: not service.metric("burstgate_requests_running"))
    assert service.post(**large).status_code == 200


def test_caches_report_their_hits_and_a_salt_has_none_of_anothers(gateway, scripted):
    service = gateway("qwen3")
    scripted.play(Script(GOOD))
    tools = [
        strict({"function": {"name": f"t{n}", "parameters": {"title": str(n)}}}) for n in range(520)
    ]
    said = [{"role": role, "content": role} for role in ("user", "assistant")] * 20

    def hits_of(salt):
        caches = ("tokens", "validators", "grammars")
        name = "burstgate_cache_lookups_total"
        before = [service.metric(name, cache=cache, result="hit") for cache in caches]
        body = {"messages": said + QUESTION, "tools": tools, "cache_salt": salt}
        assert service.post(**body, max_tokens=1).status_code == 200
        after = [service.metric(name, cache=cache, result="hit") for cache in caches]
        return [later - earlier for earlier, later in zip(before, after, strict=True)]

    assert not any(hits_of("one") + hits_of("another"))
    assert all(again := hits_of("one")) and again[1] == 520
    assert service.metric("burstgate_cache_bytes", cache="tokens") > 0


def test_an_ending_of_megabytes_arrives_whole(gateway, scripted):
    tokens = turn("qwen3", "Go.", "la " * 600)
    scripted.play(Script(tokens, burst=50))
    body = {"input": "Hi", "top_logprobs": 20, "include": ["message.output_text.logprobs"]}
    response = gateway("qwen3").http.post("/v1/responses", json=body | {"stream": True})
    last = events(response)[-1]
    assert len(response.content) > 3 << 20 and last["type"] == "response.completed"
    assert len(last["response"]["output"][-1]["content"][0]["logprobs"]) == 601


STRICT = {"name": "f", "strict": True, "parameters": {"type": "object", "title": "only here"}}


@pytest.mark.parametrize(
    ("body", "cache"),
    [
        ({"tools": [{"type": "function", "function": STRICT}]}, "validators"),
        ({"guided_regex": "only (here|there)"}, "validators"),
        (
            {"tools": [{"type": "function", "function": {"name": "g"}}], "tool_choice": "none"},
            "grammars",
        ),
    ],
)
def test_what_has_to_be_compiled_is_left_to_a_thread_and_is_quick_from_then_on(body, cache):
    checkpoint, settings = load_checkpoint(str(folder("qwen3"))), Settings()
    backend = ModelBackend(checkpoint, SimpleNamespace(description=Description()), settings)

    def plan():
        request, _ = chat.read({"messages": QUESTION, **body}, "m", settings)
        check_request(request)
        return backend.plan(request)

    def quick_plan():
        with only_quick_work():
            return plan()

    misses = CACHES[cache].misses
    assert quick_plan() is None and CACHES[cache].misses == misses
    assert plan().grammar == quick_plan().grammar
