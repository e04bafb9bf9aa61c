"""The fast path: what the lexer does with a token in running text, remembered.

Nearly every token of a turn only lengthens some reasoning, content or string. What it releases
depends on the mode and on the few characters held back before it, and on nothing else. So this is
a lazy DFA over tokens: a `Node` is one such state, with a table from token to released text and
next node. The tables fill as tokens are met and are shared by all turns, so in a warm process a
token costs one dictionary look-up.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, proxy

from parsers.markers import as_text
from parsers.reading.lexer import Mode, Spelling
from parsers.vocabulary import Vocabulary


@dataclass(eq=False, slots=True)
class Node:
    """A state of running text. The characters that it holds back all lie in the latest token."""

    mode: Mode | None
    held: str = ""
    behind: int = 0  # 1 if text is held, so that the next delta starts a token earlier
    silent: int = 0  # 1 if all of the latest token is held, so that the delta ends a token earlier
    steps: dict[int, tuple[str, "Node"]] = field(default_factory=dict)


CLOSED = Node(None)
"""The node of a parser whose every token needs the lexer."""


def _new_node(mode: Mode, held: str, silent: bool) -> Node:
    return Node(mode, held, int(bool(held)), int(silent))


class FastPath:
    """The nodes of one vocabulary, for one set of markers and stop tokens."""

    def __init__(self, vocabulary: Vocabulary, markers: str, stops: frozenset[int]) -> None:
        ids = {marker: vocabulary.markers.get(as_text(marker)) for marker in markers}
        self.marker_of = {token: marker for marker, token in ids.items() if token is not None}
        self.spelling = Spelling(marker for marker, token in ids.items() if token is None)
        self.stops = stops
        self._vocabulary = vocabulary
        self.node = functools.cache(_new_node)

    def reach(self, node: Node, tokens: Sequence[int], start: int) -> int:
        """The index of the first token from `start` on that needs the lexer."""
        for at in range(start, len(tokens)):
            step = node.steps.get(tokens[at]) or self._learn(node, tokens[at])
            if step is None:
                return at
            node = step[1]
        return len(tokens)

    def _learn(self, node: Node, token: int) -> tuple[str, Node] | None:
        is_plain = not (token in self.marker_of or token in self.stops)
        if node.mode is None or not is_plain or token in self._vocabulary.controls:
            return None
        try:
            piece = self._vocabulary.piece(token).decode()
        except UnicodeDecodeError:
            return None
        text = node.held + piece
        found = self.spelling.pattern(node.mode).match(text)
        if not piece or not found or found["marker"]:
            return None
        certain = found.end("text")
        if node.held and certain <= len(node.held):
            return None
        after = self.node(node.mode, text[certain:], not certain)
        step = node.steps[token] = node.mode.render(text[:certain]), after
        return step


_SHARED = WeakKeyDictionary[Vocabulary, Callable[[str, frozenset[int]], FastPath]]()


def shared_fast_path(vocabulary: Vocabulary, markers: str, stops: frozenset[int]) -> FastPath:
    """A vocabulary keeps its latest few, since a request can bring stop tokens of its own."""
    if vocabulary not in _SHARED:  # a strong reference would keep `_SHARED` from ever dropping it
        _SHARED[vocabulary] = functools.lru_cache(8)(functools.partial(FastPath, proxy(vocabulary)))
    return _SHARED[vocabulary](markers, stops)
