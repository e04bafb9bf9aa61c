"""The playground, and the page that asks for the key and shows a failed turn's tape.

Each page is written as several files and served as one, so the browser fetches nothing else.
"""

import base64
import functools
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


class WebPage:
    """A page whose Content Security Policy lets only its own script run."""

    def __init__(self, html: str, module: str, *, any_style: bool, trusted_types: str) -> None:
        style, script = _read("style.css"), "\n".join(_modules(module, set()))
        self._html = _read(html).replace("/* style */", style).replace("/* script */", script)
        policy = (
            "default-src 'none'",
            "style-src " + ("'unsafe-inline'" if any_style else _digest(style)),
            f"script-src {_digest(script)}",
            "connect-src 'self'",
            "img-src data:",
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",  # no string can be assigned as markup,
            f"trusted-types {trusted_types}",  # except through a policy of this name
        )
        self._headers = {
            "content-security-policy": "; ".join(policy),
            "x-content-type-options": "nosniff",
            "cache-control": "no-cache",
        }

    def response(self, status: int = 200) -> Response:
        return Response(self._html, status, self._headers, "text/html")

    async def show(self, _: Request) -> Response:
        return self.response()


def pages() -> dict[str, WebPage]:
    """The pages, by path."""
    playground = WebPage("index.html", "conversation.js", any_style=False, trusted_types="'none'")
    return {"/": playground, "/inspector": tape_page()}


@functools.cache
def tape_page() -> WebPage:
    """Fetches a tape's view with the key. The view has inline styles, so the policy is looser."""
    return WebPage("tape.html", "tape.js", any_style=True, trusted_types="inspector")


def _modules(name: str, seen: set[str]) -> Iterator[str]:
    """The source of a module, after that of its imports. All end up in one scope, so no two
    modules may define the same name."""
    if name not in seen:
        seen.add(name)
        source = _read(name)
        for imported in _IMPORT.findall(source):
            yield from _modules(imported, seen)
        yield _IMPORT.sub("", source)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
