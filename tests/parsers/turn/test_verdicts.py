"""The table of verdicts, row by row, and what the policies do to it."""

from dataclasses import replace

import pytest

from gateway.turn.output import OutputBuffer
from parsers import StreamParser
from parsers.conversation import Requirements
from parsers.registry import format_of
from parsers.turn.verdict import Rules, judge
from tests.support.checkpoints import vocabulary
from tests.support.turns import TOOLS, WEATHER, WRITE, answer

AUTO = Requirements(TOOLS)
DEGREES = Requirements(answer_schema={"type": "object", "properties": {"c": {"type": "integer"}}})
KELVIN = ("get_weather", {"city": "Oslo", "unit": "kelvin"})
BROKEN = ("get_weather", '{"city": }')
UNKNOWN = ("launch", {})


def verdict_on(content="", calls=(), requirements=AUTO, cut=0, stop=(), **policies):
    """`cut` is how many tokens before its end the turn reaches the token limit."""
    tokens = vocabulary("qwen3").encode(
        "<think>\nHm.\n</think>\n\n" + answer("qwen3", content, calls)
    )
    parser, release = (
        StreamParser("qwen3", vocabulary("qwen3"), tools=requirements.tools),
        OutputBuffer(stop),
    )
    events = parser.feed(tokens[: len(tokens) - cut]) + parser.finish("length" if cut else "stop")
    release.take(events)
    verdict = judge(release.transcript, Rules(requirements, **policies))
    return verdict.code, [call.name for call in verdict.calls]


@pytest.mark.parametrize(
    ("turn", "code"),
    [
        ({"content": "Mild and dry.", "cut": 2}, "length"),
        ({"cut": 1}, "reasoning_truncated"),
        ({"calls": [WEATHER], "cut": 1}, "truncated_tool_call"),
        ({"calls": [BROKEN, WRITE], "cut": 9}, "truncated_tool_call"),
        ({"calls": [UNKNOWN, BROKEN]}, "malformed_tool_call"),
        ({"calls": [KELVIN, UNKNOWN], "requirements": replace(AUTO, strict=True)}, "unknown_tool"),
        ({"calls": [KELVIN], "requirements": replace(AUTO, strict=True)}, "invalid_output"),
        ({"calls": [WEATHER], "requirements": replace(AUTO, choice="none")}, "invalid_output"),
        ({"content": "No.", "requirements": replace(AUTO, choice="required")}, "invalid_output"),
        (
            {"calls": [WRITE], "requirements": Requirements(TOOLS, "required", "get_weather")},
            "invalid_output",
        ),
        (
            {"calls": [WRITE, WRITE], "requirements": replace(AUTO, parallel=False)},
            "invalid_output",
        ),
        ({"content": '{"c": "mild"}', "requirements": DEGREES}, "invalid_output"),
        ({"content": "Mild.", "requirements": DEGREES}, "invalid_output"),
        ({"content": '{"c": 18}', "requirements": DEGREES}, "stop"),
        ({"content": '{"c": 18}', "requirements": DEGREES, "cut": 3}, "length"),
        ({"content": '{"c": 18}', "requirements": DEGREES, "stop": ["}"]}, "invalid_output"),
        ({"content": '{"c": 18}', "requirements": DEGREES, "stop": ["{"]}, "invalid_output"),
        ({"content": '{"c": 18}\nEND', "requirements": DEGREES, "stop": ["END"]}, "stop"),
        ({"content": "END of it", "stop": ["END"]}, "stop"),
    ],
)
def test_the_first_row_that_fits_is_the_verdict(turn, code):
    assert verdict_on(**turn) == (code, [])


def test_only_a_strict_tools_arguments_are_checked():
    assert verdict_on(calls=[KELVIN]) == ("tool_calls", ["get_weather"])


def test_plain_length_keeps_whole_calls_and_leaves_out_the_cut_one():
    relaxed = {"on_truncation": "length", "cut": 9}
    assert verdict_on(calls=[WEATHER, WRITE], **relaxed) == ("length", ["get_weather"])
    assert verdict_on(calls=[BROKEN, WRITE], **relaxed) == ("malformed_tool_call", [])


def test_a_probe_that_reaches_its_limit_never_fails():
    calls = [BROKEN, WEATHER, WRITE]
    assert verdict_on(calls=calls, cut=9, probe=True) == ("length", ["get_weather"])


def test_invalid_calls_can_be_forwarded():
    verdict = verdict_on(calls=[UNKNOWN, BROKEN], invalid_calls="forward")
    assert verdict == ("tool_calls", ["launch", "get_weather"])


def cut_short(text, size, stop=(), format="qwen3"):
    """The verdict's code and calls. With no stop string, the text ends at the token limit."""
    words, output = vocabulary(format), OutputBuffer(stop)
    call = answer(format, "", [("get_weather", {"city": "Oslo"})]).removesuffix("<|im_end|>")
    tokens, parser = (
        words.encode(text.replace("CALL", call)),
        StreamParser(format, words, tools=TOOLS),
    )
    for at in range(0, len(tokens), size):
        if output.transcript.stop_string is None:
            output.take(parser.feed(tokens[at : at + size]))
    output.take(output.end(parser, "stop" if stop else "length"))
    rules = Rules(AUTO, "length", format=format_of(format).description)
    verdict = judge(output.transcript, rules)
    return verdict.code, len(verdict.calls)


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize("stop", [(), ["END"]])
@pytest.mark.parametrize(
    "text",
    [
        "Use **CALL** here and END more",
        "Dry.\nUser: Again.\nAssistant:\nCALL\nDone END more",
        "Dry.\nUser: Again.\nAssistant:\nCALL",
        "CALL\n</think>\nNo, rather END more",
        "Use **CALL** here.\n```\n<tool_call> END\n<",  # held back until the turn ends
    ],
)
def test_a_call_that_may_not_be_meant_is_refused_in_a_turn_that_is_cut(text, stop, size):
    assert cut_short(text, size, stop) == ("malformed_tool_call", 0)


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize(
    ("text", "stop"),
    [
        ("Sure.\nCALL\nDone.\nUser: Again.\nAssistant:\nCALL", ["\nUser:"]),
        ("Sure.\nCALL\n<result>x</result>", ["<"]),
        ("CALL\n</think>\nObservation: x", ["Observation:"]),
        ("CALL\n```\n<tool_call> END\nAssistant:\nCALL", ["END"]),
        ("Run:\n```sh\nls\n```\nCALL\n```", ()),
    ],
)
def test_what_is_cut_off_casts_no_doubt_on_a_call(text, stop, size):
    assert cut_short(text, size, stop) == ("tool_calls" if stop else "length", 1)


def test_an_example_is_refused_before_a_message_that_is_made_up():
    text = (
        "<|channel|>commentary<|message|>Use **<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.get_weather<|message|>{"city":"Oslo"}<|end|><|start|>assistant'
        "<|channel|>final<|message|>** here<|end|><|start|>user<|message|>hi"
    )
    assert cut_short(text, 1, format="harmony") == ("malformed_tool_call", 0)
