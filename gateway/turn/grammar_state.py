"""The grammar that a turn is under, as it changes from leg to leg."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Grammar
from gateway.turn.plan import Plan
from parsers import Vocabulary
from parsers.caches import DigestCache
from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.grammar.gbnf import Gbnf
from parsers.json_text import json_bytes
from parsers.position import Position
from parsers.registry import turn_gbnf, turn_grammar

_GRAMMARS = DigestCache[tuple[Grammar, Vocabulary]](
    "grammars",
    32 << 20,
    lambda kept: sys.getsizeof(kept[0].whole) + sys.getsizeof(kept[0].answer),
    slow=True,
)
_GBNF = DigestCache[tuple[Gbnf, Vocabulary]](
    "gbnf", 32 << 20, lambda kept: sys.getsizeof(kept[0].text) + sys.getsizeof(kept[0].banned)
)


class GrammarState:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # What the grammar has to enforce, or None if the turn is under no grammar.
        self._requirements = plan.rules.requirements if plan.grammar else None
        self._grammar = plan.grammar  # None until it is built
        # How many tokens have been written under the grammar before the next leg.
        self._written = plan.grammar.already_written if plan.grammar else 0
        # Where in the turn the grammar begins. With a prefill, that may be before its first token.
        self._position, self._start = plan.position, -self._written

    async def grammar(self) -> Grammar | None:
        """The grammar for the next leg."""
        plan = self._plan
        if self._requirements is None:
            return None
        if self._grammar is None:
            self._grammar = await asyncio.to_thread(
                leg_grammar, plan.format, plan.vocabulary, self._requirements, self._position
            )
        if self._written:
            return replace(
                self._grammar,
                answer=None,
                already_written=self._written,
                essential=self._requirements.relies_on_engine,
            )
        return self._grammar

    def move(self, requirements: Requirements | None, position: Position, tokens: int) -> None:
        """Note that the next leg starts after `tokens`. `requirements=None` keeps the old ones."""
        bound = self._plan.rules.requirements.binds_answer
        goes_on = not requirements or self._start < 0
        if goes_on and bound and position is Position.CONTENT and tokens >= self._start:
            # A grammar cannot start in mid-answer, so the engine has to resume the current one.
            self._written = tokens - self._start
            return
        self._requirements = requirements or self._requirements
        self._position, self._start, self._grammar, self._written = position, tokens, None, 0

    def give_up(self) -> bool:
        """Drop a grammar that an engine has refused. False if the client's request is at fault.

        The output is still checked. Raises `EngineFailed` if only the engine could check it, and
        the engine that began the answer has been lost.
        """
        if self._plan.rules.requirements.relies_on_engine:
            if self._written > max(-self._start, 0):  # more than the client's own prefill
                raise EngineFailed("the answer was cut, and no engine can go on with its grammar")
            return False
        if self._requirements is None or (self._plan.grammar and not self._written):
            return False
        self._requirements = None
        return True


def leg_grammar(
    format: FormatDescription,
    vocabulary: Vocabulary,
    requirements: Requirements,
    position: Position,
) -> Grammar:
    """The grammar for a leg that starts at `position`. Many tools make the first call slow."""

    def build() -> tuple[Grammar, Vocabulary]:
        whole = turn_grammar(format, vocabulary, requirements, position)
        answer = None
        if position in (Position.REASONING, Position.CLOSING):
            answer = turn_grammar(format, vocabulary, requirements, Position.ANSWER)
        # Hold the vocabulary, so that the `id()` in the key is not reused.
        return Grammar(whole, answer), vocabulary

    def gbnf(stops: Sequence[int], written: Sequence[int]) -> Gbnf:
        make = partial(turn_gbnf, format, vocabulary, requirements, position, stops, written)
        return _GBNF.get(key + json_bytes([stops, written]), lambda: (make(), vocabulary))[0]

    values = [getattr(requirements, field.name) for field in fields(requirements)]
    key = json_bytes([repr(format), id(vocabulary), position, values])
    return replace(_GRAMMARS.get(key, build)[0], gbnf=gbnf)


def prepare_grammars(format: FormatDescription, vocabulary: Vocabulary) -> None:
    """A format's first grammar searches the whole vocabulary. Do that before any stream runs."""
    tools = [{"type": "function", "function": {"name": "any"}}]
    turn_grammar(format, vocabulary, Requirements(tools), Position.START)
