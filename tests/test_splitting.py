"""A held-out image stays held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import colour_model, files_in, pixels, save_image, scene, write_scenes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import mcn_keras as mcn
from mcn_keras.data import Split, copies
from mcn_keras.data.marks import array_marks
from mcn_keras.data.splitting import Keyed, hold_out

TINY = {"width": 1 / 16, "epochs": 1, "saved_model": False, "verbose": False}
FORMAT1 = Path(__file__).parent / "data" / "format1"


def keyed(labels, keys):
    return Keyed(Split.whole(None, np.array(labels)), keys, np.zeros(len(labels), bool))


def random_keys(count, seed):
    return np.random.default_rng(seed).integers(0, 2**64, count, "uint64")


def group_keys(images, labels=None):
    labels = np.zeros(len(images), int) if labels is None else labels
    return copies.copy_keys([Split.whole(images, labels, array_marks(images))])[0]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0, 1), st.integers(0, 9))
def test_holding_out_is_disjoint_stratified_and_blind_to_order(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    keys, wanted = random_keys(len(labels), seed), round(share * len(labels))
    rest, held = (x.split for x in hold_out(keyed(labels, keys), wanted, False))
    assert sorted([*rest.rows, *held.rows]) == list(range(len(labels)))
    assert set(rest.labels) == set(labels)
    assert len(held) == min(wanted, len(labels) - len(counts))
    expected = np.array(counts) * len(held) / len(labels)
    assert np.abs(np.bincount(held.labels, minlength=len(counts)) - expected).max() <= len(counts)
    backwards = hold_out(keyed(labels[::-1], keys[::-1]), wanted, False)[1]
    assert set(backwards.keys) == set(keys[held.rows])
    tested = hold_out(keyed(labels, keys), wanted, True)[1].split.labels
    assert set(tested) == set(np.flatnonzero(np.array(counts) > 1))


@given(st.integers(0, 1000), st.integers(20, 300))
def test_one_more_input_moves_at_most_two_others(seed, count):
    labels, keys = np.random.default_rng(seed).integers(0, 4, count), random_keys(count, seed)
    before, after = (
        set(hold_out(keyed(labels[:n], keys[:n]), round(0.15 * n), True)[1].keys)
        for n in (count - 1, count)
    )
    assert len((before ^ after) - {keys[-1]}) <= 2


def test_a_split_follows_content_and_not_names_or_size(tmp_path):
    for file in write_scenes(tmp_path / "one", each=20):
        other = tmp_path / "two" / file.parent.name / f"{file.stem[::-1]} new.png"
        other.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, other)
    one = mcn.load_dataset(tmp_path / "one")
    two = mcn.load_dataset(tmp_path / "two", image_shape=(24, 24, 1))
    for name, split in one.splits.items():
        contents = ({Path(x).read_bytes() for x in files_in(s)} for s in (split, two.splits[name]))
        assert next(contents) == next(contents)


def test_resized_resaved_and_shaken_copies_stay_on_one_side(tmp_path):
    for number in range(60):
        image, stem = scene(number, 100) * 2, tmp_path / "ab"[number % 2] / str(number)
        save_image(stem / "whole.png", image)
        save_image(stem / "saved.jpg", image, quality=60)
        save_image(stem / "shaken.png", image[1:, 1:] + 2)
        Image.fromarray(image).resize((37, 37)).save(stem / "small.png")
    shots = [
        {Path(x).parent for x in files_in(s)} for s in mcn.load_dataset(tmp_path).splits.values()
    ]
    assert sum(map(len, shots)) == 60 and all(shots)


def test_images_that_merely_look_alike_do_not_collapse():
    digits = (load_digits().images * 15).astype("uint8")[..., None]
    assert len(set(group_keys(digits))) > 0.99 * len(digits)
    # Thirty kinds of part, each on its own background, where only a small square moves.
    parts, labels = np.stack([scene(n // 16) * 2 for n in range(480)]), np.arange(480) // 16
    for number, part in enumerate(parts):
        top, left = 8 * np.array(divmod(number % 16, 4))
        part[top : top + 4, left : left + 4] += 40
    assert len(set(group_keys(parts, labels))) == 480


def test_a_damaged_list_of_copies_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setenv("MCN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(copies, "MIN_TO_CACHE", 1)
    images = np.stack([scene(n // 2) + n % 2 for n in range(40)])
    expected, (stored,) = group_keys(images), (tmp_path / "copies").iterdir()
    assert len(set(expected)) == 20
    np.testing.assert_array_equal(group_keys(images), expected)
    stored.write_bytes(stored.read_bytes()[:50])
    np.testing.assert_array_equal(group_keys(images), expected)


def test_a_training_copy_of_a_given_test_image_is_left_out_and_its_label_named(tmp_path):
    train, test = write_scenes(tmp_path / "train"), write_scenes(tmp_path / "test", each=2, seed=1)
    Image.open(test[0]).resize((40, 40)).save(tmp_path / "train/b/again.png")
    data = mcn.load_dataset(tmp_path, validation_share=0)
    assert (files_in(data.train), len(data.test)) == (set(map(str, train)), 6)
    assert "Left out 1 train images" in (notes := " ".join(data.notes))
    assert "again.png (b)" in notes and f"{test[0]} (a)" in notes


def test_a_benchmarks_splits_are_kept_and_scored_both_ways(tmp_path):
    x, y = np.stack([scene(n, 8) * 2 for n in range(60)]), np.arange(60) % 3
    arrays = {"x_train": x[:45], "y_train": y[:45], "x_test": x[40:], "y_test": y[40:]}
    run = mcn.train("mcn6", arrays, tmp_path, validation_share=0, **TINY)
    counts = [run.metrics[f"{name}_images"] for name in ("train", "test", "repeated_test")]
    right = run.model.predict(x[45:], verbose=0).argmax(axis=1) == y[45:]
    assert (counts, run.metrics["test_accuracy_without_repeats"]) == ([45, 20, 5], right.mean())
    result = mcn.evaluate(tmp_path, arrays)
    assert result.accuracy == run.metrics["test_accuracy"] and "Without the 5" in result.notes[-1]


def test_equal_rows_of_a_table_are_separate_observations():
    x = np.arange(400)[:, None] // [1, 2] % 2
    data = mcn.load_dataset((x, x[:, 0]))
    assert (len(data.test), len(data.validation)) == (60, 34)


def test_no_command_holds_out_what_a_run_trained_on(tmp_path):
    write_scenes(root := tmp_path / "photos", each=20)
    first = mcn.train("mcn6", root, tmp_path / "first", **TINY)
    trained = files_in(first.dataset.train)
    for model in (first.model, first.folder, first.folder / "model.keras"):
        assert files_in(mcn.evaluate(model, root).data) == files_in(first.dataset.test)

    # Saved again, every file has a new hash, which alone would draw the splits anew.
    for file in root.glob("*/*"):
        Image.open(file).resize((24, 24)).save(file)
    new = set(map(str, write_scenes(root / "a" / "more", "a", 4, seed=1)))
    assert files_in(mcn.evaluate(first.folder, root).data) & (trained | new) == new
    second = mcn.train("mcn6", root, tmp_path / "second", weights=first.folder, limit=6, **TINY)
    grown = mcn.train_deeper(
        second.folder, root, tmp_path / "third", max_blocks=1, **TINY | {"width": None}
    )
    for data in (second.dataset, grown.dataset):
        assert len(data.test) and not trained & (files_in(data.test) | files_in(data.validation))

    (tmp_path / "split").mkdir()
    write_scenes(tmp_path / "split" / "train", seed=2)
    shutil.copytree(root, tmp_path / "split" / "test")
    scored = files_in(mcn.evaluate(grown.folder, tmp_path / "split").data)
    assert scored and not trained & {x.replace("split/test", "photos") for x in scored}


def test_a_format_1_run_is_not_scored_on_what_it_trained_on(tmp_path):
    """The run is 8ed8a83's, on these scenes. It lists the files that it trained on."""
    write_scenes(root := tmp_path / "photos", each=20)
    run = shutil.copytree(FORMAT1 / "photos", tmp_path / "run", copy_function=shutil.copy)
    trained = {str(root / x) for x in json.loads((FORMAT1 / "photos.json").read_text())}
    assert len(scored := files_in(mcn.evaluate(run, root).data)) == 9 and not scored & trained
    added = save_image(root / "a" / "0 new.png", scene(99, 16))
    assert files_in(mcn.evaluate(run, root).data) == scored | {str(added)}
    data = mcn.train("mcn6", root, tmp_path / "next", weights=run, **TINY).dataset
    assert not trained & (files_in(data.test) | files_in(data.validation))
    Path(min(trained)).unlink()
    with pytest.raises(ValueError, match="has changed since the run"):
        mcn.evaluate(run, root)


def test_growth_is_judged_on_the_val_folder(tmp_path):
    write_scenes(tmp_path / "photos/train")
    given = write_scenes(tmp_path / "photos/val", seed=1)
    options = TINY | {"width": None, "max_blocks": 1}
    data = mcn.train_deeper(
        colour_model([0, 1, 2]), tmp_path / "photos", tmp_path / "run", **options
    ).dataset
    assert (len(data.train), len(data.validation), len(data.test)) == (30, 15, 15)
    assert files_in(data.validation) | files_in(data.test) == set(map(str, given))


@pytest.mark.parametrize("classes", [2, 6])
def test_mirroring_is_off_only_where_it_changes_the_label(classes):
    labels = np.arange(60 * classes) % classes
    images = np.stack([scene(n, 16) for n in range(len(labels))])
    images[np.arange(len(labels)), 2 * labels, :] += 150
    assert mcn.load_dataset((images, labels)).mirror
    images[labels < 2] = pixels(120, 16, 16, 3) // 2
    images[labels == 0, 4:8, :3] = images[labels == 1, 4:8, -3:] = 200
    data = mcn.load_dataset((images, labels))
    assert not data.mirror and "mirrored '0' looks like '1'" in data.notes[-1]
