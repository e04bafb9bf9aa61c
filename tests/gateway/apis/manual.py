"""The code blocks of the pages in docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"
USUAL_URL = "http://127.0.0.1:8000"


def blocks(page):
    """Each fenced block of a page: the heading above it, its language and its text."""
    heading = None
    pattern = r"^#+ ([^\n]*)$|^```(\w*)\n(.*?)^```$"
    for found in re.finditer(pattern, (DOCS / page).read_text(), re.MULTILINE | re.DOTALL):
        if found[1]:
            heading = found[1]
        else:
            yield heading, found[2], found[3]


def block(page, heading, language, service):
    """The one such block, pointed at a running gateway."""
    (text,) = (text for *place, text in blocks(page) if place == [heading, language])
    return text.replace(USUAL_URL, service.url)
