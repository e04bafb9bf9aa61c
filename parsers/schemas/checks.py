"""Whether a client's schema or answer pattern is valid, and whether a value fits it.

A schema is a small program from a stranger. Here it can fetch nothing, and each question has a
deadline. Any of them can be slow, so a server asks them in a thread.
"""

from parsers.caches import DigestCache
from parsers.conversation import AnswerPattern
from parsers.json_text import json_bytes
from parsers.schemas import regex
from parsers.schemas.validator import BoundedValidator, Unchecked

SCHEMA_BYTES = 256 << 10  # of one schema or pattern that is enforced

# An agent sends the same tools on every turn. A validator is many times the size of its schema.
_VALIDATORS = DigestCache[tuple[BoundedValidator, int]](
    "validators", 64 << 20, lambda kept: kept[1], slow=True
)


def flaw(schema: object) -> str | None:
    """Why a value cannot be checked against this schema."""
    if too_large := _too_large(schema):
        return too_large
    try:
        _validator(schema)
    except Unchecked as error:
        return str(error)
    return None


def violation(value: object, schema: object) -> str | None:
    """How a value breaks a schema, or None if it fits. Raises `Unchecked`."""
    return _validator(schema).violation(value)


def pattern_flaw(pattern: AnswerPattern) -> str | None:
    """Why an answer cannot be checked against this pattern, or could never match it."""
    if too_large := _too_large(pattern):
        return too_large
    match pattern:
        case {"choice": choices} if any(not c.strip() or c[0] == "\n" for c in choices):
            return "an answer cannot be blank, or begin with a newline"
        case {"regex": source} if "\0" in source:
            return r"it holds a NUL, which has to be written \x00"
        case {"regex": str(source)}:  # alone too, since brackets around `a)(b` would make it valid
            return flaw({"pattern": source}) or flaw(anchored(source))
        case {"grammar": str(source)} if "::=" not in source:
            return "it has to be GBNF, with rules such as root ::= ..., and not Lark"
    return None


def anchored(source: str) -> dict[str, str]:
    """A schema for the texts that xgrammar takes a regex to match. Its dot is any character."""
    dotted = "".join(r"[\s\S]" if token == "." else token for token in regex.tokens(source))
    return {"pattern": f"^(?:{dotted})$"}


def _too_large(value: object) -> str | None:
    size = len(json_bytes(value))
    return (
        f"it has {size:,} bytes, and the limit is {SCHEMA_BYTES:,}" if size > SCHEMA_BYTES else None
    )


def _validator(schema: object) -> BoundedValidator:
    text = json_bytes(schema)
    return _VALIDATORS.get(text, lambda: (BoundedValidator(text), 2048 + 24 * len(text)))[0]
