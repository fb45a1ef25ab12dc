"""`priorfit denoise` preserves the meaning and the metadata of TIFF files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from priorfit.denoise import wavelet

CORNER = np.s_[:4, :4]


def generate_noise(mean, dtype, shape=(32, 32)):
    values = np.random.default_rng(0).normal(mean, 5, shape)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def write_with_nodata(values, text):
    tifffile.imwrite("in.tif", values, extratags=[(42113, "s", 0, text, True)])


def test_white_is_zero_image_keeps_its_brightness_in_png(run_cli):
    tifffile.imwrite("in.tif", generate_noise(40, "u1"), photometric="miniswhite")
    assert run_cli("denoise in.tif -o out.png").exit_code == 0
    with Image.open("out.png") as image:
        assert np.mean(image) == pytest.approx(255 - 40, abs=1)


@pytest.mark.parametrize(
    ("options", "channel_count", "expected"),
    [
        ({"photometric": "separated"}, 4, "CMYK"),
        ({"photometric": "rgb", "extrasamples": ["unspecified"]}, 4, "extra channels"),
        ({"photometric": "rgb", "extrasamples": ["assocalpha"]}, 4, "extra channels"),
        ({"photometric": "minisblack", "planarconfig": "contig"}, 2, "extra channels"),
    ],
)
def test_channel_that_png_would_show_as_alpha_is_refused(run_cli, options, channel_count, expected):
    tifffile.imwrite("in.tif", generate_noise(40, "u1", (32, 32, channel_count)), **options)
    assert expected in run_cli("denoise in.tif -o out.png").error_message
    assert not Path("out.png").exists()


@pytest.mark.parametrize(
    ("dtype", "mean", "nodata_value"), [("i2", 0, 0), ("u1", 100, 100), ("i1", -100, -100)]
)
def test_valid_pixels_never_round_to_nodata(run_cli, dtype, mean, nodata_value):
    values = generate_noise(mean, dtype)
    values[values == nodata_value] += np.resize([1, -1], (values == nodata_value).sum()).astype(
        dtype
    )
    values[CORNER] = nodata_value
    write_with_nodata(values, str(nodata_value))
    assert run_cli("denoise in.tif -o in.tif").exit_code == 0
    result = tifffile.imread("in.tif")
    np.testing.assert_array_equal(result == nodata_value, values == nodata_value)
    assert np.median(np.abs(result.astype(int) - nodata_value)) == 1


@pytest.mark.parametrize(
    ("dtype", "text", "nodata_value"),
    [
        ("i2", "-9999.0", -9999),
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min),
        ("f4", "-3.40282e+38", np.finfo("f4").min),
        ("f4", "-9999.9", -9999.9),
        ("f8", "-inf", -np.inf),
        ("f4", "nan", np.nan),
    ],
)
def test_nodata_text_is_parsed_for_the_dtype(run_cli, dtype, text, nodata_value):
    values = generate_noise(100, dtype)
    values[CORNER] = nodata_value
    write_with_nodata(values, text)
    assert "16 missing" in run_cli("denoise in.tif -o out.tif").stderr
    result = tifffile.imread("out.tif")
    np.testing.assert_array_equal(result[CORNER], values[CORNER])
    masked = values.astype(float)
    masked[CORNER] = np.nan
    np.testing.assert_allclose(result[4:], wavelet(masked)[4:], atol=0.5)


def test_nodata_outside_the_dtype_marks_no_pixel(run_cli):
    values = generate_noise(30, "u1")
    values[CORNER] = 0
    write_with_nodata(values, "-9999")
    result = run_cli("denoise in.tif -o out.tif")
    assert (result.exit_code, "missing" in result.stderr) == (0, False)


def test_conversion_reports_the_lost_nodata_marker(run_cli):
    write_with_nodata(generate_noise(30, "u1"), "0")
    assert "no-data value 0" in run_cli("denoise in.tif -o out.png").stderr


def test_in_place_output_keeps_tiling_and_all_tags(run_cli):
    tags = [
        (316, "s", 0, "workstation", True),
        (50844, "d", 92, tuple(np.arange(92.0)), True),
        (65000, "H", 3, (1, 2, 3), True),
    ]
    options = {"tile": (16, 16), "software": "scanner 2", "description": "plate 7"}
    tifffile.imwrite("in.tif", generate_noise(40, "u1"), extratags=tags, metadata=None, **options)

    def read_tags():
        with tifffile.TiffFile("in.tif") as file:
            tags = file.pages[0].tags.values()
            return [(tag.name, tag.value) for tag in tags if tag.name != "TileOffsets"]

    expected = read_tags()
    assert run_cli("denoise in.tif -o in.tif").exit_code == 0
    np.testing.assert_equal(read_tags(), expected)
    assert tifffile.imread("in.tif").std() < 2


def test_sub_images_are_reported_and_never_dropped_in_place(run_cli):
    values = generate_noise(40, "u1")
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(values, subifds=1, metadata=None)
        writer.write(values[::2, ::2], subfiletype=1, metadata=None)
    content = Path("in.tif").read_bytes()
    assert "SubIFDs" in run_cli("denoise in.tif -o in.tif").error_message
    assert Path("in.tif").read_bytes() == content
    assert "Not copied to the output: SubIFDs" in run_cli("denoise in.tif -o out.tif").stderr


def test_missing_codecs_error_names_the_extra():
    values = generate_noise(40, "u1")
    for compression in ("zlib", "lzw"):
        tifffile.imwrite(f"{compression}.tif", values, compression=compression)
    script = (
        "import sys; sys.modules['imagecodecs'] = None\n"
        "from priorfit.cli.process import run_command\n"
        "for paths in ['zlib.tif -o out.tif', 'lzw.tif -o out.tif', 'zlib.tif -o out.png']:\n"
        "    print(run_command(['denoise', *paths.split()]))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["0", "1", "1"]
    assert result.stderr.count("needs the extra 'images'") == 2


@pytest.mark.parametrize("byteorder", "<>")
def test_rational_tags_keep_their_values(run_cli, byteorder):
    tags = [(318, "2I", 2, (3127, 10000, 329, 1000), True), (65001, "2i", 1, (-1, 2), True)]
    tifffile.imwrite("in.tif", generate_noise(40, "u1"), byteorder=byteorder, extratags=tags)
    run_cli("denoise in.tif -o in.tif")
    with tifffile.TiffFile("in.tif") as file:
        assert [file.pages[0].tags[tag[0]].value for tag in tags] == [tag[3] for tag in tags]


def test_ycbcr_ranges_are_not_copied_to_rgb(run_cli):
    tifffile.imwrite("in.tif", np.dstack([generate_noise(40, "u1")] * 3), compression="jpeg")
    run_cli("denoise in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert "ReferenceBlackWhite" not in file.pages[0].tags
