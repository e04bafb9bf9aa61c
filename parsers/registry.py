"""Every format by name, and what the gateway asks of one."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from parsers.conversation import Requirements
from parsers.families.deepseek.formats import DEEPSEEK
from parsers.families.format import Evidence, Format
from parsers.families.gemma.formats import GEMMA
from parsers.families.glm.formats import GLM
from parsers.families.harmony.formats import HARMONY
from parsers.families.kimi.formats import KIMI
from parsers.families.qwen.formats import QWEN
from parsers.grammar.elements import Alphabet
from parsers.grammar.gbnf import Gbnf, TextAlphabet, to_gbnf
from parsers.markers import spell
from parsers.position import Position
from parsers.prompts.prefill import ThinkMarkup
from parsers.prompts.renderer import Templates
from parsers.prompts.seal import Seal
from parsers.prompts.writer import PromptWriter
from parsers.vocabulary import Vocabulary

# In the order of detection. Qwen is last, because other families borrow its vocabulary.
_FAMILIES = (HARMONY, DEEPSEEK, GLM, GEMMA, KIMI, QWEN)

FORMATS = {format.name: format for family in _FAMILIES for format in family}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def detect_format(
    template: str | None, markers: Collection[str], model_type: str | None = None
) -> str | None:
    """The format's name, or None if the checkpoint speaks none of them or leaves it open.

    `markers` are the vocabulary's added tokens, and `model_type` is that of `config.json`.
    """
    evidence = Evidence(template, markers, (model_type or "").removesuffix("_text"))
    for family in _FAMILIES:
        if names := [format.name for format in family if format.detect(evidence)]:
            return names[0] if len(names) == 1 else None
    return None


def stop_tokens(format: str, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that end a turn, the usual one first."""
    stops = format_named(format).stops
    return tuple(vocabulary.markers[stop] for stop in stops if stop in vocabulary.markers)


def marker_tokens(format: str, vocabulary: Vocabulary) -> dict[str, int]:
    """Every token that the format's parser knows by id, stop tokens included, by its text."""
    known = format_named(format)
    texts = (*map(spell, known.markers), *known.stops)
    return {text: vocabulary.markers[text] for text in texts if text in vocabulary.markers}


def prompt_writer(
    format: str,
    vocabulary: Vocabulary,
    *,
    template: str | None = None,
    override: str | None = None,
    variables: Mapping[str, Any] | None = None,
) -> PromptWriter:
    """Raises `ValueError` if the template or the vocabulary cannot serve the format.

    `template` is the checkpoint's chat template, `override` is one to use in its place, and
    `variables` are what templates expect to find, such as `bos_token`.
    """
    templates = Templates(template, override, variables or {})
    known, seal = format_named(format), Seal(vocabulary)
    markup = (seal(spell(each)) for each in (known.opener, known.closer, known.answer_opener))
    return PromptWriter(known.renderer(vocabulary, templates), vocabulary, ThinkMarkup(*markup))


def turn_grammar(
    format: str, vocabulary: Vocabulary, requirements: Requirements, position: Position
) -> str:
    """The grammar of every way to finish a turn from `position` that meets the requirements."""
    alphabet = Alphabet(vocabulary, marker_tokens(format, vocabulary).values())
    rest = format_named(format).grammar(alphabet, requirements).rest(position)
    tag = {"type": "structural_tag", "format": rest}
    return json.dumps(tag, ensure_ascii=False, separators=(",", ":"))


def turn_gbnf(
    format: str,
    vocabulary: Vocabulary,
    requirements: Requirements,
    position: Position,
    stops: Collection[int],
    written: Sequence[int] = (),
) -> Gbnf:
    """The same for llama.cpp, after any tokens that are already `written`. Raises `ValueError`."""
    alphabet = TextAlphabet(vocabulary, marker_tokens(format, vocabulary).values())
    rest = format_named(format).grammar(alphabet, requirements).rest(position)
    return to_gbnf(rest, alphabet, {*stops, *stop_tokens(format, vocabulary)}, written)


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
