"""This repository's own files as a model would write them, with markers as their own tokens."""

import re
import subprocess
from pathlib import Path

from parsers.conversation import Requirements
from parsers.position import Position
from parsers.registry import stop_tokens
from tests.parsers.folding import Result, events_of, result_of, vocabulary
from tests.parsers.grammar.matching import allows
from tests.support.turns import TOOLS, answer

ROOT = Path(__file__).parents[2]


def own_files():
    names = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    paths = (ROOT / name for name in names if not name.endswith((".png", ".jsonl")))
    return [path for path in paths if path.is_file() and path.stat().st_size]


def text_of(format, path):
    """The file as the format's vocabulary can spell it."""
    words = vocabulary(format)
    return words.decode(words.encode_text(path.read_bytes().decode()))


def _tokens(format, before, text, after, ordinary=False):
    """A stop token would end the leg, so those are in ordinary tokens whatever the rest is."""
    words = vocabulary(format)
    stops = stop_tokens(format, words)
    inside = words.encode_text(text) if ordinary else words.encode(text)
    spelled = (words.encode_text(words.decode([t])) if t in stops else [t] for t in inside)
    return [*words.encode(before), *(t for each in spelled for t in each), *words.encode(after)]


def _outcome(format, tokens, expected):
    result = result_of(events_of(format, tokens, 1000), Requirements(TOOLS))
    if result.verdict == "malformed_tool_call":
        return "refused"
    return "whole" if result == expected else "changed"


def as_value(format, text):
    """One that is refused counts as "lost", unless a rewrite can spell it in ordinary tokens."""
    call = ("write_file", {"path": "a", "text": text})
    before, _, after = answer(format, calls=[("write_file", {"path": "a", "text": "@"})]).partition(
        "@"
    )
    inside = answer(format, calls=[call]).removeprefix(before).removesuffix(after)
    outcome = _outcome(format, _tokens(format, before, inside, after), Result(calls=[call]))
    if outcome != "refused":
        return outcome
    tokens = _tokens(format, before, inside, after, ordinary=True)
    is_read = _outcome(format, tokens, Result(calls=[call])) == "whole"
    is_allowed = allows(format, Requirements(TOOLS, "required"), Position.ANSWER, tokens)
    return "refused" if is_read and is_allowed else "lost"


def as_answer(format, text, is_markdown):
    """A page is the answer as it stands. Any other file is shown in a fence."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    shown = text.lstrip("\n") if is_markdown else f"Here it is:\n\n{fence}\n{text}\n{fence}"
    before, _, after = answer(format, "@").partition("@")
    return _outcome(format, _tokens(format, before, shown, after), Result(content=shown))
