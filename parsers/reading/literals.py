"""Values that are nearly JSON, as models write them between tags.

Python reads them, and is not trusted: a text is refused if Python would lose or change any of it.
"""

import ast
import io
import json
import re
import tokenize
import warnings
from itertools import pairwise

from parsers.reading.mending import distinct

NUMBER = re.compile(r"[-+]?(?:[0-9]+(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_LEADING_ZERO = re.compile(r"0[0-9]")
_LOOSE_JSON = json.JSONDecoder(strict=False, object_pairs_hook=distinct)
_TWO_READINGS = frozenset("av01234567/\n")  # after a backslash, as in `C:\apps` or `\1`


def from_python(text: str) -> str | None:
    """The JSON for a loose number, a Python literal, or JSON with raw newlines in its strings."""
    if text.lower() in ("true", "false", "null"):
        return text.lower()
    for decode in (_LOOSE_JSON.decode, _literal):
        try:
            written = json.dumps(decode(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape can name half a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return None


class _LikeJson(ast.NodeTransformer):
    """Lets a Python literal spell its constants as JSON does, and refuses a repeated key."""

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        distinct([(ast.literal_eval(key), None) for key in node.keys if key])
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = node.id in ("true", "false", "null")
        return ast.Constant(json.loads(node.id)) if known else node


def _literal(text: str) -> object:
    if number := NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    escaped = set(_ESCAPE.findall(text))
    if escaped & _TWO_READINGS or len({each in "\"'\\bfnrtux" for each in escaped}) > 1:
        raise ValueError("some backslashes are escapes, and some are not")
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(_LikeJson().visit(ast.parse(text, mode="eval")))
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    if _loses_text(text):
        raise ValueError("a comment, strings with no comma between them, or grouped digits")
    return value


def _loses_text(literal: str) -> bool:
    """Whether Python would drop a comment, or read `["a" "b"]` as one item or `[1,000]` as two."""
    tokens = [*tokenize.generate_tokens(io.StringIO(literal, newline=None).readline)]
    if any(token.type == tokenize.NUMBER and _LEADING_ZERO.match(token.string) for token in tokens):
        return True
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return tokenize.COMMENT in kinds or (tokenize.STRING, tokenize.STRING) in pairwise(kinds)
