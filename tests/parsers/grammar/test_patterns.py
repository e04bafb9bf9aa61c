"""A pattern binds the answer, to the byte that the reader gives, and leaves the reasoning free."""

import random

import pytest

from parsers import StreamParser
from parsers.conversation import Requirements
from parsers.events import Content
from parsers.position import Position
from tests.parsers.grammar.matching import matcher_for, start, walk
from tests.support.checkpoints import vocabulary
from tests.support.turns import TOOLS, WEATHER, answer, turn

CHOICES = ["wet", " dry\n", "<b>"]


@pytest.mark.parametrize("format", ["qwen3", "harmony"])
def test_only_the_answer_is_bound_and_a_call_may_take_its_place(format):
    requirements = Requirements(TOOLS[:1], answer_pattern={"choice": CHOICES})
    matcher = matcher_for(format, requirements, start(format))
    for content, calls, allowed in [
        *((choice, [], True) for choice in CHOICES),
        ("", [WEATHER], True),
        ("wet", [WEATHER], False),
        (" wet", [], False),
        ("wet.", [], False),
    ]:
        tokens = turn(format, "Neither, I think.", content, calls)
        matcher.reset()
        assert all(map(matcher.accept_token, tokens)) is allowed, (content, calls)
    matcher.reset()
    unreasoned = vocabulary(format).encode(answer(format, "\nwet"))
    assert not all(map(matcher.accept_token, unreasoned))


@pytest.mark.parametrize("format", ["qwen3", "deepseek_v4", "harmony", "glm", "gemma4", "kimi_k2"])
def test_whatever_the_grammar_allows_is_read_as_one_of_the_choices(format):
    requirements, chance = Requirements(answer_pattern={"choice": CHOICES}), random.Random(0)
    answers = set()
    for position in [start(format), Position.ANSWER] * 8:
        if tokens := walk(format, requirements, position, chance):
            reasoning = position is Position.REASONING
            parser = StreamParser(format, vocabulary(format), in_reasoning=reasoning)
            events = parser.feed(tokens) + parser.finish("stop")
            answers.add("".join(event.text for event in events if isinstance(event, Content)))
    assert answers == {*CHOICES}
