"""A failed turn's view says why it failed, where, and what to change."""

import json
import random
import re
from pathlib import Path

import pytest

from engine_adapter.protocol import Failure
from gateway.commands.flags import flag_of
from gateway.errors import RETRYABLE_STATUS
from gateway.inspector import diagnosis
from gateway.inspector.page import page_of
from gateway.inspector.view import view_of
from gateway.settings import Settings
from gateway.tapes.playback import open_tape
from gateway.turn.legs import LegRecord
from tests.gateway.commands.tapes import construct, timed
from tests.gateway.inspector.test_inspector import (
    CONTROLS,
    HOSTILE,
    TAPES,
    encode,
    printed,
    tokens_of,
)
from tests.parsers.chance import CHANCE_TOOLS, SCALE, damaged
from tests.support import turns
from tests.support.checkpoints import FORMATS
from tests.support.scripted import Script

LAPTOP = {"width": 1366, "height": 650}
THOUGHT = "<think>\n" + " ".join(map(str, range(250)))  # several screens of tokens
ROWS = {"type": "object", "properties": {"rows": {"items": {"properties": {"n": {"maximum": 5}}}}}}
STRICT = {"strict_tools": True}


def said(text):
    return encode(f"{THOUGHT}\n</think>\n\n{text}<|im_end|>")


def called(name, arguments):
    return said(turns.call_text("qwen3", name, arguments))


def lost(verdict, text=THOUGHT + " So"):
    leg = LegRecord(bursts=timed([encode(text)]), failures=[Failure("vllm=east", "its own words")])
    return {"legs": [leg], "finish": None, "verdict": verdict}


def at_fault(view):
    return "".join(token.text for token in tokens_of(view) if token.at_fault).strip()


QUOTE = called("get_weather", '{"city": "St "Ives"", "days": 3}')
LOOP = " Wait, no." * 9
# The code, the tape, and then what has to be said: why, the tokens at fault, and what to change.
CASES = [
    ("malformed_tool_call", {"legs": QUOTE}, "not a JSON object", '"I', "--strict-tools"),
    ("malformed_tool_call", {"legs": QUOTE} | STRICT, "get_weather", '"I', "burstgate doctor"),
    (
        "malformed_tool_call",
        {"legs": called("get_weather", '{"city": Oslo, "days": 3}'), "tool_deltas": "eager"},
        "cannot be read",
        "Oslo",
        "--tool-deltas held",
    ),
    ("unknown_tool", {"legs": called("天気", {})}, "get_weather, write_file", "天気", "declare"),
    (
        "invalid_output",
        {"legs": called("write_file", {"path": [77], "text": "a"})} | STRICT,
        "is not of type",
        "77]",
        "description",
    ),
    (
        "invalid_output",
        {"legs": called(*turns.WEATHER), "tool_choice": "none"},
        "against tool_choice",
        "get_weather",
        "--recover 1",
    ),
    (
        "invalid_output",
        {"legs": said('{"n": 9, "rows": [{"n": 1}, {"m": 8, "n": 7}]}'), "answer_schema": ROWS},
        "maximum of 5",
        "7",
        "description",
    ),
    (
        "invalid_output",
        {"legs": said('{"a": [1, 2]}'), "answer_schema": {}, "stop": ["]"]},
        "stop string",
        '{"a": [1, 2',
        "Leave out of",
    ),
    (
        "invalid_output",
        {"legs": said("No."), "tool_choice": "required"},
        "without",
        "No.",
        "doctor",
    ),
    (
        "reasoning_without_output",
        {"legs": encode(THOUGHT + "<|im_end|>")},
        "no answer",
        "<|im_end|>",
        "--recover 1",
    ),
    ("empty_output", {"legs": encode("<|im_end|>")}, "without writing", "<|im_end|>", "--recover"),
    (
        "reasoning_truncated",
        {"legs": encode("<think>So far"), "finish": "length", "max_tokens": 3},
        "limit of 3 tokens",
        "far",
        "--thinking-budget",
    ),
    (
        "truncated_tool_call",
        {"legs": called("get_weather", {"city": "Oslo"})[:-3], "finish": "length"},
        "before its calls were whole",
        "lo",
        "max_tokens",
    ),
    (
        "reasoning_loop",
        {"legs": encode(THOUGHT + LOOP), "finish": "repetition"},
        "repeating",
        "Wait, no.",
        "presence_penalty",
    ),
    (
        "output_loop",
        {"legs": said(LOOP)[:-1], "finish": "repetition"},
        "repeating",
        "Wait, no.",
        "--loop-tokens",
    ),
    ("engine_timeout", lost("engine_timeout"), "its own words", "So", "--stall-timeout"),
    ("engine_failed", lost("engine_failed"), "its own words", "So", "engine's own log"),
    ("engine_unavailable", lost("engine_unavailable", ""), "its own words", "", "/ready"),
    ("invalid_request", lost("invalid_request", ""), "its own words", "", "engine's reason"),
    ("request_timeout", lost("request_timeout"), "stopped reading", "So", "--client-timeout"),
]


@pytest.mark.parametrize(("code", "tape", "why", "tokens", "change"), CASES)
def test_the_first_screen_and_the_terminal_say_why_where_and_what_to_change(
    page, code, tape, why, tokens, change
):
    view = view_of(construct("qwen3", **tape), "turn")
    assert view.verdict == code and tokens in at_fault(view)
    assert len(at_fault(view)) <= len(tokens) + 3
    page.set_viewport_size(LAPTOP)
    page.set_content(page_of(view))
    box = page.locator("#diagnosis").bounding_box()
    assert box["y"] + box["height"] < LAPTOP["height"]
    assert why in page.inner_text("#why") and change in page.inner_text("#changes")
    terminal = re.sub(r"(?m)^(Why|Where|Change) |[`»«]", "", printed(view).partition("\nWhy ")[2])
    on_page = " ".join(page.locator("#why, #where, #changes").all_inner_texts())
    assert terminal.split() == on_page.split()
    if tokens:
        assert tokens in page.inner_text("#where mark") and "[fault]" in printed(view)
        page.click("#where a")
        assert 0 < page.locator(".fault:target").bounding_box()["y"] < LAPTOP["height"]


@pytest.mark.parametrize(
    ("name", "arguments", "marked", "what"),
    [
        ("get_weather", '{"city": "NaN?", "days": NaN, "n": 1}', "NaN", "JSON has no NaN"),
        ("get_weather", '{"unit": "celsius"}', '{"unit": "celsius"}}↵', "the whole breaks"),
        ("", "{}", '<tool_call>↵{"name": "", "arguments": {}}↵</tool_call>', "has no name"),
    ],
)
def test_a_fault_that_is_noticed_at_the_end_of_a_call_is_not_put_there(
    name, arguments, marked, what
):
    view = view_of(construct("qwen3", called(name, arguments), **STRICT), "")
    assert at_fault(view) == marked and what in view.diagnosis.where.what


@pytest.mark.parametrize(("row", "first"), [('{"n": 7}', "description"), ("7", "burstgate doctor")])
def test_a_rule_that_grammars_enforce_points_to_the_engine_first(row, first):
    schema = {"items": {"type": "object", "properties": {"n": {"multipleOf": 5}}}}
    view = view_of(construct("qwen3", said(f"[{row}]"), answer_schema=schema), "")
    assert first in str(view.diagnosis.changes[0])


def test_every_code_has_advice_and_every_flag_in_it_exists():
    unknown = view_of(construct("qwen3", **lost("of_a_later_release")), "").diagnosis.changes
    for code in {*RETRYABLE_STATUS} - {case[0] for case in CASES}:
        assert view_of(construct("qwen3", **lost(code)), "").diagnosis.changes != unknown, code
    source = Path(diagnosis.__file__).read_text(encoding="utf-8")
    flags = {*re.findall(r"`(--[a-z-]+)", source)}
    assert flags <= {*map(flag_of, Settings.model_fields)}


@pytest.mark.parametrize(
    ("name", "tokens", "said"),
    [
        ("qwen3-hosted-smollm3-escaped-apostrophe", "\\'", "--strict-tools"),
        ("qwen3-vllm-smollm3-invented-results", "</tool_call>", "--recover 1"),
        ("qwen3-vllm-smollm3-answer-ends-in-bare-call", '{"name', "tool_choice"),
        ("qwen3-vllm-smollm3-calls-repeated-bare-after-think-end", "</think>", "retry"),
        ("qwen3-llamacpp-smollm3-invented-user-turn", "<|im_start|>", "speak for the user"),
        ("qwen3-llamacpp-unenforced-json", "The", "whether it enforces"),
        ("rewrites/granite-lost-quote", '"new', "not escaped"),
        ("rewrites/granite-path-changes", '\\"en', "not escaped"),  # its arguments are a string
    ],
)
def test_a_real_models_mistake_is_marked_and_linked(page, name, tokens, said):
    view = view_of(open_tape(TAPES / f"{name}.jsonl"), name)
    assert tokens in at_fault(view)
    page.set_content(page_of(view))
    assert said in page.locator("section").first.inner_text()
    page.get_by_role("link", name="At token").click()
    assert page.locator(".fault:target").count() == 1


@pytest.mark.parametrize("format", FORMATS)
def test_any_failure_has_a_reason_a_place_and_a_remedy(format):
    failures = 0
    for seed in range(12 * SCALE):
        tokens = damaged(format, random.Random(seed))
        view = view_of(construct(format, tokens, tools=CHANCE_TOOLS, strict_tools=seed % 2), "")
        assert view.failed == bool(view.diagnosis)
        if view.failed and tokens:
            failures += 1
            assert str(view.diagnosis.why[0]) and view.diagnosis.changes
            assert view.diagnosis.where and any(token.at_fault for token in tokens_of(view))
    assert failures


@pytest.mark.parametrize(
    ("rewrite", "told"),
    [
        (Script(end="refuse"), "refuses this request"),
        (
            Script(encode(turns.answer("qwen3", calls=[turns.WEATHER]))),
            "changed what the call says",
        ),
        (Script(encode("<|im_end|>")), "gave no valid call"),
    ],
)
def test_a_gateways_page_explains_an_unescaped_quote_whatever_became_of_its_rewrite(
    gateway, scripted, page, rewrite, told
):
    service = gateway("qwen3")
    scripted.play(Script(QUOTE, 9), rewrite)
    page.goto(service.url + service.chat(tools=turns.TOOLS).error["tape"])
    assert "cannot be read" in page.inner_text("#why") and told in page.inner_text("#story")
    assert "not escaped" in page.inner_text("#where") and '"I' in page.inner_text("#where mark")
    assert "made one try" in page.inner_text("#changes") and not page.locator("#repairs").count()
    assert page.locator(".excerpt").count() == 1


def test_a_delivered_call_that_breaks_its_schema_is_flagged_at_its_value(page):
    view = view_of(construct("qwen3", called("write_file", {"path": [77], "text": "a"})), "")
    page.set_content(page_of(view))
    assert view.verdict == "tool_calls" and "77" in page.inner_text("#breaches mark")
    for text in (page.inner_text("#breaches"), printed(view)):
        assert "breaks its schema: [77] is not of type" in text


def test_a_client_that_left_and_a_choice_that_shared_an_error_get_no_advice():
    left, other = (construct("qwen3", **lost(code)) for code in ("cancelled", "empty_output"))
    other.bystander = True
    assert view_of(left, "").diagnosis is view_of(other, "").diagnosis is None


@pytest.mark.parametrize(
    "tape",
    [
        {"legs": called(HOSTILE, {})},
        {"legs": called("write_file", {"path": [HOSTILE], "text": ""})},
        {"legs": said(json.dumps([HOSTILE])), "answer_schema": {"type": "object"}},
    ],
)
def test_what_a_diagnosis_quotes_stays_text_and_fits_a_phone(page, tape):
    view = view_of(construct("qwen3", **tape), "")
    page.set_viewport_size({"width": 360, "height": 700})
    page.set_content(page_of(view))
    assert "<script>" in page.inner_text("section") and not page.locator("script, img").count()
    assert not CONTROLS.search(page.text_content("html") + printed(view))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
