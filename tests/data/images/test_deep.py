import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.errors import InputError

LEVELS = np.random.default_rng(0).integers(256, size=(8, 8, 3))
RANGE = (1000, 1000 + 3 * 255)
DEEP = (1000 + 3 * LEVELS).astype(np.uint16)
OPAQUE = np.full((8, 8, 1), 65535, np.uint16)
GREY = LEVELS[..., [0, 0, 0]]


def png(values):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, colour_type, 0, 0, 0)
    parts = header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def tiff(values, photometric="rgb", **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric=photometric, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, intensity_range=RANGE):
        (tmp_path / "a.tif").write_bytes(content)
        data = ImageFolderDataModule(tmp_path, 8, intensity_range=intensity_range)
        return data.raw_batches(tmp_path / "a.tif")[0][0].permute(1, 2, 0).numpy()

    return read


GREY_ALPHA, RGBA = np.dstack([DEEP[..., :1], OPAQUE]), np.dstack([DEEP, OPAQUE])
PLANES, TURNED = DEEP.transpose(2, 0, 1), {"extratags": [(274, "H", 1, 6)]}
FORMS = {
    "png": (png(DEEP), LEVELS),
    "png with alpha": (png(RGBA), LEVELS),
    "grey png with alpha": (png(GREY_ALPHA), GREY),
    "tiff": (tiff(DEEP), LEVELS),
    "big-endian tiff in strips": (tiff(DEEP, byteorder=">", rowsperstrip=3), LEVELS),
    "compressed tiff": (tiff(DEEP, compression="zlib", predictor=True), LEVELS),
    "lzw tiff": (tiff(DEEP, compression="lzw"), LEVELS),
    "tiff with alpha": (tiff(RGBA, extrasamples=[2]), LEVELS),
    "tiff of planes": (tiff(PLANES, planarconfig="separate"), LEVELS),
    "compressed planes": (tiff(PLANES, planarconfig="separate", compression="zlib"), LEVELS),
    "grey tiff with alpha": (tiff(GREY_ALPHA, "minisblack", extrasamples=[2]), GREY),
    "negative tiff": (tiff(DEEP[..., 0], "miniswhite"), 255 - GREY),
    "cmyk tiff": (tiff(np.dstack([DEEP, 0 * OPAQUE]), "separated"), 255 - LEVELS),
    "float tiff": (tiff(DEEP.astype(np.float32)), LEVELS),
    "grey float64 tiff": (tiff(DEEP[..., 0].astype(float), "minisblack"), GREY),
    "turned tiff": (tiff(np.rot90(DEEP), **TURNED), LEVELS),
    "turned float tiff": (tiff(np.rot90(DEEP).astype(np.float32), **TURNED), LEVELS),
    "ppm": (b"P6 8 8 65535\n" + DEEP.astype(">u2").tobytes(), LEVELS),
    "12-bit pgm": (b"P5 8 8 4095\n" + DEEP[..., 0].astype(">u2").tobytes(), GREY),
    "plain ppm": (b"P3 8 8 4095\n" + " ".join(map(str, DEEP.ravel())).encode(), LEVELS),
}


@pytest.mark.parametrize(("content", "expected"), FORMS.values(), ids=FORMS)
def test_intensity_range_is_honoured_at_full_depth(read, content, expected):
    assert np.array_equal(read(content), expected)


def test_alpha_is_no_intensity(read):
    fifth = OPAQUE // 5
    assert np.abs(read(png(np.dstack([DEEP, fifth]))) - (LEVELS / 5 + 204)).max() <= 0.5
    premultiplied = tiff(np.dstack([DEEP // 5, fifth]), extrasamples=[1])
    assert np.abs(read(premultiplied) - (LEVELS / 5 + 204)).max() <= 1


def test_sixteen_full_bits_need_no_range(read):
    assert np.array_equal(read(png(LEVELS * 257), None), LEVELS)


def test_a_pnm_file_states_its_white(read):
    content = b"P6 8 8 1020\n" + (4 * LEVELS).astype(">u2").tobytes()
    assert np.array_equal(read(content, None), LEVELS)


def scans(folder, convert, write):
    """Thirty images that each use all levels, and a dark one. Returns them in 8 bits."""
    images = np.random.default_rng(1).integers(256, size=(31, 8, 8, 3))
    images[:, 0, 0], images[0] = 255, images[0] % 2
    for number, image in enumerate(images):
        (folder / f"{number:02}.tif").write_bytes(write(convert(image)))
    return images.transpose(0, 3, 1, 2)


def twelve_bits(levels):
    return (levels * 4095 / 255).round().astype(np.uint16)


@pytest.mark.parametrize("check_files", [True, False])
@pytest.mark.parametrize(
    ("convert", "write"),
    [
        (twelve_bits, tiff),
        (twelve_bits, lambda values: png(np.dstack([values, OPAQUE]))),
        (lambda levels: levels.astype(np.uint16), png),
        (lambda levels: levels.astype(np.float32), tiff),
        (lambda levels: levels / 255, tiff),
    ],
)
def test_the_range_is_fitted_once_and_stored(tmp_path, convert, write, check_files):
    images = scans(tmp_path, convert, write)
    data = ImageFolderDataModule(tmp_path, 8, check_files=check_files)
    data.setup("fit")
    assert np.array_equal(data.prediction_batches()[0][0], images)

    restored = ImageFolderDataModule("nowhere", 8)
    restored.load_state_dict(data.state_dict())
    for dark in (tmp_path / "00.tif", convert(images[:1])):
        assert np.array_equal(restored.raw_batches(dark)[0], images[:1])
    with pytest.raises(InputError, match=r"outside \[0, .*intensity_range"):
        restored.raw_batches(convert(images) * 3)


def test_held_out_images_do_not_set_the_range(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
    scans(tmp_path / "train", twelve_bits, tiff)
    (tmp_path / "test/bright.tif").write_bytes(tiff(DEEP * 30))
    with pytest.raises(InputError, match=r"bright\.tif has values .* outside \[0, 4095\]"):
        ImageFolderDataModule(tmp_path, 8).setup("fit")


@pytest.mark.parametrize("offset", [0, 30_000])
def test_a_stuck_pixel_or_an_offset_does_not_flatten_the_images(tmp_path, offset):
    scans(tmp_path, lambda levels: (levels + offset).astype(np.uint16), tiff)
    (tmp_path / "stuck.tif").write_bytes(tiff(np.where(LEVELS > 250, 65535, DEEP + offset)))
    with pytest.raises(InputError, match="intensity_range"):
        ImageFolderDataModule(tmp_path, 8).setup("fit")


@pytest.mark.parametrize("offset", [0, 0.5])
def test_faint_fractions_are_not_rounded_to_one_level(tmp_path, offset):
    scans(tmp_path, lambda levels: offset + levels / 255_000, tiff)
    with pytest.raises(InputError, match=r"under 16 levels.*intensity_range"):
        ImageFolderDataModule(tmp_path, 8).setup("fit")


def test_a_png_that_fails_its_checksum_is_refused(read):
    file = io.BytesIO()
    Image.fromarray(LEVELS.astype(np.uint8)).save(file, "PNG")
    for content in (file.getvalue(), png(DEEP)):
        with pytest.raises(InputError, match="damaged"):
            read(content[:-16] + bytes(4) + content[-12:])


def test_an_image_of_20_000_pixels_a_side_is_refused_unread(read):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 16, 2, 0, 0, 0)
    content = png(DEEP)
    with pytest.raises(InputError, match="too many pixels"):
        read(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(np.zeros((8, 8, 7), np.uint8), "minisblack", planarconfig="contig"), "7 bands"),
        (tiff(np.zeros((5, 8, 8), np.uint16), "minisblack", planarconfig="separate"), "5 bands"),
        (tiff(np.zeros((8, 8), np.complex64), "minisblack"), "not supported"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "no supported format"),
    ],
    ids=["bands", "planes", "complex", "heic"],
)
def test_a_sound_file_is_not_called_damaged(read, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(content)
    assert "damaged" not in str(refusal.value).split("a.tif")[1]


@pytest.mark.parametrize("form", ["png", "tiff", "float tiff", "ppm"])
def test_a_cut_off_file_is_called_so(read, form):
    with pytest.raises(InputError, match="cut off"):
        read(FORMS[form][0][:-60])


@pytest.mark.parametrize("form", ["tiff", "float tiff"])
def test_a_tiff_that_claims_more_rows_than_it_has_is_not_padded(read, form):
    height, taller = (struct.pack("<HHII", 257, 4, 1, rows) for rows in (8, 16))
    with pytest.raises(InputError, match="cut off"):
        read(FORMS[form][0].replace(height, taller))
