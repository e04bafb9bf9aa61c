"""Finds the headers that a chat template gives the user's turn and a tool's result."""

import re
from collections.abc import Collection

from parsers.conversation import Message
from parsers.fitting.samples import Samples
from parsers.markers import as_text, marker
from parsers.prompts.conventions import CALL, RESULT, ROUND
from parsers.reading.control import is_known_header
from parsers.vocabulary import Vocabulary

_ANSWER, _QUESTION = Message("assistant", "sample-answer"), Message("user", "sample-question")
_VARIES = re.compile(rf"\d|{CALL.name}|{CALL.id}")
_WORDED_LINE = re.compile(r"(\n?) *(.*(?:[^\W_]|[\ud800-\udfff]).*\n?)")


def speakers(samples: Samples, vocabulary: Vocabulary, stops: Collection[str]) -> list[str]:
    """Those that have no control token at which the reader ends a turn in any case."""
    ends = "".join(map(marker, stops))
    # Some templates write more before the last question, so another one follows.
    talk = samples.after_question([_ANSWER, _QUESTION, _ANSWER, Message("user", "Next.")], True)
    user = re.search(f"(?s){_ANSWER.content}(.*?){_QUESTION.content}", talk)
    loop = samples.after_question(ROUND[1:], True)
    tool = ends and re.search(f"([{ends}][^{ends}]*?){RESULT.content}", loop)
    gaps = [user[1]] if user and not _has_known_header(user[1]) else []
    gaps += [tool[1]] if tool and not _has_known_header(tool[1][0]) else []
    return [*dict.fromkeys(filter(None, (_header(gap, ends, vocabulary) for gap in gaps)))]


def _header(gap: str, stops: str, vocabulary: Vocabulary) -> str:
    """The first line after any stop token, up to a number or a name, and its newlines."""
    gap = re.sub(rf"(?s)\A.*?(\n?)[{stops}]+", r"\1", gap) if stops else gap
    line = _WORDED_LINE.search(_VARIES.split(gap)[0])
    if not line or _has_known_header(line[2]):
        return ""
    # A token that is read as text, as MiniMax's is, is a header wherever it stands.
    plain = (text for text, token in vocabulary.markers.items() if token not in vocabulary.controls)
    tokens = (each for each in plain if len(each) > 2 and not each[0].isalnum())
    header = as_text(line[2]).rstrip(" ")
    return next(filter(header.startswith, tokens), line[1] + header)


def _has_known_header(marked: str) -> bool:
    return any(is_known_header(as_text(character)) for character in marked)
