"""Content that is really a call: one in another syntax, or the pieces of a broken one.

Such text has already gone out as content. These checks run once, at the end of the turn, and make
the turn an error, so that it does not pass for an answer.

Syntaxes differ, but each has a tool's name with arguments after it. Prose mentions such calls too,
so an unquoted one counts only with two of three signs: it begins its line, it ends its line, or
markup such as `functions.` or `"name": "` introduces it.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from parsers.reading.call import refuse
from parsers.reading.control import OTHER_SPEAKER
from parsers.reading.quoting import unquoted
from parsers.reading.repairs import is_json
from parsers.reading.state import ReadState
from parsers.schemas.tool import ToolSchema

CALL_IN_CONTENT = "it is not written in the model's format"

# Signs, and the words of any format's markup.
_SYNTAX = re.compile(
    r"(?:[\W\d_]|tools?|calls?|use|functions?|invoke|name|type|id|json|to|channel|commentary|dsml"
    r"|begin|end|sep|section|arg(?:ument)?s?|param(?:eter)?s?|key|input|action|print|default_api)*+",
    re.IGNORECASE,
)
_OPENER = re.compile(
    r"(?i)[<\[][^<>\[\n]{0,12}(?:tool.?(?:call|use)s?|function|invoke|channel|python_tag)"
    r"(?![\w -]*\]\(\S)"  # but not the text of a link
)
_SENTENCE_AFTER_TAGS = re.compile(r'(?:(?:calls?|invoke|function|end)\W?>|"\}) [a-z][^<>{}]*\Z')
_SENTENCE_AFTER_BRACKETS = re.compile(r"""\((?:[^()"']|"[^"\\]*"|'[^'\\]*')*+\) \w[^"'=]*""")
_BEGINS_AS_PROSE = re.compile(r"\A[^A-Za-z<\[{(]|[A-Za-z] \Z")  # an indent, a list or a word
_INTRODUCTION = re.compile(r"""(?:name|tool|functions?|call|to|action)["']?[.:=] ?["']?\Z""", re.I)
_ARGUMENTS = re.compile(
    r"""(?:\.call|\[ARGS\]| json)?(?:\s?\{\s*["'}]|\{\w+:|\((?:[{"')]|\w+ ?=|\w+: ["']|\w+\)\Z))"""
    r"| ?/>|></"
    r"""|["'],\s*["'](?:(?:arg|param|input)\w*["']\s*:|\w+["']\s*:\s*\{)"""
)
_TEXT_OF_ELEMENT = re.compile(r">[^<]+</")
_KEY = re.compile(r"""(?<![\w-])([\w-]+)(?:[=<>]|["']\s*[:>])""")
_ENDS_OBJECT = re.compile(r"""["']\s*\}""")
_ANY_NAME = re.compile(
    r"""\{(?<![^\n]\{)\s*["']name["']: ?["'](?P<name>[^"'\n]+)["'],"""
    r"""(?:\s*["']arguments["']:\s*\{|(?P<llama> "parameters": \{.*))"""
)
_NAME_FIRST = re.compile(r"""\{\s*["']name["']:\s*["']?([^"'\n]*)[^}]*""")
_EXAMPLE = re.compile(r"\A(?: {4}|\t)|^ *(?:[-*] +)?>", re.MULTILINE)
_FENCED = re.compile(r"(`{3,}|~{3,})[\w-]*\n\s*([{\[<].*)\n\1", re.DOTALL)
_TOOL_FENCE = re.compile(r"```tool_\w+\n([^`]*)```")
# A speaker's label, or a token that opens a turn. Plain XML has `<user>` too.
_SPEAKER = re.compile(
    rf"\n[#* ]*(?:Assistant|ASSISTANT)\**:|<\|im_start\|> ?user|(?!<\w)(?i:{OTHER_SPEAKER.pattern})"
)
# Markup and nothing else. Its words are listed in the pieces that tokenizers cut them into.
_LEFTOVER = re.compile(
    r"""(?:[\s<>/|(){}\[\]"`:=,_]|functions?|parameter|tool|c?alls?|c|inv|oke|json|thought)++"""
)
_SENTENCE_END = re.compile(r"(?:\A|[.:!?\u3002\uff1a])\Z")
_ENDS_IN_MARKUP = re.compile(r"(?:</?|\A[(\[]|<[^<>]*(?:tool|call|DSML)[^<>]*>|call:\S+\{.*\})\Z")
# The text on both sides of some calls, if they stand inside marks, a sentence or a fenced block.
_GAP = "\udfff"
_AROUND_EXAMPLE = re.compile(
    rf"""(?<!\S)[*_'|]{{1,3}}{_GAP}[*_'|]|"{_GAP}"| {_GAP} [a-z|]"""
    rf"|[^.!?\u3002]{_GAP}(?:[)\],;\u300f\u3011\uff09\uff0c\u3002]|\.(?!\.))"
    rf"|```[^`{_GAP}]*+{_GAP}[^`]*+(?<![^\n {_GAP}])```+(?!\S)"
)
_REACH, _LONGEST_LINE = 200, 2000  # how far from a name its syntax is looked for


def refuse_calls_in_content(state: ReadState) -> None:
    """Refuse a finished turn whose content holds a call, or the pieces of one."""
    parts = [part.strip("\n") for part in state.prose.parts()]
    if state.call_starts and (
        doubt := doubt_of(parts, len(state.call_starts), state.possible_drafts)
    ):
        refuse(state, doubt)  # the calls are not taken back, since a rewrite would run them
    elif state.call_starts and any(_is_leftover(part.strip(), state) for part in parts):
        reason = "pieces of its markup are left over beside it"
        refuse(state, reason, with_previous=_is_leftover(parts[-1].strip(), state))
    elif state.reads_bare_calls and (
        any(_holds_call(part, state) for part in parts) or _is_half_a_call(parts[-1].strip(), state)
    ):
        refuse(state, CALL_IN_CONTENT)


def doubt_of(parts: Sequence[str], calls: int, drafts: int) -> str | None:
    """Why calls that are whole may not be meant, by the text before, between and after them.

    `drafts` is how many of the calls came before a stray end of the reasoning.
    """
    if drafts and (drafts < calls or parts[-1].strip()):
        return "the calls before a stray end of the reasoning may have been drafts"
    if _AROUND_EXAMPLE.search(_GAP.join(filter(None, parts))):
        return "the text on both sides shows that it may be an example"
    if any(_has_unquoted(_SPEAKER, part) for part in parts[:-1]):
        return "it follows a speaker's label, so it may answer a turn that was made up"
    return None


def refuse_spelled_markers(state: ReadState, opener: str, stops: Collection[str]) -> None:
    """Refuse an answer that opens its reasoning, or ends a line with a stop, in ordinary tokens.

    MiniMax M3 and Laguna spell these out at times. The reasoning, or an invented turn, would then
    pass for the answer.
    """
    answer, opener = state.prose.text(), opener.strip()
    lines = (re.compile(f"{re.escape(stop)}$", re.MULTILINE) for stop in stops)
    is_opened = opener and answer.lstrip().startswith(opener)
    if is_opened or any(_has_unquoted(line, answer) for line in lines):
        refuse(state, "the format's markers are spelled in ordinary tokens")


def _has_unquoted(pattern: re.Pattern[str], text: str) -> bool:
    return any(unquoted(text, (found.span() for found in pattern.finditer(text))))


def _is_leftover(text: str, state: ReadState) -> bool:
    """Whether text beside a call is only pieces of tags, or ends in a line of them."""
    line = text.rpartition("\n")[2]
    is_cut = _ENDS_IN_MARKUP.search(line[-_REACH:]) or ("<" in line and _LEFTOVER.fullmatch(line))
    # A call with no arguments that has lost its markers is just a tool's name.
    names = (name for name, tool in state.tools.items() if not tool.required)
    is_name = any(
        line.endswith(name) and _SENTENCE_END.search(line[: -len(name)]) for name in names
    )
    return bool(is_cut or is_name or _LEFTOVER.fullmatch(text))


def _is_half_a_call(text: str, state: ReadState) -> bool:
    """Whether the turn's last text begins like a call in JSON, and breaks off or is no JSON."""
    if not (found := _NAME_FIRST.match(text)):
        return False
    if found.end() == len(text):
        return any(name.startswith(found[1]) for name in state.tools)
    is_one_object = text.startswith('{"') and text.endswith("}") and "\n" not in text
    return found[1] in state.tools and is_one_object and not is_json(text)


def _holds_call(text: str, state: ReadState) -> bool:
    """A fence quotes a call, unless it is a `tool_code` fence or the call is the whole answer."""
    if fenced := _FENCED.fullmatch(text.strip()):
        first = min(_calls_in(fenced[2], state), default=None)
        if first is not None and _SYNTAX.fullmatch(fenced[2], 0, first):
            return True
    text = _TOOL_FENCE.sub(r"\1", text).rstrip()
    return any(unquoted(text, ((at, at) for at in sorted(_calls_in(text, state)))))


def _calls_in(text: str, state: ReadState) -> Iterator[int]:
    """Where the calls in some text begin, at their opening tag or else at their name."""
    last_paragraph = text.rfind("\n\n")
    for start, end, tool in _names_in(text, state):
        header, after = text[max(start - _REACH, 0) : start], text[end : end + _LONGEST_LINE]
        before, rest = header.rpartition("\n")[2], after.lstrip().partition("\n")[0].rstrip()
        tag = next(
            (t for t in _OPENER.finditer(header) if _SYNTAX.fullmatch(header, t.end())), None
        )
        is_example = start < last_paragraph and _EXAMPLE.search(header.rpartition("\n\n")[2])
        in_sentence = tag and _SENTENCE_AFTER_TAGS.search(after)
        if is_example or (in_sentence and not text.endswith(">")):  # a value may hold `a > b`
            continue
        begins_line = _SYNTAX.fullmatch(before) and not _BEGINS_AS_PROSE.search(before)
        ends_line = rest.removesuffix(";")[-1:] in "{}[]()>," or len(rest) == _LONGEST_LINE
        ends_line &= not _SENTENCE_AFTER_BRACKETS.fullmatch(rest)
        signs = bool(begins_line) + ends_line + bool(tag or _INTRODUCTION.search(before))
        if signs >= 2 and (tag or _has_arguments(tool, before, after)):
            yield start - len(header) + tag.start() if tag else start


def _names_in(text: str, state: ReadState) -> Iterator[tuple[int, int, ToolSchema]]:
    """The declared names, and any other in the JSON of a call, since a model may invent a tool."""
    for name in filter(text.__contains__, state.tools):
        for found in re.finditer(
            rf"{re.escape(name)}(?<!\w.{{{len(name)}}})(?!\w)", text, re.ASCII
        ):
            yield *found.span(), state.tools[name]
    for found in _ANY_NAME.finditer(text):
        if not (found["llama"] and is_json(found[0])):  # data has `parameters` too
            yield *found.span("name"), ToolSchema({})


def _has_arguments(tool: ToolSchema, before: str, after: str) -> bool:
    """Whether the text around a tool's name gives arguments, and does not define the tool."""
    if before == "<" and tool.required and _TEXT_OF_ELEMENT.match(after):
        return True
    after = after[:_REACH]
    if _ENDS_OBJECT.match(after):  # the arguments came first, or none are needed
        return "}," in before or not tool.required
    keys = (key.start() for key in _KEY.finditer(after) if key[1] in tool.properties)
    has_key = any(_SYNTAX.fullmatch(after, 0, start) for start in keys)
    return bool(has_key or _ARGUMENTS.match(after)) and '"properties"' not in after
