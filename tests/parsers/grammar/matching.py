"""Runs grammars in xgrammar, over the real vocabularies."""

import functools

import numpy
import xgrammar

from parsers.position import Position
from parsers.registry import marker_tokens, stop_tokens, turn_grammar
from tests.parsers.folding import syntax, vocabulary
from tests.support.turns import opens_reasoning, stop, tool

DEGREES = {
    "type": "object",
    "properties": {"degrees": {"type": "integer"}},
    "required": ["degrees"],
}
SURVEY = tool(
    "survey",
    depth={"$ref": "#/$defs/depth"},
    wet={"type": "boolean"},
    soil={"anyOf": [{"$ref": "#/$defs/soil"}, {"type": "null"}]},
    plot={"type": "string", "pattern": "^[A-F][0-9]$"},
    mark={"type": "string", "minLength": 1, "maxLength": 4},
    layers={"type": "array", "items": {"$ref": "#/$defs/soil"}, "maxItems": 2},
    note={"type": ["string", "null"]},
    crop={"type": "string", "enum": ["oat", "rye"], "nullable": True},
    rows={"type": "integer", "nullable": True},
)
SURVEY["function"]["parameters"]["$defs"] = {
    "depth": {"type": "integer", "minimum": 0, "maximum": 50},
    "soil": {"enum": ["clay", "loam"]},
}
RING = {"type": "function", "function": {"name": "ring"}}
FREE = {"type": "function", "function": {"name": "free", "parameters": {"type": "object"}}}


def start(format):
    """Where the prompt leaves a turn when thinking is on."""
    return Position.REASONING if opens_reasoning(syntax(format)) else Position.START


@functools.cache
def compiler_for(words, stops):
    pieces = [words.piece(token) for token in range(len(words))]
    info = xgrammar.TokenizerInfo(pieces, xgrammar.VocabType.RAW, stop_token_ids=list(stops))
    return xgrammar.GrammarCompiler(info, max_threads=1)


def _matcher(format, tag):
    words = vocabulary(format)
    compiler = compiler_for(words, stop_tokens(syntax(format), words))
    return xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag))


def matcher_for(format, requirements, position):
    return _matcher(
        format, turn_grammar(syntax(format), vocabulary(format), requirements, position)
    )


def grammar_allows(format, tag, tokens):
    """Whether the tokens, which end in a stop token, are a whole sentence of the grammar."""
    matcher = _matcher(format, tag)
    return all(map(matcher.accept_token, tokens)) and matcher.is_terminated()


def allows(format, requirements, position, tokens):
    tag = turn_grammar(syntax(format), vocabulary(format), requirements, position)
    return grammar_allows(format, tag, tokens)


@functools.cache
def _telling_tokens(words):
    """Markers, whitespace and closing punctuation: the tokens that move a grammar on."""
    markers = [
        token
        for text, token in words.markers.items()
        if len(words.markers) < 99 or "place" not in text
    ]
    marks = set(b' \n"}]</>,')
    short = (token for token in range(len(words)) if 0 < len(words.piece(token)) < 4)
    return numpy.array(markers + [token for token in short if marks >= set(words.piece(token))])


_TAGS = (
    *("</think>", "\n</parameter>\n", "</｜DSML｜", "<tool_call>", "<｜DSML｜") * 3,
    *("<think>", ".</think>", ".<tool_call>", "</function>\n</tool_call>", "\n<parameter=unit>"),
    "<function=get_weather>\n</function>",
)
_OWN_TAGS = {"glm": ("</arg_value>",) * 8, "gemma4": ("<channel|>", '<|"|>}', "1}") * 6}


@functools.cache
def _encoded(words, text):
    return words.encode(text)


def walk(format, requirements, position, chance):
    """A random sentence of the grammar, or None if the walk does not end soon.

    A grammar matches a string by its bytes, and so admits control tokens there, which the reader
    refuses. The walk leaves those out, and also any stop token that asks for a tool's result.
    """
    words, matcher = vocabulary(format), matcher_for(format, requirements, position)
    bitmask = xgrammar.allocate_token_bitmask(1, len(words))
    telling = _telling_tokens(words)
    stops, own = stop_tokens(syntax(format), words), marker_tokens(syntax(format), words)
    asking = words.encode(stop(syntax(format), calls=True))
    shunned = [*{*words.controls} - {*own.values(), *stops}]
    shunned += [] if asking == words.encode(stop(syntax(format))) else asking
    tokens, script = [], []
    while not matcher.is_terminated() and len(tokens) < 400:
        matcher.fill_next_token_bitmask(bitmask)
        allowed = numpy.unpackbits(bitmask.numpy().view("uint8"), bitorder="little")[: len(words)]
        allowed[shunned] = 0
        # Free text ends at a tag of several tokens, which chance alone would never spell.
        if not script and chance.random() < 0.25:
            tag = chance.choice(_TAGS + _OWN_TAGS.get(format, ()))
            if requirements.choice == "none":  # or most walks would be refused, for a call in prose
                tag = tag.replace("get_weather", "other")
            script = list(_encoded(words, tag))
        if script and allowed[script[0]]:
            token = script.pop(0)
        else:
            script, choices = [], telling[allowed[telling] > 0]
            if not len(choices) or chance.random() < 0.4:
                choices = allowed.view(bool).nonzero()[0]
            token = int(choices[chance.randrange(len(choices))])
        assert matcher.accept_token(token)
        tokens.append(token)
    return tokens if matcher.is_terminated() else None
