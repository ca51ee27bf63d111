"""Photos as cameras and editors save them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from affection_lib.base.errors import AffectionError
from affection_lib.data.images import ADOBE_RGB, DISPLAY_P3, icc_profile, open_photo

ORANGE = (200, 100, 50)
# Linear light to linear sRGB, from the spaces' chromaticities under D65.
FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
FROM_ADOBE = [[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]]
PRESS = Path("/usr/share/color/icc/ghostscript/default_cmyk.icc")


def encoded(linear):
    return 255 * (1.055 * linear ** (1 / 2.4) - 0.055)


P3_ORANGE = encoded(FROM_P3 @ ((np.array(ORANGE) / 255 + 0.055) / 1.055) ** 2.4)
ADOBE_ORANGE = encoded(FROM_ADOBE @ (np.array(ORANGE) / 255) ** 2.2)


def flat(colour=ORANGE, mode="RGB"):
    return Image.new(mode, (64, 64), colour)


def colour_of(photo, path, **options):
    photo.save(path, **options)
    opened = open_photo(path)
    assert opened.mode == "RGB"
    return pytest.approx(opened.getpixel((32, 32)), abs=3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif"])
def test_all_eight_orientations_come_out_upright(tmp_path, suffix):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((32, 32))).astype(np.uint8)
    # Exif's definition: where the stored rows and columns begin in the scene.
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, upright.T[::-1], upright.T[::-1, ::-1], upright.T[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels).convert("RGB").save(path, exif=exif.tobytes())
        assert np.abs(np.asarray(open_photo(path), int)[..., 0] - upright).mean() < 3, orientation
        assert open_photo(path, thumbnail=48).size == (48, 32)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif"])
@pytest.mark.parametrize("space, expected", [(DISPLAY_P3, P3_ORANGE), (ADOBE_RGB, ADOBE_ORANGE)])
def test_embedded_profiles_are_converted(tmp_path, suffix, space, expected):
    options = {"icc_profile": icc_profile(*space)} | ({} if suffix == "tif" else {"quality": 98})
    assert tuple(expected) == colour_of(flat(), tmp_path / f"a.{suffix}", **options) != ORANGE


def test_spaces_that_cameras_only_name_are_converted(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {1: "R03"}}
    assert tuple(ADOBE_ORANGE) == colour_of(flat(), tmp_path / "_DSC.jpg", exif=exif)
    named = {"save_nclx_profile": True, "color_primaries": 12, "quality": 98}
    assert tuple(P3_ORANGE) == colour_of(flat(), tmp_path / "a.heic", **named)


def test_a_profile_applies_to_palettes_and_under_alpha(tmp_path):
    options = {"icc_profile": icc_profile(*DISPLAY_P3)}
    assert tuple(P3_ORANGE) == colour_of(flat().quantize(), tmp_path / "a.png", **options)
    veiled = flat((*ORANGE, 128), "RGBA")
    assert tuple((P3_ORANGE + 255) / 2) == colour_of(veiled, tmp_path / "b.png", **options)


@pytest.mark.skipif(not PRESS.exists(), reason="needs Ghostscript's CMYK profile")
def test_cmyk_is_read_as_its_press_prints_it(tmp_path):
    ink = flat((255, 0, 0, 0), "CMYK")
    process_cyan = (0, 174, 239)
    assert process_cyan == colour_of(ink, tmp_path / "a.jpg", icc_profile=PRESS.read_bytes())


def test_srgb_and_useless_metadata_change_nothing(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for options in ({}, {"icc_profile": srgb}, {"icc_profile": b"junk"}, {"exif": b"Exif\0\0?"}):
        noise.save(tmp_path / "a.png", **options)
        assert open_photo(tmp_path / "a.png").tobytes() == noise.tobytes()
    assert colour_of(flat(90, "L"), tmp_path / "a.jpg", icc_profile=srgb) == (90, 90, 90)


@pytest.mark.parametrize(
    "photo, name, expected",
    [
        (flat(0x4000, "I;16"), "a.png", (64, 64, 64)),
        (flat(0x4000, "I;16B"), "a.tif", (64, 64, 64)),
        (flat(0x4000, "I"), "a.pgm", (64, 64, 64)),
        (flat(0.25, "F"), "a.tif", (64, 64, 64)),
        (flat(64.0, "F"), "a.tif", (64, 64, 64)),
        (flat(1, "1"), "a.png", (255, 255, 255)),
        (flat((0, 128), "LA"), "a.png", (127, 127, 127)),
        (flat((0, 0, 0, 0), "RGBA"), "a.webp", (255, 255, 255)),
        (flat((0, 0, 0, 0), "RGBA"), "a.gif", (255, 255, 255)),
        (flat().convert("CMYK"), "a.jpg", ORANGE),
        (flat().convert("LAB"), "a.tif", ORANGE),
        (flat(), "a.bmp", ORANGE),
        (flat(), "a.jp2", ORANGE),
    ],
)
def test_every_kind_of_pixel(tmp_path, photo, name, expected):
    assert expected == colour_of(photo, tmp_path / name)
    assert open_photo(tmp_path / name, 8).getpixel((4, 4)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "mpo", "tif"])
def test_of_several_frames_the_first_is_read(tmp_path, suffix):
    frames = {"save_all": True, "append_images": [flat("blue")]}
    assert colour_of(flat(), tmp_path / f"a.{suffix}", **frames) == ORANGE


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif", "gif"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    Image.effect_noise((96, 96), 60).convert("RGB").save(path)
    whole = path.read_bytes()
    for length in (0, 20, len(whole) * 2 // 3):
        path.write_bytes(whole[:length])
        for thumbnail in (None, 32):
            with pytest.raises(AffectionError, match=f"cut.{suffix}"):
                open_photo(path, thumbnail)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "vast.png"
    flat().save(path)
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(AffectionError, match="over 300 million pixels"):
        open_photo(path)


@pytest.mark.filterwarnings("error")
def test_large_photos_are_read_at_a_fraction_of_their_size(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "phone.jpg")
    assert open_photo(tmp_path / "phone.jpg").size == (2040, 1530)
    Image.new("L", (2100, 2048), 90).save(tmp_path / "scan.bmp")
    assert open_photo(tmp_path / "scan.bmp").size == (1050, 1024)
