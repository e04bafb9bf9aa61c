"""A validator that a stranger's schema can neither hang nor crash.

jsonschema-rs is fast, but it holds the GIL and cannot be interrupted. So we add a keyword of our
own before every reference, and beside every union and pattern. That keyword lets other threads
run, and fails once the time is up, so that the rest of the check falls through at once.
"""

import contextvars
import json
import re
import time
from typing import Any

import jsonschema_rs as rs

from parsers.schemas import regex
from parsers.schemas.normalise import normalised, resolve, subschemas

CHECK_SECONDS = 2  # to check one value against a schema

_IN_TIME = "x-burstgate-in-time"
_REFERENCES = ("$ref", "$dynamicRef")
_UNIONS = ("allOf", "anyOf", "oneOf")
_IN_PLACE = (*_UNIONS, "not", "if", "then", "else")  # their schemas apply to the same value
_ANNOTATIONS = (
    *("$schema", "$comment", "$recursiveAnchor", "title", "description"),
    *("deprecated", "readOnly", "writeOnly"),
)
_ZONED_FORMATS = ("date-time", "time")
_FORMATS = (*_ZONED_FORMATS, "date", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")  # browsers take URLs that RFC 3986 does not
_LONGEST_CHAIN = 200  # of schemas for one value; each takes stack, at every level of the value
_EXPLAINING_SECONDS = 0.01  # an explanation keeps every branch that failed, which is costly

_deadline = contextvars.ContextVar[float]("deadline")


class Unchecked(Exception):
    """A schema is unusable, or its check did not finish. The message is the end of a sentence."""


class BoundedValidator:
    def __init__(self, text: bytes) -> None:
        """Raises `Unchecked` if the schema in `text` is invalid, or unsafe to run."""
        _start_clock(CHECK_SECONDS)
        try:
            schema = normalised(json.loads(text))
            _drop_annotations(schema)
            _check_chains(schema)
            self._validator = _compiled(schema)
        except rs.ValidationError as error:
            raise Unchecked(_in_words(error)) from None
        except RecursionError:
            raise Unchecked("it is nested too deeply") from None
        except (ValueError, rs.ReferencingError) as error:
            raise Unchecked(str(error)[:200]) from None

    def violation(self, value: object) -> str | None:
        """How a value breaks the schema, or None if it fits. Raises `Unchecked`."""
        _start_clock(CHECK_SECONDS)
        fits = self._validator.is_valid(value)
        _check_clock()
        if fits:
            return None
        _start_clock(_EXPLAINING_SECONDS)
        try:
            self._validator.validate(value)
        except rs.ValidationError as error:
            if isinstance(error.kind, rs.ValidationErrorKind.BacktrackLimitExceeded):
                raise Unchecked("a pattern backtracks too much") from None
            if not _is_late():
                return _in_words(error)
        return "it does not fit"


class _InTime:
    def __init__(self, *_: object) -> None:
        pass

    def validate(self, instance: object) -> None:
        _check_clock()


def _start_clock(seconds: float) -> None:
    # The thread's own time, so that a busy machine does not use it up.
    _deadline.set(time.thread_time() + seconds)


def _is_late() -> bool:
    return time.thread_time() > _deadline.get()


def _check_clock() -> None:
    if _is_late():
        raise Unchecked(f"checking it took more than {CHECK_SECONDS} s")


def _drop_annotations(schema: Any) -> None:
    """No annotation limits a value, so one of the wrong type should not make a schema invalid."""
    for node in [*subschemas(schema)]:
        node.pop("examples", None)
        for key in _ANNOTATIONS:
            if not isinstance(node.get(key), dict):
                node.pop(key, None)


def _compiled(schema: Any) -> rs.Draft202012Validator:
    options: Any = {
        "offline": True,
        "validate_formats": True,
        "formats": {"uri": lambda text: bool(_SCHEME.match(text))},
        "keywords": {_IN_TIME: _InTime},
    }
    nodes = [*subschemas(schema)]
    for node in nodes:
        if not _keeps_format(node):
            node.pop("format", None)
        if isinstance(node.get("pattern"), str):
            node["pattern"] = _pattern(node["pattern"])
        if isinstance(patterns := node.get("patternProperties"), dict):
            node["patternProperties"] = {_pattern(key): each for key, each in patterns.items()}
    # Compile once before adding our keyword, so that an error names a path in the client's schema.
    rs.Draft202012Validator(schema, **options)
    for node in nodes:
        if node.keys() & {*_UNIONS, "pattern", "patternProperties"}:
            node[_IN_TIME] = True
        if references := {key: node.pop(key) for key in _REFERENCES if type(node.get(key)) is str}:
            guarded = {"if": {_IN_TIME: True}, "then": references, "else": False}
            node["allOf"] = [*_listed(node.get("allOf")), guarded]
    return rs.Draft202012Validator(schema, **options)


def _keeps_format(node: dict[str, Any]) -> bool:
    """zod calls a time with no zone a `time` too, and says what it means in a pattern."""
    name = node.get("format")
    if name in _ZONED_FORMATS:
        return "pattern" not in node
    return name in _FORMATS or isinstance(name, dict)  # a dict is a subschema named "format"


def _pattern(pattern: str) -> str:
    """The pattern in Rust's syntax. Each is compiled alone, so that the deadline is checked."""
    pattern = "".join(regex.tokens(pattern))
    _check_clock()
    if regex.repeats_too_much(pattern):
        raise Unchecked(f"the pattern {pattern[:80]!r} repeats too much; use maxLength instead")
    try:
        rs.Draft202012Validator({"pattern": pattern})
    except rs.ValidationError:
        raise Unchecked(f"the pattern {pattern[:80]!r} is invalid, or repeats too much") from None
    return pattern


def _check_chains(schema: Any) -> None:
    """Refuse references that could overflow the library's stack, which would end the process."""
    nodes = {id(node): node for node in subschemas(schema)}
    rebased = any(type(node.get("$id")) is str for node in [*nodes.values()][1:])
    unknown: set[tuple[str, str]] = set()  # references whose targets only the library can find
    lengths: dict[int, int | None] = {}

    def length(node: Any) -> int:
        if not isinstance(node, dict):
            return 0
        if id(node) not in nodes:
            raise Unchecked("a $ref leads to what is not a schema")
        if id(node) not in lengths:
            lengths[id(node)], target = None, resolve(node.get("$ref"), schema)
            for key in _REFERENCES:
                found = key == "$ref" and target is not None and not rebased
                if type(path := node.get(key)) is str and not found:
                    unknown.add((key, path))
            after = [target, *(each for key in _IN_PLACE for each in _listed(node.get(key)))]
            for key in ("dependentSchemas", "dependencies"):
                after += node[key].values() if isinstance(node.get(key), dict) else ()
            lengths[id(node)] = 1 + max(map(length, after))
        if (known := lengths[id(node)]) is None:
            raise Unchecked("a $ref leads back to itself")
        return known

    if max(map(length, nodes.values()), default=0) * (1 + len(unknown)) > _LONGEST_CHAIN:
        raise Unchecked(f"its $refs may chain more than {_LONGEST_CHAIN} schemas")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _in_words(error: rs.ValidationError) -> str:
    if isinstance(error.kind, rs.ValidationErrorKind.Referencing):
        return f"a $ref is not in the schema, and none is fetched ({error.message[:200]})"
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in error.instance_path)
    # The message begins with the value, which may be long, and ends with what is wrong.
    message = error.message if len(error.message) <= 200 else f"…{error.message[-200:]}"
    return f"{message} at ${path[:200]}"
