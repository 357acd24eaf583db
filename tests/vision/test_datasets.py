import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from rillflow._core import dialect
from rillflow.vision.datasets import ImageFolder, default_loader
from rillflow.vision.datasets._reading import read_picture
from tests.picture_folders import write_classes


def test_classes_and_samples_are_in_the_order_of_their_names(tmp_path):
    folder = ImageFolder(write_classes(tmp_path, 2, ["red", "blue"]), np.asarray, str)
    assert (folder.classes, folder.class_to_idx) == (["blue", "red"], {"blue": 0, "red": 1})
    assert folder.samples[2] == (str(tmp_path / "red/0.png"), 1)
    assert (len(folder), folder.targets) == (4, [0, 0, 1, 1])
    pixels, label = folder[3]
    assert (pixels.shape, pixels.mean((0, 1)).argmax(), label) == ((24, 20, 3), 0, "1")


def test_clutter_is_passed_over_and_subfolders_are_searched(tmp_path):
    write_classes(tmp_path, 1)
    write_classes(tmp_path, 1, ["red/more", ".ipynb_checkpoints", "red/.cache"])
    (tmp_path / "red/0.png").rename(tmp_path / "red/a b.JPG")
    (tmp_path / "red/circle").symlink_to(tmp_path / "red")
    for name in ("red/._0.png", "red/notes.txt", "readme.png"):
        (tmp_path / name).touch()
    folder = ImageFolder(tmp_path)
    names = ["blue/0.png", "red/a b.JPG", "red/more/0.png"]
    assert [path for path, _ in folder.samples] == [str(tmp_path / name) for name in names]
    assert folder[1][0].size == (20, 24)


def test_the_caller_may_choose_files_and_their_loader(tmp_path):
    write_classes(tmp_path, 2)
    options = {"loader": str, "is_valid_file": lambda path: path.endswith("red/1.png")}
    with pytest.raises(FileNotFoundError, match="blue has no pictures"):
        ImageFolder(tmp_path, **options)
    assert list(ImageFolder(tmp_path, allow_empty=True, **options)) == [
        (str(tmp_path / "red/1.png"), 1)
    ]


@pytest.mark.parametrize(
    ("mode", "grey", "name"),
    [
        ("L", 128, "a.png"),
        ("I;16", 128 << 8, "a.png"),
        ("RGBA", (128, 128, 128, 255), "a.png"),
        ("P", (128, 128, 128), "a.gif"),
        ("CMYK", (0, 0, 0, 127), "a.tiff"),
    ],
)
def test_every_mode_loads_as_rgb(tmp_path, mode, grey, name):
    Image.new(mode, (3, 2), grey).save(tmp_path / name)
    assert default_loader(tmp_path / name).getpixel((0, 0)) == (128, 128, 128)


RAMP = np.arange(256).reshape(16, 16)
DEEP = {
    "8 bits in 16": (RAMP.astype("u2"), "a.png"),
    "12 bits in 16": ((RAMP * 16 + 15).astype("u2"), "a.png"),
    "16 bits": ((RAMP * 257).astype("u2"), "a.png"),
    "12 bits in a PGM": ((RAMP * 16).astype("i4"), "a.pgm"),
    "big-endian": ((RAMP * 16).astype(">u2"), "a.tif"),
    "8 bits in 32": (RAMP.astype("i4"), "a.tif"),
    "24 bits in 32": ((RAMP << 16).astype("i4"), "a.tif"),
    "32 bits": ((RAMP << 24).astype("u4"), "a.tif"),
    "signed": ((RAMP * 8 - 1024).astype("i2"), "a.tif"),
    "signed bytes": ((RAMP - 128).astype("i1"), "a.tif"),
    "floats to 300": ((RAMP * 300 / 255).astype("f4"), "a.tif"),
    "floats to 1": ((RAMP / 255).astype("f4"), "a.tif"),
    "floats to 255": ((RAMP + 0.75).astype("f4"), "a.tif"),
    "floats around 0": ((RAMP / 127.5 - 1).astype("f4"), "a.tif"),
    "tiny floats": ((RAMP * 1e-9).astype("f4"), "a.tif"),
    "NaN": (np.where(RAMP, RAMP / 255, np.nan).astype("f4"), "a.tif"),
    "no data": (np.where(RAMP, RAMP / 255, -3.4e38).astype("f4"), "a.tif"),
    "infinity": (np.where(RAMP < 255, RAMP / 255, np.inf).astype("f4"), "a.tif"),
}


@pytest.mark.parametrize(("samples", "name"), DEEP.values(), ids=DEEP)
def test_deep_grey_is_scaled_to_the_range_that_it_uses(tmp_path, samples, name):
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, samples)
    else:
        Image.fromarray(samples).save(tmp_path / name)
    np.testing.assert_array_equal(default_loader(tmp_path / name), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4"])
def test_compressed_big_endian_samples(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a", RAMP.astype(dtype), byteorder=">", compression="deflate")
    np.testing.assert_array_equal(default_loader(tmp_path / "a"), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(("dtype", "value"), [("u2", 0), ("u2", 9), ("u2", 200), ("f4", 100.9)])
def test_deep_pictures_within_a_byte_are_as_pillow_converts_them(tmp_path, dtype, value):
    tifffile.imwrite(path := tmp_path / "a.tif", np.full((2, 2), value, dtype))
    np.testing.assert_array_equal(default_loader(path), Image.open(path).convert("RGB"))


def test_a_dark_deep_picture_stays_dark_among_bright_ones(tmp_path):
    (tmp_path / "a").mkdir()
    for number, white in enumerate([200, 4000, 50000, 60000, 65535, 40000]):
        Image.fromarray(np.uint16([[0, white]])).save(tmp_path / f"a/{number}.png")
    assert [x.max() for x, _ in ImageFolder(tmp_path, np.asarray)] == [0, 15, 195, 234, 255, 156]


def write_png(path, samples):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">2I5B", 16, 16, 16, {3: 2, 4: 6}[samples.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"])
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("shift", [0, 4, 8])
@pytest.mark.parametrize("kind", ["png", "alpha", "<", ">", "deflate"])
def test_deep_colour_is_scaled_too(tmp_path, kind, shift):
    colours, path = np.dstack([RAMP, RAMP.T, RAMP // 2]), tmp_path / "a"
    samples = (colours << shift).astype("u2")
    if kind in ("png", "alpha"):
        write_png(path, np.dstack([samples, *[np.full((16, 16), 65535)] * (kind == "alpha")]))
    else:
        options = {"compression": kind} if kind == "deflate" else {"byteorder": kind}
        tifffile.imwrite(path, samples, photometric="rgb", **options)
    np.testing.assert_array_equal(read_picture(path, upright=True), colours)


@pytest.mark.parametrize("shift", [0, 4, 8])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "deflate"}], ids=str)
def test_deep_colour_in_planes_is_right_or_refused(tmp_path, options, shift):
    planes, path = np.stack([RAMP, RAMP.T, RAMP // 2]), tmp_path / "a"
    samples = (planes << shift).astype("u2")
    tifffile.imwrite(path, samples, photometric="rgb", planarconfig="separate", **options)
    if "compression" in options and shift < 8:
        with pytest.raises(OSError, match="save it as PNG"):
            default_loader(path)
    else:
        np.testing.assert_array_equal(default_loader(path), np.dstack(planes))


def test_pictures_with_other_extensions_are_not_left_out_in_silence(tmp_path):
    write_classes(tmp_path, 1)
    Image.new("RGB", (2, 2)).save(tmp_path / "red/a.jfif")
    with pytest.warns(UserWarning, match=r"\.jfif are left out, 1 in all") as caught:
        assert len(ImageFolder(tmp_path)) == 2
    assert caught[0].filename == __file__
    assert ImageFolder(tmp_path, is_valid_file=bool)[2][0].size == (2, 2)


def test_a_torch_program_gets_torchvisions_samples(tmp_path):
    write_classes(tmp_path, 1, ["red", "red/.ipynb_checkpoints"])
    for name in "a.gif", "._0.png":
        (tmp_path / "red" / name).touch()
    with dialect.selected("torch"), pytest.warns(UserWarning, match=r"a\.gif"):
        samples = ImageFolder(tmp_path).samples
    names = "red/0.png", "red/.ipynb_checkpoints/0.png"
    assert samples == [(str(tmp_path / name), 0) for name in names]


def test_only_the_commands_turn_a_picture_upright_and_put_it_on_white(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[0x0112] = 6  # A quarter turn.
    Image.new("RGBA", (3, 2)).save(path, exif=exif)
    stored, upright = default_loader(path), read_picture(path, upright=True)
    assert (stored.size, stored.getpixel((0, 0))) == ((3, 2), (0, 0, 0))
    assert (upright.size, upright.getpixel((0, 0))) == ((2, 3), (255, 255, 255))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.tiff"])
def test_every_exif_orientation_is_undone_once(tmp_path, name, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    with open(tmp_path / name, "rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    np.testing.assert_array_equal(read_picture(tmp_path / name, upright=True), expected)


def test_a_folder_as_people_have_it(tmp_path):
    grey, real = Image.new("RGB", (9, 8), (128,) * 3), tmp_path / "elsewhere"
    for folder in real, tmp_path / "set/猫 と 犬", tmp_path / "set/__MACOSX":
        folder.mkdir(parents=True)
    for name in "A.JPEG", "b.WebP", "c.bmp", "d.TIF", "e.gif", "ф о т о.png":
        grey.save(tmp_path / "set/猫 と 犬" / name)
    grey.save(real / "progressive.jpg", progressive=True)
    grey.save(real / "really a png.jpg", "PNG")
    grey.convert("CMYK").save(real / "print.jpg")
    grey.convert("LA").save(real / "alpha.png")
    for name in ".DS_Store", "Thumbs.db", "._print.jpg":
        (real / name).write_bytes(b"\0")
    (tmp_path / "set/linked").symlink_to(real)
    (real / "all").symlink_to(tmp_path / "set")
    (real / "itself").symlink_to(real / "itself")
    (real / "again.jpg").symlink_to(real / "print.jpg")
    folder = ImageFolder(tmp_path / "set", np.asarray)
    assert (folder.classes, folder.targets) == (["linked", "猫 と 犬"], [0] * 5 + [1] * 6)
    np.testing.assert_allclose(
        [pixels for pixels, _ in folder], np.full((11, 8, 9, 3), 128), atol=2
    )


@pytest.mark.parametrize("kept", [0, 30, -300])
def test_a_broken_picture_is_named(tmp_path, kept):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"cut\.jpg is not a readable picture"):
        default_loader(path)


def test_postscript_is_not_run(tmp_path):
    Image.new("L", (2, 2)).save(path := tmp_path / "a.jpg", "EPS")
    with pytest.raises(OSError, match="its format is unknown"):
        default_loader(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    (path := tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))
    with pytest.raises(OSError, match=r"huge\.pgm is too large: the limit is 134,217,728 pixels"):
        default_loader(path)
