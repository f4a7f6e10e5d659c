import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from helpers import files_in, pixels, write_scenes

from mcn_keras import load_dataset
from mcn_keras.data import archives


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MCN_CACHE_DIR", str(tmp_path / "cache"))


def tar(name, members):
    with tarfile.open(name, "w:gz") as archive:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return name


@pytest.mark.parametrize(
    ("kind", "top"), [("zip", "a/photos"), ("zip", "."), ("gztar", "a"), ("xztar", "a/photos")]
)
def test_an_archive_reads_as_its_folder_does(kind, top, tmp_path):
    (tmp_path / "in").mkdir()
    write_scenes(tmp_path / "in/a/photos", ["é", "猫"])
    archive, expected = (
        shutil.make_archive("packed", kind, f"in/{top}"),
        load_dataset("in/a/photos"),
    )
    first = load_dataset(archive)
    (tmp_path / min(files_in(first.test))).unlink()
    for data in (first, load_dataset(archive)):
        assert data.class_names == ("é", "猫")
        np.testing.assert_array_equal(data.test.inputs(), expected.test.inputs())


def test_what_would_leave_the_folder_or_fill_the_disk_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile("up.zip", "w") as archive:
        archive.writestr("..\\..\\x.png", b"x")
    with tarfile.open("link.tar", "w") as archive:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "up.zip").read_bytes()[:40])
    monkeypatch.setattr(archives, "MAX_BYTES", 10**5)
    for name, cause in (
        ("up.zip", "outside its folder"),
        (tar("up.tgz", {"../x.png": b"x"}), "outside its folder"),
        ("link.tar", "link to an absolute path"),
        ("cut.zip", "not a zip file"),
        (tar("large.tgz", {"a": b"x", "b": bytes(10**6)}), "past the limit"),
    ):
        with pytest.raises(ValueError, match=f"{name} cannot be unpacked.*{cause}"):
            load_dataset(name)
    assert not list(tmp_path.glob("cache/archives/*/files")) and not list(tmp_path.rglob("x.png"))


@pytest.mark.parametrize(
    ("folder", "names", "train", "test", "coarse"),
    [
        ("cifar-10-batches-bin", "batches.meta.txt", "data_batch_1.bin", "test_batch.bin", b""),
        ("cifar-100-binary", "fine_label_names.txt", "train.bin", "test.bin", b"\7"),
    ],
)
def test_cifars_binary_archive(folder, names, train, test, coarse):
    images = pixels(6, 32, 32, 3)
    rows = [
        coarse + bytes([n % 2]) + b"".join(x[..., c].tobytes() for c in range(3))
        for n, x in enumerate(images)
    ]
    members = {names: b"cat\ndog\n\n", train: b"".join(rows[:4]), test: b"".join(rows[4:])}
    data = load_dataset(tar("cifar.tar.gz", {f"{folder}/{k}": x for k, x in members.items()}))
    assert (data.class_names, data.test.labels.tolist()) == (("cat", "dog"), [0, 1])
    np.testing.assert_array_equal(data.test.inputs(), images[4:])


def test_a_pickle_is_refused_by_name(tmp_path):
    (tmp_path / "data.pkl").touch()
    for name in ("data.pkl", tar("cifar.tgz", {"cifar-10-batches-py/data_batch_1": b"\x80"})):
        with pytest.raises(ValueError, match="pickle"):
            load_dataset(name)
