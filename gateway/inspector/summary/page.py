"""Renders a summary as one self-contained HTML file.

The file lists every turn. A turn's own page is a hundred times the size of its row, so pages are
embedded only up to `ROOM`, failed turns first.
"""

import base64
import gzip
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from gateway.inspector.page import page_of, template
from gateway.inspector.story import Mark
from gateway.inspector.summary.digest import Digest
from gateway.inspector.summary.folder import spread
from gateway.inspector.summary.groups import AT_FAULT, FINE, Summary, for_shell, in_order, ranked
from gateway.inspector.view import view_of
from gateway.inspector.words import visible
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import TapeError

ROOM = 200_000  # tokens
PAGE_TOKENS = 300  # a page's fixed size, counted in tokens
PAGES_PER_PROCESS = 20
TABLE_ROWS = 6  # the others are folded away


def summary_page(summary: Summary, everything: bool = False) -> Iterator[str]:
    """The page in pieces, since with `everything` it may be very large."""
    places = range(len(summary.turns)) if everything else _those_that_fit(summary.turns)
    pages = spread(_packed, [summary.turns[place].path for place in places], PAGES_PER_PROCESS)
    script = (resources.files(__package__) / "page.js").read_text(encoding="utf-8")
    return template("summary/page.html").generate(
        summary=summary,
        name=visible(summary.folder.resolve().name or str(summary.folder)),
        turns=[_row(turn) for turn in summary.turns],
        pages=zip(places, pages, strict=True),
        packed=len(places),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        rows=TABLE_ROWS,
        fine=FINE,
        bad_marks=(Mark.FAILED, AT_FAULT),
        ranked=ranked,
        in_order=in_order,
    )


def _those_that_fit(turns: Sequence[Digest]) -> Sequence[int]:
    def urgency(place: int) -> tuple[bool, bool]:
        return Mark.FAILED not in turns[place].marks, not turns[place].marks

    places, room = [], ROOM
    for place in sorted(range(len(turns)), key=urgency):
        if (size := turns[place].tokens + PAGE_TOKENS) <= room:
            places.append(place)
            room -= size
    return places


def _packed(path: Path) -> str | None:
    try:
        page = page_of(view_of(open_tape(path), path.name))
    except TapeError:  # a gateway has since deleted it, to make room for newer ones
        return None
    return base64.b64encode(gzip.compress(page.encode(), 5, mtime=0)).decode()


def _row(turn: Digest) -> dict[str, Any]:
    row = {
        "time": turn.time,
        "verdict": turn.verdict,
        "marks": turn.marks,
        "model": turn.model,
        "request": turn.request,
        "tools": turn.tools,
        "repairs": sorted({kind for kind, _ in turn.repairs}),
        "tokens": turn.tokens,
        "notes": [(heading, *told.parts) for heading, told in turn.notes],
        "last": turn.last_words,
        "name": visible(turn.path.name),
        "path": for_shell(turn.path.absolute()),
    }
    return {key: value for key, value in row.items() if value}
