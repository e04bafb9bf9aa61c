"""Clients' JSON schemas: whether one is valid, and whether a value fits it.

A schema is a small program from a stranger. Here it can fetch nothing, checking it takes time in
proportion to its size, and running it has a deadline. Either can be slow, so call them in a thread.
"""

import contextvars
import functools
import json
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import regex
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import SchemaError, ValidationError
from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from gateway import limits
from gateway.json_text import json_bytes

_deadline = contextvars.ContextVar[float]("deadline")
_Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError] | None]


def flaw(schema: object, *, enforced: bool) -> str | None:
    """Why a schema is unusable. One that is `enforced` also needs working patterns and `$ref`s."""
    text = json_bytes(schema)
    if len(text) > limits.SCHEMA_BYTES:
        return f"it has {len(text):,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
    try:
        _draft(text)
        if enforced:
            _check_enforceable(schema)
    except SchemaError as error:
        return f"{error.message[:200]} at {error.json_path[:200]}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def violation(value: object, schema: object) -> str | None:
    """How a value breaks a schema that has no `flaw`, or None if it fits."""
    draft = _draft(json_bytes(schema))
    _deadline.set(time.monotonic() + limits.SCHEMA_CHECK_SECONDS)
    # An empty registry has no way to retrieve anything.
    checker = _bounded(draft)(_unversioned(without_nullable(schema)), registry=Registry())
    try:
        error = next(checker.iter_errors(value), None)
    except TimeoutError:
        return f"checking it took more than {limits.SCHEMA_CHECK_SECONDS} s"
    except SchemaError as flawed:
        return flawed.message
    except (RecursionError, Unresolvable):
        return "the schema has a $ref that cannot be followed to an end"
    return None if error is None else f"{error.message[:200]} at {error.json_path[:200]}"


def without_nullable(schema: Any) -> Any:
    """The schema with OpenAPI's `nullable: true` put as JSON Schema puts it."""
    text = json_bytes(schema)
    if b'"nullable":true' not in text:
        return schema
    schema = json.loads(text)
    for node in list(_subschemas(schema)):
        if node.pop("nullable", None) is True:
            _allow_null(node)
    return schema


def _allow_null(node: dict[str, Any]) -> None:
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        # Definitions stay where a `$ref` looks for them.
        rest = {key: node.pop(key) for key in list(node) if key not in ("$defs", "definitions")}
        node["anyOf"] = [rest, {"type": "null"}]
        return
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    for key, null in (("type", "null"), ("enum", None)):
        if isinstance(node.get(key), list) and null not in node[key]:
            node[key].append(null)


@functools.lru_cache(maxsize=512)  # an agent sends the same tools on every turn
def _draft(text: bytes) -> Any:
    """The newest draft under which a schema is valid. Its `$schema` is too often wrong."""
    schema, errors = json.loads(text), []
    for draft in (Draft202012Validator, Draft7Validator, Draft4Validator):
        error = next(_metaschema_checker(draft).iter_errors(schema), None)
        if error is None:
            return draft
        errors.append(error)
    raise SchemaError.create_from(errors[0])


@functools.cache
def _metaschema_checker(draft: Any) -> Any:
    linear = validators.extend(draft, {"uniqueItems": _unique_items})  # type: ignore[no-untyped-call]
    registry: Registry[Any] = Registry()
    for uri in METASCHEMAS:
        meta = METASCHEMAS.contents(uri)
        resource = specification_with(meta["$schema"]).create_resource(_unversioned(meta))
        registry = registry.with_resource(uri, resource)
    return linear(_unversioned(draft.META_SCHEMA), registry=registry.crawl())


def _check_enforceable(schema: Any) -> None:
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    nodes = list(_subschemas(schema))
    if {"unevaluatedProperties", "patternProperties"} <= {key for node in nodes for key in node}:
        raise SchemaError("unevaluatedProperties with patternProperties cannot be checked safely")
    for node in nodes:
        patterns = [*node.get("patternProperties", ()), node.get("pattern", "")]
        for pattern in patterns:
            _compiled(pattern)
        try:
            resolver.lookup(str(node.get("$ref", "#")))
        except (Unresolvable, ValueError, TypeError, AttributeError):
            message = f"the $ref {node.get('$ref')!r} is not in the schema, and none is fetched"
            raise SchemaError(message) from None


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for each in node:
            yield from _subschemas(each)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _NAMED and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in _NESTED:
                yield from _subschemas(value)


_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_NESTED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("unevaluatedItems", "unevaluatedProperties"),
}


def _unversioned(node: Any) -> Any:
    """A copy with no `$schema`, on which jsonschema would switch back to an unbounded validator."""
    if isinstance(node, list):
        return [_unversioned(each) for each in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _unversioned(value)
        for key, value in node.items()
        if not (key == "$schema" and isinstance(value, str))
    }


@functools.lru_cache(maxsize=512)
def _compiled(pattern: str) -> regex.Pattern[str]:
    if _unrolled_size(pattern) > limits.PATTERN_SIZE:
        raise SchemaError(f"the pattern {pattern[:80]!r} repeats too much")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, OverflowError) as error:
        raise SchemaError(f"the pattern {pattern[:80]!r} is invalid: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """About how many nodes a pattern compiles to, since each `{n}` is written out n times."""
    groups, last = [0], 0
    for piece in regex.findall(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]|\{\d{1,18}|.", pattern):
        if piece == "(":
            groups.append(0)
        elif piece == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif piece[0] == "{" and piece[1:]:
            groups[-1] += last * int(piece[1:])
        else:
            last = 1
            groups[-1] += 1
    return sum(groups)


def _time_left() -> float:
    left = _deadline.get() - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    return bool(_compiled(pattern).search(text, timeout=_time_left(), concurrent=True))


def _pattern(checker: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    checker: Any, patterns: Any, value: Any, schema: Any
) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, name):
                yield from checker.descend(value[name], subschema, path=name)


def _additional_properties(
    checker: Any, subschema: Any, value: Any, schema: Any
) -> Iterator[ValidationError]:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name in named or any(_matches(pattern, name) for pattern in patterns):
            continue
        if subschema is False:
            yield ValidationError(f"the property {name!r} is not allowed")
        else:
            yield from checker.descend(value[name], subschema, path=name)


def _unique_items(checker: Any, unique: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """jsonschema's own compares every pair of objects."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("an item is repeated")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else cast(Hashable, value)


def _timed(keyword: _Keyword) -> _Keyword:
    def run(checker: Any, setting: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
        _time_left()
        yield from keyword(checker, setting, value, schema) or ()

    return run


@functools.cache
def _bounded(draft: Any) -> Any:
    keywords = draft.VALIDATORS | {
        "uniqueItems": _unique_items,
        # jsonschema's own versions of these three use `re`, which cannot be interrupted.
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    timed = {name: _timed(check) for name, check in keywords.items()}
    return validators.extend(draft, timed)  # type: ignore[no-untyped-call]
