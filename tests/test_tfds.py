"""TFDS, on small datasets defined here and a server on this machine."""

import socket

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import coloured

import mcn_keras as mcn


class Swatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(None, None, 3)),
            "coarse": tfds.features.ClassLabel(num_classes=1),
            "colour": tfds.features.ClassLabel(names=["red", "green", "blue"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "colour"),
        )

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(30),
            "validation": self._generate_examples(4),
            "test": self._generate_examples(2, labelled=False),
        }

    def _generate_examples(self, each, labelled=True):
        for key, (image, label) in enumerate(zip(*coloured(each=each), strict=True)):
            yield key, {"picture": image, "coarse": 0, "colour": label if labelled else -1}


class Unreachable(Swatches):
    url = ""

    def _split_generators(self, dl_manager):
        dl_manager.download(self.url)


class Sentences(Swatches):
    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))


def test_a_dataset_is_prepared_and_trained_on(tmp_path):
    run = mcn.train(data="swatches", out=tmp_path / "run", width=0.125, epochs=12, verbose=False)
    assert mcn.class_names_of(run.model) == ("red", "green", "blue")
    assert (run.metrics["test_images"], run.metrics["test_accuracy"]) == (12, 1)
    dataset = mcn.load_dataset(tmp_path / "tfds" / "swatches" / "1.0.0")
    strongest = dataset.train.images().mean(axis=(1, 2)).argmax(axis=1)
    np.testing.assert_array_equal(strongest, dataset.train.labels)


def test_a_failed_download_points_to_local_data(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(Unreachable, "url", f"http://127.0.0.1:{deaf.getsockname()[1]}/x.tgz")
        with pytest.raises(OSError, match=r"(?s)could not download unreachable.*\.npz"):
            mcn.load_dataset("unreachable")


def test_other_names_are_refused_with_the_cause():
    with pytest.raises(FileNotFoundError, match="Did you mean 'cifar10'"):
        mcn.load_dataset("cfar10")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        mcn.load_dataset("community:code")
    with pytest.raises(ValueError, match="not an image classification dataset"):
        mcn.load_dataset("sentences")
