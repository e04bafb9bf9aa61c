"""What is quoted is text, in reasoning, answers and values, and a sound call is still a call."""

import pytest

from tests.parsers.folding import Result, read
from tests.support.turns import TOOLS, WEATHER, answer, calls_text, closer, opener

THINK_FAMILIES = ["qwen3", "qwen3_xml", "deepseek_v3_1", "deepseek_v4", "glm", "gemma4", "kimi_k2"]
families = pytest.mark.parametrize("format", THINK_FAMILIES)
with_harmony = pytest.mark.parametrize("format", [*THINK_FAMILIES, "harmony"])
MALFORMED = "malformed_tool_call"


def call_in(format):
    return calls_text(format, [WEATHER]).lstrip("\n")


def end_of(format):
    return "<|end|>" if format == "harmony" else closer(format).strip()


def set_off(mark, text):
    return "\n".join(mark + line for line in text.split("\n"))


@with_harmony
def test_a_call_that_is_shown_is_not_run(format):
    call, line = call_in(format), call_in(format).replace("\n", " ")
    for shown in [
        *(set_off(mark, call) for mark in ("> ", ">> ", "- > ", "    ", "\t")),
        f"> {call}",
        f"    x = {line}",
        f'He sent "{line}" to me.',
        f"Send `{call}` for it.",
        f"```\r\n{call}\r\n```\r",
        f"```md\n```sh\nls\n```\n{call}\n```",
    ]:
        text = f"It was:\n\n{shown}\n\nI did not run it."
        assert read(format, answer(format, text)) == Result(content=text), shown


@families
def test_a_call_that_is_set_off_and_ends_the_turn_has_two_readings(format):
    assert read(format, "So:\n\n> ", call_in(format)).verdict == MALFORMED
    assert read(format, "    ", call_in(format)).calls == [WEATHER]


@families
def test_what_came_before_does_not_hide_a_sound_call(format):
    readme = ("write_file", {"path": "a", "text": "# Use\n\n```\nmake `all`\n```\n"})
    for lead in [
        "> note",
        "1. a\n    - b",
        "5` ",
        "```sh\nls",
        f"```\n{readme[1]['text']}```\n```",
    ]:
        assert read(format, answer(format, f"{lead}\n", [readme])).calls == [readme], lead


@with_harmony
def test_the_end_of_the_reasoning_may_be_quoted_in_an_answer(format):
    end = end_of(format)
    for text in [f"a '{end}' b", f"a “{end}” b", f"Use {end} to end.", f"In `s.split({end})`"]:
        assert read(format, answer(format, text)) == Result(content=text)


@with_harmony
def test_only_a_closer_that_is_not_quoted_ends_the_reasoning(format):
    end, said = end_of(format), "Ok `z`.\n```\nq\n```"
    draft = "" if format == "harmony" else call_in(format)
    quoted = [f"`{end}`", f'"{end}"', f"`x{end}y`", f"\n```\n{end}\n```"]
    left_open = ["```py\nx = 1", "a `b", "a ``` b"]
    for thought in [*(f"I write {each}\n{draft}\nBut no." for each in quoted), *left_open]:
        output = opener(format), thought, closer(format), answer(format, said)
        assert read(format, *output, in_reasoning=not opener(format)) == Result(thought, said)


def test_a_draft_in_the_reasoning_does_not_hide_an_invented_turn():
    draft = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os'
    result = read("qwen3", f"<think>{draft}<|im_start|>user\nHi</think>Hello.")
    assert result == Result(draft, verdict="reasoning_without_output")


@pytest.mark.parametrize(
    ("format", "marker"),
    [("glm", "</arg_value>"), ("gemma4", '<|"|>'), ("deepseek_v4", "</｜DSML｜parameter>")],
)
def test_a_value_may_quote_its_own_closer(format, marker):
    for text in [
        f"a `{marker}` b",
        f"END = '{marker}'",
        f"```\nx{marker} y\n```",
        f"f('a{marker}b')",
    ]:
        call = ("write_file", {"path": "a", "text": text})
        assert read(format, answer(format, calls=[call])) == Result(calls=[call]), text


@pytest.mark.parametrize("format", ["glm", "gemma4"])
def test_a_code_span_across_two_values_has_two_readings(format):
    call = ("write_file", {"path": "a `x", "text": "y` b"})
    assert read(format, answer(format, calls=[call]), tools=TOOLS).verdict == MALFORMED
