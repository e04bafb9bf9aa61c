"""Content that is really a call: one in another syntax, or the pieces of a broken one.

Such text has already gone out as content. These checks run once, at the end of the turn, and make
the turn an error, so that it does not pass for an answer.
"""

import re
from collections.abc import Collection

from parsers.reading.call import refuse
from parsers.reading.quoting import unquoted
from parsers.reading.repairs import members
from parsers.reading.state import ReadState

_FENCED = re.compile(r"(`{3,}|~{3,})[\w-]*\n(.*)\n\1", re.DOTALL)
# A tag that opens calls in some format, however it is spelled.
_OPENER = re.compile(
    r"[<\[][^<>\[\n]{0,12}(?:tool.?(?:call|use)|function|invoke|channel|python_tag)", re.IGNORECASE
)
_TAG = re.compile(r"<[^<>]*>")
_WORD = re.compile(r"[^\W_]+")
_SYNTAX_WORDS = frozenset(
    "tool tools call calls function functions invoke name type id json to commentary dsml".split()  # noqa: SIM905
)
_ARGUMENTS = re.compile(r"""["'](?:arg\w*|param\w*|input)["']\s*:""")
_BARE_CALL = re.compile(
    r"""\{(?<![^\n]\{)(?<!tool_call>\n\{)\s*["']name["']: ?["'](?P<name>[^"'\n]+)["'],\s*["']"""
    r"""(?:(?P<object>arguments["']:\s*\{)|arg|param)"""
)
# A name and its arguments, as in Python, in Llama's `search.call(…)` or in Mistral's formats.
_NAMED_ARGUMENTS = re.compile(
    r'(?P<name>[^\s(\[{]+?)(?:(?:\.call)?\(.*\)|(?:\[ARGS\])?\{(?:".*)?\})'
)
# How calls begin in other syntaxes: the name in JSON, last in JSON, or before the arguments.
_CALL_START = re.compile(
    r"""\{\s*["']name["']:\s*["'](?P<first>[^"'\n]+)["'],\s*["'](?:arg|param)"""
    r"""|\{\s*["'](?:arguments|parameters)["']:"""
    r"""|(?:^\[?|to=|call:|\b(?=functions\.))(?:functions\.)?(?P<before>[\w.-]{1,128})"""
    r"""(?=(?: json)?\s?\{\s*["'}]|\{\w+:|\((?:\{|\w+=))""",
    re.MULTILINE,
)
_NAME_LAST = re.compile(r"""["']name["']:\s*["']([^"'\n]+)["']\s*\}\Z""")
_TOOL_FENCE = re.compile(r"```tool_\w+\n\s*(?:print\()?(?:default_api\.)?([\w.-]+)\([^`]*```\Z")
_NAME_FIRST = re.compile(r"""\{\s*["']name["']:\s*["']?([^"'\n]*)""")
# Markup and nothing else. Its words are listed in the pieces that tokenizers cut them into.
_LEFTOVER = re.compile(
    r"""(?:[\s<>/|(){}\[\]"`:=,_]|functions?|parameter|tool|c?alls?|c|inv|oke|json|thought)++"""
)
_SENTENCE_END = re.compile(r"(?:\A|[.:!?\u3002\uff1a])\Z")
_ENDS_IN_MARKUP = re.compile(r"(?:</?|\A[(\[]|<[^<>]*(?:tool|call|DSML)[^<>]*>|call:\S+\{.*\})\Z")
_LONGEST_HEADER = 200


def refuse_calls_in_content(state: ReadState) -> None:
    """Refuse a finished turn whose content holds a call, or the pieces of one."""
    answer, parts = state.prose.text(), state.prose.parts()
    if state.call_starts and any(_is_leftover(part, state) for part in parts):
        reason = "pieces of its markup are left over beside it"
        refuse(state, reason, with_previous=_is_leftover(parts[-1], state))
    elif state.reads_bare_calls and (
        any(_is_call_in_other_syntax(part, state.tools) for part in parts)
        or any(_ends_in_call(part.strip(), state.tools) for part in parts)
        or any(_has_lost_call(part, state) for part in parts)
        or _is_flat_call(answer.strip(), state)
        or _is_half_a_bare_call(parts[-1].strip(), state)
    ):
        refuse(state, "it is not written in the model's format")


def refuse_spelled_markers(state: ReadState, opener: str, stops: Collection[str]) -> None:
    """Refuse an answer that opens its reasoning, or ends a line with a stop, in ordinary tokens.

    MiniMax M3 and Laguna spell these out at times. The reasoning, or an invented turn, would then
    pass for the answer.
    """
    state.prose.catch_up()
    answer, opener = state.prose.text(), opener.strip()
    spans = (
        found.span()
        for stop in stops
        for found in re.finditer(f"{re.escape(stop)}$", answer, re.MULTILINE)
    )
    if (opener and answer.lstrip().startswith(opener)) or any(unquoted(answer, spans)):
        refuse(state, "the format's markers are spelled in ordinary tokens")


def _is_leftover(text: str, state: ReadState) -> bool:
    """Whether text beside a call is only pieces of tags, or ends in a line of them."""
    text = text.strip()
    line = text.rpartition("\n")[2]
    is_cut = _ENDS_IN_MARKUP.search(line[-_LONGEST_HEADER:]) or (
        "<" in line and _LEFTOVER.fullmatch(line)
    )
    # A call with no arguments that has lost its markers is just a tool's name.
    names = (name for name, tool in state.tools.items() if not tool.required)
    is_name = any(
        line.endswith(name) and _SENTENCE_END.search(line[: -len(name)]) for name in names
    )
    return bool(is_cut or is_name or _LEFTOVER.fullmatch(text))


def _is_flat_call(answer: str, state: ReadState) -> bool:
    """Whether an answer is one object, with a tool's name and that tool's parameters beside it."""
    given = dict(members(answer) or ())
    tool = state.tools.get(given.pop("name", "").strip('"'))
    return tool is not None and tool.required <= given.keys() <= tool.properties.keys()


def _is_half_a_bare_call(text: str, state: ReadState) -> bool:
    """Whether the turn's last text begins like a call in JSON, and breaks off."""
    found = _NAME_FIRST.match(text)
    return bool(
        found and "}" not in text and any(name.startswith(found[1]) for name in state.tools)
    )


def _has_lost_call(answer: str, state: ReadState) -> bool:
    """Whether JSON in the shape of a call begins a line, unquoted. It may be a real attempt."""
    found = _BARE_CALL.finditer(answer)
    spans = (each.span() for each in found if each["object"] or each["name"] in state.tools)
    return any(unquoted(answer, spans))


def _is_call_in_other_syntax(answer: str, names: Collection[str]) -> bool:
    """Whether an answer is nothing but a call to one of these tools, or ends in one with tags."""
    text = answer.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[2].strip()
    if not text.endswith(("}", "]", ")", ">", "```")):
        return False
    if text.startswith(("{", "[")) and (after := _after_name(text, 0, names)) is not None:
        is_definition = '"description"' in text and '"properties"' in text
        if text.startswith("(", after) or (_ARGUMENTS.search(text) and not is_definition):
            return True
    if not fenced and (named := _NAMED_ARGUMENTS.fullmatch(text)) and named["name"] in names:
        return True
    openers = unquoted(text, (found.span() for found in _OPENER.finditer(text)))
    return any(_after_name(text, start, names) is not None for start, _ in openers)


def _ends_in_call(text: str, names: Collection[str]) -> bool:
    """Whether an answer's last paragraph ends in an untagged call to one of these tools."""
    if text.endswith("```"):
        fenced = _TOOL_FENCE.search(text)
        return bool(fenced and fenced[1] in names)
    start = text.rfind("\n\n") + 1
    if not text.endswith(("}", ")", ")]")) or '"properties"' in text[start:]:
        return False
    last = (_NAME_LAST.findall(text[-_LONGEST_HEADER:]) or [None])[0]
    spans = (
        found.span()
        for found in _CALL_START.finditer(text, start)
        if (found["before"] or (text.endswith("}") and (found["first"] or last))) in names
    )
    return any(unquoted(text, spans))


def _after_name(text: str, start: int, names: Collection[str]) -> int | None:
    """Where a tool's name ends, if nothing but syntax leads up to it from `start`."""
    header = text[start : start + _LONGEST_HEADER]
    for name in names:
        found = re.search(rf"(?<![A-Za-z0-9_]){re.escape(name)}(?![A-Za-z0-9_])", header)
        if found and _SYNTAX_WORDS.issuperset(
            _WORD.findall(_TAG.sub(" ", header[: found.start()]).lower())
        ):
            return start + found.end()
    return None
