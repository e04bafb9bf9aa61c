"""Control tokens: those that lay out a prompt, and that are no part of the format being read.

A control token is text only if it is quoted, or stands as a word within a sentence. Otherwise one
that opens another speaker's turn ends this turn, and any other is dropped.
"""

import re

from parsers.events import Content
from parsers.reading.call import refuse
from parsers.reading.lexer import Step
from parsers.reading.quoting import is_set_off, read_quotation, stands_as_word
from parsers.reading.state import ReadState

# Tokens that the name of a role follows.
_HEADER = re.compile(
    r"<\|(?:(?:ifm\|)?im_start|start_of_role|start_header_id|im_assistant)\|>"
    r"|<\|turn>|<seed:bos>|<beginning_of_sentence>"
)
_OF_CALLS = re.compile(r"tool.?call", re.IGNORECASE)  # those of another format
_OWN_ROLES = ("assistant", "model", "ai")
_OWN_SPEAKER = ("<|assistant|>", "<｜Assistant｜>")
# The number of a list's item ends no sentence.
_BETWEEN_SENTENCES = re.compile(r"\s*|(?!\s*\d+\. \Z).*[.!?\u3002\uff01\uff1f]\s*")
OTHER_SPEAKER = re.compile(
    r"<[|｜]?(?:im_|hy_|message_|begin[▁_])?(?:user|sys|system|developer|observation|latest_reminder"
    r"|(?<=message_)tool|tool_responses?|tool▁outputs?▁begin)(?:_start|_token|:\w+)?[|｜]?>"
    r"|\[(?:INST|TOOL_RESULTS)\]",
    re.IGNORECASE,
)


def is_known_header(token: str) -> bool:
    """Whether this token begins a turn, in whatever format."""
    return bool(_HEADER.fullmatch(token) or OTHER_SPEAKER.fullmatch(token))


def read_control(state: ReadState, start: int) -> Step[bool]:
    """Read the control token at the cursor. True if an answer may begin anew after it.

    `start` is where the unreleased whitespace before the token begins.
    """
    lexer, prose, phase, at = state.lexer, state.phase_prose, state.phase, state.lexer.offset
    assert phase is not None
    prose.catch_up(lexer.text(start))
    token = lexer.take_token()
    is_header, opens_turn = bool(_HEADER.fullmatch(token)), is_known_header(token)
    is_shown = phase is Content and is_set_off(prose) and prose.line[-1:] in (" ", "\t", "")
    is_in_sentence = not _BETWEEN_SENTENCES.fullmatch(prose.line)
    is_text = (is_shown and not opens_turn) or (yield from read_quotation(prose, lexer))
    state.begin_markup()
    if is_text or (is_in_sentence and (yield from stands_as_word(prose, lexer, state.tools))):
        state.begin_text(phase)
        state.release_as_text(start)
        return False

    is_own = token in _OWN_SPEAKER or bool(is_header and (yield from lexer.accept(*_OWN_ROLES)))
    if opens_turn and not is_own:
        yield from state.drop_invented_turn(at)
        return True
    if is_own:
        yield from lexer.accept("\n")
    state.begin_text(phase)
    if state.reads_calls and phase is Content and _OF_CALLS.search(token):
        refuse(state, "it has the markers of another format", at)
    state.repair("control_token", at)
    begins_anew = is_own or not prose.last_line
    if start < at and not (begins_anew and phase is Content):
        state.say(start, at)
    state.settle(state.position)
    return begins_anew
