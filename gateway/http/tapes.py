"""`GET /v1/tapes/ID`: a failed turn's tape, or the inspector's page of it."""

import asyncio
import contextlib
import re
from pathlib import Path

from starlette.responses import HTMLResponse, Response

from gateway.errors import RequestError
from gateway.inspector.page import page_of
from gateway.inspector.view import view_of
from gateway.tapes.kept import KeptTapes
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import TapeError

TAPES = "/v1/tapes/"

_WANTS_HTML = re.compile(r"(^|,)\s*text/html\b(?![^,]*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)
_HEADERS = {
    "cache-control": "no-store",
    "vary": "accept",
    "x-content-type-options": "nosniff",
    # The page shows a model's text, on the origin where the playground has its key.
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
}


class TapeRoute:
    def __init__(self, kept: KeptTapes | None) -> None:
        self._kept = kept
        self._drawing = asyncio.Lock()  # one at a time: a long turn's page takes seconds of CPU

    async def respond(self, name: str, accept: str) -> Response:
        if self._kept is None:
            raise RequestError("No tapes are kept here: see --keep-failed.", None, "not_found")
        if path := self._kept.path(name):
            with contextlib.suppress(FileNotFoundError):
                if wants_html(accept):
                    async with self._drawing:
                        return HTMLResponse(await asyncio.to_thread(_page, path), headers=_HEADERS)
                headers = {**_HEADERS, "content-disposition": f'inline; filename="{name}.jsonl"'}
                data = await asyncio.to_thread(path.read_bytes)
                return Response(data, headers=headers, media_type="application/jsonl")
        message = "There is no such tape. Only the latest are kept, and only until a restart."
        raise RequestError(message, None, "not_found")


def wants_html(accept: str) -> bool:
    return bool(_WANTS_HTML.search(accept[:1024]))


def _page(path: Path) -> str:
    try:
        tape = open_tape(path)
    except TapeError:
        path.stat()  # raises FileNotFoundError if the tape was deleted meanwhile
        raise
    return page_of(view_of(tape, tape.header.request_id or path.name))
