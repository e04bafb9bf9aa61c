"""A format as data, and that data's form in a file.

A description spells one turn of a model. The reader, the grammar and the writing of past calls all
come from it:

    turn = [reasoning] (answer | [preamble] calls) stop

docs/reference/format-files.md explains each key.
"""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from parsers.markers import as_text, marker
from parsers.schemas.shapes import type_of

Body: TypeAlias = Literal["json", "tagged", "elements", "python", "braces"]
Call: TypeAlias = tuple[str, Any]
"""A tool's name, and its arguments by key. Those of a JSON body may be text already."""

HOLE = re.compile(r"(\{(?:name|id|index|arguments|key|value|type|is_string)\})")
# Mistral's templates show an id after the name or the arguments, and its models seldom write one.
OPTIONAL_ID = re.compile(r'([\ud800-\udfff]\{id\}(?=[\ud800-\udfff])|, ?"\w+": ?"\{id\}")')
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")  # of {type}
ITEM = "item"  # the key of a list's items, where values nest as elements
BRACES_QUOTE = '<|"|>'
CDATA_START, CDATA_END = "<![CDATA[", "]]>"

_T = TypeVar("_T")
_MOST_MARKERS = 64
_PARAMETER_HOLES = re.compile(r"\{key\}(\{type\}|\{is_string\})?\{value\}(\{key\})?")
_TAG = re.compile(r"[\ud800-\udfff]|</?\w[^<>\ud800-\udfff]*(?:>|\Z)|\[/?\w+\]")


@dataclass(frozen=True, slots=True)
class Block:
    """What stands before and after some free text."""

    open: str = ""
    close: str = ""


THINK_BLOCK = Block("<think>\n", "\n</think>\n\n")


@dataclass(frozen=True, slots=True)
class Calls:
    call: str  # with the holes {name} and {arguments}, and perhaps {id} or {index}
    body: Body = "json"  # how the arguments are written
    parameter: str = ""  # with the holes {key} and {value}, and perhaps {type} or {is_string}
    open: str = ""
    between: str = ""
    close: str = ""
    parallel: bool = True  # whether a turn may have several
    cdata: bool = False  # whether a tagged string may stand in XML's CDATA section

    @property
    def has_opener(self) -> bool:
        """False if a call is bare JSON or the like, which counts only at the start of a line."""
        return as_text(self.open + self.call).lstrip()[:1] != "{"

    def literals(self) -> list[str]:
        patterns = (self.open, self.call, self.parameter, self.between, self.close)
        return [literal for pattern in patterns for literal in HOLE.split(pattern)[::2]]

    def tags(self) -> list[str]:
        """The markers of `marked` calls, and their tags in plain text, each up to any hole."""
        found = (tag for literal in self.literals() for tag in _TAG.findall(literal))
        return [*dict.fromkeys(found)]


@dataclass(frozen=True, slots=True)
class FormatDescription:
    name: str
    calls: Calls
    stops: tuple[str, ...] = ()  # the tokens that end a turn, the usual one first
    awaits: str = ""  # the stop token that asks for results, if the model has one for that
    speakers: tuple[str, ...] = ()  # headers of users and tools that have no usual control token
    markers: tuple[str, ...] = ()  # the pieces of markup that are known by their own token
    reasoning: Block = THINK_BLOCK
    answer: Block = Block()
    preamble: Block = Block()  # text that comes before calls

    @property
    def has_messages(self) -> bool:
        """Whether an answer has markup around it, and does not simply follow the reasoning."""
        return bool((self.answer.open + self.answer.close).strip())

    def literals(self) -> Iterator[str]:
        for block in (self.reasoning, self.answer, self.preamble):
            yield from (block.open, block.close)
        yield from self.calls.literals()

    def with_markers(self, tokens: Collection[str]) -> "FormatDescription":
        """The same description, whose markers include those of these tokens that it spells."""
        spelling = _any_of(filter(looks_like_markup, tokens))
        found = (token for literal in self.literals() for token in spelling.findall(literal))
        return replace(self, markers=tuple(dict.fromkeys([*self.markers, *found])))

    def mark(self, text: str) -> str:
        """The text with one character for each marker. See `parsers.markers`."""
        return _any_of(self.markers).sub(lambda found: marker(found[0]), text)

    def marked(self) -> "FormatDescription":
        return self.with_literals(self.mark)

    def with_literals(self, change: Callable[[str], str]) -> "FormatDescription":
        def changed(part: Any) -> Any:
            texts = {key: text for key, text in asdict(part).items() if isinstance(text, str)}
            return replace(part, **{key: change(text) for key, text in texts.items()})

        parts = ("calls", "reasoning", "answer", "preamble")
        return replace(self, **{key: changed(getattr(self, key)) for key in parts})

    def write_calls(self, calls: Sequence[Call], seal: Callable[[str], str] = str) -> str:
        """Calls as the model writes them. `seal` is applied to the markup alone."""
        written = [
            _fill(
                self.calls.call,
                seal,
                name=name,
                id=f"call{index:05}",
                index=str(index),
                arguments=self._write_arguments(arguments, seal),
            )
            for index, (name, arguments) in enumerate(calls)
        ]
        before, between, after = map(seal, (self.calls.open, self.calls.between, self.calls.close))
        return before + between.join(written) + after if calls else ""

    def _write_arguments(self, arguments: Any, seal: Callable[[str], str]) -> str:
        match self.calls.body:
            case "json":
                return arguments if isinstance(arguments, str) else _json(arguments)
            case "python":
                return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            case "braces":
                return _in_braces(arguments, seal(BRACES_QUOTE))
        return "".join(self._write_parameter(key, arguments[key], seal) for key in arguments)

    def _write_parameter(self, key: str, value: Any, seal: Callable[[str], str]) -> str:
        text = value if isinstance(value, str) else _json(value)
        if self.calls.cdata and isinstance(value, str) and re.search("[<&\n]", value):
            text = seal(CDATA_START) + value + seal(CDATA_END)
        if self.calls.body == "elements" and isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else ((ITEM, each) for each in value)
            text = "".join(self._write_parameter(name, each, seal) for name, each in members)
        kind, is_string = type_of(value).replace("integer", "number"), _json(isinstance(value, str))
        return _fill(
            self.calls.parameter, seal, key=key, value=text, type=kind, is_string=is_string
        )

    def to_data(self) -> dict[str, Any]:
        """Plain values, with no key that has its default. `from_data` reads them."""
        return _to_data(self)

    def to_toml(self) -> str:
        data = self.to_data()
        tables = {key: data.pop(key) for key in [*data] if isinstance(data[key], dict)}
        return _toml(data) + "".join(f"\n[{key}]\n{_toml(table)}" for key, table in tables.items())

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "FormatDescription":
        """Raises `ValueError`, which names the key at fault and what to change."""
        description = _from_data(cls, data, "")
        _check(description)
        return description

    @classmethod
    def from_toml(cls, text: str) -> "FormatDescription":
        try:
            return cls.from_data(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"this is not TOML: {error}") from None


def looks_like_markup(token: str) -> bool:
    """Vocabularies add plain words and runs of spaces too."""
    return len(token) > 2 and any(bracket in token for bracket in "<[｜")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _fill(pattern: str, seal: Callable[[str], str], **holes: str) -> str:
    parts = HOLE.split(pattern)
    return "".join(holes[part[1:-1]] if at % 2 else seal(part) for at, part in enumerate(parts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _in_braces(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{_in_braces(each, quote)}" for k, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_braces(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _toml(table: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {_json(value)}\n" for key, value in table.items())


def _to_data(part: Any) -> dict[str, Any]:
    given = {
        field.name: value
        for field in fields(part)
        if (value := getattr(part, field.name)) != field.default
    }
    return {key: _to_data(value) if is_dataclass(value) else value for key, value in given.items()}


def _from_data(kind: type[_T], data: object, path: str) -> _T:
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    if not isinstance(data, Mapping):
        raise ValueError(f"{path[:-1]}: make this a table, with keys of {', '.join(known)}")
    if unknown := [key for key in data if key not in known]:
        raise ValueError(f"{path}{unknown[0]}: there is no such key; use {', '.join(known)}")
    if lacking := [key for key in known if known[key].default is MISSING and key not in data]:
        raise ValueError(f"{path}{lacking[0]}: add this key, which has no default")
    return kind(**{key: _value(known[key].type, data[key], path + key) for key in data})


def _value(kind: Any, value: object, path: str) -> object:
    if kind in (Block, Calls):
        return _from_data(kind, value, f"{path}.")
    if kind is bool or kind is str:
        if type(value) is not kind:
            raise ValueError(f"{path}: make this {'a string' if kind is str else 'true or false'}")
        return value
    if kind is Body:
        if value not in get_args(Body):
            raise ValueError(f"{path}: make this one of {', '.join(get_args(Body))}")
        return value
    if not isinstance(value, list | tuple) or not all(type(each) is str and each for each in value):
        raise ValueError(f"{path}: make this a list of strings, none of them empty")
    return tuple(value)


def _check(description: FormatDescription) -> None:
    """Refuse a description by which a turn could not be read in just one way."""
    calls, has_tags = description.calls, description.calls.body in ("tagged", "elements")
    if not re.fullmatch(r"[\w.-]{1,64}", description.name):
        raise ValueError("name: make this one word, of letters, digits, '_', '.' and '-'")
    if len(description.markers) > _MOST_MARKERS:
        raise ValueError(f"markers: list at most {_MOST_MARKERS}")
    if description.awaits and description.awaits not in description.stops:
        raise ValueError("awaits: name one of the stops")
    if any(map(str.isspace, description.speakers)):
        raise ValueError("speakers: take out the one that is blank")
    for key in ("open", "close"):
        if not getattr(description.reasoning, key).strip():
            raise ValueError(f"reasoning.{key}: give the markup, or leave the whole table out")
    for key in ("open", "between", "close"):
        _check_holes(f"calls.{key}", getattr(calls, key), "", "", "")
    _check_holes("calls.call", calls.call, "{name}", "{arguments}", "{id} {index}")
    if has_tags:
        _check_holes("calls.parameter", calls.parameter, "{key}", "{value}", "{type} {is_string}")
        if not _PARAMETER_HOLES.fullmatch("".join(HOLE.findall(calls.parameter))):
            raise ValueError(
                "calls.parameter: write {key}, at most one hole for a type, and {value}"
            )
        before, *inside, after = HOLE.split(calls.parameter)[::2]
        if not (before.strip() and after.strip() and all(map(str.strip, inside))):
            raise ValueError("calls.parameter: put markup on both sides of each hole")
        if before.strip() == "<" or "{value}</{key}" in "".join(calls.parameter.split()):
            raise ValueError(
                "calls.parameter: put a word or a marker before each {key}, or a string's own "
                "HTML would pass for parameters"
            )
        if not calls.call.partition("{arguments}")[2].strip():
            raise ValueError("calls.call: put the markup that ends a call after {arguments}")
    elif calls.parameter:
        raise ValueError('calls.parameter: leave this out, or set calls.body to "tagged"')
    if calls.cdata and calls.body != "tagged":
        raise ValueError('calls.cdata: leave this out, or set calls.body to "tagged"')
    if calls.body == "python" and "({arguments})" not in calls.call:
        raise ValueError("calls.call: put {arguments} in round brackets, as Python does")
    if description.has_messages:
        if (description.preamble.close + calls.open + calls.call).lstrip()[0] not in "<[]":
            raise ValueError("preamble.close: give a tag or a marker, and not plain text")
    else:
        if not (calls.open + HOLE.split(calls.call)[0]).strip():
            raise ValueError("calls.open: give the markup that tells a call from an answer")
        if (description.preamble.open + description.preamble.close).strip():
            raise ValueError("preamble: give it only whitespace, or give the answer markup too")


def _check_holes(key: str, pattern: str, first: str, last: str, optional: str) -> None:
    holes, allowed = HOLE.findall(pattern), f"{first} {last} {optional}".split()
    if misplaced := [hole for hole in holes if hole not in allowed]:
        raise ValueError(f"{key}: take out {misplaced[0]}, which has no meaning here")
    if first and not (holes.count(last) == 1 and first in holes[: holes.index(last)]):
        raise ValueError(f"{key}: write {first}, and after it {last} once")
