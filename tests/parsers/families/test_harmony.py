"""The ways in which gpt-oss breaks Harmony's headers and the space between its messages."""

import pytest

from tests.parsers.folding import Result, Spelled, read

THOUGHT = "<|channel|>analysis<|message|>Look.<|end|>"
NEXT = "<|start|>assistant"
CALL = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
FINAL = "<|channel|>final<|message|>"
OSLO = '{"city":"Oslo"}'
CALLED = [("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "header",
    [
        # Where the recipient stands, and how it is spelled.
        " to=functions.get_weather<|message|>",
        " to=get_weather<|channel|>commentary json<|message|>",
        "to=functions.get_weather<|channel|>commentary<|message|>",
        "<|channel|>commentary <|constrain|>json to=functions.get_weather<|message|>",
        "<|channel|>commentary <|constrain|>functions.get_weather<|message|>",
        "<|channel|>commentary <|constrain|>get_weather<|message|>",
        "<|channel|>commentary functions.get_weather<|message|>",
        "<|channel|>commentary get_weather<|message|>",
        "<|channel|>commentary to= functions.get_weather<|message|>",
        "<|channel|>commentary to=function.get_weather<|message|>",
        "<|channel|>commentary to=functions.functions.get_weather<|message|>",
        "<|channel|>commentary to=functions/get_weather<|message|>",
        '<|channel|>commentary to="functions.get_weather"<|message|>',
        "<|channel|>commentary to=functions.get_weather()<|message|>",
        "<|channel|>commentaryto=functions.get_weather<|message|>",
        "<|channel|>commentary\nto=functions.get_weather\n<|message|>",
        "<|channel|>functions.get_weather<|message|>",
        "<|channel|>to=functions.get_weather<|message|>",
        " to=functions.get_weather<|channel|>commentary to=functions.get_weather<|message|>",
        " to=functions.get_weather<|channel|>commentary to=assistant<|message|>",
        # Another channel, or two.
        "<|channel|>final to=functions.get_weather<|message|>",
        " to=functions.get_weather<|channel|>analysis<|message|>",
        "<|channel|>commentary? to=functions.get_weather<|message|>",
        "<|channel|>commentary<|channel|>analysis to=functions.get_weather code<|message|>",
        "<|channel|>analysis to=functions.get_weather<|channel|>commentary json<|message|>",
        "<|channel|><|channel|>commentary to=functions.get_weather<|message|>",
        # A marker that is lost, doubled or out of place.
        "<|channel|>commentary to=functions.get_weather ",
        "<|channel|>commentary to=functions.get_weather json",
        "<|channel|>commentary to=functions.get_weather<|constrain|>json",
        "<|channel|>commentary to=functions.get_weather<|constrain|><|message|>",
        "<|channel|>commentary to=functions.get_weather<|constrain|>json<|constrain|>json\n",
        "<|channel|>commentary to=functions.get_weather<|message|><|message|>",
        "<|channel|>commentary<|message|><|channel|>commentary to=functions.get_weather<|message|>",
        "commentary to=functions.get_weather json",
    ],
)
def test_a_header_with_a_recipient_makes_a_call(header):
    assert read("harmony", THOUGHT, NEXT, header, OSLO, "<|call|>") == Result("Look.", "", CALLED)
    assert read("harmony", header, OSLO, "<|call|>") == Result(calls=CALLED)


@pytest.mark.parametrize(
    "between",
    [
        f"{NEXT}<|channel|>analysis<|channel|>final<|message|>",
        f"{NEXT}<|channel|>final<|channel|>final<|message|>",
        f"{NEXT}<|channel|>commentary to=assistant{FINAL}",
        f"{NEXT}<|channel|>final to=user<|message|>",
        f"{NEXT}<|channel|>final?<|message|>",
        f"{NEXT}<|channel|> Final <|message|>",
        f"{NEXT}<|channel|>final<|message|><|message|>",
        f"{NEXT}<|channel|><|message|>",
        f"{NEXT}<|channel|>final ",
        f"{NEXT}<|channel|>final\n",
        f"{NEXT}<|channel|>final",
        f"{NEXT}<|channel|>",
        f"{NEXT}<|message|>",
        f"{NEXT} final<|message|>",
        f"{NEXT}final<|message|>",
        f"{NEXT}<|constrain|>final<|message|>",
        f"{NEXT} ",
        f"{NEXT}\n",
        f"{NEXT}{NEXT}{FINAL}",
        f"{NEXT}<|end|>{NEXT}{FINAL}",
        f"{NEXT} assistant{FINAL}",
        f"<|start|>{FINAL}",
        f"<|start|> assistant{FINAL}",
        "<|start|>final<|message|>",
        "final<|message|>",
        "<|message|>",
        "",
        FINAL,
        f"assistant{FINAL}",
        f"<|end|>{NEXT}{FINAL}",
        f"\n\n{NEXT}{FINAL}",
        f"We should answer now.{NEXT}{FINAL}",
    ],
)
def test_a_broken_way_into_the_answer_does_not_cost_it(between):
    result = read("harmony", THOUGHT, between, "Rain all day.<|return|>")
    assert result == Result("Look.", "Rain all day.")
    assert result.repairs


@pytest.mark.parametrize(
    "text",
    ["Yes", "Yes.", " Two words", "final answers vary", '{"ripe": true}', "a\nb"],
)
def test_text_with_no_header_is_the_answer(text):
    assert read("harmony", text, "<|return|>") == Result(content=text)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final<|channel|>analysis<|message|>",
        "<|channel|>analysis to=assistant<|message|>",
        "<|channel|>analysis<|channel|><|message|>",
        "<|channel|>analysis ",
        "analysis<|message|>",
        f"{NEXT}<|channel|>analysis<|message|>",
    ],
)
def test_a_broken_way_into_the_reasoning_does_not_leak_it(header):
    output = header, "Look at the sky.<|end|>", NEXT, FINAL, "Rain.<|return|>"
    assert read("harmony", *output) == Result("Look at the sky.", "Rain.")


@pytest.mark.parametrize("header", [NEXT + FINAL, FINAL, "<|start|>" + FINAL])
def test_a_header_ends_a_message_that_was_left_open(header):
    result = read("harmony", THOUGHT.removesuffix("<|end|>"), header, "Rain.<|return|>")
    assert (result, result.repairs[0]) == (Result("Look.", "Rain."), "missing_closer")


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "<|return|>",
        "<|endoftext|>",
        "\n<|call|>",
        "<|end|>",
        "<|end|><|call|>",
        f"<|end|>{NEXT}<|return|>",
        f"<|call|>{NEXT}{FINAL}Sunny.<|return|>",
        "<|end|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>{}",
    ],
)
def test_a_whole_call_stands_however_it_is_ended(ending):
    assert read("harmony", CALL, OSLO, ending) == Result(calls=CALLED)


@pytest.mark.parametrize("between", [f"<|end|>{NEXT}", NEXT, "<|end|>", ""])
def test_a_second_call_may_follow_the_first(between):
    assert read("harmony", CALL, OSLO, between, CALL, OSLO, "<|call|>") == Result(calls=CALLED * 2)


@pytest.mark.parametrize(
    "ending",
    ["<|call|>", "<|end|>", f"<|end|>{NEXT}", "<|end|> 12", f"<|return|>{NEXT}{FINAL}Or snow."],
)
def test_a_whole_answer_stands_however_it_is_ended(ending):
    assert read("harmony", THOUGHT, NEXT, FINAL, "Rain.", ending) == Result("Look.", "Rain.")


def test_commentary_with_no_recipient_is_for_the_user():
    preamble = "<|channel|>commentary<|message|>"
    assert read("harmony", preamble, "One moment.<|return|>") == Result(content="One moment.")
    assert read("harmony", preamble, OSLO, "<|return|>") == Result(content=OSLO)
    output = preamble, "One moment.<|end|>", NEXT, THOUGHT, NEXT, CALL, OSLO, "<|call|>"
    assert read("harmony", *output) == Result("Look.", "One moment.", CALLED)


def test_a_call_that_lost_its_recipient_is_not_given_a_guessed_one():
    output = "<|channel|>commentary <|constrain|>json<|message|>", OSLO, "<|call|>"
    assert read("harmony", *output).verdict == "malformed_tool_call"


@pytest.mark.parametrize("recipient", ["browser.search", "functions.get_weather_now", "container"])
def test_a_recipient_that_is_not_declared_is_an_unknown_tool(recipient):
    output = f"<|channel|>analysis to={recipient}<|message|>", OSLO, "<|call|>"
    assert read("harmony", *output) == Result(verdict="unknown_tool")


def test_markers_that_begin_no_header_are_text():
    text = "Use <|channel|> and <|start|>, then <|constrain|> or <|message|>."
    assert read("harmony", FINAL, text, "<|return|>") == Result(content=text)
    quoted = Spelled(f"<|end|>{NEXT}{CALL}{OSLO}<|call|> is a call.")
    assert read("harmony", FINAL, quoted, "<|return|>") == Result(content=quoted)


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        (THOUGHT + "<|return|>", "reasoning_without_output"),
        (THOUGHT + NEXT, "reasoning_without_output"),
        (THOUGHT + NEXT + "<|channel|>final", "reasoning_without_output"),
        (THOUGHT + "\n<|end|>\n", "reasoning_without_output"),
        (THOUGHT + NEXT + "<|channel|>commentary<|message|><|call|>", "reasoning_without_output"),
        (FINAL, "empty_output"),
        ("<|channel|>", "empty_output"),
    ],
)
def test_headers_alone_are_no_answer(output, verdict):
    result = read("harmony", output)
    assert (result.content, result.verdict) == ("", verdict)


@pytest.mark.parametrize(
    "header",
    [
        "<|end|> to=functions.get_weather json<|message|>",
        "<|end|>commentary to=functions.get_weather <|constrain|>json<|message|>",
        "<|channel|>comment to=functions.get_weather<|message|>",
        f"<|start|> assistant{CALL}",
    ],
)
def test_a_call_is_found_when_the_way_from_the_reasoning_is_broken_twice(header):
    output = THOUGHT.removesuffix("<|end|>"), header, OSLO, "<|call|>"
    assert read("harmony", *output) == Result("Look.", "", CALLED)


def test_a_fence_around_the_arguments_is_refused():
    assert read("harmony", CALL, f"```json\n{OSLO}\n```<|call|>").verdict == "malformed_tool_call"


def test_what_follows_a_constraint_on_the_final_channel_is_no_recipient():
    final = "<|channel|>final <|constrain|>"
    assert read("harmony", final, "get_weather<|message|>", OSLO) == Result(content=OSLO)
    assert read("harmony", final, "The sky is clear.") == Result(content="The sky is clear.")
