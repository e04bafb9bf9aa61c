"""`--keep-failed`, `--record-only` and `--record-max-bytes`."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError

from gateway import limits
from gateway.errors import RequestError
from gateway.http.tapes import TapeRoute
from gateway.settings import Settings
from gateway.tapes.kept import KeptTapes, private_folder
from gateway.tapes.playback import open_tape, plan_of, play
from gateway.tapes.recorder import Recorder
from gateway.turn.exchange import Exchange
from gateway.turn.legs import LegRecord
from tests.gateway.conftest import KEY
from tests.gateway.telemetry.lines import lines_of
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION, Service, events
from tests.support.turns import stops_in_reasoning, turn

DEMO = Path(__file__).parents[3] / "demo/tapes/2-error.jsonl"
KEYED = {"x-api-key": KEY}
SILENT = stops_in_reasoning("qwen3", "Hm <b>🦦")
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/responses": {"input": QUESTION},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 99},
    "/v1/completions": {"prompt": "What is the weather like?", "max_tokens": 99},
}


def error_of(response):
    if not response.is_success:
        return response.json()["error"]
    return next(each["error"] for each in events(response) if "error" in each)


@pytest.fixture
def fetch(tmp_path):
    def fetch(service, path):
        response = service.http.get(path, headers=KEYED)
        (tmp_path / "fetched.jsonl").write_bytes(response.raise_for_status().content)
        return open_tape(tmp_path / "fetched.jsonl")

    return fetch


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_error_leads_to_its_tape_at_once(service, scripted, fetch, path, stream):
    began = vocabulary("qwen3").encode("<think>\nHm<|im_start|>")
    scripted.play(Script(began, 1, "error", pause=0.005, reason="No memory."), Script(end="eof"))
    response = service.http.post(path, json=BODIES[path] | {"stream": stream}, headers=KEYED)
    assert response.is_success == stream
    tape = fetch(service, error_of(response)["tape"])
    request_id, replica = response.headers["x-request-id"], f"vllm={scripted.url}"
    assert (tape.header.request_id, tape.header.prompt) == (request_id, None)
    assert (tape.verdict, [leg.replica for leg in tape.legs]) == ("engine_failed", [replica] * 3)
    assert [[each.reason for each in leg.failures] for leg in tape.legs[:2]] == [
        ["The engine reported an internal error. It said: No memory."],
        ["The engine ended its stream without a finish."],
    ]
    assert [tokens for _, tokens in tape.legs[0].bursts] == [[token] for token in began]
    assert play(tape).transcript.content == ("<think>\nHm" if path == "/v1/completions" else "")
    assert lines_of(service, request_id)[0]["tape"] == error_of(response)["tape"]
    page = service.http.get(error_of(response)["tape"], headers=KEYED | {"accept": "text/html"})
    assert "engine_failed" in page.raise_for_status().text


def test_of_several_choices_the_tape_is_that_of_the_one_that_failed(service, scripted, fetch):
    scripted.play(Script(turn("qwen3", "Hm.", "Dry.")), Script(SILENT, pause=0.01))
    body = {"messages": QUESTION, "n": 2}
    response = service.http.post("/v1/chat/completions", json=body, headers=KEYED)
    assert fetch(service, error_of(response)["tape"]).tokens() == SILENT


def test_a_tape_needs_the_key_and_its_id_and_can_be_a_page(service, scripted):
    scripted.play(Script(SILENT))
    path = error_of(service.http.post("/v1/responses", json={"input": "Hi"}, headers=KEYED))["tape"]
    assert service.http.get(path).status_code == 401
    assert service.http.head(path, headers=KEYED).status_code == 200
    guess = path[:-1] + ("1" if path.endswith("0") else "0")
    for wrong in (guess, "/v1/tapes", "/v1/tapes/", "/v1/tapes/%2E%2E", f"{path}%00"):
        for accept in ("*/*", "text/html"):
            assert service.http.get(wrong, headers=KEYED | {"accept": accept}).status_code == 404
    for accept in ("*/*", "application/json, text/html;q=0"):
        tape = service.http.get(path, headers=KEYED | {"accept": accept})
        assert tape.text.startswith('{"tape":') and tape.headers["cache-control"] == "no-store"
    page = service.http.get(path, headers=KEYED | {"accept": "text/html,*/*;q=0.8"})
    assert page.headers["content-type"].startswith("text/html")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "reasoning_without_output" in page.text and "Hm &lt;b&gt;🦦" in page.text


def test_a_replay_keeps_its_failures_and_imports_no_tracing(fetch):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "OTEL_PROPAGATORS": "b3"}
    with Service("serve", "--engine", f"replay={DEMO}", env=environment) as service:
        tape, source = fetch(service, service.chat().error["tape"]), open_tape(DEMO)
        assert "gateway.telemetry.tracing" in service.log()
        assert "opentelemetry.sdk" not in service.log()
        assert "OTEL_PROPAGATORS is ignored" in service.log()
    assert play(tape).to_json() == play(source).to_json()
    assert tape.header.origin == source.header.origin and "A replay" in tape.header.note


@pytest.mark.parametrize(
    "verdict", ["engine_timeout", "engine_unavailable", "context_length_exceeded", "cancelled"]
)
def test_an_unfinished_turn_is_replayed_with_the_error_that_it_had(verdict):
    tape = replace(open_tape(DEMO), legs=[LegRecord()], finish=None, verdict=verdict)

    async def replayed():
        exchange = Exchange([plan_of(tape)], 1, stream=False, client_timeout=1)
        while not exchange.done:
            await exchange.news()
        return exchange.error.code

    assert asyncio.run(replayed()) == ("engine_failed" if verdict == "cancelled" else verdict)


def test_the_next_gateway_deletes_what_a_killed_one_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if not (child := os.fork()):
        with private_folder(1):
            os._exit(0)
    os.waitpid(child, 0)
    [abandoned] = tmp_path.iterdir()
    with private_folder(1) as first, private_folder(1) as second:
        assert {*tmp_path.iterdir()} == {first.parent, second.parent} != {abandoned}
    assert not [*tmp_path.iterdir()]


def test_with_no_place_or_no_wish_for_them_none_are_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with private_folder(0) as unwanted, private_folder(1) as impossible:
        assert (unwanted, impossible, caplog.text.count("Set TMPDIR")) == (None, None, 1)
    with pytest.raises(RequestError, match="--keep-failed"):
        asyncio.run(TapeRoute(None).respond("0" * 48, ""))


@pytest.fixture(scope="module")
def failed():
    """A turn that has failed."""

    async def run():
        exchange = Exchange([plan_of(open_tape(DEMO))], 1, stream=False, client_timeout=1)
        while not exchange.done:
            await exchange.news()
        return exchange.failed

    return asyncio.run(run())


def names_in(place):
    return [path.name for path in place.iterdir()]


def size_of(place):
    return sum(path.stat().st_size for path in place.iterdir())


def test_kept_tapes_are_bounded_in_bytes_and_a_bad_disk_only_warns(
    failed, tmp_path, monkeypatch, caplog
):
    def keep(place=tmp_path):
        return asyncio.run(
            KeptTapes(place, 100, ["m"]).keep("m", failed, "empty_output", "some-id")
        )

    keep()
    monkeypatch.setattr(limits, "KEPT_BYTES", size_of(tmp_path) * 5 // 2)
    names = [keep() for _ in range(4)]
    assert sorted(path.name for path in tmp_path.iterdir()) == names[2:]
    assert keep(tmp_path / "missing") is None and "no tape for some-id: No such" in caplog.text
    monkeypatch.setattr(limits, "KEPT_BYTES", 10)
    assert keep() is None and "too many to keep" in caplog.text


def test_one_models_failures_push_out_only_its_own_tapes(failed, tmp_path):
    kept = KeptTapes(tmp_path, 2, ["up", "down"])
    models = ["up", *["down"] * 5]
    names = [asyncio.run(kept.keep(model, failed, "empty_output", "id")) for model in models]
    assert sorted(names_in(tmp_path)) == [names[0], *names[-2:]]


@pytest.mark.parametrize(
    ("path", "hiding"),
    [
        ("/v1/chat/completions", {"include_reasoning": False}),
        ("/v1/chat/completions", {"reasoning": {"exclude": True}, "stream": True}),
        ("/v1/messages", {"thinking": {"type": "adaptive", "display": "omitted"}}),
    ],
)
def test_only_the_log_links_to_a_tape_with_hidden_reasoning(service, scripted, fetch, path, hiding):
    scripted.play(Script(SILENT))
    response = service.http.post(path, json=BODIES[path] | hiding, headers=KEYED)
    assert "reasoning_without_output" in response.text and "/v1/tapes" not in response.text
    [line] = lines_of(service, response.headers["x-request-id"])
    assert fetch(service, line["tape"]).tokens() == SILENT


def record(place, turn, count, failed=True, **flags):
    """As one worker does in one run."""
    recorder = Recorder(place, Settings(record=place, **flags))
    names = [recorder.record(turn, "empty_output", "some-id", failed=failed) for _ in range(count)]
    recorder.close()
    return names


def test_record_only_failed_passes_over_the_rest(failed, tmp_path):
    assert record(tmp_path, failed, 1, failed=False, record_only="failed") == [None]
    assert record(tmp_path, failed, 1, record_only="failed") == names_in(tmp_path)


def test_a_recorded_tape_is_private(failed, tmp_path):
    [name] = record(tmp_path, failed, 1)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_a_bound_holds_over_workers_and_restarts(failed, tmp_path):
    oldest = record(tmp_path, failed, 1)
    one = size_of(tmp_path)
    oldest += record(tmp_path, failed, 69)
    flags = {"record_max_bytes": 60 * one, "workers": 3}
    with ThreadPoolExecutor(3) as workers:
        runs = [*workers.map(lambda _: record(tmp_path, failed, 23, **flags), range(3))]
    assert 50 * one <= size_of(tmp_path) <= 60 * one
    assert not {*oldest} & {*names_in(tmp_path)} and max(map(max, runs)) in names_in(tmp_path)
    newest = record(tmp_path, failed, 5, record_max_bytes=4 * one)
    assert sorted(names_in(tmp_path)) == newest[2:]


def test_a_bound_deletes_nothing_but_the_gateways_own_tapes(failed, tmp_path, caplog):
    [name] = record(tmp_path, failed, 1)
    one, old = size_of(tmp_path), "20200101T000000.000000-stop-00000{}.jsonl".format
    (tmp_path / name).rename(tmp_path / "1-saved.jsonl")
    (tmp_path / old(1)).write_text('{"my": "notes"}')
    (tmp_path / old(2)).symlink_to("1-saved.jsonl")
    (tmp_path / old(3)).mkdir()
    others = {*names_in(tmp_path)}
    newest = record(tmp_path, failed, 4, record_max_bytes=2 * one)[-1]
    record(tmp_path, failed, 1, record_max_bytes=one // 2)
    assert {*names_in(tmp_path)} == others | {newest}
    assert "too many for --record-max-bytes" in caplog.text


@pytest.mark.parametrize("flags", [{"record_only": "failed"}, {"record_max_bytes": 9}])
def test_these_flags_need_a_folder(flags):
    with pytest.raises(ValidationError, match="--record"):
        Settings(**flags)
