import json

import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close, normal, pixels, randomize

import mcn_keras as mcn
from mcn_keras.deploy import exporting, writers


def litert(path, inputs, name="images", output="probabilities"):
    return Interpreter(str(path)).get_signature_runner("serving_default")(**{name: inputs})[output]


def onnx(path, inputs, name="images", output="probabilities"):
    return onnxruntime.InferenceSession(path).run([output], {name: inputs})[0]


RUNTIMES = {"litert": litert, "onnx": onnx}


@pytest.mark.parametrize("format", RUNTIMES)
@pytest.mark.parametrize("name", ["mcn_fast", "resnext29_mcn"])
@pytest.mark.slow
def test_the_runtime_answers_as_the_model_does(name, format, tmp_path):
    model = randomize(mcn.create_model(name, width=1 / 64, class_names=["é", "猫", "z"]))
    path = mcn.export(model, tmp_path, format)
    for count in (1, 5):
        images = pixels(count, 32, 32, 3).astype("float32")
        assert_close(RUNTIMES[format](path, images), model.predict(images, verbose=0), 1e-4)
    (labels,) = set(tmp_path.iterdir()) - {path}
    assert json.loads(labels.read_text(encoding="utf-8")) == ["é", "猫", "z"]
    with pytest.raises(FileExistsError):
        mcn.export(model, tmp_path, format)


@pytest.mark.parametrize(("format", "file"), [("litert", "m.tflite"), ("onnx", "m.onnx")])
def test_a_suffix_chooses_the_format_and_inputs_need_not_be_images(format, file, tmp_path):
    model = keras.Sequential([keras.Input((7, 4)), mcn.MCNBlock(3, 5, strides=2)])
    path, x = mcn.export(randomize(model), tmp_path / file), normal(3, 7, 4)
    assert_close(RUNTIMES[format](path, x, "inputs", "outputs"), model.predict(x, verbose=0), 1e-4)


def test_int8_keeps_the_accuracy_in_8_bit_kernels(digits_run, tmp_path):
    path = mcn.export(digits_run.folder, tmp_path, "litert", int8="digits")
    test = mcn.load_dataset("digits").test
    accuracy = (litert(path, test.images().astype("float32")).argmax(1) == test.labels).mean()
    assert accuracy >= digits_run.metrics["test_accuracy"] - 0.015
    tensors = Interpreter(str(path)).get_tensor_details()
    maps = [x["dtype"] for x in tensors if len(x["shape"]) == 4]
    assert maps.count(np.int8) > 0.7 * len(maps)


@pytest.mark.parametrize("format", exporting.FORMATS)
def test_an_export_that_answers_differently_is_discarded(format, digits_run, tmp_path, monkeypatch):
    def spoilt(model):
        folded = mcn.fold(model)
        kernel = folded.get_layer("head_logits").kernel
        kernel.assign(kernel * 1.1)
        return folded

    monkeypatch.setattr(writers, "simplify", spoilt)
    monkeypatch.setattr(exporting, "fold", spoilt)
    with pytest.raises(ValueError, match="does not answer as"):
        mcn.export(digits_run.model, tmp_path, format)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        ("m.onnx", {"int8": "digits"}, "int8 applies to the litert format"),
        ("m.onnx", {"format": "litert"}, "names a file of the format 'onnx'"),
        ("m.tflite", {"int8": "missing.npz"}, "no file or folder"),
    ],
)
def test_bad_requests_write_nothing(file, options, cause, digits_run, tmp_path):
    with pytest.raises((ValueError, OSError), match=cause):
        mcn.export(digits_run.model, tmp_path / "new" / file, **options)
    assert not any(tmp_path.iterdir())


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(exporting.edge.NEEDS, "onnx", ("not_installed",))
    with pytest.raises(ImportError, match=r"needs not_installed.*\.\[onnx\]"):
        mcn.export("unread.keras", tmp_path, "onnx")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_unshared_layers_and_graph_levels_export(format, tmp_path, capsys):
    level = mcn.layers.GraphLevel([[0, 1, 5], [2]], 4)
    local = mcn.LocallyConnected1D(2, 3, 2, "same")
    model = keras.Sequential([keras.Input((6, 2)), local, keras.layers.Flatten(), level])
    assert mcn.export(model, tmp_path, format, verbose=True).exists()
    assert float(capsys.readouterr().out.split("within ")[1].split()[0]) < 1e-5
