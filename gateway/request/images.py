"""Checks a client's image, by decoding all of it as the engine will.

An engine that meets a broken image refuses the whole request, on this turn and every later one.
An agent sends each image again on every turn, so what was found is remembered by a digest.

`check_image` only looks an image up. For a new one it raises `NewImages`, and the request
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
_DECODER = Path(__file__).with_name("image_decoder.py")
_MOST_MEMORY, _MOST_SECONDS = limits.IMAGE_DECODERS[-1]
_FAULTS = {
    "pixels": f"it has more than {limits.IMAGE_PIXELS:,} pixels",
    "memory": f"it needs more than {_MOST_MEMORY >> 20} MiB to decode",
    "time": f"it takes more than {_MOST_SECONDS} seconds to decode",
    "format": "it is not a PNG, JPEG, WebP, GIF or BMP",
    "damage": "it is damaged or cut short",
}
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)

_Key: TypeAlias = tuple[str | None, bytes]  # the request's salt, and the URL's digest


class Unfit(Exception):
    """An image cannot be shown. The message is the end of a sentence, and quotes none of it."""


@dataclass(frozen=True, slots=True)
class SoundImage:
    url: str = field(repr=False)  # with the true media type and standard base64, as engines need
    digest: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class NewImage:
    key: _Key
    data: bytes = field(repr=False)
    is_standard: bool  # whether its URL has standard base64


class NewImages(Exception):
    def __init__(self, images: Sequence[NewImage]) -> None:
        self.images = images


@dataclass(frozen=True, slots=True)
class _Finding:
    media_type: str
    size: tuple[int, int]
    is_standard: bool


_findings: LRUCache[_Key, _Finding | str] = LRUCache(_REMEMBERED)
_lock = threading.Lock()


def check_image(url: str, salt: str | None) -> SoundImage:
    """Raises `Unfit` or `NewImages`. Findings are kept apart by `salt`, as in other caches."""
    if url[:5].lower() != "data:":
        raise Unfit("it has to be sent as a data: URL or base64, since no link or file is fetched")
    digest = hashlib.sha256(url.encode()).digest()
    with _lock:
        finding = _findings.get((salt, digest))
    if finding is None:
        data = _data(url)
        if len(data) > limits.IMAGE_BYTES:
            raise Unfit(f"it has more than {limits.IMAGE_BYTES:,} bytes")
        is_standard = url.partition(",")[2] == base64.b64encode(data).decode()
        raise NewImages([NewImage((salt, digest), data, is_standard)])
    if isinstance(finding, str):
        raise Unfit(finding)
    header = f"data:{finding.media_type};base64,"
    if not (finding.is_standard and url.startswith(header)):
        url = header + base64.b64encode(_data(url)).decode()
    return SoundImage(url, int.from_bytes(digest[:8]), *finding.size)


def _data(url: str) -> bytes:
    """Line breaks, URL-safe letters and missing padding are how common tools write base64."""
    header, _, payload = url.partition(",")
    with suppress(ValueError):
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")
    raise Unfit("it is not valid base64")


class Decoders:
    """A small process tries each image first, so that costly images delay only each other."""

    def __init__(self) -> None:
        self._processes = [_Process(*bounds) for bounds in limits.IMAGE_DECODERS]

    async def decode(self, images: Sequence[NewImage]) -> None:
        """Afterwards `check_image` knows these. Cancelling this stops the decoding at once."""
        for image in images:
            for process in self._processes:
                async with process.lock:
                    if image.key in _findings:  # another request had the same image
                        break
                    answer = await process.examine(image.data)
                    # Libraries report a failed allocation as damage, so that is tried again too.
                    is_last = process is self._processes[-1]
                    if is_last or answer.get("fault") not in ("memory", "time", "damage"):
                        _remember(image, answer)
                        break

    async def aclose(self) -> None:
        for process in self._processes:
            await process.stop()


def _remember(image: NewImage, answer: dict[str, Any]) -> None:
    with _lock:
        if "fault" in answer:
            _findings[image.key] = _FAULTS[answer["fault"]]
        else:
            _findings[image.key] = _Finding(answer["type"], answer["size"], image.is_standard)


class _Process:
    """An `image_decoder` that is started when it is first needed. Hold `lock` to use it."""

    def __init__(self, memory: int, seconds: int) -> None:
        self.lock = asyncio.Lock()
        self._limits = [*map(str, (memory, limits.IMAGE_PIXELS, seconds))]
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
            raise TurnError("internal_error", "The process that checks images has ended.")
        return {"fault": "time" if ending == signal.SIGPROF else "damage"}

    async def stop(self) -> None:
        process, self._running = self._running, None
        if process and process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
