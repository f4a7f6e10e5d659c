import io
import shutil
import struct
import zlib

import numpy as np
import pytest
from helpers import photo, write_folder
from PIL import Image

from mcn_keras.data import cache, load_dataset
from mcn_keras.data.images import pixel_limit, read_image
from mcn_keras.data.load import open_source


def read(root, split="train"):
    source = open_source(root)
    images = source.read(split, source.input_shape)
    return [source.class_names[label] for label in images.labels], images.images()


def test_litter_changes_nothing(tmp_path):
    images, _ = write_folder(tmp_path)
    for folder in ("__MACOSX/a", ".ipynb_checkpoints", "a/.ipynb_checkpoints", "b/@eaDir"):
        (tmp_path / folder).mkdir(parents=True)
        photo().save(tmp_path / folder / "x.png")
    for name in ("a/._000.png", "a/Thumbs.db", "b/notes.txt", ".DS_Store"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    np.testing.assert_equal(read(tmp_path), (list("aaaaaabbbbbbcccccc"), images))


def test_splits_in_any_case_map_labels_by_name(tmp_path):
    write_folder(tmp_path / "Train")
    write_folder(tmp_path / "VALID", ("a", "b"), each=2, seed=1)
    write_folder(tmp_path / "test", ("c",), each=3, seed=2)
    (tmp_path / "Train" / "a" / "2019").mkdir()
    photo().save(tmp_path / "Train" / "a" / "2019" / "IMG.JPG", "jpeg")
    dataset = load_dataset(tmp_path)
    assert len(dataset.train) == 19
    assert dataset.validation.labels.tolist() == [0, 0, 1, 1]
    assert dataset.test.labels.tolist() == [2, 2, 2]


def test_a_test_class_that_training_lacks_is_named(tmp_path):
    write_folder(tmp_path / "train")
    write_folder(tmp_path / "test", ("a", "zebra"))
    with pytest.raises(ValueError, match="zebra"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "TEST"),
        ("trainset", "testset"),
        ("train_set", "dev_set"),
        ("train_images", "holdout"),
        ("repo/data/train2017", "repo/data/val2017"),
    ],
)
def test_split_folders_as_archives_name_them(tmp_path, names):
    write_folder(tmp_path / names[0])
    write_folder(tmp_path / names[1], each=2, seed=1)
    dataset = load_dataset(tmp_path)
    assert (dataset.class_names, len(dataset.test)) == (("a", "b", "c"), 6)


def test_numbered_classes_are_in_numerical_order(tmp_path):
    write_folder(tmp_path, names := tuple(map(str, range(12))), each=2)
    assert open_source(tmp_path).class_names == names


def test_loaded_images_outlive_an_update_of_the_cache(tmp_path):
    images, _ = write_folder(tmp_path)
    loaded = open_source(tmp_path).read("train", (8, 8, 3))
    (tmp_path / "a" / "000.png").unlink()
    assert len(read(tmp_path)[1]) == 17
    np.testing.assert_array_equal(loaded.images(), images)


def test_a_class_may_be_called_train(tmp_path):
    write_folder(tmp_path, ("bus", "car", "train"))
    assert load_dataset(tmp_path).class_names == ("bus", "car", "train")


def test_unlabelled_test_images_are_left_out(tmp_path):
    write_folder(tmp_path / "train")
    (tmp_path / "test").mkdir()
    photo().save(tmp_path / "test" / "1.png")
    assert "no labels" in load_dataset(tmp_path).notes[0]


def test_an_unsplit_folder_is_split_evenly_and_keeps_tiny_classes(tmp_path):
    write_folder(tmp_path, each=20)
    write_folder(tmp_path, ("rare",), each=1, seed=1)
    dataset = load_dataset(tmp_path)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert sorted(row for split in splits for row in split.rows) == list(range(61))
    assert [set(split.labels) for split in splits] == [{0, 1, 2, 3}, {0, 1, 2}, {0, 1, 2}]


def test_names_from_macos_and_linux_are_one_class(tmp_path):
    write_folder(tmp_path / "données" / "train", ("caf\u00e9", "猫"))
    write_folder(tmp_path / "données" / "test", ("cafe\u0301", "猫"), seed=1)
    assert load_dataset(tmp_path / "données").class_names == ("caf\u00e9", "猫")


def sideways(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    ("suffix", "prepare", "tolerance"),
    [
        ("webp", lambda image: (image, {"lossless": True}), 0),
        ("tif", lambda image: (image, {}), 0),
        ("bmp", lambda image: (image, {}), 0),
        ("png", lambda image: (image.convert("RGBA"), {}), 0),
        ("png", lambda image: (image.quantize(256), {}), 8),
        ("jpg", lambda image: (image.convert("CMYK"), {"quality": 98}), 2),
        ("jpg", sideways, 4),
        ("png", sideways, 0),
        ("tif", sideways, 0),
    ],
)
def test_each_format_loads_as_a_person_sees_it(tmp_path, suffix, prepare, tolerance):
    image, options = prepare(photo())
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a" / f"x.{suffix}", **options)
    loaded = open_source(tmp_path).read("train", (60, 90, 3)).images()[0]
    assert np.abs(loaded - np.asarray(photo(), int)).mean() <= tolerance


def test_deep_and_transparent_images(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], "uint16")).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png", (1, 3, 3))[0, :, 1].tolist() == [0, 100, 255]
    Image.fromarray(np.array([[[0, 0, 0, 0], [9, 9, 9, 255]]], "uint8")).save(tmp_path / "cut.png")
    assert read_image(tmp_path / "cut.png", (1, 2, 1)).ravel().tolist() == [255, 9]


def test_all_unreadable_files_are_named_at_once(tmp_path):
    write_folder(tmp_path / "train")
    write_folder(tmp_path / "test")
    whole = (tmp_path / "train/a/000.png").read_bytes()
    (tmp_path / "train/a/cut.png").write_bytes(whole[:100])
    (tmp_path / "train/b/gone.png").symlink_to(tmp_path / "nowhere")
    (tmp_path / "test/c/page.jpg").write_text("<html>")
    with pytest.raises(ValueError, match=r"(?s)cut\.png.*gone\.png.*page\.jpg"):
        load_dataset(tmp_path)


def png_claiming(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT"))


def test_the_pixel_limit_is_read_from_the_header_and_lies_above_cameras():
    with pixel_limit():
        with pytest.raises(ValueError, match="20000x20000 is past the limit"):
            read_image(png_claiming(20_000, 20_000), (8, 8, 3))
        with pytest.raises(ValueError, match="truncated"):
            read_image(png_claiming(16_320, 12_240), (8, 8, 3))


def test_the_cache_decodes_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("MCN_CACHE_DIR", str(tmp_path / "cache"))
    images, _ = write_folder(root := tmp_path / "photos")
    decoded = []
    monkeypatch.setattr(
        cache, "read_image", lambda f, *a: decoded.append(f.getvalue()) or read_image(f, *a)
    )
    read(root)
    read(root / ".." / "photos")
    assert len(decoded) == 18
    shutil.copyfile(root / "c/017.png", root / "a/001.png")
    (root / "a/000.png").unlink()
    np.testing.assert_array_equal(read(root)[1], [images[17], *images[2:]])
    assert decoded[18:] == [(root / "a/001.png").read_bytes()]
    assert len(list((tmp_path / "cache").rglob("*.pixels"))) == 1


@pytest.mark.parametrize("pattern", ["*.pixels", "*.index"])
@pytest.mark.parametrize("damage", [lambda x: x[:1000], lambda x: bytes(len(x)), lambda x: b""])
def test_a_damaged_cache_is_rebuilt(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("MCN_CACHE_DIR", str(tmp_path / "photos" / "cache"))
    images, _ = write_folder(root := tmp_path / "photos")
    read(root)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    np.testing.assert_array_equal(read(root)[1], images)


def test_nested_classes(tmp_path):
    write_folder(tmp_path / "fruit", ("apple/red", "apple/green", "kiwi"))
    write_folder(tmp_path / "veg", ("pepper/red",), seed=1)
    assert load_dataset(tmp_path).class_names == ("fruit", "veg")
    names = ("fruit/apple/red", "green", "kiwi", "veg/pepper/red")
    assert load_dataset(tmp_path, label="leaf").class_names == names


def test_a_leaf_may_lie_deeper_in_another_split(tmp_path):
    write_folder(tmp_path / "train" / "veg", ("cep", "leek"))
    write_folder(tmp_path / "test" / "veg", ("mushroom/cep",), seed=1)
    assert load_dataset(tmp_path, label="leaf").class_names == ("cep", "leek")


def test_spellings_of_a_class_are_one_but_letters_are_two(tmp_path):
    write_folder(tmp_path, ("cat", "Cat", "cat ", "a", "A"))
    labels, _ = read(tmp_path)
    assert sorted(labels.count(x) for x in set(labels)) == [6, 6, 18]


def test_images_are_known_by_content_and_other_files_are_named(tmp_path):
    write_folder(tmp_path)
    photo().save(tmp_path / "a" / "download", "jpeg")
    (tmp_path / "b" / "BMW.txt").write_text("BMW and other cars")
    assert read(tmp_path)[0].count("a") == 7
    assert "Skipped 1 files that are not images: b/BMW.txt." in load_dataset(tmp_path).notes


def test_a_class_on_an_absent_drive_is_named(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "zebra").symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="zebra"):
        load_dataset(tmp_path)


def test_our_own_output_is_no_class(tmp_path):
    write_folder(tmp_path)
    for folder in (tmp_path / "runs" / "first", tmp_path / "second"):
        write_folder(folder, ("plots",))
        (folder / "config.toml").write_text("[record]")
    assert open_source(tmp_path).class_names == ("a", "b", "c")
