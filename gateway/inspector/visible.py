"""Text from a model, a tape or an engine, made safe to show to a person.

Control characters can drive a terminal, and bidirectional ones can make any screen show text in
another order than it has. Each is replaced by its escape, so that it can be seen and does nothing.
"""

import unicodedata

_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # emoji and several scripts are spelled with these
_SYMBOLS = {"\n": "↵", "\t": "⇥"}


def visible(text: str) -> str:
    """`text` on one line, in characters that only print."""
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    if character in _JOINERS or unicodedata.category(character) not in _HIDDEN:
        return character
    return _SYMBOLS.get(character) or character.encode("unicode_escape").decode()
