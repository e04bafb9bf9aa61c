import asyncio
import base64
import contextlib
import os
import random

import pytest
from PIL import Image

from gateway import limits
from gateway.request import images
from gateway.request.images import Decoders, NewImages, Unfit
from tests.engine_adapter.legs import until
from tests.support.images import data_url, drawn, vast_webp, with_decoding

NOISE = Image.frombytes("RGB", (96, 64), random.Random(0).randbytes(96 * 64 * 3))


def check_image(url, salt=None):
    return with_decoding(lambda: images.check_image(url, salt))


def saved(path, **options):
    NOISE.save(path, **options)
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif", "bmp"])
def test_an_image_goes_on_under_its_true_type_and_half_of_one_does_not(tmp_path, kind):
    data = saved(tmp_path / f"noise.{kind}")
    sound = check_image(data_url(data, "application/octet-stream"))
    assert (sound.url, sound.width, sound.height) == (data_url(data, f"image/{kind}"), 96, 64)
    with pytest.raises(Unfit, match="cut short"):
        check_image(data_url(data[: len(data) // 2]))


def test_a_phones_jpeg_with_two_images_in_it_is_a_jpeg(tmp_path):
    data = saved(tmp_path / "portrait.mpo", save_all=True, append_images=[NOISE])
    assert check_image(data_url(data)).url == data_url(data, "image/jpeg")


@pytest.mark.parametrize(
    "spell",
    [
        base64.encodebytes,
        lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
    ],
)
def test_base64_as_tools_write_it_goes_on_in_the_strict_spelling(tmp_path, spell):
    data = saved(tmp_path / "noise.png")
    for _ in ("examined", "remembered"):
        assert check_image(f"DATA:image/png;base64,{spell(data).decode()}").url == data_url(data)


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("https://example.invalid/a.png", "no link or file is fetched"),
        ("file:///tmp/a.png", "no link or file is fetched"),
        ("/tmp/a.png", "no link or file is fetched"),
        ("", "no link or file is fetched"),
        ("data:image/svg+xml,<svg/>", "not valid base64"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,äöüß", "not valid base64"),
        ("data:image/png;base64,", "not a PNG"),
        pytest.param(data_url(drawn(format="TIFF", size=(8, 8))), "not a PNG", id="tiff"),
    ],
)
def test_what_is_no_image_says_why(url, why):
    with pytest.raises(Unfit, match=why):
        check_image(url)


@pytest.mark.parametrize("side", [8193, 10000, 65535])  # Pillow warns of one, and refuses one
def test_a_small_file_of_too_many_pixels_is_never_decoded(side):
    header = bytearray(drawn(size=(8, 8), format="BMP"))
    header[18:26] = side.to_bytes(4, "little") * 2
    with pytest.raises(Unfit, match="more than 67,108,864 pixels"):
        check_image(data_url(header))


def test_a_file_of_too_many_bytes_is_refused(monkeypatch):
    data = drawn("orange")
    monkeypatch.setattr(limits, "IMAGE_BYTES", len(data) - 1)
    with pytest.raises(Unfit, match="bytes"):
        check_image(data_url(data))


def test_an_image_is_decoded_once_for_each_salt():
    url = data_url(drawn("teal"))
    assert check_image(url, "a") == images.check_image(url, "a")
    with pytest.raises(NewImages):
        images.check_image(url, "b")


def test_an_image_is_refused_for_the_memory_that_it_needs_and_not_for_its_bytes():
    assert check_image(vast_webp(2048, 2048)).width == 2048  # too much for the small decoder
    for size in ((8192, 8192), (4400, 4400), (16000, 16000)):
        with pytest.raises(Unfit, match="more than 300 MiB"):
            check_image(vast_webp(*size))


def new(url):
    with pytest.raises(NewImages) as raised:
        images.check_image(url, None)
    return raised.value.images


@pytest.fixture
def stuck(monkeypatch, tmp_path):
    """The large decoder loops for ever, once it has written its process id to this file."""
    (script := tmp_path / "decoder.py").write_text(
        "import os, runpy, sys; from PIL import WebPImagePlugin as webp\n"
        "def load(_):\n"
        f"    os.symlink(str(os.getpid()), {str(tmp_path / 'pid')!r})\n"
        "    while True: pass\n"
        "webp.WebPImageFile.load = load\n"
        f"runpy.run_path({str(images._DECODER)!r}, run_name='__main__')"
    )
    monkeypatch.setattr(images, "_DECODER", script)
    return tmp_path / "pid"


def test_a_large_image_delays_no_small_one_and_stops_with_its_request(stuck):
    asyncio.run(overtake_and_cancel(stuck))


async def overtake_and_cancel(stuck):
    async with contextlib.aclosing(Decoders()) as decoders:
        large = asyncio.create_task(decoders.decode(new(vast_webp(3000, 3000))))
        await until(stuck.is_symlink)
        await decoders.decode(new(small := data_url(drawn("olive"))))
        assert images.check_image(small, None).url == small and not large.done()
        large.cancel()
        await asyncio.wait([large])
        with pytest.raises(ProcessLookupError):
            os.kill(int(stuck.readlink().name), 0)


def test_an_image_that_takes_too_long_is_given_up(stuck, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_DECODERS", [(300 << 20, 1)])
    with pytest.raises(Unfit, match="seconds to decode"):
        check_image(vast_webp(9, 9))
