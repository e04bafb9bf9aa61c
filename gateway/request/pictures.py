"""Checks a client's picture, by decoding all of it as the engine will.

An engine that meets a broken picture refuses the whole request, on this turn and every later one.
An agent sends each picture again on every turn, so what was found is remembered by a digest.
"""

import base64
import hashlib
import io
import threading
import warnings
from dataclasses import dataclass, field

from cachetools import LRUCache
from PIL import Image, UnidentifiedImageError

from gateway import limits

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_REMEMBERED = 16384  # findings, of some 300 bytes each
_DECODERS = threading.Semaphore(2)  # the largest picture takes 256 MiB while it is decoded

# Pillow would write what it thinks of a client's picture, such as its size or its EXIF, to the log.
warnings.filterwarnings("ignore", module="PIL")


class Unfit(Exception):
    """A picture cannot be shown. The message is the end of a sentence, and quotes none of it."""


@dataclass(frozen=True, slots=True)
class SoundPicture:
    url: str = field(repr=False)  # in the strict spelling that engines need
    digest: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class _Finding:
    media_type: str
    size: tuple[int, int]
    strict: bool  # the URL can go on as it came


_findings: LRUCache[tuple[str | None, bytes], _Finding | str] = LRUCache(_REMEMBERED)
_lock = threading.Lock()


def check_picture(url: str, salt: str | None = None) -> SoundPicture:
    """Raises `Unfit`. Requests with different salts cannot time what the other has sent."""
    if url[:5].lower() != "data:":
        raise Unfit("it has to be sent as a data: URL or base64, since no link or file is fetched")
    digest = hashlib.sha256(url.encode()).digest()
    with _lock:
        finding = _findings.get((salt, digest))
    if finding is None:
        try:
            finding = _examine(url)
        except Unfit as why:
            finding = str(why)
        with _lock:
            _findings[salt, digest] = finding
    if isinstance(finding, str):
        raise Unfit(finding)
    if not finding.strict:
        url = _spell(finding.media_type, url)
    return SoundPicture(url, int.from_bytes(digest[:8]), *finding.size)


def _examine(url: str) -> _Finding:
    data = _data(url)
    if len(data) > limits.PICTURE_BYTES:
        raise Unfit(f"it has more than {limits.PICTURE_BYTES:,} bytes")
    too_large = Unfit(f"it has more than {limits.PICTURE_PIXELS:,} pixels")
    try:
        with _DECODERS, Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > limits.PICTURE_PIXELS:
                raise too_large
            image.load()
            # A phone's JPEG with a second picture in it, such as a depth map, is an MPO.
            media_type = f"image/{image.format}".lower().replace("mpo", "jpeg")
            size = image.size
    except Unfit:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Unfit("it is not a PNG, JPEG, WebP, GIF or BMP") from None
    except Exception:  # each of Pillow's decoders fails in ways of its own
        raise Unfit("it is damaged or cut short") from None
    return _Finding(media_type, size, url == _spell(media_type, url))


def _data(url: str) -> bytes:
    """Line breaks, URL-safe letters and missing padding are how common tools write base64."""
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")
    except ValueError:
        pass
    raise Unfit("it is not valid base64")


def _spell(media_type: str, url: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(_data(url)).decode()}"
