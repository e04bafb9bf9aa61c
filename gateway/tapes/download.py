"""Fetches a kept tape from a gateway, by the link that an error gives."""

import re
from pathlib import Path
from urllib.parse import unquote

import httpx

from gateway import limits
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import Tape, TapeError

TIMEOUT = 30  # seconds

# The playground's link has the tape's path in its query.
_LINK = re.compile(r"(?P<base>[^?#]*?)(?:/inspector\?tape=)?/+v1/tapes/(?P<id>[\w-]+)(?:#.*)?")
_EXAMPLE = "http://127.0.0.1:8000/v1/tapes/ID"


def is_link(source: str) -> bool:
    return source.lower().startswith(("http://", "https://", "/v1/tapes/"))


def download(link: str, api_key: str | None) -> Tape:
    """The key goes only to a tape's URL: no other is fetched, and no redirect is followed."""
    found = _LINK.fullmatch(unquote(link))
    if not (found and found["base"]):
        raise TapeError(f"give the gateway's address and then the error's tape, as in {_EXAMPLE}")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise TapeError("the API key is not printable ASCII")
    headers = {"x-api-key": api_key.strip()} if api_key else {}
    url = f"{found['base']}/v1/tapes/{found['id']}"
    try:
        with httpx.stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
            if not response.is_success:
                raise TapeError(_refusal(response.status_code, bool(api_key)))
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > limits.KEPT_BYTES:
                    raise TapeError("the answer is larger than any tape that a gateway keeps")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise TapeError(f"cannot fetch the tape: {str(error) or type(error).__name__}") from None
    return open_tape(Path(found["id"]), bytes(data))


def _refusal(status: int, has_key: bool) -> str:
    match status:
        case 401 if has_key:
            return "the gateway refuses that API key"
        case 401:
            return "the gateway wants its API key: set BURSTGATE_API_KEY, or give --api-key"
        case 404:
            return "the gateway has no such tape. It keeps only the latest, and only until it exits"
    return f"cannot fetch the tape: the server answered {status}"
