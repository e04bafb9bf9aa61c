"""Every format by name, and what the gateway asks of one."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.families.deepseek.formats import DEEPSEEK
from parsers.families.format import Evidence, Format
from parsers.families.gemma.formats import GEMMA
from parsers.families.glm.formats import GLM
from parsers.families.harmony.formats import HARMONY
from parsers.families.kimi.formats import KIMI
from parsers.families.qwen.formats import QWEN
from parsers.grammar.elements import Alphabet
from parsers.grammar.gbnf import Gbnf, TextAlphabet, to_gbnf, without_ambiguity
from parsers.markers import as_text
from parsers.position import Position
from parsers.prompts.prefill import ThinkMarkup
from parsers.prompts.renderer import Templates
from parsers.prompts.seal import Seal
from parsers.prompts.writer import PromptWriter
from parsers.vocabulary import Vocabulary

# In the order of detection. Qwen is last, because other families borrow its vocabulary.
_FAMILIES = (HARMONY, DEEPSEEK, GLM, GEMMA, KIMI, QWEN)

FORMATS = {format.name: format for family in _FAMILIES for format in family}


FormatLike: TypeAlias = str | FormatDescription
"""A built-in format's name, or any format's description."""


def format_of(format: FormatLike) -> Format:
    """Raises `ValueError` for an unknown name, or a description that nothing can read."""
    if not isinstance(format, str):
        return _described(format)
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format]


def is_built_in(description: FormatDescription) -> bool:
    """Whatever its `speakers`, which come from a checkpoint's own template."""
    known = FORMATS.get(description.name)
    return known is not None and known.description == replace(description, speakers=())


@functools.lru_cache(maxsize=256)
def _described(description: FormatDescription) -> Format:
    if is_built_in(description):
        known = FORMATS[description.name]
        return replace(known, description=description) if description.speakers else known
    for known in FORMATS.values():
        if not known.turn and _solid(known.marked) == _solid(description.marked()):
            # Models that write a family's calls have that family's other markers too.
            markers = tuple(dict.fromkeys(description.markers + known.description.markers))
            description = replace(description, markers=markers)
            return Format(description, results=known.results, grammar=known.grammar)
    if description.calls.body == "braces":
        raise ValueError("calls.body: braces are read only within Gemma's own calls.call")
    return Format(description, is_derived=True)


def _solid(format: FormatDescription) -> tuple[object, ...]:
    """The markup of its calls, with only the whitespace that touches a value."""
    calls = format.calls
    parts = (calls.open, calls.call, calls.parameter, calls.between, calls.close)
    solid = (re.sub(r"(\s*\{value\}\s*)|\s", r"\1", part) for part in parts)
    return format.has_messages, calls.body, *solid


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


def stop_tokens(format: FormatLike, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that end a turn, the usual one first."""
    stops = format_of(format).description.stops
    return tuple(vocabulary.markers[stop] for stop in stops if stop in vocabulary.markers)


def marker_tokens(format: FormatLike, vocabulary: Vocabulary) -> dict[str, int]:
    """Every token that the format's parser knows by id, stop tokens included, by its text."""
    known = format_of(format).description
    texts = (*known.markers, *known.stops)
    return {text: vocabulary.markers[text] for text in texts if text in vocabulary.markers}


def prompt_writer(
    format: FormatLike,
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
    known, seal = format_of(format), Seal(vocabulary)
    reasoning, answer = known.description.reasoning, known.description.answer
    markup = ThinkMarkup(*map(seal, (reasoning.open, reasoning.close, answer.open)))
    return PromptWriter(
        known.renderer(vocabulary, templates, known.description), vocabulary, markup
    )


def turn_grammar(
    format: FormatLike, vocabulary: Vocabulary, requirements: Requirements, position: Position
) -> str:
    """The grammar of every way to finish a turn from `position` that meets the requirements."""
    alphabet = Alphabet(vocabulary, marker_tokens(format, vocabulary).values())
    rest = format_of(format).rest_of_turn(alphabet, requirements, position)
    tag = {"type": "structural_tag", "format": rest}
    return json.dumps(tag, ensure_ascii=False, separators=(",", ":"))


def turn_gbnf(
    format: FormatLike,
    vocabulary: Vocabulary,
    requirements: Requirements,
    position: Position,
    stops: Collection[int],
    written: Sequence[int] = (),
) -> Gbnf:
    """The same for llama.cpp, after any tokens that are already `written`. Raises `ValueError`."""
    alphabet = TextAlphabet(vocabulary, marker_tokens(format, vocabulary).values())
    requirements = without_ambiguity(requirements, alphabet)
    rest = format_of(format).rest_of_turn(alphabet, requirements, position)
    return to_gbnf(rest, alphabet, {*stops, *stop_tokens(format, vocabulary)}, written)


def close_reasoning(
    format: FormatLike, vocabulary: Vocabulary, position: Position
) -> tuple[list[int], Position]:
    """The tokens that close the reasoning, if it is open, and the position after them."""
    if position not in (Position.REASONING, Position.CLOSING):
        return [], Position.ANSWER if position is Position.START else position
    closer = format_of(format).marked.reasoning.close
    if vocabulary.can_encode:
        return vocabulary.encode(as_text(closer)), Position.ANSWER
    # A tape's vocabulary has the markers, and they are enough for the parser.
    markers = (vocabulary.markers.get(as_text(character)) for character in closer)
    return [token for token in markers if token is not None], Position.ANSWER
