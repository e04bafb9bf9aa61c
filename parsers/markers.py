"""A format's markers, each as one character that no text can contain.

A marker that has its own token must not be confused with the same characters in ordinary tokens.
So the lexer sees that token as a lone surrogate, which decoding UTF-8 never gives, and a tag that
mixes text with a token is a plain string: `f"<{DSML}invoke"`. Where a vocabulary has no token for
a marker, its text is matched instead.
"""

import functools

_TEXTS: dict[int, str] = {}


@functools.cache
def marker(text: str) -> str:
    """The character that stands for this marker. Families that share a marker get the same."""
    code = 0xD800 + len(_TEXTS)
    if code > 0xDFFF:
        raise ValueError("one process cannot know more than 2,048 markers")
    _TEXTS[code] = text
    return chr(code)


def as_text(text: str) -> str:
    """The text with its markers written out."""
    return text.translate(_TEXTS)


# A vocabulary can have thousands of control tokens, so they get no character each. The lexer sees
# one as its text, with a marker in place of the opening bracket.
CONTROLS = (marker("<"), marker("["))

THINK_END = marker("</think>")
