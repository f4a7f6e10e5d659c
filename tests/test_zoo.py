from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import array, pixels, randomize
from PIL import Image

import mcn_keras as mcn
import zoo
from mcn_keras.training.settings import read_config

ROOT = Path(__file__).parents[1]
WEIGHTS = sorted((ROOT / "zoo" / "weights").glob("*.keras"))


def test_each_result_has_its_config():
    rows = zoo.read_rows()
    assert {ROOT / config for config in rows} == set(ROOT.glob("training/**/*.toml"))
    for config, row in rows.items():
        settings = read_config(ROOT / config)
        assert settings["data"] == row["dataset"]
        assert settings.get("freeze_backbone", False) == (row["mode"] == "part")
        assert "+grown" in row["model"] or settings["model"] == row["model"].split("+")[0]


@pytest.mark.slow
def test_cards_configs_and_tables_follow_from_the_results():
    stale = [path for path, text in zoo.texts().items() if path.read_text("utf-8") != text]
    assert not stale, "Run `make zoo`."


def test_the_weights_are_small():
    assert len(WEIGHTS) == 2 and sum(path.stat().st_size for path in WEIGHTS) <= 12e6


@pytest.fixture(scope="module")
def cifar10_test(shared):
    sheet = np.asarray(Image.open(shared("cifar10/test-0.webp")).convert("RGB"))
    images = sheet.reshape(100, 32, 100, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    return images, np.load(shared("cifar10/labels.npz"))["y_test"].ravel()


@pytest.mark.slow
@pytest.mark.parametrize("path", WEIGHTS, ids=lambda path: path.stem)
def test_the_weights_score_what_the_table_says(path, cifar10_test):
    (images, labels), name = cifar10_test, path.stem.split("-")[0]
    model = keras.models.load_model(path)
    answers = model.predict(images, 250, verbose=0)
    stated = float(zoo.read_rows()[f"training/{path.stem}.toml"]["test_accuracy"])
    assert (answers.argmax(axis=1) == labels).mean() == pytest.approx(stated, abs=3e-4)
    assert name != "mcn_fast" or stated >= 0.93
    by_name = mcn.create_model(name, weights="cifar10")
    np.testing.assert_allclose(array(by_name(images[:8])), answers[:8], atol=1e-5)
    assert mcn.class_names_of(by_name)[3] == "cat"


def test_only_the_fast_models_come_with_weights():
    with pytest.raises(ValueError, match="mcn_fast and mcn_small only, not resnet18"):
        mcn.create_model("resnet18", weights="cifar10")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's folder in a Hub cache of our own, with the network turned off."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    return snapshot


@pytest.mark.parametrize(
    ("file", "ending"), [("model.keras", ""), ("v2.keras", "/v2.keras"), ("", "")]
)
def test_weights_load_from_the_hub(hub, file, ending):
    model, images = randomize(mcn.create_model("mcn6", width=1 / 16)), pixels(2, 32, 32, 3)
    model.save(hub / file, zipped=bool(file))
    loaded = mcn.create_model("mcn6", width=1 / 16, weights=f"hf://owner/name{ending}")
    np.testing.assert_array_equal(array(loaded(images)), array(model(images)))


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("owner", "OWNER/NAME"),
        ("owner/other", "not be downloaded"),
        ("owner/name", "no Keras model"),
    ],
)
def test_a_wrong_address_is_explained(hub, address, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        mcn.create_model("mcn6", weights=f"hf://{address}")
