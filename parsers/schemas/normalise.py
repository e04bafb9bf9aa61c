"""Rewrites a schema in the keywords of draft 2020-12, so that no other code has to know others.

Real schemas mix drafts and OpenAPI, whatever their `$schema` says. To check one under an older
draft would ignore its newer keywords in silence, so the old keywords are brought up to date.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from parsers.json_text import json_bytes

_BY_NAME = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependencies"),
)
_DATA = ("const", "enum", "default", "example", "examples", "dependentRequired")
_OLD_KEYWORD = re.compile(
    rb'"(?:nullable":true|items":\[|exclusiveM(?:in|ax)imum":[tf]|\$recursiveRef"|\$id")'
)
_ANCHOR = re.compile(r"#[A-Za-z_][-\w.]*", re.ASCII)


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object that may be read as a schema: a reference can lead under any keyword."""
    return (node for _, node in _walk(schema))


def normalised(schema: Any) -> Any:
    """The schema itself if it has no old keyword, and otherwise a rewritten copy."""
    if not _OLD_KEYWORD.search(text := json_bytes(schema)):
        return schema
    nodes = [*subschemas(schema := json.loads(text))]
    references = {node["$ref"] for node in nodes if type(node.get("$ref")) is str}
    targets = {reference: resolve(reference, schema) for reference in references}
    for node in nodes:
        _update_draft(node)
        if node.get("nullable") is True:
            _allow_null(node)
    _follow_targets(schema, targets)
    return schema


def resolve(reference: object, root: Any) -> Any:
    """What a `$ref` points to within the schema `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            is_index = step.isdecimal() and len(step) < 10 and int(step) < len(node)
            node = node[int(step)] if is_index else None
        elif isinstance(node, Mapping):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node


def _update_draft(node: dict[str, Any]) -> None:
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
    """Put OpenAPI's `nullable: true` as JSON Schema puts it."""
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


def _follow_targets(schema: Any, targets: Mapping[str, Any]) -> None:
    """Point each `$ref` at where its target has moved. zod refers to where a schema first stood."""
    places = {id(node): place for place, node in _walk(schema)}
    moved = {
        reference: _pointer(places[id(target)])
        for reference, target in targets.items()
        if id(target) in places and resolve(reference, schema) is not target
    }
    for node in subschemas(schema) if moved else ():
        if type(reference := node.get("$ref")) is str:
            node["$ref"] = moved.get(reference, reference)


def _walk(schema: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Each subschema with its place, which is its parent's place and then the keys from there."""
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
