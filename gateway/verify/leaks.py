"""Finds a model's markup, or a call, in what a server gave as the answer.

This shares nothing with the gateway's parsers, so that it can judge them. It gives an answer the
benefit of the doubt: markup is no leak if it is quoted, is spoken of within a sentence, or came
from the request.
"""

import json
import re
from collections.abc import Collection, Iterator

_MARKER = re.compile(
    r"""
      </?(?:\w+:)?(?:think|tool_calls?|tool_response|function_calls?|arg_key|arg_value)>
    | <(?:function|parameter)=[\w.-]+> | <invoke\ name=
    | <\|[\w"]+\|?> | <\w+\|> | </?｜[^<>\n]{1,40}>
    | <(?:start|end)_(?:of_turn|function_call)>
    | \[(?:TOOL_CALLS|/?THINK|/?INST)\]
    | (?:assistant)?(?:commentary|analysis)\ to=functions\. | assistantfinal
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(
    r"""
      ^[ ]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ ]*(?P=fence)|\Z)
    | (?<!`)(?P<ticks>`+)(?!`)[^\n]+?(?P=ticks)
    | ^[ ]*>.*
    | (?<=\n\n)(?:(?:[ ]{4}|\t).*\n?)+
    | (?<!\w)"[^"\n]*" | “[^“”\n]*” | <code>.*?</code>
    """,
    re.VERBOSE | re.MULTILINE,
)
_ONLY_A_FENCE = re.compile(r"```\w*\n((?:(?!```).)*)```", re.DOTALL)
_JSON_CALL = re.compile(
    r"""\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"""
    r"""["']name["']\s*:\s*["']([^"'\n]+)["']\s*,\s*["'](?:arguments|parameters)["']\s*:"""
)
_PYTHON_CALL = re.compile(r"\[?([\w.-]+)\((?:\w+\s*=.*)?\)\]?", re.DOTALL)
_EMOJI = "\u2600-\u27bf\ufe0f\U0001f300-\U0001faff"
_OUTSIDE_A_SENTENCE = re.compile(
    rf"""(?:^|\n|(?<!\d)[.!?。]|[}}\]])[ \t]*\Z|(?:[^\W_]|\w[.!?]|[{_EMOJI}])[*")]*\Z"""
)
_SENTENCE_GOES_ON = re.compile(r" [a-z(–—-]|[,.:;)]")
_NEARBY = 80  # characters


def find_leak(content: str, tools: Collection[str], given: str) -> str:
    """What leaked, or nothing. `tools` could have been called, and `given` is the request text."""
    content = content.strip()
    fenced = _ONLY_A_FENCE.fullmatch(content)
    whole = fenced[1].strip() if fenced else content
    if whole in given:
        return ""
    if name := _whole_call(whole, tools):
        return f"a call to {name} is in the content"
    if _is_json(content):
        return ""
    quoted = bytearray(len(content))
    for quotation in _QUOTED.finditer(content):
        quoted[quotation.start() : quotation.end()] = b"\1" * len(quotation[0])
    for marker in _markers_in_use(content, quoted, tools, given):
        return f"{marker} is in the content"
    calls = [*_JSON_CALL.finditer(content)]
    # A call that ends the answer is meant to be run, even if a sentence leads up to it.
    endings = [call.start() for call in calls[-1:] if _is_json(content[call.start() :])]
    for call in calls:
        is_own = not quoted[call.start()] and call[0] not in given
        is_made = _stands_alone(content, call.start()) or call.start() in endings
        if call[1] in tools and is_own and is_made:
            return f"a call to {call[1]} is in the content"
    return ""


def _whole_call(text: str, tools: Collection[str]) -> str | None:
    """The tool's name, if the text is a call, or starts with one."""
    if call := _JSON_CALL.match(text.removeprefix("[").lstrip()):
        return call[1] if call[1] in tools else None
    if call := _PYTHON_CALL.fullmatch(text):
        return call[1] if call[1] in tools else None
    name = _called(json.loads(text)) if _is_json(text) else None
    return name if name in tools else None


def _called(value: object) -> str | None:
    """The name in a call, or in the first of a list of calls, in any of the usual forms."""
    match value:
        case {"name": str(name), "arguments": _} | {"name": str(name), "parameters": _}:
            return name
        case {"function": {"name": str(name), "arguments": _}}:
            return name
        case [dict(first), *_] | {"tool_calls": [dict(first), *_]}:
            return _called(first)
    return None


def _markers_in_use(
    content: str, quoted: bytearray, tools: Collection[str], given: str
) -> Iterator[str]:
    spoken_of_until = 0  # once a line has spoken of one marker, it may show the rest
    for marker in _MARKER.finditer(content):
        start, end = marker.span()
        after = content[end : end + _NEARBY]
        if quoted[start] or start < spoken_of_until:
            continue
        if _opens_a_call(marker[0] + after, tools) and marker[0] + after[:20] not in given:
            yield marker[0]
        elif marker[0] in given:
            continue
        elif _stands_alone(content, start) and not _SENTENCE_GOES_ON.match(after):
            yield marker[0]
        else:
            line_end = content.find("\n", end)
            spoken_of_until = line_end if line_end >= 0 else len(content)


def _opens_a_call(text: str, tools: Collection[str]) -> bool:
    """Whether markup leads straight to a tool's name, with no prose between."""
    opening = r"""(?:<[^<>]*>|\[\w+\])?[\s\[{"']*(?:name["']\s*:\s*["']|<function=)?([\w.-]+)"""
    call = re.match(opening, text)
    return bool(call and call[1] in tools and not _SENTENCE_GOES_ON.match(text, call.end()))


def _stands_alone(content: str, at: int) -> bool:
    """Whether this place starts a line, follows a whole sentence, or is stuck to a word."""
    return bool(_OUTSIDE_A_SENTENCE.search(content, max(at - _NEARBY, 0), at))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
