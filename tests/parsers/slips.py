"""Turns with random tools, values and prose, and with damage to the markup of their calls.

Damage drops, doubles or swaps a token, replaces it with a near one, stops the turn early, or writes
a call in another format. Apart from an early stop, it leaves names, keys and values alone.
This uses only the parser's public names, so that it can measure another release as well.
"""

import json
import random
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

from parsers import CallArguments, CallEnd, CallStart, Content, StreamParser
from tests.support.checkpoints import FORMATS, vocabulary
from tests.support.turns import (
    answer,
    call_text,
    calls_text,
    closer,
    gemma_value,
    opener,
    opens_reasoning,
    stop,
)

DAMAGE = ("slip", "replace", "stop", "mix")

_NAMES = [
    *("read_file", "Bash", "tide_table", "mcp__git__log", "plan.v2-b", "ring", "search", "edit"),
    *("获取时间", "погода", "날씨_조회", "größe"),
]
_KEYS = [
    "path",
    "body",
    "old_string",
    "n",
    "title",
    "maxItems",
    "name",
    "type",
    "query",
    "id",
    "城市",
]
_WORDS = [
    *("Oban", "Two coats.", " the tide", "\n", "\n\n", "    x = 1", "\t", "é서울🦩", "42", "true"),
    *("<b>", "</div>", "a > b", '"', "'s", "C:\\tmp", "{}", "[1]", "`ls`", "src/", ", ", "# Notes"),
    *("the parameter", "function f()", "=", ">", "<"),
]
_AROUND_A_STAND_IN = re.compile(r'\A(?:"|<\|"\|>)\]|\[(?:"|<\|"\|>)\Z')
_LEADS = [
    "",
    "",
    "Sure! ",
    "# Plan\n\n- read `a.py`\n",
    "```sh\nls\n```\n",
    "> Is it 5 < 6?\n\n",
    "好的。",
]
_SENTENCES = [
    *(
        "One moment.",
        "I will look it up:",
        "See `a.py` first",
        "Let me check",
        "Okay,",
        "我来查一下\uff1a",
    ),
    *("Сейчас проверю.", 'It says "no".', "Step 2", "That needs a tool (or two)", "잠시만요"),
]
_NEAR = {">": "]/", "<": "[(", "/": "\\", '"': "'", "=": ": ", ":": "=", "{": "([", "}": ")]"}
_NEAR |= {"\n": " \t", " ": "\n", ",": ";", "_": "-", ".": ",", "`": "'"}


@dataclass(frozen=True)
class Damaged:
    """A turn's tokens, and what the model meant by them."""

    format: str
    damage: str
    tokens: list
    tools: list
    content: str
    calls: list


def _text(chance):
    text = "".join(chance.choices(_WORDS, k=chance.randint(1, 5)))
    # If it began as a tag ends, then damage to that tag would be damage to the value.
    return f"a{text}" if text.startswith('">') else text


def _parameter(chance):
    """A schema and a value of it."""
    return chance.choice(
        [
            *[({"type": "string"}, _text(chance))] * 5,
            ({"type": "string", "enum": ["fast", "slow"]}, "slow"),
            ({"type": "integer"}, chance.randint(-9, 999)),
            ({"type": ["number", "null"]}, chance.choice([None, 1.5])),
            ({"type": "boolean"}, chance.random() < 0.5),
            ({"type": "array", "items": {"type": "string"}}, [_text(chance), "b"]),
            ({"type": "object"}, {"k": _text(chance)}),
        ]
    )


def random_calls(format, chance):
    """Some tools, and calls to them."""
    tools, calls = [], []
    for name in chance.sample(_NAMES, 3):
        drawn = {key: _parameter(chance) for key in chance.sample(_KEYS, chance.randint(0, 4))}
        required = [key for key in drawn if chance.random() < 0.5]
        properties = {key: schema for key, (schema, _) in drawn.items()}
        schema = {"type": "object", "properties": properties, "required": required}
        tools.append({"type": "function", "function": {"name": name, "parameters": schema}})
        given = [key for key in drawn if key in required or chance.random() < 0.8]
        calls.append((name, {key: drawn[key][1] for key in given}))
    return tools, calls[: 1 if format == "harmony" else chance.randint(1, 3)]


def random_prose(chance):
    return chance.choice(_LEADS) + chance.choice(_SENTENCES)


def _markup_tokens(format, content, calls):
    """The tokens of the answer, and the places of those that are markup and nothing else."""
    is_tagged = format in ("qwen3_xml", "glm") or "DSML" in answer(format, calls=calls)
    is_gemma = format == "gemma4"
    payload = [content]

    def stand_in(text):
        payload.append(text)
        return f"@{len(payload) - 1}@"

    def value_for(value):
        if isinstance(value, str):
            is_raw = is_tagged or is_gemma
            return stand_in(value if is_raw else json.dumps(value, ensure_ascii=False)[1:-1])
        name = stand_in(gemma_value(value) if is_gemma else json.dumps(value, ensure_ascii=False))
        return name if is_tagged else [name]

    sketch = [
        (stand_in(name), {stand_in(key): value_for(value) for key, value in arguments.items()})
        for name, arguments in calls
    ]
    parts = re.split(r"@(\d+)@", answer(format, content and "@0@", sketch))
    text, is_markup = answer(format, content, calls).encode(), []
    for place, part in enumerate(parts):
        if place % 2:
            is_markup += [False] * len(payload[int(part)].encode())
            continue
        # The sketch has every value as a string, or as a list of one.
        part = re.sub(_AROUND_A_STAND_IN, "", part) if not is_tagged else part
        if flag := re.search(r'string="(true)">\Z', part):
            end = len(is_markup) + len(part[: flag.start(1)].encode())
            part += "x" * text.startswith(b"false", end)
        is_markup += [True] * len(part.encode())
    assert len(is_markup) == len(text)
    words = vocabulary(format)
    tokens = words.encode(text.decode())
    ends = [0, *accumulate(len(words.piece(token)) for token in tokens)]
    # The call's markup begins after the content, and in Harmony after that message's end.
    first = text.rfind(b"<|channel|>") if format == "harmony" else 0
    spans = enumerate(pairwise(ends[:-1]))
    return tokens, [
        at for at, (start, end) in spans if start >= first and all(is_markup[start:end])
    ]


def damaged_turns(format, seed, count):
    """So many damaged turns of each kind, for one draw of tools and prose."""
    chance, words = random.Random(f"{format} {seed}"), vocabulary(format)
    tools, calls = random_calls(format, chance)
    content = chance.choice(["", random_prose(chance)])
    tokens, places = _markup_tokens(format, content, calls)
    head = words.encode(opener(format) + "Go." + closer(format))
    stops = [*words.encode(stop(format)), tokens[-1]]
    for _ in range(count):
        at = chance.choice(places)
        answers = {
            "slip": slipped(tokens, places, chance),
            "replace": [*tokens[:at], *near_tokens(words, tokens, at, chance), *tokens[at + 1 :]],
            "stop": [*tokens[: chance.randrange(len(tokens) - 1)], chance.choice(stops)],
            "mix": words.encode(_mixed(format, content, calls, chance)),
        }
        yield from (
            Damaged(format, damage, head + answers[damage], tools, content, calls)
            for damage in DAMAGE
        )


def slipped(tokens, places, chance):
    turn = [(token, at in places) for at, token in enumerate(tokens[:-1])]
    _slip(turn, at := chance.choice(places), chance)
    # Two slips do most harm when they are close.
    reach = chance.choice([3, 10, len(turn)])
    near = [other for other, (_, free) in enumerate(turn) if free and abs(other - at) <= reach]
    if near and chance.random() < 0.5:
        _slip(turn, chance.choice(near), chance)
    return [token for token, _ in turn] + tokens[-1:]


def near_tokens(words, tokens, at, chance):
    """A marker becomes another of the turn's, or its own text. Other tokens change a character."""
    text, markers = words.decode([tokens[at]]), {*words.markers.values()}
    if tokens[at] in markers:
        others = sorted(markers.intersection(tokens[:-1]) - {tokens[at]})
        near = chance.choice([words.encode_text(text), *([other] for other in others)])
    else:
        place = chance.randrange(len(text))
        character = chance.choice(_NEAR.get(text[place], text[place].swapcase() + "x"))
        near = words.encode_text(text[:place] + character + text[place + 1 :])
    return near


def _mixed(format, content, calls, chance):
    other = chance.choice([each for each in FORMATS if each != format])
    if format == "harmony":
        return answer(format, f"{content}\n{calls_text(other, calls)}".lstrip())
    if chance.random() < 0.5:
        return f"{content}\n{calls_text(other, calls)}{stop(format, calls)}"
    index = chance.randrange(len(calls))
    own, foreign = (call_text(each, *calls[index], index) for each in (format, other))
    return answer(format, content, calls).replace(own, foreign)


def _slip(turn, at, chance):
    """A token that touches a name or a value is only dropped: a second one would be part of it."""

    def is_loose(place):
        return all(is_markup for _, is_markup in turn[max(0, place - 1) : place + 2])

    kinds = ["drop", "double", "swap"][: 1 + is_loose(at) + (is_loose(at) and is_loose(at + 1))]
    match chance.choice(kinds if at + 1 < len(turn) else kinds[:2]):
        case "drop":
            del turn[at]
        case "double":
            turn.insert(at, turn[at])
        case "swap":
            turn[at : at + 2] = turn[at + 1], turn[at]


def delivered(parser, turn):
    """The content and the calls that a client gets, or None if it gets an error."""
    said, read, declared = "", [], {tool["function"]["name"] for tool in turn.tools}
    for event in parser.feed(turn.tokens) + parser.finish("stop"):
        match event:
            case Content():
                said += event.text
            case CallStart():
                read.append([event.name, ""])
            case CallArguments():
                read[-1][1] += event.text
            case CallEnd() if event.problem or read[-1][0] not in declared:
                return None
    calls = [(name, json.loads(arguments)) for name, arguments in read]
    return (said, calls) if calls or said.strip() else None


def outcome(turn):
    """What a client gets: "right", "error", "wrong", or "other" for another well-formed turn."""
    format, words = turn.format, vocabulary(turn.format)
    parser = StreamParser(format, words, tools=turn.tools, in_reasoning=opens_reasoning(format))
    if (read := delivered(parser, turn)) is None:
        return "error"
    said, got = read
    if json.dumps(got) == json.dumps(turn.calls) and said.split() == turn.content.split():
        return "right"
    return "other" if _is_another_turn(turn, said, got) else "wrong"


def _is_another_turn(turn, said, got):
    """Whether a model that meant what was read would have written these very characters.

    The answer has to be a part of the one that was meant, so markup in it is always wrong.
    """
    format, said = turn.format, said.rstrip("\ufffd")
    text = vocabulary(format).decode(turn.tokens[:-1]).partition(closer(format))[2]
    if format == "glm" and (said.removeprefix(turn.content), {}) in turn.calls and turn.content:
        # With both of its markers lost, a call with no arguments is one more word of the prose.
        return text + stop(format, got) == answer(format, said, got)
    if not solid(turn.content).startswith(solid(said)):
        return False
    if turn.damage == "stop" and text.endswith("json<|message|>"):
        return vocabulary(format).decode(turn.tokens[-1:]) == "<|call|>"  # a call with no arguments
    if turn.damage == "stop":
        # It stops in the prose, or where no more than closers were left of the calls before.
        whole = answer(format, turn.content, got) if got or format != "harmony" else text
        is_start = solid(whole).startswith(solid(text).rstrip("\ufffd"))
        return is_start and got == turn.calls[: len(got)]
    # Models write an empty value of Qwen's XML with one newline as well as with two.
    text = re.sub(r"(<parameter=[^<>\n]*>\n)(?=</parameter>)", r"\1\n", text)
    return text + stop(format, got) == answer(format, turn.content, got)


def solid(text):
    return re.sub(r"\s", "", text)
