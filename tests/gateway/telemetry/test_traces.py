"""What two workers leave behind: spans, as a receiver gets them, and the tapes that they share."""

import os
import sys
import time
from types import SimpleNamespace

import pytest

from gateway.tapes.playback import open_tape
from gateway.telemetry.tracing import open_tracer, trace_context
from tests.gateway.telemetry.lines import lines_of
from tests.gateway.telemetry.receiver import Receiver
from tests.support.checkpoints import folder
from tests.support.scripted import Script
from tests.support.service import Service, unused_port
from tests.support.turns import stops_in_reasoning, turn

TRACE, CALLER = "a" * 32, "b" * 16
GOOD = turn("qwen3", "A private thought.", "A private answer.")
ASKED = {"messages": [{"role": "user", "content": "A private question."}]}
SAID = "Out of memory on A private question."
REQUESTS = {  # by id: what the engine does, and what the body and the headers add
    "failover": (
        [Script(GOOD[:3], end="error", reason=SAID), Script(GOOD[3:], cached=2)],
        {"stream": True, "temperature": 0.5, "stop": "private stop", "max_tokens": 99},
        {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "vendor=1"},
    ),
    "silent": ([Script(stops_in_reasoning("qwen3", "A private thought."))], {}, {}),
    "choices": ([Script(GOOD)], {"n": 2, "top_k": 1 << 30}, {}),
    "regrammar": (
        [Script(GOOD[:3]), Script(end="refuse", reason="Bad grammar."), Script(GOOD[-5:])],
        {"burstgate": {"recover": 1}},
        {"traceparent": f"00-{'d' * 32}-{CALLER}-01", "tracestate": "private nonsense"},
    ),
    "untaken": ([Script(end="error", status=503, reason="Loading.")], {}, {}),
    "refused": ([Script(end="refuse")], {}, {}),
    "unsampled": ([Script(GOOD)], {}, {"traceparent": f"00-{'c' * 32}-{CALLER}-00"}),
}


@pytest.fixture(scope="module")
def traced(scripted, tmp_path_factory):
    """The exporter's delay is an hour, so whatever arrives was sent at shutdown."""
    scratch, down = tmp_path_factory.mktemp("scratch"), f"vllm=http://127.0.0.1:{unused_port()}"
    with Receiver() as receiver:
        variables = {
            "TMPDIR": str(scratch),
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=otters",
            "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        }
        flags = ("--engine", f"vllm={scripted.url}", "--engine", down, "--workers", 2)
        flags += ("--keep-failed", 2, "--record", scratch / "recorded", "--record-only", "failed")
        seen, began = {}, time.time()
        with Service("serve", folder("qwen3"), *flags, env=os.environ | variables) as service:
            for name, (scripts, body, headers) in REQUESTS.items():
                scripted.play(*scripts)
                sent = headers | {"x-request-id": name}
                service.http.post("/v1/chat/completions", json=ASKED | body, headers=sent)
                seen[name] = SimpleNamespace(line=lines_of(service, name)[0], sent=scripted.headers)
            for each in seen.values():  # each time on a new connection, which any worker may take
                paths = [each.line["tape"]] * 6 if "tape" in each.line else []
                each.tapes = [service.http.get(at, headers={"connection": "close"}) for at in paths]
            [kept] = scratch.glob("burstgate-failed-*")
            modes = [path.stat().st_mode & 0o777 for path in [kept, *kept.rglob("*")]]
            assert not receiver.spans and "private" not in service.log()
    assert all(began < span.start <= span.end < time.time() for span in receiver.spans)
    for name, each in seen.items():
        its = [span for span in receiver.spans if span.about["burstgate.request_id"] == name]
        each.spans = sorted(its, key=lambda span: span.start)
    return SimpleNamespace(receiver=receiver, scratch=scratch, down=down, modes=modes, **seen)


def test_a_turn_joins_its_clients_trace_and_each_leg_passes_it_on(traced):
    whole, *legs = traced.failover.spans
    assert (whole.trace, whole.parent, whole.kind, whole.failed) == (TRACE, CALLER, "SERVER", False)
    assert [(leg.trace, leg.parent, leg.kind) for leg in legs] == [(TRACE, whole.id, "CLIENT")] * 2
    assert whole.start <= legs[0].start < legs[0].end <= legs[1].start < legs[1].end <= whole.end
    assert [(sent["traceparent"], sent["tracestate"]) for sent in traced.failover.sent] == [
        (f"00-{TRACE}-{leg.id}-01", "vendor=1") for leg in legs
    ]
    assert traced.failover.line["trace_id"] == TRACE


def test_a_turns_span_keeps_to_the_genai_conventions(traced):
    whole, line = traced.failover.spans[0], traced.failover.line
    assert whole.name == f"chat {line['model']}"
    assert whole.about.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "burstgate"),
        ("gen_ai.request.model", line["model"]),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.request.max_tokens", 99),
        ("gen_ai.request.stream", True),
        ("gen_ai.usage.input_tokens", line["prompt_tokens"]),
        ("gen_ai.usage.output_tokens", len(GOOD)),
        ("gen_ai.usage.reasoning.output_tokens", line["reasoning_tokens"]),
    }
    assert whole.about["gen_ai.response.finish_reasons"] == ["stop"]
    assert 0 < whole.about["gen_ai.response.time_to_first_chunk"] < whole.end - whole.start


def test_a_failed_leg_says_where_and_why(traced, scripted):
    _, lost, last = traced.failover.spans
    assert (lost.failed, last.failed) == (True, False)
    assert (lost.about["server.address"], lost.about["server.port"]) == ("127.0.0.1", scripted.port)
    assert [event["burstgate.reason"] for event in lost.events] == [
        "The engine reported an internal error. It said: Out of memory on [...]."
    ]
    told = [(s.about["burstgate.leg.cause"], s.about["burstgate.leg.tokens"]) for s in (lost, last)]
    assert told == [("start", 3), ("failover", len(GOOD) - 3)]


def test_a_leg_that_is_sent_again_without_its_grammar_has_two_spans(traced):
    told = [(span.about.get("burstgate.leg.cause"), span.failed) for span in traced.regrammar.spans]
    assert told == [(None, False), ("start", False), ("recovery", True), ("recovery", False)]


def test_a_failed_turn_has_its_code_and_its_tape(traced):
    whole, leg = traced.silent.spans
    assert (whole.failed, leg.failed, whole.parent) == (True, False, "")
    assert whole.about["error.type"] == "reasoning_without_output"
    assert whole.about["burstgate.tape"] == traced.silent.line["tape"]


def test_the_choices_of_a_request_share_a_trace(traced):
    [root] = [span for span in traced.choices.spans if not span.parent]
    turns = [span for span in traced.choices.spans if span.parent == root.id]
    assert sorted(span.about["burstgate.choice"] for span in turns) == [0, 1]
    assert [span.trace for span in traced.choices.spans] == [root.trace] * 5


def test_a_trace_that_is_not_sampled_is_only_passed_on(traced):
    assert traced.unsampled.spans == [] and "trace_id" not in traced.unsampled.line
    assert traced.unsampled.sent[0]["traceparent"].split("-")[1::2] == ["c" * 32, "00"]


def test_the_standard_variables_apply_and_no_text_is_exported(traced):
    resource = traced.receiver.spans[0].resource
    assert (resource["service.name"], resource["deployment.environment.name"]) == (
        "burstgate",
        "test",
    )
    assert traced.receiver.headers[0]["x-team"] == "otters"
    assert b"private" not in b"".join(traced.receiver.bodies)


def test_workers_share_the_latest_tapes_which_are_private_and_go_with_the_gateway(traced):
    failed = (traced.silent, traced.untaken, traced.refused)
    assert [{tape.status_code for tape in each.tapes} for each in failed] == [{404}, {200}, {200}]
    assert traced.modes == [0o700, 0o700, 0o600, 0o600]
    assert not [*traced.scratch.glob("burstgate-*")]
    recorded = sorted(path.name for path in (traced.scratch / "recorded").iterdir())
    assert recorded == [each.line["recorded"] for each in failed]


def test_a_turn_that_no_engine_took_has_a_tape_with_each_ones_reason(traced, scripted):
    path = traced.scratch / "recorded" / traced.untaken.line["recorded"]
    *kept, _ = traced.untaken.tapes[0].content.splitlines()
    assert path.read_bytes().splitlines()[:-1] == kept  # only a recorded one ends with an outline
    [leg] = open_tape(path).legs
    assert [(each.replica, each.reason) for each in leg.failures] == [
        (
            f"vllm={scripted.url}",
            "The engine is not serving: it answers with status 503. It said: Loading.",
        ),
        (traced.down, "The engine cannot be reached (ConnectionRefusedError)."),
    ]


@pytest.fixture
def otel(monkeypatch):
    def set_variables(**variables):
        given = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{unused_port()}", **variables}
        for name, value in given.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return set_variables


@pytest.mark.parametrize(
    "variables",
    [{"EXPORTER_OTLP_ENDPOINT": ""}, {"TRACES_EXPORTER": "none"}, {"SDK_DISABLED": "True"}],
)
def test_the_extra_is_needed_only_if_traces_are_asked_for(otel, monkeypatch, caplog, variables):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.delitem(sys.modules, "gateway.telemetry.spans", raising=False)
    otel()
    assert open_tracer() is None
    otel(**variables)
    assert open_tracer() is None
    [warning] = caplog.messages
    assert "pip install 'burstgate[otel]'" in warning


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "127.0.0.1:4318"}, "has to be a URL"),
        ({"EXPORTER_OTLP_PROTOCOL": "http/json"}, "neither http/protobuf nor grpc"),
        ({"TRACES_EXPORTER": "pigeon"}, "'pigeon' is not installed"),
        ({"ATTRIBUTE_COUNT_LIMIT": "many"}, "cannot be used"),
        ({"BSP_MAX_QUEUE_SIZE": "-1"}, "cannot be used"),
    ],
)
def test_a_variable_that_cannot_work_is_a_warning(otel, caplog, variables, words):
    otel(**variables)
    assert open_tracer() is None and open_tracer(quiet=True) is None
    [warning] = caplog.messages
    assert words in warning


@pytest.mark.parametrize(
    "parent", [f"00-{'0' * 32}-{CALLER}-01", f"00-{TRACE}-{'0' * 16}-01", f"ff-{TRACE}-{CALLER}-01"]
)
def test_a_parent_that_is_not_valid_is_not_passed_on(parent):
    assert trace_context([parent], ["vendor=1"]) == {}
