"""What an answer has to match where it is not JSON: a choice, a regex or a grammar.

As with a schema, both questions are bounded and can be slow, so ask them in a thread.
"""

import re

from gateway import limits
from gateway.json_text import json_bytes
from gateway.request.schemas import flaw, violation
from parsers.conversation import AnswerPattern

_DOTS = re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]?|\.", re.DOTALL)  # and what may hide one


def pattern_flaw(pattern: AnswerPattern) -> str | None:
    """Why an answer cannot be checked against this pattern, or could never match it."""
    if (size := len(json_bytes(pattern))) > limits.SCHEMA_BYTES:
        return f"it has {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
    match pattern:
        case {"choice": choices} if any(not c.strip() or c[0] == "\n" for c in choices):
            return "an answer cannot be blank, or begin with a newline"
        case {"regex": regex} if "\0" in regex:
            return r"it holds a NUL, which has to be written \x00"
        case {"regex": str(regex)}:  # alone too, since brackets around it could mend it
            return flaw({"pattern": regex}) or flaw(_whole(regex))
        case {"grammar": str(grammar)} if "::=" not in grammar:
            return "it has to be GBNF, with rules such as root ::= ..., and not Lark"
    return None


def mismatch(answer: str, pattern: AnswerPattern, is_cut: bool = False) -> str | None:
    """How an answer fails a pattern, or None if it matches. Raises `Unchecked`."""
    match pattern:
        case {"regex": str(regex)}:
            return violation(answer, _whole(regex)) and "it does not match the regex"
        case {"grammar": _}:  # only the engine knows, so no leg runs without it
            return "it may be incomplete" if is_cut else None
    return None if answer in pattern["choice"] else "it is not one of the choices"


def _whole(regex: str) -> dict[str, str]:
    """To xgrammar, a dot is any character at all."""
    dotted = _DOTS.sub(lambda found: r"[\s\S]" if found[0] == "." else found[0], regex)
    return {"pattern": f"^(?:{dotted})$"}
