"""An engine's reason for a failure, with whatever it quotes of the turn cut out.

The reason goes into logs, traces and tapes, none of which may hold a prompt. Engines quote in many
ways, so the reason's words are searched for in the turn's own text. One or two plain words cannot
be told from the engine's own, so they stay unless they are in quotation marks.
"""

import re

from engine_adapter.errors import shortened
from gateway.turn.turn import Turn

CUT = "[...]"
SHORTEST_RUN = 12  # characters; shorter runs occur in any long prompt by chance
LONGEST = 600  # characters that are kept, and so searched for

# Token ids, images, and characters written as numbers.
_DATA = re.compile(
    r"\d++(?:[,\s]++\d++){2,}|data:\S+|[A-Za-z0-9+/=]{48,}|(?:\\[xuU][0-9a-fA-F]{2}\w*+)++"
)
_QUOTED = re.compile(r"""(?<!\w)b?(['"`])((?:\\.|[^\\]|\\\Z)*?)(?:\1(?!\w)|\Z)""", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,47}|[\w./-]{1,200}\.py", re.ASCII)
# How a text is spelled in a string literal, and in a tokenizer's pieces.
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\"": '"', r"\'": "'", "\\\\": "\\"}
_ESCAPES |= {"Ġ": " ", "▁": " ", "Ċ": "\n"}
_ESCAPED = re.compile("|".join(map(re.escape, _ESCAPES)))
_WORD = re.compile(rf"{_ESCAPED.pattern}|[^\WĠĊ]+")
_RARE = re.compile(r"[^\x00-\x7f]|(?=\w{6})\w*\d")


def has_engines_words(turn: Turn) -> bool:
    return any(failure.said for leg in turn.legs for failure in leg.failures)


def settle_reasons(turn: Turn) -> None:
    """Add what engines said to the reasons of a finished turn. It decodes the whole prompt."""
    plan, decode = turn.plan, turn.plan.vocabulary.decode
    sent = [plan.sampling.cache_salt or "", *plan.sampling.bad_words]
    sent += [plan.grammar.whole] if plan.grammar else []
    text = "\n".join([decode(plan.prompt), decode(turn.bursts.tokens), *sent])
    for failure in (failure for leg in turn.legs for failure in leg.failures if failure.said):
        failure.reason += f" It said: {without_quotations(failure.said, text)}"
        failure.said = ""


def without_quotations(said: str, text: str) -> str:
    def quoted(found: re.Match[str]) -> str:
        # A quotation may be escaped or shortened, so only a field's or a file's name is looked up.
        return found[0] if _NAME.fullmatch(found[2]) and found[2] not in text else CUT

    def occurs(run: str) -> bool:
        plain = _ESCAPED.sub(lambda found: _ESCAPES[found[0]], run)
        return run in text or (plain != run and plain in text)

    # Shorten last, or a quotation could lose its opening mark and go unnoticed.
    said = shortened(_QUOTED.sub(quoted, _DATA.sub(CUT, said)), LONGEST)
    words = [word.span() for word in _WORD.finditer(said)]
    kept, done, first = [], 0, 0
    while first < len(words):
        start, last = words[first][0], first
        while last < len(words) and occurs(said[start : words[last][1]]):
            last += 1
        run = said[start : words[last - 1][1]] if last > first else ""
        if len(run) >= SHORTEST_RUN or _RARE.search(run):
            kept += [said[done:start], CUT]
            done, first = start + len(run), last
        else:
            first += 1
    return "".join([*kept, said[done:]])
