"""Whether a call that was written again can stand in for the one that could not be read."""

import json
import re

from gateway.turn.transcript import Call
from parsers.reading.mending import members, strings

# A quote or a tag, and then more text, where the rest of the call should have come.
_GOES_ON = re.compile(r'(?:"|(?:\\n)?<[^<>]{1,32}>)(?:\s|\\n)*[^\s,:}\]"<\\]')


def stands_in_for(new: Call, old: Call) -> bool:
    """It has to call the same tool, and none of its strings may have been emptied or cut short.

    A model that forgets to escape a quote may forget it again. The grammar then takes that quote
    for the end of the string, and forces a sound call with half a value.
    """
    emptied = (key for key, value in members(new.arguments) or () if value == '""')
    had_text = (re.search(rf'"{re.escape(key)}": ?"[^"]', old.arguments) for key in emptied)
    if new.name != old.name or any(had_text):
        return False
    return not any(_is_cut_from(old.arguments, string) for string in strings(new.arguments))


def _is_cut_from(written: str, string: str) -> bool:
    if not string:
        return False
    spellings = {json.dumps(string, ensure_ascii=escapes)[:-1] for escapes in (False, True)}
    return any(
        _GOES_ON.match(written, found.end())
        for spelling in spellings
        for found in re.finditer(rf"(?<=[:,\[\s]){re.escape(spelling)}", written)
    )
