"""Images through the whole gateway and a real vLLM, to a model that names their colour."""

import os
from unittest import mock

import pytest

from tests.engine_adapter import servers
from tests.engine_adapter.colour_model import NO_COLOUR, REASONING, colour_model
from tests.engine_adapter.gateways import gateway_for
from tests.gateway.apis.wire import post, writes
from tests.support.images import (
    BLUE,
    GREEN,
    PLACEHOLDER,
    RED,
    data_url,
    drawn,
    history,
    looked,
    user,
)
from tests.support.scripted import ScriptedEngine
from tests.support.service import Reply, Service

pytestmark = pytest.mark.engines

CHAT = "chat/completions"
MOST = 4


@pytest.fixture(scope="module")
def server():
    flags = ["--max-model-len", 2048, "--skip-mm-profiling", "--enable-scale-out"]
    flags += ["--limit-mm-per-prompt", f'{{"image": {MOST}, "video": 0}}']
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(servers.installed("torchvision"))),
        servers.vllm(colour_model(), *flags) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def service(server):
    with gateway_for(server, colour_model(), None) as service:
        yield service


def colour(service, *messages, **options):
    return service.chat(list(messages), temperature=0, **options)


def test_the_answer_depends_on_the_image(service):
    for url, name in [(RED, "red"), (GREEN, "green"), (BLUE, "blue"), ("Guess.", NO_COLOUR)]:
        assert colour(service, user(CHAT, "Which?", url)) == Reply(REASONING, name, [], "stop")


@pytest.mark.parametrize("route", [CHAT, "responses", "messages"])
def test_a_tools_image_is_seen_beside_a_broken_one(service, route):
    results = looked(route, [data_url(drawn()[:-40])], ["Loaded.", GREEN])
    response = post(service, route, **history(route, user(route, "Go."), *results), temperature=0)
    assert '"green"' in response.text, response.text


@pytest.mark.parametrize(
    ("size", "format"),
    [((1, 1), "PNG"), ((1000, 5), "GIF"), ((700, 500), "JPEG"), ((48, 1111), "WEBP")],
)
def test_the_gateway_counts_what_the_engine_counts(server, service, size, format):
    name = "vllm:prompt_tokens_total"
    colour(service, user(CHAT, "So that the metric is there."))
    before = server.metric(name)
    reply = colour(service, user(CHAT, data_url(drawn("blue", size, format))))
    assert (reply.content, reply.usage.prompt_tokens) == ("blue", server.metric(name) - before)


@pytest.mark.parametrize(
    "options", [{"thinking_token_budget": 5}, {"max_tokens": 20, "burstgate": {"recover": 1}}]
)
def test_a_turn_that_is_continued_still_sees(service, options):
    reply = colour(service, user(CHAT, BLUE), **options)
    assert REASONING.startswith(reply.reasoning) and reply.reasoning != REASONING
    assert (reply.content, reply.verdict) == ("blue", "stop")


def test_a_turn_fails_over_with_its_images_whatever_it_has_written(server):
    with ScriptedEngine(model=str(colour_model()), context_length=2048) as doomed:
        doomed.play(writes(f"<|image_pad|>{PLACEHOLDER}Let me look", end="drop"))
        engines = ["--engine", f"vllm={doomed.url}", "--engine", server.spec]
        with Service("serve", colour_model(), *engines, "--engine-api-key", servers.KEY) as service:
            reply = colour(service, user(CHAT, GREEN))
            assert service.metric("burstgate_failovers_total") == len(doomed.requests) == 1
    assert reply.reasoning.endswith(REASONING) and reply.content == "green"


def test_the_engines_own_limit_costs_a_conversation_only_its_oldest_images(service):
    messages = [user(CHAT, "Go."), *looked(CHAT, [RED] * 3), *looked(CHAT, [BLUE] * 3)]
    retrying = service.client.with_options(max_retries=1)
    reply = retrying.chat.completions.create(model="any", messages=messages, temperature=0)
    assert reply.choices[0].message.content == "blue"
