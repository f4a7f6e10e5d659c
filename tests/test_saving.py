"""Saving, loading and freezing."""

import importlib.util
import shutil
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import POLICIES, array, assert_close, normal, pixels, randomize

import mcn_keras as mcn
from mcn_keras.graph.frozen import freeze_backbone
from mcn_keras.models.files import load_model, save_model
from mcn_keras.models.transfer import SHIPPED

RELOAD = """
import sys, warnings
import numpy as np, keras, mcn_keras
warnings.simplefilter("error", UserWarning)
model = keras.models.load_model(sys.argv[1] + "/m.keras")
np.save(sys.argv[1] + "/out.npy", model.predict(np.load(sys.argv[1] + "/in.npy"), verbose=0))
print(*mcn_keras.class_names_of(model))
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_file_loads_in_a_new_process_on_every_backend(python, tmp_path, backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    model = randomize(mcn.create_model("resnext29_mcn", width=1 / 32, class_names=["é", "猫"]))
    model.compile(mcn.training.Muon(), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "m.keras")
    np.save(tmp_path / "in.npy", images := pixels(3, 32, 32, 3))
    without = [] if backend == "tensorflow" else ["tensorflow"]
    result = python(RELOAD, tmp_path, KERAS_BACKEND=backend, without=without)
    assert result.stdout.split() == ["é", "猫"]
    assert_close(np.load(tmp_path / "out.npy"), array(model(images)), 1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("saved", "loaded"), list(zip(POLICIES, POLICIES[1:] + POLICIES[:1], strict=True))
)
def test_a_file_keeps_its_policy_under_another(tmp_path, saved, loaded):
    keras.config.set_dtype_policy(saved)
    model = randomize(keras.Sequential([keras.Input((4, 4, 3)), mcn.MCNBlock(2, 3)]))
    model.save(tmp_path / "m.keras")
    keras.config.set_dtype_policy(loaded)
    again, x = keras.models.load_model(tmp_path / "m.keras"), normal(2, 4, 4, 3)
    block = again.layers[0]
    assert block.dtype_policy.name == block.norm.dtype_policy.name == saved
    np.testing.assert_array_equal(array(again(x)), array(model(x)))
    block.dtype_policy = loaded
    assert block.norm.dtype_policy.name == loaded


@pytest.mark.every_backend
@pytest.mark.parametrize("at_creation", [True, False])
def test_a_frozen_block_stays_frozen_through_a_file(tmp_path, at_creation):
    blocks = [mcn.MCNBlock(2, 3, trainable=not at_creation), mcn.MCNBlock(2, 3)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *blocks])
    if not at_creation:
        blocks[0].trainable = False
    model.save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    model.compile("adam", "mse")
    model.fit(normal(8, 4, 4, 3), normal(8, 4, 4, 5), verbose=0)
    np.testing.assert_equal(model.layers[0].get_weights(), blocks[0].get_weights())
    assert not np.array_equal(array(model.layers[1].norm.moving_mean), np.zeros(5))


def test_a_frozen_backbone_keeps_its_statistics_while_the_head_learns():
    model = mcn.create_model("mcn6", width=1 / 16)
    freeze_backbone(model)
    before = {weight.path: array(weight) for weight in model.weights}
    model.compile("adam", "sparse_categorical_crossentropy")
    model.train_on_batch(pixels(8, 32, 32, 3), np.arange(8))
    for weight in model.weights:
        if "moving" in weight.path or "kernel" in weight.path:
            moved = not np.array_equal(array(weight), before[weight.path])
            assert moved == weight.path.startswith("head_"), weight.path


@pytest.mark.slow
def test_our_files_load_on_the_oldest_supported_keras(python, tmp_path):
    oldest = Path(sys.prefix) / "oldest-keras"
    if not oldest.exists():
        pytest.skip("`make test` installs the oldest Keras")
    grouped = mcn.create_model("resnext29_mcn", width=1 / 32)
    pretrained = mcn.models.ResNet18("mcn", stem="imagenet", width=0.5)
    models = [
        mcn.grow(mcn.create_model(class_names=["a", "b"])),
        grouped,
        mcn.fold(grouped),
        pretrained,
        mcn.create_model("locality_unshared", width=0.1),
    ]
    np.save(tmp_path / "in.npy", images := pixels(2, 32, 32, 3))
    for number, model in enumerate(models):
        save_model(randomize(model), tmp_path / f"{number}.keras")
    for path in sorted(SHIPPED.glob("*.keras")):
        shutil.copy(path, tmp_path / f"{len(models)}.keras")
        models.append(keras.models.load_model(path))
    code = """
import numpy as np, keras, mcn_keras
assert keras.__version__ == "3.13.2"
for number in range(7):
    np.save(f"{number}.npy", keras.models.load_model(f"{number}.keras")(np.load("in.npy")))
"""
    python(code, cwd=tmp_path, PYTHONPATH=str(oldest))
    for number, model in enumerate(models):
        assert_close(np.load(tmp_path / f"{number}.npy"), array(model(images)), 1e-4)


def flip_a_weight_byte(content):
    return content[:-2000] + bytes([content[-2000] ^ 0xFF]) + content[-1999:]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"text", flip_a_weight_byte]
)
def test_a_damaged_file_is_named(digits_run, tmp_path, damage):
    (tmp_path / "m.keras").write_bytes(damage((digits_run.folder / "model.keras").read_bytes()))
    with pytest.raises(ValueError, match=r"m\.keras is damaged"):
        load_model(tmp_path / "m.keras")


def test_an_archive_without_weights_is_named(digits_run, tmp_path):
    with (
        zipfile.ZipFile(digits_run.folder / "model.keras") as whole,
        zipfile.ZipFile(tmp_path / "m.keras", "w") as part,
    ):
        part.writestr("config.json", whole.read("config.json"))
    with pytest.raises(ValueError, match=r"damaged.*weights"):
        load_model(tmp_path / "m.keras")


@pytest.mark.parametrize("path", ["saved_model", "saved_model/1", "saved_model/1/saved_model.pb"])
def test_a_saved_model_is_told_from_a_keras_file(digits_run, path):
    with pytest.raises(ValueError, match=r"is a SavedModel.*model\.keras"):
        load_model(digits_run.folder / path)


def test_loading_runs_no_code_from_the_file(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x + 1)])
    model.save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="Lambda"):
        load_model(tmp_path / "m.keras")
