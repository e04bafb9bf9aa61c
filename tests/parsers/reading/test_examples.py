"""A call that the text on both sides encloses may be an example."""

import pytest

from tests.parsers.folding import THINK_FORMATS, Result, encode, fold, parser_for, read
from tests.support.turns import WEATHER, calls_text, stop

pytestmark = pytest.mark.parametrize("format", THINK_FORMATS)


def around(format, text):
    return text.replace("CALL", calls_text(format, [WEATHER]).strip()) + stop(format)


@pytest.mark.parametrize(
    "text",
    [
        "Use **CALL** here.",
        "Use CALL to get the weather.",
        "A call looks like CALL. That is all.",
        "A call (such as CALL) is markup.",
        'Write:"CALL" there.',
        '它写"CALL"即可。',
        "它写『CALL』。",
        "```markdown\n# Calls\n```\nCALL\n```\n```\nThat is the file.",
        "**Example:**```xml\nUser: Hi\nCALL\nTool: Dry\n```\nThat is all.",
        "Example:```\nCALL\n```",
    ],
)
def test_an_enclosed_call_is_neither_run_nor_written_again(format, text):
    assert read(format, around(format, text)).verdict == "malformed_tool_call"
    parser = parser_for(format)
    calls = fold(parser.feed(encode(format, around(format, text))) + parser.finish("stop")).calls
    assert not calls[parser.resume_point(len(calls) - 1).calls].name


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("**Step 1:**", "**Step 2:** wait."),
        ("Checking:", "...and then I will know."),
        ("It gave:\n```\nNone\n```", "Then:\n```python\nx = 1\n```"),
        ("好的", "请稍等。"),
    ],
)
def test_a_call_between_two_texts_is_run(format, before, after):
    result = read(format, around(format, f"{before}\nCALL\n{after}"))
    assert result == Result("", f"{before}\n{after}", [WEATHER])
