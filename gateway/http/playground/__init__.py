"""The page at `/`. It is written as three files and served as one, so it loads nothing."""

import base64
import hashlib
from importlib.resources import files


def playground() -> tuple[str, dict[str, str]]:
    """The page and its headers. They let only its own style and script run, known by digest."""
    page, style, script = (
        files(__name__).joinpath(name).read_text(encoding="utf-8")
        for name in ("index.html", "style.css", "script.js")
    )
    page = page.replace("/* style.css */", style).replace("/* script.js */", script)
    policy = (
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # no string can be assigned as markup
    )
    return page, {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
