"""The markers of every format, each as one character that no text can contain.

A marker that has its own token must not be confused with the same characters in ordinary tokens.
So the lexer sees that token as a lone surrogate, which decoding UTF-8 never gives, and a tag that
mixes text with a token is a plain string: `f"<{DSML}invoke"`. Where a vocabulary has no token for
a marker, its text is matched instead.
"""

_TEXTS: dict[int, str] = {}


def _marker(text: str) -> str:
    code = 0xD800 + len(_TEXTS)
    _TEXTS[code] = text
    return chr(code)


def spell(text: str) -> str:
    """The text with its markers written out."""
    return text.translate(_TEXTS)


THINK = _marker("<think>")
THINK_END = _marker("</think>")

TOOL_CALL = _marker("<tool_call>")
TOOL_CALL_END = _marker("</tool_call>")

CALLS_BEGIN = _marker("<｜tool▁calls▁begin｜>")
CALLS_END = _marker("<｜tool▁calls▁end｜>")
CALL_BEGIN = _marker("<｜tool▁call▁begin｜>")
CALL_END = _marker("<｜tool▁call▁end｜>")
SEPARATOR = _marker("<｜tool▁sep｜>")

DSML = _marker("｜DSML｜")

START = _marker("<|start|>")
CHANNEL = _marker("<|channel|>")
CONSTRAIN = _marker("<|constrain|>")
MESSAGE = _marker("<|message|>")
END = _marker("<|end|>")
