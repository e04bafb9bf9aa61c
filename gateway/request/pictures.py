"""Checks a client's picture, by decoding all of it as the engine will.

An engine that meets a broken picture refuses the whole request, on this turn and every later one.
An agent sends each picture again on every turn, so what was found is remembered by a digest.

`check_picture` only looks a picture up. For a new one it raises `NewPictures`, and the request
then waits for `Decoders` without holding a thread, and is prepared again.
"""

import asyncio
import base64
import hashlib
import json
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from cachetools import LRUCache

from gateway import limits
from gateway.errors import TurnError

_REMEMBERED = 16384  # findings, of some 300 bytes each
_DECODER = Path(__file__).with_name("picture_decoder.py")
_MOST_MEMORY, _MOST_SECONDS = limits.PICTURE_DECODERS[-1]
_FAULTS = {
    "pixels": f"it has more than {limits.PICTURE_PIXELS:,} pixels",
    "memory": f"it needs more than {_MOST_MEMORY >> 20} MiB to decode",
    "time": f"it takes more than {_MOST_SECONDS} seconds to decode",
    "format": "it is not a PNG, JPEG, WebP, GIF or BMP",
    "damage": "it is damaged or cut short",
}
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)

_Key: TypeAlias = tuple[str | None, bytes]  # the request's salt, and the URL's digest


class Unfit(Exception):
    """A picture cannot be shown. The message is the end of a sentence, and quotes none of it."""


@dataclass(frozen=True, slots=True)
class SoundPicture:
    url: str = field(repr=False)  # with the true media type and standard base64, as engines need
    digest: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class NewPicture:
    key: _Key
    data: bytes = field(repr=False)
    is_standard: bool  # whether its URL has standard base64


class NewPictures(Exception):
    def __init__(self, pictures: Sequence[NewPicture]) -> None:
        self.pictures = pictures


@dataclass(frozen=True, slots=True)
class _Finding:
    media_type: str
    size: tuple[int, int]
    is_standard: bool


_findings: LRUCache[_Key, _Finding | str] = LRUCache(_REMEMBERED)
_lock = threading.Lock()


def check_picture(url: str, salt: str | None = None) -> SoundPicture:
    """Raises `Unfit` or `NewPictures`. Findings are kept apart by `salt`, as in other caches."""
    if url[:5].lower() != "data:":
        raise Unfit("it has to be sent as a data: URL or base64, since no link or file is fetched")
    digest = hashlib.sha256(url.encode()).digest()
    with _lock:
        finding = _findings.get((salt, digest))
    if finding is None:
        data = _data(url)
        if len(data) > limits.PICTURE_BYTES:
            raise Unfit(f"it has more than {limits.PICTURE_BYTES:,} bytes")
        is_standard = url.partition(",")[2] == base64.b64encode(data).decode()
        raise NewPictures([NewPicture((salt, digest), data, is_standard)])
    if isinstance(finding, str):
        raise Unfit(finding)
    header = f"data:{finding.media_type};base64,"
    if not (finding.is_standard and url.startswith(header)):
        url = header + base64.b64encode(_data(url)).decode()
    return SoundPicture(url, int.from_bytes(digest[:8]), *finding.size)


def _data(url: str) -> bytes:
    """Line breaks, URL-safe letters and missing padding are how common tools write base64."""
    header, _, payload = url.partition(",")
    with suppress(ValueError):
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")
    raise Unfit("it is not valid base64")


class Decoders:
    """A small process tries each picture first, so that costly pictures delay only each other."""

    def __init__(self) -> None:
        self._processes = [_Process(*bounds) for bounds in limits.PICTURE_DECODERS]

    async def decode(self, pictures: Sequence[NewPicture]) -> None:
        """Afterwards `check_picture` knows these. Cancelling this stops the decoding at once."""
        for picture in pictures:
            for process in self._processes:
                async with process.lock:
                    if picture.key in _findings:  # another request had the same picture
                        break
                    answer = await process.examine(picture.data)
                    # Libraries report a failed allocation as damage, so that is tried again too.
                    is_last = process is self._processes[-1]
                    if is_last or answer.get("fault") not in ("memory", "time", "damage"):
                        _remember(picture, answer)
                        break

    async def aclose(self) -> None:
        for process in self._processes:
            await process.stop()


def _remember(picture: NewPicture, answer: dict[str, Any]) -> None:
    with _lock:
        if "fault" in answer:
            _findings[picture.key] = _FAULTS[answer["fault"]]
        else:
            _findings[picture.key] = _Finding(answer["type"], answer["size"], picture.is_standard)


class _Process:
    """A `picture_decoder` that is started when it is first needed. Hold `lock` to use it."""

    def __init__(self, memory: int, seconds: int) -> None:
        self.lock = asyncio.Lock()
        self._limits = [*map(str, (memory, limits.PICTURE_PIXELS, seconds))]
        self._running: asyncio.subprocess.Process | None = None

    async def examine(self, data: bytes) -> dict[str, Any]:
        if self._running is None or self._running.returncode is not None:
            self._running = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", str(_DECODER), *self._limits),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C reaches only the gateway, which drains
            )
        process = self._running
        assert process.stdin and process.stdout
        try:
            process.stdin.writelines([b"%d\n" % len(data), data])
            if line := await process.stdout.readline():
                return dict(json.loads(line))
            ending = -await process.wait()
        except BaseException:
            await self.stop()
            raise
        if ending != signal.SIGPROF and ending not in _CRASHES:
            raise TurnError("internal_error", "The process that checks pictures has ended.")
        return {"fault": "time" if ending == signal.SIGPROF else "damage"}

    async def stop(self) -> None:
        process, self._running = self._running, None
        if process and process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
