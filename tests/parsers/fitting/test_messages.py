"""Formats in which the reasoning, the answer and the calls are messages of their own."""

from dataclasses import replace

import pytest

from tests.parsers.fitting.families import family
from tests.parsers.folding import Result

OSLO = [("get_weather", {"city": "Oslo"})]
CONTROL = "<s>"

pytestmark = pytest.mark.parametrize("name", ["kimi_k3", "muse", "inkling"])


def read(served, text, **options):
    return served.read(served.words.encode(text), **options)


def thought(served):
    return served.format.reasoning.open + "Hm." + served.format.reasoning.close


def test_a_turn_that_waits_for_a_result_needs_a_call(name):
    served, awaits = family(name), "</s>"
    served = replace(served, format=replace(served.format, awaits=awaits))

    def waiting(*said, **options):
        text = served.text(*said).removesuffix(served.format.stops[0])
        return read(served, thought(served) + text + awaits, **options)

    assert waiting("Wait.").verdict == "malformed_tool_call"
    assert waiting("Wait.", OSLO) == Result("Hm.", "Wait.", OSLO)
    assert waiting("Cold.", tools=()) == Result("Hm.", "Cold.")
    assert served.read(served.turn("Hm.", "Cold.")) == Result("Hm.", "Cold.")


def test_a_control_token_in_a_message_is_dropped_unless_it_is_quoted(name):
    served = family(name)
    result = served.read(served.turn(f"Hm{CONTROL}.", f"{CONTROL}Cold{CONTROL} now.{CONTROL}"))
    assert (result, {*result.repairs}) == (Result("Hm.", "Cold now."), {"control_token"})
    for text in (f"Use `a {CONTROL} b`.", f'Use "{CONTROL}".', f"It puts {CONTROL} first."):
        assert served.read(served.turn(text, text, OSLO)) == Result(text, text, OSLO)


@pytest.mark.parametrize("said", [("Cold.", []), ("", OSLO)], ids=["answer", "call"])
def test_a_control_token_between_messages_is_dropped(name, said):
    served = family(name)
    result = read(served, CONTROL + thought(served) + CONTROL + served.text(*said))
    assert (result, result.repairs) == (Result("Hm.", *said), ["control_token"] * 2)


def test_code_that_the_reasoning_leaves_open_does_not_take_the_answer(name):
    served, reasoning, content = family(name), "Try:\n```python\nx = 1", "So:\n```\nx = 2\n```"
    assert served.read(served.turn(reasoning, content)) == Result(reasoning, content)
