"""Faults in reasoning and content, each in every format where it can occur."""

import json

import pytest

from parsers.conversation import Requirements
from parsers.registry import marker_tokens
from tests.parsers.folding import (
    PLAIN,
    THINK_FORMATS,
    Result,
    Spelled,
    encode,
    events_of,
    read,
    result_of,
    syntax,
    vocabulary,
)
from tests.support.checkpoints import FORMATS
from tests.support.turns import WEATHER, WRITE, answer, calls_text, closer, opener, stop

every_format = pytest.mark.parametrize("format", [*FORMATS, PLAIN])
think_formats = pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])


def thinking(format, *output, **options):
    """Read output that begins inside the reasoning."""
    start = opener(syntax(format))
    return read(format, start, *output, in_reasoning=not start, **options)


def own(format, text):
    """The text with the format's own think markers."""
    if format != "gemma4":
        return text
    return text.replace("<think>", "<|channel>thought").replace("</think>", "<channel|>")


def markup(format, *calls):
    return calls_text(syntax(format), calls).lstrip("\n")


@think_formats
def test_calls_that_end_an_unclosed_think_block_are_calls(format):
    for before, after in [("\n\n", ""), ("", "\n"), ("\n", " \n")]:
        result = thinking(format, "Look.", before, markup(format, WEATHER, WRITE), after)
        assert result == Result("Look.", "", [WEATHER, WRITE])
        assert result.repairs == ["unclosed_reasoning"]
    assert thinking(format, markup(format, WEATHER)) == Result(calls=[WEATHER])
    unknown = thinking(format, "Look.", markup(format, ("get_tide", {})))
    assert unknown == Result("Look.", verdict="unknown_tool")


@think_formats
def test_calls_that_prose_or_the_closer_follows_are_reasoning(format):
    draft, end = f"Perhaps\n{markup(format, WEATHER)}", closer(syntax(format))
    assert thinking(format, draft, end, "Rain.") == Result(draft, "Rain.")
    assert thinking(format, draft, end) == Result(draft, verdict="reasoning_without_output")
    assert thinking(format, draft, end, markup(format, WRITE)) == Result(draft, "", [WRITE])
    draft += "\nor not."
    assert thinking(format, draft) == Result(draft, verdict="reasoning_without_output")
    assert thinking(format, draft, "\n", markup(format, WRITE)) == Result(draft, "", [WRITE])


@think_formats
def test_a_broken_call_in_an_unclosed_think_block_is_not_lost_beside_a_sound_one(format):
    both = markup(format, WEATHER, WRITE).replace('"city"', "city").replace("=city", "")
    both = both.replace("name=city", "").replace("{city:", "{").replace(">city<", "><")
    assert thinking(format, "Look.\n", both).verdict == "malformed_tool_call"


@think_formats
def test_half_a_call_drafted_in_the_reasoning_does_not_swallow_the_answer(format):
    draft = markup(format, WEATHER).partition("sø")[0]
    assert thinking(format, draft, closer(syntax(format)), "Rain.") == Result(draft, "Rain.")


@think_formats
def test_a_repeated_think_marker_is_dropped_until_the_answer_begins(format):
    for markers in [
        "</think></think>",
        "\n</think>\n</think>\n\n</think>\n",
        "</think><think></think>",
    ]:
        assert thinking(format, "Hm.", own(format, markers), "Rain.") == Result("Hm.", "Rain.")
        assert thinking(format, "Hm.", own(format, markers), markup(format, WRITE)) == Result(
            "Hm.", "", [WRITE]
        )
    assert thinking(format, own(format, "<think>\nHm.</think>Rain.")) == Result("Hm.", "Rain.")
    advice = own(format, "Put </think> last.")
    assert thinking(format, own(format, "Hm.</think>"), advice) == Result("Hm.", advice)


@think_formats
def test_the_prompt_decides_the_first_phase_and_the_model_may_overrule_it(format):
    for output, in_reasoning, reasoning in [
        ("Hm.</think>Rain.", True, "Hm."),
        ("</think>\n\nRain.", True, ""),
        ("Rain.", False, ""),
        ("\n</think>\n\nRain.", False, ""),
        ("\n<think>\nHm.\n</think>\n\nRain.", False, "Hm."),
    ]:
        result = read(format, own(format, output), in_reasoning=in_reasoning)
        assert result == Result(reasoning, "Rain."), output


@pytest.mark.parametrize("format", FORMATS)
def test_markers_in_ordinary_tokens_are_text(format):
    quoted = Spelled(" ".join(marker_tokens(format, vocabulary(format))))
    before, _, after = answer(format, "@").partition("@")
    assert thinking(format, quoted, closer(format), before, quoted, after) == Result(quoted, quoted)
    example = Spelled(markup(format, WEATHER))
    assert read(format, before, example, " is one.", after) == Result(content=f"{example} is one.")
    assert thinking(format, example) == Result(example, verdict="reasoning_without_output")


@think_formats
def test_an_opener_in_a_sentence_is_text(format):
    first = markup(format, WEATHER).partition(">")[0] + ">"
    for text in [
        f"Use `{first}` here.",
        f"It ends in {first}, you see.",
    ]:
        assert read(format, text) == Result(content=text)
        assert thinking(format, text, closer(syntax(format)), "Rain.") == Result(text, "Rain.")
    text = f"Use {first} like this:"
    assert read(format, text, "\n", markup(format, WRITE)) == Result("", text, [WRITE])


@think_formats
def test_with_no_tools_all_call_markup_is_text(format):
    text = markup(format, WEATHER)
    assert read(format, text, tools=()) == Result(content=text)
    assert thinking(format, text, tools=()) == Result(text, verdict="reasoning_without_output")


@every_format
def test_text_that_was_held_back_is_released_when_the_turn_ends(format):
    before, _, after = answer(syntax(format), "@").partition("@")
    for tail in ["<", "</", "<tool_", "<function", "<｜", "\n\n", '\n{"na', "\n\n<", "\ufffd"]:
        assert read(format, before, "See ", tail, after).content == f"See {tail}"
        cut = read(format, before, "See ", tail, finish="length")
        assert cut == Result(content=f"See {tail}", verdict="length")
        assert thinking(format, "See ", tail, finish="length").reasoning == f"See {tail}"


@every_format
def test_characters_split_over_tokens_come_out_whole(format):
    name, text = syntax(format), "𠮷🪼\ufffd🦩"
    assert len(encode(format, text)) > len(text)
    call = ("write_file", {"path": text, "text": text})
    assert thinking(format, text, closer(name), answer(name, text, [call])) == Result(
        text, text, [call]
    )


@every_format
def test_half_a_character_is_replaced_at_a_stop_and_left_out_at_the_limit(format):
    tokens = encode(format, answer(syntax(format), "See𱍐"))[:-2]
    assert result_of(events_of(format, tokens), Requirements()).content == "See\ufffd"
    assert result_of(events_of(format, tokens, finish="length"), Requirements()).content == "See"


@every_format
def test_a_turn_with_no_answer_says_why(format):
    name = syntax(format)
    for rest in [stop(name), closer(name) + stop(name), closer(name) + answer(name, " \n")]:
        result = thinking(format, "Hm.", rest)
        assert (result.reasoning, result.verdict) == ("Hm.", "reasoning_without_output")
    for rest in ["", closer(name)]:
        cut = thinking(format, "Hm.", rest, finish="length")
        assert cut == Result("Hm.", verdict="reasoning_truncated")
    assert read(format, stop(name)).verdict == "empty_output"
    assert read(format, answer(name, "\n \n")).verdict == "empty_output"
    assert thinking(format, closer(name), answer(name)).verdict == "empty_output"


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("qwen3", "Write `<tool_call>{name, arguments}</tool_call>`."),
        ("qwen3_xml", "Write `<tool_call><function=get_weather>` first."),
        ("deepseek_v4", "Write </｜DSML｜invoke> and then </｜DSML｜tool_calls>"),
    ],
)
def test_a_sketch_of_a_call_is_text(format, text):
    assert read(format, text) == Result(content=text)


@think_formats
def test_a_second_think_closer_straight_after_the_calls_is_dropped(format):
    output = own(format, "Hm.</think>"), markup(format, WRITE), own(format, "\n</think>\n")
    assert thinking(format, *output) == Result("Hm.", "", [WRITE])


@pytest.mark.parametrize("format", ["qwen3", "deepseek_r1", "deepseek_v3_1", PLAIN])
def test_a_think_closer_in_a_json_string_of_a_held_call_is_text(format):
    call = ("write_file", {"path": "</think>", "text": 'a "</think>" b</think>'})
    assert thinking(format, "Hm.\n", markup(format, call)) == Result("Hm.", "", [call])
    draft, reply = markup(format, WEATHER).partition("sø")[0], 'Say "rain", or "snow".'
    assert thinking(format, draft, "</think>", reply) == Result(draft, reply)


@every_format
def test_a_marker_in_a_string_of_a_json_answer_is_text(format):
    name = syntax(format)
    quoted = json.dumps(closer(name) + markup(format, WEATHER), ensure_ascii=False)
    opening = "<tool_call>{" if name == "qwen3" else ""
    text = f'{{\n"name": "\\\\",\n\n"how": {quoted}, "or": "{opening}"}}'
    assert read(format, answer(name, text), json_answer=True) == Result(content=text)
    both = read(format, answer(name, '"Look"', [WEATHER]), json_answer=True)
    assert both == Result(content='"Look"', calls=[WEATHER])
