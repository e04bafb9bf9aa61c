import base64
import random

import pytest
from PIL import Image

from gateway import limits
from gateway.request.pictures import Unfit, check_picture
from tests.support.pictures import data_url, drawn

NOISE = Image.frombytes("RGB", (96, 64), random.Random(0).randbytes(96 * 64 * 3))


def saved(path, **options):
    NOISE.save(path, **options)
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif", "bmp"])
def test_a_picture_goes_on_under_its_true_type_and_half_of_one_does_not(tmp_path, kind):
    data = saved(tmp_path / f"noise.{kind}")
    sound = check_picture(data_url(data, "application/octet-stream"))
    assert (sound.url, sound.width, sound.height) == (data_url(data, f"image/{kind}"), 96, 64)
    with pytest.raises(Unfit, match="cut short"):
        check_picture(data_url(data[: len(data) // 2]))


def test_a_phones_jpeg_with_two_pictures_in_it_is_a_jpeg(tmp_path):
    data = saved(tmp_path / "portrait.mpo", save_all=True, append_images=[NOISE])
    assert check_picture(data_url(data)).url == data_url(data, "image/jpeg")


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
        assert check_picture(f"DATA:image/png;base64,{spell(data).decode()}").url == data_url(data)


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
def test_what_is_no_picture_says_why(url, why):
    with pytest.raises(Unfit, match=why):
        check_picture(url)


@pytest.mark.filterwarnings("ignore:::PIL.Image")
@pytest.mark.parametrize("side", [8193, 10000, 65535])  # Pillow warns of one, and refuses one
def test_a_small_file_of_too_many_pixels_is_never_decoded(side):
    header = bytearray(drawn(size=(8, 8), format="BMP"))
    header[18:26] = side.to_bytes(4, "little") * 2
    with pytest.raises(Unfit, match="more than 67,108,864 pixels"):
        check_picture(data_url(header))


def test_a_file_of_too_many_bytes_is_refused(monkeypatch):
    data = drawn("orange")
    monkeypatch.setattr(limits, "PICTURE_BYTES", len(data) - 1)
    with pytest.raises(Unfit, match="bytes"):
        check_picture(data_url(data))


def test_a_picture_is_decoded_once_for_each_salt(monkeypatch):
    opened, really_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(1) or really_open(*a, **k))
    url = data_url(drawn("teal"))
    found = {check_picture(url, salt) for salt in (None, None, "a", "a", "b")}
    assert (len(found), len(opened)) == (1, 3)
