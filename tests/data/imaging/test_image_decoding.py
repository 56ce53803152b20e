import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dgod_d2.data.imaging import rasters
from dgod_d2.data.imaging.images import Scene, Sensor, read_image, read_image_size
from dgod_d2.errors import DGODError

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)
RAMP = np.tile(np.linspace(0, 1, 256), (8, 1))


def make_ship_image(size=200):
    amplitudes = np.random.default_rng(0).rayleigh(100, (size, size))
    amplitudes[50:54, 50:60] = 5000
    return amplitudes


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_the_decoder_is_selected_by_content_not_by_suffix(tmp_path, image_format):
    path = tmp_path / "港 1.JPG"
    Image.fromarray(RGB).save(path, image_format, lossless=True)
    assert read_image_size(path) == (24, 40)
    np.testing.assert_array_equal(read_image(path), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_size_and_pixels(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"rotated.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert read_image_size(path) == ((40, 24) if orientation > 4 else (24, 40))
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, suffix) for mode in ("1", "L", "LA", "P", "RGBA") for suffix in ("png", "tif")] + [("CMYK", "tif")],
)
@pytest.mark.parametrize("exceeds_pixel_limit", [False, True])
def test_color_modes_decode_equally_with_pillow_and_gdal(tmp_path, monkeypatch, mode, suffix, exceeds_pixel_limit):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    if exceeds_pixel_limit:
        monkeypatch.setattr(rasters, "MAX_DECODED_PIXELS", 24 * 40 - 1)
    window, _ = Scene(tmp_path / f"a.{suffix}").read((1, 2, 40, 24))
    np.testing.assert_array_equal(window, np.asarray(image.convert("RGB"))[2:, 1:])


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[8, 8], (200, 30, 90), atol=3)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 4095).astype("<u2"),
        (RAMP * 65535).astype(">u2"),
        (RAMP * 2000 - 1000).astype(np.int16),
        (RAMP * 3e9).astype(np.uint32),
        (RAMP * 1e-3).astype(np.float32),
        (RAMP * 30 - 25).astype(np.float64),
        (RAMP * 1j).astype(np.complex64),
    ],
    ids=lambda values: values.dtype.str,
)
def test_high_bit_depth_tiffs_keep_their_range(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif")[..., 1], RAMP * 255, atol=1)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm", "a.jp2"])
def test_twelve_bits_in_three_channels_keep_range_and_order(tmp_path, name):
    tall = np.tile(RAMP, (8, 1))
    rgb = np.dstack([tall, tall / 2, tall * 0])
    cv2.imwrite(str(tmp_path / name), (rgb[..., ::-1] * 4095).astype(np.uint16))
    np.testing.assert_allclose(read_image(tmp_path / name), rgb * 255, atol=5)


def test_stretch_leaves_ships_brighter_than_any_wave():
    pixels, _ = Scene(make_ship_image()).read()
    assert (pixels[50:54, 50:60] == 255).all()
    assert pixels[60:].max() < 200
    assert 25 < np.median(pixels) < 60


def test_windows_use_the_stretch_of_their_scene(tmp_path):
    values = (make_ship_image(1100) * np.linspace(1, 5, 1100)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, bigtiff=True, tile=(128, 128))
    scene_pixels, _ = Scene(values).read()
    window, _ = Scene(tmp_path / "a.tif").read((900, 30, 1000, 90))
    np.testing.assert_array_equal(window, scene_pixels[30:90, 900:1000])


@pytest.mark.parametrize(("values", "convert"), [("power", np.square), ("db", lambda a: 20 * np.log10(a))])
def test_power_and_decibels_are_converted_to_amplitude(values, convert):
    expected, _ = Scene(make_ship_image()).read()
    pixels, _ = Scene(convert(make_ship_image()), Sensor(values=values)).read()
    np.testing.assert_allclose(pixels.astype(int), expected, atol=1)


@pytest.mark.parametrize("declared_by", ["nan", "file", "config"])
def test_nodata_pixels_are_black_and_excluded_from_the_stretch(tmp_path, declared_by):
    amplitudes = make_ship_image().astype(np.float32)
    padded = np.hstack([amplitudes, np.full((200, 500), np.nan if declared_by == "nan" else -9999, np.float32)])
    tags = [(42113, "s", 0, "-9999")] if declared_by == "file" else []
    tifffile.imwrite(tmp_path / "a.tif", padded, extratags=tags)
    pixels, nodata_mask = Scene(tmp_path / "a.tif", Sensor(nodata=-9999 if declared_by == "config" else None)).read()
    np.testing.assert_array_equal(pixels[:, :200], Scene(amplitudes).read()[0])
    assert nodata_mask[:, 200:].all() and not nodata_mask[:, :200].any() and not pixels[:, 200:].any()


def test_bands_must_be_selected_when_they_are_not_colors(tmp_path):
    bands = np.stack([RAMP, 1 - RAMP]).astype(np.float32)
    tifffile.imwrite(tmp_path / "vv_vh.tif", bands, photometric="minisblack", planarconfig="separate")
    with pytest.raises(DGODError, match=r"vv_vh.tif has 2 band.*BANDS"):
        read_image(tmp_path / "vv_vh.tif")
    pixels, _ = Scene(tmp_path / "vv_vh.tif", Sensor(bands=(2,))).read()
    np.testing.assert_allclose(pixels[..., 0], 255 - RAMP * 255, atol=1)


def make_png_header(width, height):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = make_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT" + zlib.compress(b"\0")) + make_chunk(b"IEND")


def test_pixel_limits_accept_satellite_scenes_and_are_checked_before_decoding(tmp_path):
    (tmp_path / "scene.png").write_bytes(make_png_header(40_000, 30_000))
    assert read_image_size(tmp_path / "scene.png") == (30_000, 40_000)
    with pytest.raises(DGODError, match="TILE_SIZE"):
        read_image(tmp_path / "scene.png")
    (tmp_path / "oversized.png").write_bytes(make_png_header(500_000, 500_000))
    with pytest.raises(DGODError, match=r"oversized.png.*limit"):
        read_image_size(tmp_path / "oversized.png")


def test_only_geotiffs_need_rasterio(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    tifffile.imwrite(tmp_path / "plain.tif", make_ship_image().astype(np.uint16), compression="zlib")
    assert read_image(tmp_path / "plain.tif").max() == 255
    tifffile.imwrite(tmp_path / "geo.tif", RGB, extratags=[(42113, "s", 0, "0")])
    with pytest.raises(DGODError, match="pip install rasterio"):
        read_image(tmp_path / "geo.tif")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DGODError, match=r"absent\.jpg: No such file"):
        read_image_size(tmp_path / "absent.jpg")


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(image_format=st.sampled_from(["jpg", "png", "bmp", "tif", "big.tif"]), fraction=st.floats(0, 0.9))
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, image_format, fraction):
    path = tmp_path / f"truncated.{image_format}"
    Image.fromarray(RGB).save(path, big_tiff=image_format == "big.tif")
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(DGODError, match=r"truncated\."):
        read_image(path)
