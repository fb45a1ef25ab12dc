"""`priorfit denoise` on PNG and TIFF files. Pillow is the independent reader and writer."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from priorfit.denoise import nearly_black, wavelet


def generate_image(dtype="u1", channels=0, seed=0):
    """Generate noisy stripes that span the range of an integer dtype."""
    shape = (24, 40, channels) if channels else (24, 40)
    stripes = np.repeat([0.0, 0.5, 1.0], 8).reshape(-1, *[1] * (len(shape) - 1))
    values = np.random.default_rng(seed).normal(stripes, 0.05, shape)
    if np.dtype(dtype).kind == "f":
        return values.astype(dtype)
    return (values.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)


def compute_expected(values, alpha=False, channel_axis="auto"):
    if alpha:
        return np.dstack([compute_expected(values[..., :-1], channel_axis=-1), values[..., -1]])
    estimates = wavelet(values, channel_axis=channel_axis)
    if values.dtype.kind != "f":
        estimates = np.rint(estimates).clip(0, np.iinfo(values.dtype).max)
    return estimates.astype(values.dtype)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def build_png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


@pytest.fixture
def run_denoise(run_cli):
    def invoke_command(arguments):
        result = run_cli(f"denoise {arguments}")
        assert result.exit_code == 0, result.stderr
        return result.stderr

    return invoke_command


def read_image(name):
    with Image.open(name) as image:
        return np.asarray(image), image.info


@pytest.mark.parametrize(
    ("dtype", "channels"), [("u1", 0), ("u1", 2), ("u1", 3), ("u1", 4), ("u2", 0)]
)
@pytest.mark.parametrize("source", ["png", "tif"])
@pytest.mark.parametrize("target", ["png", "tif"])
def test_bit_depth_and_alpha_are_preserved(run_denoise, dtype, channels, source, target):
    values = generate_image(dtype, channels)
    Image.fromarray(values).save(f"in.{source}")
    run_denoise(f"in.{source} -o out.{target}")
    assert_identical(
        read_image(f"out.{target}")[0], compute_expected(values, alpha=channels in (2, 4))
    )


def test_16_bit_rgb_png_keeps_depth_and_gamma(run_denoise):
    values = generate_image("u2", 3)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 24, 16, 2, 0, 0, 0))
    gamma = build_png_chunk(b"gAMA", struct.pack(">I", 100_000))
    body = build_png_chunk(b"IDAT", zlib.compress(rows)) + build_png_chunk(b"IEND", b"")
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + gamma + body)
    run_denoise("in.png -o out.png")
    content = Path("out.png").read_bytes()
    assert content[8:].startswith(header + gamma)
    assert_identical(imagecodecs.png_decode(content), compute_expected(values))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_palette_image_is_converted_to_rgb(run_denoise, name):
    image = Image.fromarray(generate_image("u1", 3)).quantize(200)
    image.save(name)
    assert "palette" in run_denoise(f"{name} -o {name}")
    assert_identical(read_image(name)[0], compute_expected(np.asarray(image.convert("RGB"))))


@pytest.mark.parametrize("mode", ["P", "L"])
def test_transparent_colour_is_converted_to_alpha(run_denoise, mode):
    Image.fromarray(generate_image()).convert(mode).save("in.png", transparency=0)
    run_denoise("in.png -o out.png")
    assert_identical(
        read_image("out.png")[0][..., -1], np.where(generate_image() == 0, 0, 255).astype("u1")
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_profile_resolution_and_orientation_are_preserved(run_denoise, name):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[274] = 6
    text.add_text("Title", "stripes")
    profile = bytes(range(200))
    options = {"dpi": (300, 150), "icc_profile": profile, "exif": exif, "pnginfo": text}
    Image.fromarray(generate_image("u1", 3)).save(name, **options)
    run_denoise(f"{name} -o {name}")
    with Image.open(name) as image:
        assert image.getexif()[274] == 6
        assert image.info["icc_profile"] == profile
        assert tuple(map(round, image.info["dpi"])) == (300, 150)
        assert name == "a.tif" or image.info["Title"] == "stripes"


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        ("f8", {"compression": "zstd", "bigtiff": True}),
        ("u2", {"compression": "lzw", "byteorder": ">", "tile": (16, 16)}),
        ("u4", {"planarconfig": "separate"}),
    ],
)
def test_tiff_storage_variants_are_denoised(run_denoise, dtype, options):
    def convert_to_storage_order(image):
        return np.moveaxis(image, 2, 0) if "planarconfig" in options else image

    tifffile.imwrite(
        "in.tif", convert_to_storage_order(generate_image(dtype, 3)), photometric="rgb", **options
    )
    run_denoise("in.tif -o out.tif")
    assert_identical(
        tifffile.imread("out.tif"),
        convert_to_storage_order(compute_expected(generate_image(dtype, 3))),
    )


def test_jpeg_tiff_is_written_losslessly(run_denoise):
    tifffile.imwrite("in.tif", generate_image("u1", 3), compression="jpeg")
    run_denoise("in.tif -o out.tif")
    assert_identical(read_image("out.tif")[0], compute_expected(tifffile.imread("in.tif")))


@pytest.mark.parametrize("tiff_options", [{}, {"imagej": True}, {"ome": True}])
def test_tiff_stack_keeps_axes(run_denoise, tiff_options):
    stack = np.array([generate_image("u2", seed=seed) for seed in range(10)])
    metadata = {"axes": "ZCYX"} | (
        {"Labels": list("abcdefghij")} if "imagej" in tiff_options else {}
    )
    tifffile.imwrite("in.tif", stack.reshape(5, 2, 24, 40), metadata=metadata, **tiff_options)
    for option, expected in [
        ("", list(map(compute_expected, stack))),
        ("--volume", compute_expected(stack)),
    ]:
        run_denoise(f"in.tif -o out.tif {option}")
        with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
            assert_identical(after.asarray(), np.reshape(expected, (5, 2, 24, 40)))
            assert after.series[0].axes == "ZCYX"
            assert after.imagej_metadata == before.imagej_metadata
    run_denoise("in.tif -o out.tif --unrounded")
    np.testing.assert_allclose(tifffile.imread("out.tif", key=3), wavelet(stack[3]), rtol=1e-6)


def test_heterogeneous_pages_are_denoised_separately(run_denoise, run_cli):
    pages = [generate_image("u1", 3), generate_image("f4")[:20]]
    for page in pages:
        tifffile.imwrite("in.tif", page, append=True)
    assert "Page 2: 20 x 40 float32" in run_denoise("in.tif -o out.tif")
    for key, page in enumerate(pages):
        assert_identical(tifffile.imread("out.tif", key=key), compute_expected(page))
    assert "these differ" in run_cli("denoise in.tif -o out.tif --volume").error_message
    assert "pages that differ" in run_cli("denoise in.tif -o out.npy").error_message


def test_geotiff_keeps_pixel_scale_and_nodata(run_denoise):
    values = generate_image("f4")
    values[3:6, 3:9] = -9999
    tags = [(33550, "d", 3, (30.0, 30.0, 0.0), True), (42113, "s", 0, "-9999", True)]
    tifffile.imwrite("in.tif", values, extratags=tags)
    assert "18 missing" in run_denoise("in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert_identical(file.asarray() == -9999, values == -9999)
        assert file.pages[0].tags[33550].value == (30, 30, 0)


@pytest.mark.parametrize("name", ["out.png", "out.tif"])
def test_npy_array_is_converted_to_image(run_denoise, name):
    np.save("in.npy", generate_image(channels=1))
    run_denoise(f"in.npy -o {name}")
    assert_identical(read_image(name)[0], compute_expected(generate_image(channels=1))[..., 0])
    np.save("in.npy", np.moveaxis(generate_image(channels=3), 2, 0))
    run_denoise(f"in.npy -o {name}")
    assert_identical(read_image(name)[0], compute_expected(generate_image(channels=3)))


def test_error_names_page_number(run_cli):
    pages = np.array([generate_image("f4")] * 2)
    pages[1, 5, 7] = np.inf
    tifffile.imwrite("in.tif", pages)
    message = run_cli("denoise in.tif -o out.tif").error_message
    assert "page 2" in message
    assert "[5, 7] is inf" in message


def test_nearly_black_denoises_channels_independently(run_denoise):
    values = generate_image("f8", 3) + np.array([0, 10, 20])
    np.save("in.npy", values)
    run_denoise("in.npy -o out.tif --method nearly-black")
    assert_identical(
        tifffile.imread("out.tif"), np.dstack([nearly_black(values[..., k]) for k in range(3)])
    )


def test_lossy_or_unsupported_input_is_rejected(run_cli):
    image = Image.fromarray(generate_image())
    image.save("animated.png", save_all=True, append_images=[image.rotate(180)])
    image.save("photo.jpg")
    image.convert("1").save("bilevel.tif")
    tifffile.imwrite("float.tif", generate_image("f4"))
    tifffile.imwrite("short.tif", np.array([generate_image()] * 5), imagej=True, truncate=True)
    Path("text.png").write_text("y\n1\n")
    for name, message in {
        "animated.png": "an animated PNG",
        "photo.jpg": "the input is JPEG",
        "bilevel.tif": "1-bit",
        "float.tif": "cannot hold values of type float32",
        "short.tif": "fewer pages",
        "text.png": "lacks its signature",
    }.items():
        assert message in run_cli(f"denoise {name} -o out.png").error_message
    assert not Path("out.png").exists()


@pytest.mark.parametrize("name", ["in.png", "in.tif"])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.9])
def test_truncated_file_is_rejected(run_cli, name, fraction):
    image = Image.fromarray(generate_image("u1", 3))
    image.save(name, **({"save_all": True, "append_images": [image]} if "tif" in name else {}))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    assert "damaged" in run_cli(f"denoise {name} -o out.npy").error_message
