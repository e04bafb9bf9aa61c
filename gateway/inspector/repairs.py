"""What each repair changed, in a sentence."""

from gateway.inspector.words import Sentence, sentence, where_they_differ
from gateway.tapes.tape import RecordedRepair
from parsers.events import Repair

_WROTE = "The model wrote `{written}`"
_LOST = "The model left out `{meant}`, and the turn was read as if it were there."
_NONSTANDARD = (
    _WROTE + "{within}, which is not how its format writes that. It was read as `{meant}`."
)
_NO_START = (
    "The model wrote the header `{written}` with no `<|start|>assistant` before it, and it was "
    "read as if that were there."
)

# The sentences for each kind of repair. `explain` takes the first whose fields all have values.
SENTENCES: dict[str, tuple[str, ...]] = {
    "unclosed_reasoning": (
        "The model began a call with `{written}` before any `{meant}`, and stopped after it. It "
        "was read as a call, and not as reasoning.",
    ),
    "repeated_marker": (
        _WROTE + ", with a part doubled or out of place. It was read as `{meant}`.",
        _WROTE + " once too often, and that copy was dropped.",
    ),
    "reopened_reasoning": (
        _WROTE + " after its answer had begun, and what follows was read as more reasoning.",
    ),
    "missing_opener": (
        _LOST,
        "The model began a call without the markup around it, and it was read as if it had that.",
    ),
    "missing_closer": (
        "The model never closed the value of `{parameter}`, so it was ended at the next tag.",
        _LOST,
    ),
    "spare_markup": (_WROTE + " where it closes nothing, and it was dropped.",),
    "broken_tag": (
        _WROTE + ", with a part lost, doubled or out of place. It was read as `{meant}`.",
        _LOST,
    ),
    "name_attribute": (
        "The model gave a name as an attribute, in `{written}`. It was read as `{meant}`.",
    ),
    "missing_arguments": (
        "The model wrote no arguments. The tool requires none, so they were read as `{meant}`.",
    ),
    "self_closed_call": (
        "The model closed the call within its own tag, `{written}`. It was read as a call with no "
        "arguments.",
    ),
    "other_syntax": ("The model wrote the call in JSON, where its format has tags.",),
    "round_brackets": ("The model put the arguments in round brackets, and not in `{meant}`.",),
    "quoted_arguments": (
        "The model wrote the arguments as a string, `{written}`. They were read as `{meant}`.",
    ),
    "wrapped_arguments": (
        "The model put the arguments inside a key that the tool does not have, `{written}`. They "
        "were read as `{meant}`.",
    ),
    "value_type": (
        _WROTE + " for `{parameter}`, which is not of the type in its schema. It was read as "
        "`{meant}`.",
        "The model wrote a value that is not of the type in its schema. It was read as `{meant}`.",
    ),
    "empty_value": (
        "The model gave the optional `{parameter}` the value `{written}`, which its schema cannot "
        "take. The parameter was left out.",
    ),
    "raw_input": (
        "The model wrote plain text, `{written}`, in place of arguments. It was read as `{meant}`.",
    ),
    "backslash": (
        _WROTE + "{within}, which is no escape in JSON. Each backslash in that string was read as "
        "itself, `{meant}`.",
    ),
    "trailing_comma": (
        "The model wrote a comma before a closing bracket{within}, and the comma was dropped.",
    ),
    "unbalanced_braces": (
        _WROTE + " where one brace ends the call. It was read as `{meant}`.",
        _LOST,
        _WROTE + " after the arguments had ended, and it was dropped.",
    ),
    "control_character": (
        "The model wrote a raw `{character}`{within}, which a JSON string cannot hold. It was read "
        "as `{meant}`, and any others in that string were escaped too.",
    ),
    "value_spelling": (_NONSTANDARD, _WROTE + ", in quotes that its format does not use."),
    "tool_name": (
        "The model named the tool `{written}`. It was read as `{meant}`, the one declared tool "
        "that fits.",
    ),
    "broken_header": (
        "The model wrote the header `{written}`, with parts lost, doubled or out of place. It was "
        "read as `{meant}`.",
        "The model wrote the header `{written}`, which begins no message of its own.",
    ),
    "missing_header": ("The model wrote text with no header, and it was read as the answer.",),
    "stray_text": (_WROTE + " between two messages, and it was dropped.",),
    "invented_message": (
        "With `{written}` the model began to speak for a tool or the user, which ended its turn.",
    ),
    "control_token": (_WROTE + ", a control token that has no place there, and it was dropped.",),
}


def explain(repair: Repair | RecordedRepair) -> Sentence:
    if repair.kind == "broken_header" and repair.written == repair.meant:
        return sentence(_NO_START, written=repair.written)  # `meant` leaves out the speaker
    written = repair.written.strip()
    values = {
        "written": written,
        "character": repair.written,
        "meant": repair.meant,
        "parameter": repair.parameter,
    }
    lacking = [f"{{{name}}}" for name, value in values.items() if not value]
    *choices, last = SENTENCES[repair.kind]
    template = next((each for each in choices if not any(name in each for name in lacking)), last)
    within = " in the value of `{parameter}`" if repair.parameter else ""
    # If only whitespace was wrong, quote the text with its whitespace.
    values["written"] = repair.written if written in ("", repair.meant.strip()) else written
    if "{written}" in template and "{meant}" in template:
        values["written"], values["meant"] = where_they_differ(values["written"], repair.meant)
    return sentence(template.replace("{within}", within), **values)
