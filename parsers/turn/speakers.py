"""Finds where a model has gone on to speak for the user or a tool, under its template's headers.

The reader ends a turn at the usual control tokens. Other headers are text that an honest answer
could have too, so cutting there might lose part of an answer. Such a turn is refused instead.
"""

import re
from collections.abc import Sequence

from parsers.reading.quoting import unquoted
from parsers.turn.transcript import Transcript


def made_up_header(transcript: Transcript, headers: Sequence[str], prefill: str) -> str | None:
    """The first of the headers that the model has written, and not quoted."""
    dropped = {each.written for each in transcript.repairs if each.kind == "control_token"}
    for header in headers:
        is_written = _has(transcript.reasoning, header) or _has(transcript.content, header, prefill)
        if is_written or any(token in header for token in dropped):
            return header.strip()
    return None


def _has(text: str, header: str, prefill: str = "") -> bool:
    """A newline at either end of a header says that a line begins or ends there."""
    core = header.strip()
    start = "^" if header.startswith("\n") else r"\b" * core[0].isalnum()
    end = "$" if header.endswith("\n") else r"\b" * core[-1].isalnum()
    found = re.finditer(start + re.escape(core) + end, prefill + text, re.MULTILINE)
    spans = (each.span() for each in found if each.end() > len(prefill))
    return any(unquoted(prefill + text, spans))
