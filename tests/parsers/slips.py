"""Turns with random tools and values, in which one or two tokens of a call's markup have slipped.

A slip drops, doubles or swaps a token. Names, keys, values and the stop token are left alone.
This uses only the parser's public names, so that it can measure another release as well.
"""

import json
import random
import re
from itertools import accumulate, pairwise

from parsers import CallArguments, CallEnd, CallStart, Content, StreamParser
from tests.support.checkpoints import vocabulary
from tests.support.turns import (
    answer,
    call_text,
    closer,
    gemma_value,
    opener,
    opens_reasoning,
    stop,
)

_NAMES = ["read_file", "Bash", "tide_table", "mcp__git__log", "plan.v2-b", "ring", "search", "edit"]
_KEYS = ["path", "body", "old_string", "n", "title", "maxItems", "name", "type", "query", "id"]
_WORDS = [
    *("Oban", "Two coats.", " the tide", "\n", "\n\n", "    x = 1", "\t", "é서울🦩", "42", "true"),
    *("<b>", "</div>", "a > b", '"', "'s", "C:\\tmp", "{}", "[1]", "`ls`", "src/", ", ", "# Notes"),
    *("the parameter", "function f()", "=", ">", "<"),
]
_AROUND_A_STAND_IN = re.compile(r'\A(?:"|<\|"\|>)\]|\[(?:"|<\|"\|>)\Z')
_CONTENTS = ["", "", "One moment.", "I will look it up:", "See `a.py` first"]


def _text(chance):
    return "".join(chance.choices(_WORDS, k=chance.randint(1, 5)))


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


def slipped_turns(format, seed, count):
    """Some slipped turns for one draw of tools: each its tokens, tools, content and calls."""
    chance = random.Random(f"{format} {seed}")
    tools, calls = random_calls(format, chance)
    content = chance.choice(_CONTENTS)
    tokens, places = _markup_tokens(format, content, calls)
    head = vocabulary(format).encode(opener(format) + "Go." + closer(format))
    for _ in range(count):
        turn = [(token, at in places) for at, token in enumerate(tokens[:-1])]
        at = chance.choice(places)
        _slip(turn, at, chance)
        if chance.random() < 0.5:
            # Two slips do most harm when they are close.
            reach = chance.choice([3, 10, len(turn)])
            near = [
                other for other, (_, free) in enumerate(turn) if free and abs(other - at) <= reach
            ]
            if near:
                _slip(turn, chance.choice(near), chance)
        yield head + [token for token, _ in turn] + tokens[-1:], tools, content, calls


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


def outcome(format, tokens, tools, content, calls):
    """What a client gets: "right", "error", "wrong", or "other" for another well-formed turn."""
    words = vocabulary(format)
    parser = StreamParser(format, words, tools=tools, in_reasoning=opens_reasoning(format))
    said, read, declared = "", [], {tool["function"]["name"] for tool in tools}
    for event in parser.feed(tokens) + parser.finish("stop"):
        match event:
            case Content():
                said += event.text
            case CallStart():
                read.append([event.name, ""])
            case CallArguments():
                read[-1][1] += event.text
            case CallEnd() if event.problem or read[-1][0] not in declared:
                return "error"
    if not read and not said.strip():
        return "error"
    got = [(name, json.loads(arguments)) for name, arguments in read]
    # A bracket that lands in the content, outside the calls' markers, is forgiven.
    if json.dumps(got) == json.dumps(calls) and _letters(said) == _letters(content):
        return "right"
    return "other" if _is_another_turn(format, words.decode(tokens), said, got, calls) else "wrong"


def _letters(text):
    return re.sub(r"\W", "", text)


def _is_another_turn(format, text, said, got, calls):
    """Whether the text is how the format writes what was read, with no value taken into another."""
    if bare := [call for call in calls if f'{{"name": "{call[0]}", "arguments": {{' in said]:
        # With both of its markers lost, a call in JSON is an answer that shows some JSON.
        return "tool_call>" not in said and got == [call for call in calls if call not in bare]
    if format in ("glm", "gemma4"):
        # So few tokens are markup that two can be both of a call's markers, or of a string's.
        rest = text.partition(closer(format))[2].removesuffix(stop(format, calls))
        for name, arguments in got:
            # If Gemma's string had plain quotes of its own, it is now the slip that uses those.
            whole = call_text(format, name, arguments)
            plain = (whole.replace(gemma_value(each), f'"{each}"') for each in arguments.values())
            rest = rest.replace(next((each for each in plain if each in rest), whole), "", 1)
        return rest == said.replace("\n", "") and not re.search("tool_call|arg_", rest)
    shape = [(name, len(arguments)) for name, arguments in calls]
    if [(name, len(arguments)) for name, arguments in got] != shape:
        return False
    written = re.sub(r"\s", "", answer(format, said, got))
    return re.sub(r"\s", "", text).endswith(re.sub(r"\A.*?(?=<)", "", written)) and (
        _letters(said) in map(_letters, _CONTENTS)
    )
