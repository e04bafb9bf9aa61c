"""A validator that a stranger's schema can neither hang nor crash.

jsonschema-rs is fast, but it holds the GIL and cannot be interrupted. So a keyword of ours stands
before every reference, and beside every union and pattern. It lets other threads run, and once
the time is up it fails, so that the rest of the check falls through at once.
"""

import contextvars
import json
import re
import time
from collections.abc import Iterator
from typing import Any

import jsonschema_rs as rs

from gateway import limits
from parsers.tool_schema import ToolSchema

_DRAFTS = (rs.Draft202012Validator, rs.Draft7Validator, rs.Draft4Validator)
_IN_TIME = "x-burstgate-in-time"
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_UNIONS = ("allOf", "anyOf", "oneOf")
_IN_PLACE = (*_UNIONS, "not", "if", "then", "else")  # their schemas apply to the same value
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_LONGEST_CHAIN = 200  # of schemas for one value; each takes stack, at every level of the value
_EXPLAINING_SECONDS = 0.01  # an explanation keeps every branch that failed, and so is dear
# What JavaScript or Python reads in one way, and Rust's syntax refuses.
_LAX_SPELLING = re.compile(
    r"\\[dDwWsS]-(?=[^]])|\\[pPux]\{\w[^}]*\}|\\.|\{(?!\d+(?:,\d*)?\}|,\d)|\{,"
)
_RESPELLED = {r"\Z": "$", r"\A": "^", "{": r"\{", "{,": "{0,"}

_deadline = contextvars.ContextVar[float]("deadline")


class Unchecked(Exception):
    """No answer could be had. The message says why, as the end of a sentence."""


class BoundedValidator:
    def __init__(self, text: bytes) -> None:
        """Raises `Unchecked` if the schema in `text` is invalid, or unsafe to run."""
        _start_clock(limits.SCHEMA_CHECK_SECONDS)
        errors = []
        try:
            _check_chains(json.loads(text))
            for draft in _DRAFTS:  # the newest under which it is valid: `$schema` is often wrong
                try:
                    self._validator = _compiled(draft, json.loads(text))
                    return
                except rs.ValidationError as error:
                    errors.append(_in_words(error))
        except RecursionError:
            raise Unchecked("it is nested too deeply") from None
        except (ValueError, rs.ReferencingError) as error:
            raise Unchecked(str(error)[:200]) from None
        raise Unchecked(errors[0])

    def violation(self, value: object) -> str | None:
        """How a value breaks the schema, or None if it fits. Raises `Unchecked`."""
        _start_clock(limits.SCHEMA_CHECK_SECONDS)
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
        raise Unchecked(f"checking it took more than {limits.SCHEMA_CHECK_SECONDS} s")


def _compiled(draft: Any, schema: Any) -> Any:
    options = {"offline": True, "validate_formats": False, "keywords": {_IN_TIME: _InTime}}
    nodes = [*subschemas(schema)]
    for node in nodes:
        if isinstance(node.get("$schema"), str):
            del node["$schema"]
        if isinstance(node.get("pattern"), str):
            node["pattern"] = _pattern(node["pattern"])
        if isinstance(patterns := node.get("patternProperties"), dict):
            node["patternProperties"] = {_pattern(key): each for key, each in patterns.items()}
    draft(schema, **options)  # before it is changed, so that an error names the client's own path
    for node in nodes:
        if node.keys() & {*_UNIONS, "pattern", "patternProperties"}:
            node[_IN_TIME] = True
        if references := {key: node.pop(key) for key in _REFERENCES if type(node.get(key)) is str}:
            guarded: object = {"if": {_IN_TIME: True}, "then": references, "else": False}
            if draft is rs.Draft4Validator:  # which has no `if`
                guarded = {"anyOf": [{"not": {_IN_TIME: True}}, references]}
            node["allOf"] = [*_listed(node.get("allOf")), guarded]
    return draft(schema, **options)


def _pattern(pattern: str) -> str:
    """The pattern as Rust spells it. Compiling each alone keeps to the deadline."""
    pattern = _LAX_SPELLING.sub(_respelled, pattern)
    _check_clock()
    try:
        rs.Draft202012Validator({"pattern": pattern})
    except rs.ValidationError:
        raise Unchecked(f"the pattern {pattern[:80]!r} is invalid, or repeats too much") from None
    return pattern


def _respelled(match: re.Match[str]) -> str:
    text = match[0]
    return text[:2] + r"\-" if len(text) == 3 and text[2] == "-" else _RESPELLED.get(text, text)


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object that may be read as a schema: a reference can lead under any keyword."""
    waiting = [schema]
    for node in waiting:
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            for key, value in node.items():
                if key in _BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif key not in _DATA:
                    waiting.append(value)


def _check_chains(schema: Any) -> None:
    root, nodes = ToolSchema(schema), {id(node): node for node in subschemas(schema)}
    rebased = any(type(n.get(k)) is str for n in [*nodes.values()][1:] for k in ("$id", "id"))
    unknown: set[tuple[str, str]] = set()  # references whose targets only the library can find
    lengths: dict[int, int | None] = {}

    def length(node: Any) -> int:
        if not isinstance(node, dict):
            return 0
        if id(node) not in nodes:
            raise Unchecked("a $ref leads to what is not a schema")
        if id(node) not in lengths:
            lengths[id(node)], target = None, root.target(node)
            for key in _REFERENCES:
                if type(path := node.get(key)) is str and (rebased or key != "$ref" or not target):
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
