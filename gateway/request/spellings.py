"""Schemas as their writers spell them, put as draft 2020-12 has it.

Real schemas mix drafts, whatever their `$schema` says. To check one under an older draft would
ignore its newer keywords in silence, so the old keywords are brought up to date instead.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from parsers.tool_schema import ToolSchema

_BY_NAME = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependencies"),
)
_DATA = ("const", "enum", "default", "example", "examples", "dependentRequired")
# None of these says what fits, so one of the wrong type does no harm.
_REMARKS = (
    *("$schema", "$comment", "$recursiveAnchor", "title", "description"),
    *("deprecated", "readOnly", "writeOnly"),
)
_ANCHOR = re.compile(r"#[A-Za-z_][-\w.]*", re.ASCII)


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object that may be read as a schema: a reference can lead under any keyword."""
    return (node for _, node in _walk(schema))


def modernise(schema: Any) -> None:
    with _references_kept(schema):
        for node in [*subschemas(schema)]:
            _modernise(node)


def allow_nulls(schema: Any) -> None:
    """Put OpenAPI's `nullable: true` as JSON Schema puts it."""
    with _references_kept(schema):
        for node in [*subschemas(schema)]:
            if node.get("nullable") is True:
                _allow_null(node)


def _modernise(node: dict[str, Any]) -> None:
    node.pop("examples", None)
    for key in _REMARKS:
        if not isinstance(node.get(key), dict):
            node.pop(key, None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if leading := node.pop("items"):
            node["prefixItems"] = leading
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if "$recursiveRef" in node and "$ref" not in node:
        node["$ref"] = node.pop("$recursiveRef")
    if isinstance(name := node.get("$id"), str) and name.partition("#")[2]:
        del node["$id"]  # generators put the node's own pointer there
        if _ANCHOR.fullmatch(name):
            node["$anchor"] = name[1:]


def _allow_null(node: dict[str, Any]) -> None:
    del node["nullable"]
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


@contextlib.contextmanager
def _references_kept(schema: Any) -> Iterator[None]:
    """Each `$ref` follows its target, if that moves. zod points at where a schema first stood."""
    root = ToolSchema(schema)
    references = {node["$ref"] for node in subschemas(schema) if type(node.get("$ref")) is str}
    targets = {reference: root.target({"$ref": reference}) for reference in references}
    yield
    places = {id(node): place for place, node in _walk(schema)}
    moved = {
        reference: _pointer(places[id(target)])
        for reference, target in targets.items()
        if id(target) in places and root.target({"$ref": reference}) is not target
    }
    for node in subschemas(schema) if moved else ():
        if type(reference := node.get("$ref")) is str:
            node["$ref"] = moved.get(reference, reference)


def _walk(schema: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Each subschema, after its place: that of what holds it, and the steps from there."""
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), schema)]
    for place, node in waiting:
        if isinstance(node, list):
            waiting += (((place, index), each) for index, each in enumerate(node))
        elif isinstance(node, dict):
            yield place, node
            for key, value in node.items():
                if key in _BY_NAME and isinstance(value, dict):
                    waiting += (((place, key, name), each) for name, each in value.items())
                elif key not in _DATA and isinstance(value, dict | list):
                    waiting.append(((place, key), value))


def _pointer(place: tuple[Any, ...]) -> str:
    if not place:
        return "#"
    steps = (quote(str(step).replace("~", "~0").replace("/", "~1"), "$") for step in place[1:])
    return "/".join([_pointer(place[0]), *steps])
