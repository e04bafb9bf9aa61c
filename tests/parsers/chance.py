"""Random turns, sound and unsound, made of the things that parsers trip on."""

import os
import re

from parsers.registry import marker_tokens
from tests.parsers.folding import Result, encode, syntax, vocabulary
from tests.support.turns import answer, closer, opener, tool

SCALE = int(os.environ.get("PROPERTY_SCALE", 1))  # how many times the usual seeds to try

CHANCE_TOOLS = [
    tool("note", text={"type": "string"}, title={"type": "string"}),
    tool(
        "plan.v2-b",
        rows={"type": "integer"},
        wet={"type": "boolean"},
        depth={"type": ["number", "null"]},
        crops={"type": "array", "items": {"type": "string"}},
        cover={"type": "object"},
    ),
    tool("ring"),
]
_BITS = [
    *("the", " tide", " turns", " ", "  ", "\n", "\n\n", "\t", "\r\n", ".", ",", "12", "null"),
    *("<", "</", ">", " <b>", "</p", "<func", "<|", "{", "}", "[", "]", '"', "\\", "\\n", "```"),
    *("é", "서울", "🦩", "𠮷", "\ufffd", "｜", " to=", "final", "</parameter> x", "</function>!"),
]
_MARKUP = [
    *("<function=note>", "<parameter=text>", "</parameter>", "</function>", "<", "</", ">", "\n"),
    *('invoke name="note">', 'parameter name="text" string="false">', "invoke>", "tool_calls>"),
    *('\n{"name": "note"', ', "arguments": ', "{", "}", '"', ",", "note", "function", "```json"),
    *("assistant", "analysis", "commentary", "final", " to=functions.note", "\\ud83d", "\\"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
]
_NOT_IN_A_BARE_KEY = r'[:,{}\[\]"\n]'


def text(chance):
    return "".join(chance.choices(_BITS, k=chance.randint(0, 10)))


def _call(chance, bare_keys):
    values = {"wet": chance.random() < 0.5, "depth": chance.choice([None, -1.5])}
    crop, key = text(chance), text(chance)
    key = f"k{re.sub(_NOT_IN_A_BARE_KEY, '', key)}".strip() if bare_keys else key
    values |= {"crops": [crop], "cover": {key: {"n": [1, {}]}}}
    some = dict(chance.sample(sorted(values.items()), chance.randint(0, 4)))
    return chance.choice(
        [
            ("note", {"text": text(chance), "title": text(chance)}),
            ("plan.v2-b", {"rows": chance.randint(-9, 999), **some}),
            ("ring", {}),
        ]
    )


def random_turn(format, chance):
    """The tokens of a well-formed turn with thinking on, and what a client should be given."""
    name = syntax(format)
    count = chance.randint(0, 1 if name == "harmony" else 3)
    calls = [_call(chance, bare_keys=name == "gemma4") for _ in range(count)]
    reasoning = text(chance).strip("\n")
    content = f"{text(chance)}so{text(chance)}".lstrip("\n")
    content += "." * content.rpartition("\n")[2].startswith(("<", "{"))  # or it is half an opener
    content += "." * content.rstrip().endswith(("<", "</"))
    if calls:
        content = chance.choice(["", content.rstrip("\n")])
    output = opener(name) + reasoning + closer(name) + answer(name, content, calls)
    return encode(format, output), Result(reasoning, content, calls)


def _stray(format, chance):
    words = vocabulary(format)
    markers = [*marker_tokens(syntax(format), words).values()]
    kinds = [
        [chance.choice(markers[:-1])],
        encode(format, chance.choice(_MARKUP)),
        encode(format, chance.choice(_BITS))[: chance.randint(1, 3)],
        [chance.randrange(len(words))],
        [chance.choice([-1, len(words), 2**40])],
    ]
    return chance.choices(kinds, [1 if format == "plain" else 8, 12, 5, 1, 1])[0]


def soup(format, chance):
    return [token for _ in range(chance.randint(0, 25)) for token in _stray(format, chance)]


def damaged(format, chance):
    tokens, _ = random_turn(format, chance)
    tokens.pop()
    for _ in range(chance.randint(1, 3)):
        at = chance.randint(0, len(tokens))
        replacement = chance.choice([[], _stray(format, chance), tokens[at : at + 3] * 2])
        tokens[at : at + chance.choice([0, 1, 1, 3, 1000])] = replacement
    return tokens
