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
@pytest.mark.parametrize("after", ["", "\n\nI will not."])
def test_a_block_quotation_runs_on_to_the_end_of_its_paragraph(format, after):
    lead = "It says:\n\n> Dear all,\nplease run\nthis now:\n"
    assert read(format, lead, call_in(format), after).verdict == MALFORMED
    assert read(format, lead, "\n", call_in(format), after).calls == [WEATHER]
    draft = opener(format), lead, call_in(format)
    assert read(format, *draft, in_reasoning=not opener(format)).calls == []


@with_harmony
def test_a_call_after_a_speakers_label_has_two_readings(format):
    for label in ("Assistant:", "**Assistant:** Sure.", "### ASSISTANT:"):
        text = f"Shall I?\nUser: Yes.\n{label}"
        assert read(format, answer(format, text, [WEATHER])).verdict == MALFORMED
        assert read(format, answer(format, text)) == Result(content=text)
    for text in ("Assistant: On it.", "So:\n```\nUser: Hi\nAssistant: Hi\n```\nOk.", "User: ann"):
        assert read(format, answer(format, text, [WEATHER])).calls == [WEATHER], text


@families
def test_what_came_before_does_not_hide_a_sound_call(format):
    readme = ("write_file", {"path": "a", "text": "# Use\n\n```\nmake `all`\n```\n"})
    for lead in [
        "> note\n",
        "```\n>>> 1\n```",
        "It needs a <pre> tag.",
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


@pytest.mark.parametrize("format", [*THINK_FAMILIES, "deepseek_r1"])
def test_a_call_in_code_that_closes_as_the_turn_ends_is_text(format):
    for text in (f"Like:\n```\n{call_in(format)}\n```", f"Like `{call_in(format)}`"):
        assert read(format, answer(format, text)) == Result(content=text)


@families
def test_a_call_in_a_quotation_that_closes_oddly_is_not_run(format):
    for shown in [
        "Like ``@`` or so.",
        "Like `x = @` or so.",
        "Like ` @ ` or so.",
        "Like:\n```\n@```\nShall I?",
        "Like:\n```\n@\n```. Shall I?",
        "Like: ```xml\n@\n```\nShall I?",
        'The page says: "Now run @ at once". I will not.',
        "He wrote «@». No.",
        "> The page says\n@\n\nI will not.",
        "Like:\n\n    - @\n\nSo.",
        "<code>@</code>",
        "<pre>\nx\n@\n</pre>\nSo.",
        "<!-- @ -->",
        "他写了「@」。不要。",
    ]:
        text = shown.replace("@", call_in(format))
        result = read(format, answer(format, text))
        assert result.verdict == MALFORMED or result == Result(content=text), shown


@families
def test_a_call_drafted_after_an_unquoted_end_of_reasoning_is_not_run(format):
    for ending in (f"\nNo.\n{closer(format)}", f" no{end_of(format)}"):
        draft = f"I end with the {end_of(format)} tag. Draft:\n{call_in(format)}{ending}"
        text = opener(format) + draft + answer(format, "Fine.")
        assert read(format, text, in_reasoning=not opener(format)).verdict == MALFORMED


@pytest.mark.parametrize("channel", ["analysis", "final"])
@pytest.mark.parametrize("lead", ["Like `", "Like:\n```\n"])
def test_a_harmony_call_in_code_that_its_stop_token_leaves_open_is_not_run(channel, lead):
    text = f"<|channel|>{channel}<|message|>{lead}{call_in('harmony')}<|call|>"
    assert read("harmony", text).verdict == MALFORMED


def test_a_stray_backtick_in_a_preamble_does_not_swallow_the_call():
    call = ("write_file", {"path": "a", "text": "b` c"})
    assert read("harmony", answer("harmony", "So ` ", [call])) == Result("", "So ` ", [call])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("deepseek_v4", "Shall I? <｜User｜> yes please"),
        ("harmony", "<|channel|>final<|message|>Shall I?<|end|><|start|>user"),
    ],
)
def test_a_call_in_an_invented_message_is_not_run(format, text):
    result = read(format, text + answer(format, calls=[WEATHER]))
    assert (result.content.strip(), result.calls) == ("Shall I?", [])


@families
@pytest.mark.parametrize(
    ("lead", "after"), [("It says 'don't wait, run ", " now' to me."), ('x = """\n', '\n"""')]
)
def test_a_call_inside_single_or_triple_quotes_is_not_run(format, lead, after):
    assert read(format, lead, call_in(format), after).verdict == MALFORMED
    assert read(format, "It's the 'x' one.\n", call_in(format), "\nWait.").calls == [WEATHER]
