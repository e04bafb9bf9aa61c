"""Values that are nearly JSON, as models write them between tags."""

import ast
import io
import json
import re
import tokenize
import warnings
from itertools import pairwise

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_TWO_READINGS = frozenset("av01234567/\n")  # after a backslash, as in `C:\apps` or `\1`


def from_python(text: str) -> str | None:
    """The JSON for a loose number, a Python literal, or JSON with raw newlines in its strings."""
    if text.lower() in ("true", "false", "null"):
        return text.lower()
    for decode in (json.JSONDecoder(strict=False).decode, _literal):
        try:
            written = json.dumps(decode(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape can name half a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return None


class _JsonConstants(ast.NodeTransformer):
    """Lets a Python literal spell its constants as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = node.id in ("true", "false", "null")
        return ast.Constant(json.loads(node.id)) if known else node


def _literal(text: str) -> object:
    if number := _NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    escaped = set(_ESCAPE.findall(text))
    if escaped & _TWO_READINGS or len({each in "\"'\\bfnrtux" for each in escaped}) > 1:
        raise ValueError("some backslashes are escapes, and some are not")
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    if _loses_text(text):
        raise ValueError("a comment, or strings with no comma between them")
    return value


def _loses_text(literal: str) -> bool:
    """Whether Python would drop a comment, or read `["a" "b"]` as one string."""
    tokens = tokenize.generate_tokens(io.StringIO(literal, newline=None).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return tokenize.COMMENT in kinds or (tokenize.STRING, tokenize.STRING) in pairwise(kinds)
