import io

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

import jaxdata
from jaxdata import DataError, DataWarning, as_source, loader
from tests.helpers import assert_same, every_row
from tests.sources import files
from tests.sources.files import CLASSES, IMAGES, PIXELS, encoded

PHOTO = Image.fromarray(PIXELS[0]).resize((320, 200), Image.BICUBIC)


def decoded_everywhere(folder, data, **options):
    """From a folder, a table and a tar, which must agree."""
    (folder / "images").mkdir(exist_ok=True)
    (folder / "images/a.jpg").write_bytes(data)
    tar = files.write_tar(folder / "a.tar", [("a.jpg", data)])
    image = as_source(folder / "images", **options)[0]["image"]
    np.testing.assert_array_equal(as_source(pa.table({"a": [data]}), **options)[0]["a"], image)
    np.testing.assert_array_equal(as_source(tar, **options)[0]["jpg"], image)
    return image


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright_and_resized_as_pillow_would(tmp_path, orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(PHOTO, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(decoded_everywhere(tmp_path, data), upright)
    small = decoded_everywhere(tmp_path, data, size=(30, 50))
    assert small.shape == (30, 50, 3)
    assert np.abs(small - np.array(upright.resize((50, 30), Image.BILINEAR), float)).mean() < 3


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG"), ("P", "GIF"), ("1", "BMP")],
)
def test_every_mode_becomes_rgb(tmp_path, mode, format):
    data = encoded(PHOTO.convert(mode), format)
    image = decoded_everywhere(tmp_path, data)
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, Image.open(io.BytesIO(data)).convert("RGB"))


def test_sixteen_bits_are_scaled_or_kept(tmp_path):
    data = encoded(depths := np.array([[0, 300], [30_000, 65_535]], np.uint16))
    assert decoded_everywhere(tmp_path, data)[..., 0].tolist() == [[0, 1], [117, 255]]
    np.testing.assert_array_equal(decoded_everywhere(tmp_path, data, mode="stored"), depths)
    assert decoded_everywhere(tmp_path, data, mode="bytes").item() == data


def test_a_mask_keeps_its_classes_when_it_is_resized():
    mask = Image.fromarray(np.array([[0, 9], [9, 0]], np.uint8))
    table = pa.table({"photo": [encoded(PHOTO)], "mask": [encoded(mask)]})
    row = as_source(table, size=8, mode={"mask": "stored"})[0]
    assert (row["photo"].shape, row["mask"].shape, set(row["mask"].flat)) == (
        (8, 8, 3),
        (8, 8),
        {0, 9},
    )


def test_a_datasets_images(tmp_path):
    paths = sorted(map(str, files.image_folder(tmp_path).rglob("*.png")))
    for images in paths, list(map(Image.fromarray, PIXELS)):
        dataset = datasets.Dataset.from_dict({"image": images}).cast_column(
            "image", datasets.Image()
        )
        np.testing.assert_array_equal(every_row(as_source(dataset))["image"], PIXELS)
        assert as_source(dataset, size=4)[0]["image"].shape == (4, 4, 3)
    digits = datasets.Dataset.from_dict(
        {"image": [Image.fromarray(each[..., 0]) for each in PIXELS]}
    )
    np.testing.assert_array_equal(every_row(as_source(digits))["image"], PIXELS[..., 0])
    assert as_source(digits, mode="RGB")[0]["image"].shape == (6, 8, 3)


def test_stray_files_are_passed_over(tmp_path):
    files.image_folder(tmp_path)
    strays = (
        "README.md labels.npz cat/Thumbs.db cat/._00.png __MACOSX/cat/a.png .cache/a.png docs/a.txt"
    )
    for name in strays.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Stray.")
    (tmp_path / "eel/deeper").mkdir()
    (tmp_path / "eel/22.png").rename(tmp_path / "eel/deeper/00.PNG")
    (tmp_path / "eel/loop").symlink_to(tmp_path)
    source = as_source(tmp_path)
    assert source.classes == CLASSES
    assert_same(every_row(source), IMAGES)


def test_labels_do_not_shift_when_a_class_has_no_images(tmp_path):
    for path in (files.image_folder(tmp_path) / "cat").iterdir():
        path.unlink()
    with pytest.warns(DataWarning, match=r"no images of the classes \['cat'\]"):
        assert as_source(tmp_path)[0]["label"] == 1
    (tmp_path / "cat").rmdir()
    assert as_source(tmp_path, classes=CLASSES)[0]["label"] == 1
    with pytest.raises(DataError, match="not all in classes"):
        as_source(tmp_path, classes=["dog"])


def test_globs_single_folders_and_splits(tmp_path):
    for name in "train", "val":
        (tmp_path / name).mkdir()
        files.image_folder(tmp_path / name)
    assert_same(every_row(as_source(f"{tmp_path}/train/*/*.png")), IMAGES)
    assert list(as_source(tmp_path / "train/cat")[0]) == ["image"]
    with pytest.raises(DataError, match=r"the splits \['train', 'val'\], which are not classes"):
        as_source(tmp_path)
    (tmp_path / "val/cover.png").write_bytes(encoded(PHOTO))
    with pytest.warns(DataWarning, match="outside its class folders, such as cover.png"):
        assert len(as_source(tmp_path / "val")) == len(PIXELS)


def test_images_of_two_sizes_say_how_to_stack_them(tmp_path):
    (files.image_folder(tmp_path) / "cat/01.png").write_bytes(encoded(PHOTO))
    with pytest.raises(DataError, match=r"in row 1 \(.*cat/01.png\).*size="):
        list(loader(tmp_path, 4))
    assert loader(as_source(tmp_path, size=5), 4).at(0)["image"].shape == (4, 5, 5, 3)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [{}, {"threads": 2}, {"processes": 2}])
@pytest.mark.parametrize(
    "content",
    [encoded(PHOTO, "JPEG")[:900], b"", b"%!PS-Adobe-3.0 EPSF-3.0\n"],
    ids=["cut", "empty", "eps"],
)
def test_a_bad_image_is_named_or_skipped(tmp_path, workers, content):
    (files.image_folder(tmp_path) / "dog/09.png").write_bytes(content)
    with pytest.raises(DataError, match="row 9 .*dog/09.png is cut, damaged or not an image"):
        list(loader(tmp_path, 4, **workers))
    batches = iter(loader(tmp_path, 4, on_error="skip", **workers))
    with pytest.warns(DataWarning, match="Skipped row 9"):
        kept = [batch["image"][batch["valid"]] for batch in batches]
    np.testing.assert_array_equal(np.concatenate(kept), np.delete(PIXELS, 9, 0))
    assert batches.skipped == 1


def test_a_colour_image_among_grey_ones_is_not_turned_grey():
    images = [Image.new("RGB" if n == 3 else "L", (4, 4)) for n in range(100)]
    with pytest.raises(DataError, match="row 3.*one size= and mode="):
        list(loader(datasets.Dataset.from_dict({"image": images}), 8))


def test_pictures_that_cannot_be_read_are_not_left_out_in_silence(tmp_path):
    files.image_folder(tmp_path)
    (tmp_path / "cat/a.jfif").write_bytes(files.encoded(files.PIXELS[0], "JPEG"))
    (tmp_path / "cat/b.HEIC").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.warns(DataWarning, match="1 files .* such as .*b.HEIC"):
        assert len(as_source(tmp_path)) == files.COUNT + 1
    with pytest.warns(DataWarning, match="such as .*notes.txt"):
        as_source([*map(str, tmp_path.glob("dog/*")), f"{tmp_path}/notes.txt"])


def test_a_bad_first_image_can_be_skipped_in_a_mixture(tmp_path):
    (files.image_folder(tmp_path) / "cat/00.png").write_bytes(b"<html>")
    rows = jaxdata.attach(tmp_path, number=np.arange(files.COUNT))
    mixture = jaxdata.mix({"a": rows}, {"a": 1}, size=files.COUNT)
    with pytest.warns(DataWarning, match="00.png.*<html>"):
        (batch,) = loader(mixture, files.COUNT, on_error="skip")
    assert sorted(batch["number"][batch["valid"]]) == list(range(1, files.COUNT))


def test_mixing_folders_of_other_classes_warns(tmp_path):
    folder = files.image_folder(tmp_path)
    parts = {"a": folder, "b": as_source(folder, classes=files.CLASSES[::-1])}
    with pytest.warns(DataWarning, match="different classes"):
        jaxdata.mix(parts, {"a": 1, "b": 1}, size=2)


def test_numbered_tars_split_by_label_without_decoding(tmp_path):
    for shard in range(3):
        files.write_tar(tmp_path / f"{shard:02}.tar", [("a.jpg", b"bad"), ("a.cls", b"%d" % shard)])
    parts = jaxdata.split(f"{tmp_path}/{{00..01}}.tar", 1, groups="cls")
    assert list(map(len, parts)) == [1, 1]
