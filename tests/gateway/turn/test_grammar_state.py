"""Building a grammar never holds the event loop, and so never holds another stream."""

import asyncio
import copy
import threading
from types import SimpleNamespace

from gateway.turn import grammar_state
from parsers.conversation import Requirements
from parsers.position import Position
from parsers.turn.verdict import Rules
from tests.support.checkpoints import folder
from tests.support.checkpoints import vocabulary as words
from tests.support.remembering import read_afresh
from tests.support.turns import TOOLS


def test_a_later_legs_grammar_is_built_while_the_loop_runs(monkeypatch):
    loop_ran = threading.Event()
    monkeypatch.setattr(grammar_state, "leg_grammar", lambda *_: loop_ran.wait(10))
    plan = SimpleNamespace(format="", vocabulary=None, grammar=None, position=None, rules=Rules())

    async def recover():
        bound = grammar_state.GrammarState(plan)
        bound.move(Requirements(TOOLS), Position.ANSWER, 9)
        asyncio.get_running_loop().call_soon(loop_ran.set)
        return await bound.grammar()

    assert asyncio.run(recover())


def test_once_prepared_no_grammar_searches_the_vocabulary(monkeypatch):
    vocabulary = read_afresh(folder("qwen3_xml") / "tokenizer.json")
    grammar_state.prepare_grammars("qwen3_xml", vocabulary)
    monkeypatch.setattr(vocabulary, "piece", None)
    for position in (Position.REASONING, Position.CONTENT, Position.NEXT_CALL):
        for choice in ("auto", "required", "none"):
            requirements = Requirements(TOOLS, choice)
            assert grammar_state.leg_grammar("qwen3_xml", vocabulary, requirements, position).whole


def test_a_grammar_is_built_once_for_the_same_requirements():
    def grammar(*arguments):
        return grammar_state.leg_grammar(
            "qwen3", words("qwen3"), Requirements(*arguments), Position.START
        )

    assert grammar(TOOLS).whole is grammar(copy.deepcopy(TOOLS)).whole
    assert len({grammar(TOOLS), grammar(TOOLS[:1]), grammar(TOOLS, "required")}) == 3
