"""Restates a JSON Schema where xgrammar would read it differently from a validator.

xgrammar drops the keywords beside a union, requires only the keys that `properties` lists, and
anchors a pattern at both ends. So `^https://` alone would allow no address at all.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", *DEFINITIONS)
_NESTED = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NOTES = ("title", "description", "default", "examples", "$schema", "nullable", *DEFINITIONS)
_REFERENCE = re.compile(r'"\$ref": "([^"]*)')
_MOST_COPIED = 4000  # characters, so that nested unions cannot double at each level
_LONGEST_PATTERN = 1000  # that is worth rewriting atom by atom

_ATOM = re.compile(r"\[\^?(?:\\.|[^\]\\])*\]?|\\.|.", re.DOTALL)
# What may stand beside a match: anything that needs no escape in JSON and begins no tag.
_FILLER = r'[^"\\\x00-\x1f<｜]*'


def references(schema: Any) -> list[str]:
    return _REFERENCE.findall(json.dumps(schema))


def restated(schema: Any) -> Any:
    """The same schema, in the terms that xgrammar follows."""
    # A reference into a union would not find its target once that has been merged.
    fixed = any("Of/" in path or "/properties/" in path for path in references(schema))
    return _restated(schema, merge=not fixed)


def _restated(schema: Any, merge: bool) -> Any:
    if isinstance(schema, list):
        return [_restated(item, merge) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    schema = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NESTED:
            schema[keyword] = _restated(value, merge)
        elif keyword in _BY_NAME and isinstance(value, Mapping):
            schema[keyword] = {name: _restated(each, merge) for name, each in value.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _anchored(pattern)
    for union in ("anyOf", "oneOf"):
        if isinstance(schema.get(union), list):
            return _distributed(schema, union) if merge else schema
    return _with_required(schema)


def _distributed(schema: dict[str, Any], union: str) -> dict[str, Any]:
    """The union, with the keywords beside it moved into each branch."""
    notes = {key: value for key, value in schema.items() if key in _NOTES}
    shared = {key: value for key, value in schema.items() if key not in (*_NOTES, union)}
    branches = schema[union]
    if not shared or not all(isinstance(each, Mapping) and "$ref" not in each for each in branches):
        return schema
    if len(json.dumps(shared)) * len(branches) > _MOST_COPIED:
        # The verdict checks what is left out. Branches with a type say more than what they share.
        return schema if any("type" in each for each in branches) else notes | shared
    return notes | {union: [_with_required(_merged(shared, each)) for each in branches]}


def _merged(shared: Mapping[str, Any], branch: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**shared, **branch}
    for keyword in shared.keys() & branch.keys():
        match keyword, shared[keyword], branch[keyword]:
            case "required", list(ours), list(theirs):
                merged[keyword] = [*ours, *(key for key in theirs if key not in ours)]
            case "properties", dict(ours), dict(theirs):
                merged[keyword] = ours | theirs
                for key in ours.keys() & theirs.keys():
                    if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
                        merged[keyword][key] = _merged(ours[key], theirs[key])
    return merged


def _with_required(schema: dict[str, Any]) -> dict[str, Any]:
    """An object whose `properties` list every key that it requires."""
    required, listed = schema.get("required"), schema.get("properties", {})
    is_plain = schema.get("type") == "object" and not schema.keys() & {"patternProperties", "allOf"}
    if not (is_plain and isinstance(required, list) and isinstance(listed, dict)):
        return schema
    other = schema.get("additionalProperties") or {}
    missing = {key: other for key in required if isinstance(key, str) and key not in listed}
    if not missing:
        return schema
    return {"additionalProperties": not listed, **schema, "properties": listed | missing}


def _anchored(pattern: str) -> str:
    atoms = _ATOM.findall(pattern)
    starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
    inner = atoms[starts : len(atoms) - ends]
    if not inner or (starts and ends) or "^" in inner or "$" in inner:
        return pattern
    return f"^{'' if starts else _FILLER}(?:{''.join(inner)}){'' if ends else _FILLER}$"


def unescaped_pattern(pattern: str) -> str:
    """A pattern for a value that no quote ends: its wildcards stop at DSML's marker.

    xgrammar loses its place when a token fits both by its id and by its bytes, and then the value
    cannot be closed. Its `.` would take the newline before Qwen's closer, too.
    """
    if len(pattern) > _LONGEST_PATTERN:
        return pattern
    return _ATOM.sub(lambda atom: _without_bar(atom[0]), pattern)


def _without_bar(atom: str) -> str:
    if atom not in (".", r"\S", r"\W", r"\D") and not atom.startswith("["):
        return atom
    try:
        fits = re.compile(atom, re.ASCII).fullmatch
    except re.error:
        return atom
    if not all(map(fits, "｜é中")):
        return atom
    refused = "".join(f"\\x{code:02x}" for code in range(0x80) if not fits(chr(code)))
    return f"[^{refused}｜]"
