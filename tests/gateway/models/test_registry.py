"""Several models behind one gateway: their names, their adapters, and their independence."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import anthropic
import pytest

from engine_adapter.pool.replica import CHECK_REUSE
from tests.support import turns
from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import QUESTION, Service, wait_until

MILD = turns.turn("qwen3", "Fine.", "Mild.")


@pytest.fixture(scope="module")
def engines():
    with ScriptedEngine() as qwen, ScriptedEngine(context_length=4096) as seek:
        yield qwen, seek


@pytest.fixture(scope="module")
def running(engines, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "models.toml"
    path.write_text(f"""
        [models.qwen]
        model = "{folder("qwen3")}"
        engine = ["vllm={engines[0].url}"]
        aliases = ["claude-*", "gpt-4o"]
        max-concurrency = 2
        request-defaults = {{ presence_penalty = 1.5 }}

        [models.seek]
        model = "{folder("deepseek_r1")}"
        engine = ["vllm={engines[1].url}"]
        aliases = ["claude-opus-*[1m]"]
        reasoning-field = "reasoning_content"
    """)
    limits = ["--max-concurrency", 3, "--max-body-bytes", 9000, "--max-total-body-bytes", 20000]
    with Service("serve", "--models", path, "--workers", 2, *limits) as service:
        yield service


@pytest.fixture
def service(running, engines):
    qwen, seek = engines
    qwen.play(Script(MILD))
    seek.play(Script(turns.turn("deepseek_r1", "Fine.", "Dry.")))
    return running


def answer(service, model):
    """The model that answered and its words, or the status and the error's code."""
    response = service.post(model=model)
    body = response.json()
    if response.is_success:
        return body["model"], body["choices"][0]["message"]["content"]
    return response.status_code, body["error"]["code"]


def test_a_name_or_an_alias_chooses_the_model(service):
    for name in ("qwen", "gpt-4o", "claude-haiku", "claude-opus-1"):
        assert answer(service, name) == ("qwen", "Mild.")
    for name in ("seek", "claude-opus-4[1m]"):
        assert answer(service, name) == ("seek", "Dry.")
    cards = {card.id: card.max_model_len for card in service.client.models.list()}
    assert cards == {"qwen": 32768, "seek": 4096}
    assert service.client.models.retrieve("claude-haiku").id == "qwen"
    tokens = [
        service.http.post("/tokenize", json={"model": name, "prompt": "high tide"}).json()["tokens"]
        for name in cards
    ]
    assert tokens[0] != tokens[1]


def test_another_name_or_none_is_refused_with_the_choices(service):
    assert answer(service, "Qwen") == (404, "model_not_found")
    assert answer(service, None) == (400, "invalid_request")
    assert "The models are qwen, seek." in service.post(model="gpt-4").text
    assert service.http.get("/v1/models/other").status_code == 404
    with anthropic.Anthropic(base_url=service.url, api_key="unused") as client:
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(model="other", max_tokens=99, messages=QUESTION)
        assert (
            client.messages.create(model="claude-x", max_tokens=99, messages=QUESTION).model
            == "qwen"
        )


def test_each_model_has_its_own_settings_metrics_and_log_lines(service, engines):
    before = service.metric("burstgate_turns_total", model="seek")
    assert "reasoning" in service.post(model="qwen").json()["choices"][0]["message"]
    assert "reasoning_content" in service.post(model="seek").json()["choices"][0]["message"]
    assert [engine.requests[0]["presence_penalty"] for engine in engines] == [1.5, 0]
    wait_until(lambda: service.metric("burstgate_turns_total", model="seek") == before + 1)
    lines = [json.loads(line) for line in service.log().splitlines() if line.startswith("{")]
    turns = {(each["model"], each["format"]) for each in lines if "verdict" in each}
    assert turns >= {("qwen", "qwen3")}
    assert 'burstgate_failovers_total{model="seek"} 0' in service.http.get("/metrics").text


def test_a_model_at_its_limit_leaves_the_others_their_slots(service, engines):
    engines[0].play(Script(MILD, gate=(gate := threading.Event())))
    with ThreadPoolExecutor() as threads:
        stuck = [threads.submit(answer, service, "qwen") for _ in range(2)]
        wait_until(lambda: service.metric("burstgate_requests_running", model="qwen") == 2)
        refused = [answer(service, "claude-x") for _ in range(5)]
        other = answer(service, "seek")
        gate.set()
    assert (refused, other) == ([(429, "overloaded")] * 5, ("seek", "Dry."))
    assert [each.result() for each in stuck] == [("qwen", "Mild.")] * 2
    assert service.metric("burstgate_refusals_total", model="qwen", code="overloaded") == 5


def test_a_model_holds_only_its_part_of_the_bodies(service, engines):
    """Of three large bodies, two meet in one worker. It has room for both, but seek does not."""
    engines[1].play(Script(MILD, gate=(gate := threading.Event())))
    with ThreadPoolExecutor() as threads:
        posts = [threads.submit(service.post, model="seek", user="x" * 6000) for _ in range(3)]
        refused = next(as_completed(posts, 30)).result()
        other = service.post(model="qwen", user="x" * 1000)
        gate.set()
    assert "seek is at its limit of 10,000 bytes" in refused.text and other.is_success


def test_the_playground_offers_the_models(service, page):
    page.goto(service.url)
    page.get_by_label("Model").select_option("seek")
    page.get_by_label("Message").press("Enter")
    page.get_by_text("Dry.").wait_for()


def test_an_adapter_is_a_model_from_the_moment_that_it_is_loaded(service, engines):
    qwen, seek = engines
    qwen.loras, seek.loras = ["claude-tuned", "twin"], ["twin"]
    qwen.play(Script(MILD[:2], end="drop"), Script(MILD[2:]))
    assert answer(service, "claude-tuned") == ("claude-tuned", "Mild.")
    assert [request["model"] for request in qwen.requests] == ["claude-tuned"] * 2
    wait_until(lambda: service.metric("burstgate_turns_total", model="claude-tuned") == 1)
    assert "Use qwen:twin or seek:twin." in service.post(model="twin").text
    assert answer(service, "seek:twin") == ("seek:twin", "Dry.")
    assert seek.requests[0]["model"] == "twin"
    adapters = {"claude-tuned": "qwen", "qwen:twin": "qwen", "seek:twin": "seek"}
    parents = {"qwen": None, "seek": None, **adapters}
    # The SDK may reach the other worker, which learns of them at its next health check.
    wait_until(lambda: {card.id: card.parent for card in service.client.models.list()} == parents)
    qwen.loras, seek.loras = [], []


def test_the_one_model_never_answers_for_an_adapter_that_has_gone(gateway, scripted):
    service = gateway("qwen3")
    scripted.play(Script(MILD))
    scripted.loras = ["fleeting"]
    assert answer(service, "fleeting") == ("fleeting", "Mild.")
    scripted.loras = []
    assert answer(service, "fleeting") in ((503, "engine_unavailable"), (404, "model_not_found"))
    wait_until(lambda: answer(service, "fleeting") == (404, "model_not_found"))
    assert answer(service, "any other") == (str(folder("qwen3")), "Mild.")
    assert [request.get("model") for request in scripted.requests] == ["fleeting", None]


def test_nor_for_one_whose_name_is_misspelt(gateway, scripted):
    service, base = gateway("qwen3"), str(folder("qwen3"))
    scripted.play(Script(MILD))
    scripted.loras = ["support"]
    assert answer(service, "suport") == answer(service, ["support"]) == (404, "model_not_found")
    assert [answer(service, name)[0] for name in ("support", base, None)] == ["support", base, base]
    scripted.loras = []


def test_nor_for_one_that_nobody_had_asked_this_worker_for(gateway, scripted):
    service = gateway("qwen3")
    scripted.play(Script(MILD))
    for loras in (["unasked"], []):
        scripted.loras = loras
        for _ in range(2):  # the first may be given a check that had begun before
            time.sleep(CHECK_REUSE)
            assert service.answers("/ready")
    for name in ("unasked", f"{folder('qwen3')}:unasked"):
        assert answer(service, name) == (404, "model_not_found")


def test_nor_for_one_whose_engine_has_yet_to_pass_a_health_check():
    with ScriptedEngine() as engine:
        engine.play(Script(MILD))
        engine.healthy, engine.loras = False, ["early"]
        flags = ["--engine", f"vllm={engine.url}"]
        with Forked("serve", folder("qwen3"), *flags, ready="/health") as service:
            assert answer(service, "early") == (503, "engine_unavailable") and not engine.requests
            assert service.http.post("/tokenize", json={"model": "early", "prompt": "a"}).is_success
            engine.healthy = True
            assert answer(service, "early") == ("early", "Mild.")


def test_a_model_that_is_down_takes_no_other_with_it(service, engines):
    engines[0].close()
    assert answer(service, "qwen") == (503, "engine_unavailable")
    assert answer(service, "seek") == ("seek", "Dry.")
    assert service.answers("/ready")
    wait_until(lambda: service.metric("burstgate_replica_up", model="qwen") == 0)
    assert service.metric("burstgate_replica_up", model="seek", replica="0") == 1
