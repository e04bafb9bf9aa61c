"""Building a grammar never holds the event loop, and so never holds another stream."""

import asyncio
import threading
from types import SimpleNamespace

from gateway.turn import binding
from gateway.turn.verdict import Rules
from parsers import Vocabulary
from parsers.conversation import Requirements
from parsers.position import Position
from tests.support.checkpoints import folder
from tests.support.turns import TOOLS


def test_a_later_legs_grammar_is_built_while_the_loop_runs(monkeypatch):
    loop_ran = threading.Event()
    monkeypatch.setattr(binding, "leg_grammar", lambda *_: loop_ran.wait(10))
    plan = SimpleNamespace(format="", vocabulary=None, grammar=None, position=None, rules=Rules())

    async def recover():
        bound = binding.Binding(plan)
        bound.move(Requirements(TOOLS), Position.ANSWER, 9)
        asyncio.get_running_loop().call_soon(loop_ran.set)
        return await bound.grammar()

    assert asyncio.run(recover())


def test_once_prepared_no_grammar_searches_the_vocabulary(monkeypatch):
    vocabulary = Vocabulary.from_file(folder("qwen3_xml") / "tokenizer.json")
    binding.prepare_grammars("qwen3_xml", vocabulary)
    monkeypatch.setattr(vocabulary, "piece", None)
    for position in (Position.REASONING, Position.CONTENT, Position.NEXT_CALL):
        for choice in ("auto", "required", "none"):
            requirements = Requirements(TOOLS, choice)
            assert binding.leg_grammar("qwen3_xml", vocabulary, requirements, position).whole
