"""Tables of files or of numbers, as people save them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import files_in, normal, save_image, scene

import mcn_keras as mcn
from mcn_keras.data import table_files
from mcn_keras.data.dataset import Reading
from mcn_keras.data.load import open_source

LABELS = ["NA", "cat", "café"] * 8
ROWS = [(f"{number:04}", label) for number, label in enumerate(LABELS)]
CLEAN = "file,label\n" + "".join(f"images/{name}.png,{label}\n" for name, label in ROWS)


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (name, _) in enumerate(ROWS):
        save_image(tmp_path / "images" / f"{name}.png", scene(number, 8))


def table(text, name="labels.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def pairs(data, split="train", **reading):
    source = open_source(data, Reading(**reading))
    found = source.read(split, source.input_shape)
    names = (source.class_names[label] for label in found.labels)
    return list(zip((Path(x).stem for x in found.marks.files), names, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "  "),
        CLEAN.partition("\n")[2],
        CLEAN.partition("\n")[2].replace(",", " "),
        CLEAN + "Total,24\n",
        "Our photos,\n\n" + CLEAN.replace("\n", ",,\n\n") + ",\n",
        re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
        re.sub(r"(.*),(.*)", r"\2,\1", CLEAN),
        CLEAN.replace("images/", "").replace(".png", ""),
        re.sub(r"images/0{1,3}(\d+)\.png", r"\1", CLEAN).replace("file", "id"),
        CLEAN.replace("images/", "C:\\Users\\me\\Images\\").replace(".png", ".PNG"),
        CLEAN.replace("0001.png,cat", "0001.png,Cat "),
        CLEAN.replace("images/0009", "file,label\nimages/0009"),
        pd.DataFrame(ROWS, columns=["Image ID", "breed"]).to_csv(),
    ],
    ids=lambda text: repr(text[:34]),
)
def test_a_table_reads_like_the_clean_one(text):
    assert pairs(table(text)) == ROWS


def test_a_frame_a_folder_and_a_list_with_spaces_in_its_names():
    assert pairs(pd.DataFrame(ROWS, columns=["id", "kind"])) == ROWS
    table(CLEAN)
    assert pairs(Path()) == ROWS
    Path("images").rename("my images")
    assert pairs(table("".join(f"my images/{a}.png {b}\n" for a, b in ROWS), "all.txt")) == ROWS


def test_kaggles_layout():
    Path("images").rename("train_images")
    save_image(Path("test_images/0001.png"), scene(99, 8))
    table(CLEAN.replace("images/", "").replace(".png", ""), "train.csv")
    table("file\n0001\n", "test.csv")
    table("file,label\n0001,cat\n", "sample_submission.csv")
    data = mcn.load_dataset(Path())
    files = set().union(*map(files_in, data.splits.values()))
    assert files == {str(x.resolve()) for x in Path("train_images").iterdir()}
    assert "test.csv has no labels" in data.notes[0]


def test_a_table_that_is_named_for_a_split_finds_that_splits_images_and_can_be_trained_on():
    Path("images").rename("test")
    save_image(Path("train/0001.png"), scene(99, 8))
    data = mcn.load_dataset(table(CLEAN.replace("images/", ""), "blood_test.csv"))
    assert {Path(x).parent.name for x in data.train.marks.files} == {"test"}


def test_lists_for_each_split_with_two_columns_of_labels():
    for name, rows in (("train", ROWS[:18]), ("val", ROWS[18:21]), ("test", ROWS[21:])):
        table(
            "".join(f"images/{x}.png, {int(x) % 3}, {int(x) % 2}\n" for x, _ in rows), f"{name}.txt"
        )
    assert pairs("train.txt", "validation") == [("0018", "0"), ("0019", "1"), ("0020", "2")]
    assert pairs("train.txt", "test", label="3") == [("0021", "1"), ("0022", "0"), ("0023", "1")]


def frame(**columns):
    return pd.DataFrame({"file": [f"images/{name}.png" for name, _ in ROWS], **columns})


def test_split_and_group_columns():
    patients = np.arange(24) // 3
    data = mcn.load_dataset(frame(label=LABELS, patient_id=patients))
    sides = [set(patients[split.rows]) for split in data.splits.values()]
    assert sum(map(len, sides)) == 8 and all(sides)
    splits = ["Train"] * 17 + ["valid"] * 4 + ["TEST"] * 3
    data = mcn.load_dataset(frame(label=LABELS, fold=splits, ward=patients), group="ward")
    assert [len(split) for split in data.splits.values()] == [15, 4, 3]


def test_other_tasks_on_images():
    marks, ages = np.arange(24)[:, None] // [1, 2] % 2, np.arange(24) * 1.5 + 0.25
    data = frame(red=marks[:, 0], round=marks[:, 1], age=ages)
    with pytest.raises(ValueError, match="--label: red, round, age"):
        mcn.load_dataset(data)
    for label, task, names, expected in (
        (["round", 2], "multilabel", ("round", "red"), marks[:, ::-1]),
        ("Age", "regression", ("age",), ages[:, None]),
    ):
        loaded = mcn.load_dataset(data, label=label)
        assert (loaded.task, loaded.class_names) == (task, names)
        np.testing.assert_array_equal(loaded.test.labels, expected[loaded.test.rows])
    tagged = mcn.load_dataset(frame(tags=["", "a", "b", "a b"] * 6), task="multilabel")
    np.testing.assert_array_equal(tagged.train.labels, marks[tagged.train.rows])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            CLEAN.replace("0003", "gone").replace("0007", "lost"),
            r"(?s)gone.png \(labels.csv, line 5.*lost",
        ),
        (CLEAN.replace("0001.png,cat", "0001.png,"), "no label: labels.csv, line 3"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
        ("file,label\n", "no rows"),
        ("x,y\n" + "1,2\n" * 200 + "1,2,3\n", "line 202"),
        ("x,y\n" + "1.5,2\n" * 20 + "n/a,3\n", "line 22: column x holds 'n/a'"),
        ("x;y\n1,250;2\n2,500;3\n", "holds '1,250'"),
        ("x,y\n" + "1,2.5 kg\n2,3.25 kg\n", "holds '2.5 kg'"),
        ("x,note\n" + "".join(f"1,row {n}\n" for n in range(20)), "its own note"),
        ("file,split\nimages/0001.png,train\n", "no column of labels"),
        ("id,label\nx1,a\nx2,b\n", "no images"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_table_is_refused_with_the_cause(text, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        mcn.load_dataset(table(text))


def test_other_refusals(monkeypatch):
    with pytest.raises(ValueError, match=r"no column 'lable'\. Did you mean"):
        mcn.load_dataset(table(CLEAN), label="lable")
    with pytest.raises(ValueError, match="CSV UTF-8"):
        mcn.load_dataset(table("PK", "labels.xlsx"))
    monkeypatch.setattr(table_files, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="past the limit"):
        mcn.load_dataset("labels.csv")


@pytest.mark.parametrize(
    "options", [{}, {"sep": ";", "decimal": ","}, {"sep": " ", "header": False, "index": False}]
)
def test_a_table_of_numbers(options):
    values = normal(40, 3).astype(float).round(4)
    pd.DataFrame(values, columns=["a", "b", "price"]).to_csv("houses.csv", **options)
    data = mcn.load_dataset("houses.csv")
    assert data.task == "regression"
    found = np.hstack([data.train.inputs(), data.train.labels])
    np.testing.assert_allclose(found, values[data.train.rows], 1e-6)


def test_a_run_finds_its_columns_by_name():
    x = normal(200, 2)
    data = pd.DataFrame({"sick": np.where(x[:, 0] > 0, 1, -1), "a": x[:, 0], "b": x[:, 1]})
    data.to_csv("all.csv", index=False)
    run = mcn.train(data="all.csv", label="sick", epochs=5, saved_model=False, verbose=False)
    data[["b", "sick", "a"]].to_csv("turned.csv", index=False)
    assert mcn.evaluate(run.folder, "turned.csv").accuracy == run.metrics["test_accuracy"] > 0.8
    expected = np.array(["-1", "1"])[run.model.predict(x, verbose=0).argmax(axis=1)].tolist()
    for rows in ("turned.csv", data[["b", "a"]]):
        assert [answer.label for answer in mcn.predict(run.folder, rows)] == expected
    with pytest.raises(ValueError, match="lacks the model's inputs a"):
        mcn.predict(run.folder, data[["b", "sick"]])
