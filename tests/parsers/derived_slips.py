"""The damage of `slips.py`, for a format of which there is only a description."""

import json
import random
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

from parsers import StreamParser
from tests.parsers import slips
from tests.support.checkpoints import FORMATS
from tests.support.turns import calls_text

_ON, _OFF = "\x01", "\x02"  # around markup


@dataclass(frozen=True)
class Damaged:
    damage: str
    tokens: list
    tools: list
    content: str
    calls: list


def _markup(text):
    return _ON + text + _OFF


def _punctuated(format, arguments):
    """Arguments in JSON or Python, and the same with their punctuation set off as markup."""
    is_json = format.calls.body == "json"

    def value(each):
        text = json.dumps(each, ensure_ascii=False) if is_json else repr(each)
        return _markup(text[0]) + text[1:-1] + _markup(text[-1]) if isinstance(each, str) else text

    if is_json:
        members = (value(key) + _markup(": ") + value(each) for key, each in arguments.items())
        return _markup("{") + _markup(", ").join(members) + _markup("}")
    return _markup(", ").join(key + _markup("=") + value(each) for key, each in arguments.items())


def unmarked(text):
    return text.replace(_ON, "").replace(_OFF, "")


def answer(format, content, calls):
    """What follows the reasoning, without its stop token. Its markup is set off."""
    block = format.preamble if calls else format.answer
    text = _markup(block.open) + content + _markup(block.close) if content else ""
    written = format.write_calls(calls, _markup)
    for _, arguments in calls if format.calls.body in ("json", "python") else ():
        marked = _punctuated(format, arguments)
        written = written.replace(_OFF + unmarked(marked) + _ON, _OFF + marked + _ON, 1)
    return text + written


def with_nested_types(format, tools):
    """Where values nest as elements, only a schema can say that a nested 42 is a string."""
    if format.calls.body != "elements":
        return tools
    typed = '"type": "object", "additionalProperties": {"type": "string"}}'
    return json.loads(json.dumps(tools).replace('"type": "object"}', typed))


def damaged_turns(format, words, seed, count):
    """So many damaged turns of each kind, for one draw of tools and prose."""
    chance = random.Random(f"{format.calls.call} {seed}")
    tools, calls = slips.random_calls(format.name, chance)
    tools = with_nested_types(format, tools)
    calls = calls if format.calls.parallel else calls[:1]
    content = chance.choice(["", slips.random_prose(chance)]) * format.calls.has_opener
    text, is_markup = answer(format, content, calls), []
    for at, part in enumerate(re.split(f"[{_ON}{_OFF}]", text)):
        is_markup += [at % 2 == 1] * len(part.encode())
    stop = words.markers[format.awaits or format.stops[0]]
    tokens = [*words.encode(unmarked(text)), stop]
    ends = [0, *accumulate(len(words.piece(token)) for token in tokens[:-1])]
    places = [at for at, span in enumerate(pairwise(ends)) if all(is_markup[slice(*span)])]
    head = words.encode(format.reasoning.open + "Go." + format.reasoning.close)
    for _ in range(count):
        at, other = chance.choice(places), calls_text(chance.choice(FORMATS), calls)
        near = slips.near_tokens(words, tokens, at, chance)
        answers = {
            "none": tokens,
            "slip": slips.slipped(tokens, places, chance),
            "replace": [*tokens[:at], *near, *tokens[at + 1 :]],
            "stop": [*tokens[: chance.randrange(len(tokens) - 1)], words.markers[format.stops[0]]],
            "mix": [*words.encode(f"{format.answer.open}{content}\n{other}"), stop],
        }
        for damage, damaged in answers.items():
            yield Damaged(damage, head + damaged, tools, content, calls)


def outcome(format, words, turn):
    """What a client gets: "right", "error", "wrong", or "other" for another well-formed turn."""
    read = slips.delivered(StreamParser(format, words, tools=turn.tools), turn)
    if read is None:
        return "error"
    said, got = read
    if json.dumps(got) == json.dumps(turn.calls) and said.split() == turn.content.split():
        return "right"
    if turn.damage == "mix" and "<parameter={key}>{value}" in format.calls.parameter:
        # In MiMo's format, Qwen's XML is a call whose strings have a newline at each end.
        padded = [
            (name, {k: f"\n{v}\n" if isinstance(v, str) else v for k, v in arguments.items()})
            for name, arguments in turn.calls
        ]
        if (said.split(), got) == (turn.content.split(), padded):
            return "other"
    said = said.rstrip("\ufffd")
    text = words.decode(turn.tokens[:-1]).partition("Go." + format.reasoning.close)[2]
    if (
        format.calls.body == "tagged"
        and (said.removeprefix(turn.content).strip(), {}) in turn.calls
    ):
        # With both of its markers lost, a call with no arguments is one more word of the prose.
        return (
            "other"
            if slips.solid(text) == slips.solid(unmarked(answer(format, said, got)))
            else "wrong"
        )
    if not slips.solid(turn.content).startswith(slips.solid(said)):
        return "wrong"
    if turn.damage == "stop":
        whole = unmarked(answer(format, turn.content, got or turn.calls))
        is_start = slips.solid(whole).startswith(slips.solid(text).rstrip("\ufffd"))
        return "other" if is_start and got == turn.calls[: len(got)] else "wrong"
    return "other" if text == unmarked(answer(format, turn.content, got)) else "wrong"
