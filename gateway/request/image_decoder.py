"""A process that decodes clients' images, to learn whether they are whole.

A file of a few bytes can take a gigabyte or minutes to decode, and a thread cannot be stopped. A
process can, and the kernel holds it to its memory.

Run as `python image_decoder.py MEMORY PIXELS SECONDS`. For each image it reads a line with the
length and then the bytes, and writes a line of JSON. It imports nothing of the gateway's.
"""

import io
import json
import resource
import signal
import sys
import warnings
from contextlib import suppress

from PIL import Image, ImageFile, UnidentifiedImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_OWN_MEMORY = 16 << 20  # for Python and Pillow


def examine(data: bytes, memory: int, pixels: int) -> dict[str, object]:
    """The image's `type` and `size`, or else its `fault`."""
    try:
        # Pillow's check comes first, because its WebP decoder allocates as soon as it is opened.
        is_webp = data[8:12] == b"WEBP"
        Image.MAX_IMAGE_PIXELS = min(pixels, memory // 32) if is_webp else pixels
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            size = image.size
            if image.width * image.height > pixels:
                return {"fault": "pixels"}
            # libwebp keeps copies of the file.
            if _OWN_MEMORY + len(data) * (3 if is_webp else 1) + _decoding_bytes(image) > memory:
                return {"fault": "memory"}
            image.draft(None, (1, 1))  # all of a JPEG is still read, but at an eighth of its size
            image.load()
            # A phone's JPEG with a second image in it, such as a depth map, is an MPO.
            return {"type": f"image/{image.format}".lower().replace("mpo", "jpeg"), "size": size}
    except Image.DecompressionBombError:
        return {"fault": "memory" if is_webp else "pixels"}
    except MemoryError:
        return {"fault": "memory"}
    except UnidentifiedImageError:
        return {"fault": "format"}
    except Exception:  # each of Pillow's decoders fails in ways of its own
        return {"fault": "damage"}


def _decoding_bytes(image: ImageFile.ImageFile) -> int:
    pixels = image.width * image.height
    if image.format == "WEBP":
        return 16 * pixels  # libwebp's two canvases, and Pillow's two copies
    if layers := getattr(image, "layer", None):  # a JPEG's channels, with their sampling factors
        samples = [across * down for _, across, down, _ in layers]
        # A JPEG with several scans holds two bytes for each sample until the last has been read.
        return pixels // 16 + 2 * pixels * sum(samples) // int(max(samples))
    return pixels * (1 if image.mode in ("1", "L", "P") else 4)


def main(memory: int, pixels: int, seconds: int) -> None:
    warnings.simplefilter("ignore")  # Pillow's remarks on a client's image are not for the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS refuses, and has only the estimate
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    while length := sys.stdin.buffer.readline():
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; its signal ends the process
        finding = examine(sys.stdin.buffer.read(int(length)), memory, pixels)
        print(json.dumps(finding), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
