import keras
import numpy as np
import pytest
from helpers import small_arrays, write_folder

import mcn_keras as mcn


@pytest.fixture
def model():
    """Answers with the strongest channel."""
    layers = [keras.layers.GlobalAveragePooling2D(), mcn.layers.NamedClasses(["r", "g", "b"])]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])


def test_classes_match_by_name_whatever_their_order(model, tmp_path):
    write_folder(tmp_path / "test", ("r", "g"), size=13)
    result = mcn.evaluate(model, tmp_path)
    assert (result.accuracy, result.split, len(result.labels)) == (1, "test", 12)
    assert mcn.evaluate(model, small_arrays(class_names=["g", "r", "b"])).accuracy == 1 / 3
    assert mcn.evaluate(model, small_arrays()).accuracy == 1


def test_scoring_an_unsplit_folder_says_so(model, tmp_path):
    write_folder(tmp_path, ("r", "g", "b"))
    assert "no test split" in mcn.evaluate(model, tmp_path).notes[0]


def test_data_for_another_model_is_refused(model):
    with pytest.raises(ValueError, match=r"does not know: \['dog'\]"):
        mcn.evaluate(model, small_arrays(class_names=["r", "g", "dog"]))
    test_only = small_arrays(x_train=None, y_train=None, y_test=np.arange(12))
    with pytest.raises(ValueError, match="label 11, out of range"):
        mcn.evaluate(model, test_only)
    with pytest.raises(ValueError, match="takes inputs of shape \\(4,\\)"):
        mcn.evaluate(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]), small_arrays())


def test_predictions_come_in_order_and_bad_files_are_named_last(model, tmp_path):
    write_folder(tmp_path, ("r", "g", "b"), each=100)
    answers = mcn.predict(model, [tmp_path / "r" / "001.png", tmp_path], input_scale="0-255")
    assert "".join(answer.label for answer in answers) == "r" + "b" * 100 + "g" * 100 + "r" * 100
    assert all(answer.path.parent.name == answer.label for answer in answers)
    (tmp_path / "b" / "broken.jpg").write_text("")
    delivered = []
    with pytest.raises(ValueError, match=r"broken\.jpg: not an image"):
        delivered.extend(mcn.inference.predictions(model, tmp_path, input_scale="0-255"))
    assert len(delivered) == 300


def test_six_views_match_a_loop_in_evaluate_and_in_the_export(tmp_path):
    layers = [keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 255), *layers])
    images, labels = small_arrays()["x_test"].astype("float32"), small_arrays()["y_test"]
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    expected = sum(
        weight * model(padded[:, at : at + 8, at : at + 8][:, :, ::step]).numpy()
        for at, weight in ((0, 1 / 8), (1, 1 / 4), (2, 1 / 8))
        for step in (1, -1)
    )
    loss = -np.log(expected[np.arange(12), labels]).mean()
    assert mcn.evaluate(model, small_arrays(), views=6).loss == pytest.approx(loss, 1e-5)
    served = keras.layers.TFSMLayer(str(mcn.export(model, tmp_path, views=6)), "serving_default")
    np.testing.assert_allclose(served(images)["probabilities"], expected, rtol=1e-4)
