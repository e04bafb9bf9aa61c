"""Clients' JSON schemas: whether one is valid, and whether a value fits it.

A schema is a small program from a stranger. Here it can fetch nothing, and both questions have a
deadline. Either can be slow, so ask them in a thread.
"""

import json
from typing import Any

from gateway import limits
from gateway.json_text import json_bytes
from gateway.request.bounded_validator import BoundedValidator, Unchecked
from gateway.request.spellings import allow_nulls
from parsers.caches import Cache

# An agent sends the same tools on every turn. A validator is many times the size of its schema.
_VALIDATORS = Cache[tuple[BoundedValidator, int]]("validators", 64 << 20, lambda kept: kept[1])


def flaw(schema: object) -> str | None:
    """Why a value cannot be checked against this schema."""
    if (size := len(json_bytes(schema))) > limits.SCHEMA_BYTES:
        return f"it has {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
    try:
        _validator(json_bytes(without_nullable(schema)))
    except Unchecked as error:
        return str(error)
    return None


def violation(value: object, schema: object) -> str | None:
    """How a value breaks a schema, or None if it fits. Raises `Unchecked`."""
    return _validator(json_bytes(without_nullable(schema))).violation(value)


def without_nullable(schema: Any) -> Any:
    """The schema with OpenAPI's `nullable: true` put as JSON Schema puts it."""
    text = json_bytes(schema)
    if b'"nullable":true' not in text:
        return schema
    allow_nulls(schema := json.loads(text))
    return schema


def _validator(text: bytes) -> BoundedValidator:
    return _VALIDATORS.get(text, lambda: (BoundedValidator(text), 2048 + 24 * len(text)))[0]
