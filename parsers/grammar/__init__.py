"""Grammars for a whole turn, or for what remains of one, as xgrammar structural tags.

One grammar covers reasoning, answer and calls, so an engine never switches grammars within a leg
and a burst that crosses `</think>` is nothing special. A grammar never names a stop token: engines
allow one where the grammar ends, and vLLM fails a request whose grammar asks for one.
"""

import json
from dataclasses import replace

from parsers.conversation import Requirements
from parsers.families.format import format_named
from parsers.families.harmony.grammar import HarmonyGrammar
from parsers.grammar.elements import Alphabet
from parsers.grammar.schemas import restated
from parsers.grammar.think import ThinkGrammar
from parsers.markers import spell
from parsers.position import Position
from parsers.vocabulary import Vocabulary

__all__ = ["close_reasoning", "turn_grammar"]


def turn_grammar(
    format: str, vocabulary: Vocabulary, demand: Requirements, position: Position
) -> str:
    """The grammar of every way to finish a turn from `position` that meets the demand."""
    known = format_named(format)
    alphabet = Alphabet(vocabulary)
    demand = replace(demand, answer_schema=restated(demand.answer_schema))
    if known.layout is None:
        rest = HarmonyGrammar(alphabet, demand).rest(position)
    else:
        rest = ThinkGrammar(alphabet, demand, known.layout).rest(position)
    tag = {"type": "structural_tag", "format": rest}
    return json.dumps(tag, ensure_ascii=False, separators=(",", ":"))


def close_reasoning(
    format: str, vocabulary: Vocabulary, position: Position
) -> tuple[list[int], Position]:
    """The tokens that close the reasoning, if it is open, and the position after them."""
    if position not in (Position.REASONING, Position.CLOSING):
        return [], Position.ANSWER if position is Position.START else position
    closer = format_named(format).closer
    if vocabulary.can_encode:
        return vocabulary.encode(spell(closer)), Position.ANSWER
    # A tape's vocabulary has the markers, and they are enough for the parser.
    markers = (vocabulary.markers.get(spell(character)) for character in closer)
    return [token for token in markers if token is not None], Position.ANSWER
