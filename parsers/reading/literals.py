"""Values that are nearly JSON, as models write them between tags."""

import ast
import json
import re
import warnings

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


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
    if len({escaped in "\"'\\abfnrtuvx01234567" for escaped in _ESCAPE.findall(text)}) > 1:
        raise ValueError("some backslashes are escapes, and some are not")
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    return value
