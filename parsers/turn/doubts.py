"""What the text of a turn shows that the model may not have meant.

These checks read the transcript, which has just what the client gets, up to any stop string.
"""

import re

from parsers.description import FormatDescription
from parsers.reading.lookalikes import doubt_of
from parsers.reading.quoting import unquoted, with_code_closed
from parsers.turn.transcript import Transcript


def doubt_about_calls(transcript: Transcript, format: FormatDescription) -> str | None:
    """The reader's own last check, for a turn that has ended before the reader came to that."""
    calls, repairs = transcript.calls, transcript.repairs
    is_made_up = any(each.kind == "invented_message" for each in repairs)
    if not calls or not (_is_cut(transcript) or is_made_up):
        return None
    closer = None if format.has_messages else format.reasoning.close.strip()
    strays = (each for each in repairs if (each.kind, each.written) == ("repeated_marker", closer))
    drafts = (sum(call.start < stray.start for call in calls) for stray in strays)
    parts = [part.strip("\n") for part in transcript.content_parts()]
    if transcript.stop_string is None and not is_made_up and parts[-1].endswith("```"):
        parts[-1] += "text"  # the limit may have come between a fence and its language
    return doubt_of(parts, len(calls), next(filter(None, drafts), 0))


def made_up_header(transcript: Transcript, format: FormatDescription, prefill: str) -> str | None:
    """The first of the format's `speakers` that the model has written, and not quoted.

    The reader ends a turn at the usual control tokens. These headers are text that an honest answer
    could have too, so the turn is refused instead, or a part of that answer would be lost.
    """
    if not format.speakers:
        return None
    dropped = {each.written for each in transcript.repairs if each.kind == "control_token"}
    reasoning, answer = transcript.reasoning, prefill + transcript.content
    if _is_cut(transcript):
        reasoning, answer = with_code_closed(reasoning), with_code_closed(answer)
    for header in format.speakers:
        is_written = _has(reasoning, header, 0) or _has(answer, header, len(prefill))
        if is_written or any(token in header for token in dropped):
            return header.strip()
    return None


def _is_cut(transcript: Transcript) -> bool:
    finish = transcript.finish
    return transcript.stop_string is not None or (finish is not None and finish.reason == "length")


def _has(text: str, header: str, after: int) -> bool:
    """A newline at either end of a header says that a line begins or ends there."""
    core = header.strip()
    start = "^" if header.startswith("\n") else r"\b" * core[0].isalnum()
    end = "$" if header.endswith("\n") else r"\b" * core[-1].isalnum()
    found = re.finditer(start + re.escape(core) + end, text, re.MULTILINE)
    return any(unquoted(text, (each.span() for each in found if each.end() > after)))
