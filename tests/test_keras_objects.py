"""Users' callbacks, losses and optimizers in our trainer, and our recipe in their `fit`."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, pixels, randomize, small_arrays
from keras import callbacks, layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mcn_keras as mcn
from mcn_keras.data.batches import Sampler
from mcn_keras.graph.frozen import is_trained

QUIET = {"saved_model": False, "verbose": False}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quick(model="mcn6", data=None, **options):
    options = {"width": 1 / 16 if isinstance(model, str) else None, "epochs": 3} | options
    return mcn.train(model, data or small_arrays(), **QUIET | options)


def tiny(**options):
    return mcn.create_model(
        "mcn6", **{"width": 1 / 16, "input_shape": (8, 8, 3), "classes": 3} | options
    )


def linear(outputs, activation=None):
    dense = layers.Dense(outputs, activation, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((4,)), layers.Rescaling(1.0), dense])


@pytest.mark.every_backend
def test_it_trains_as_plain_fit_does_with_the_same_objects():
    x, y = normal(30, 4), np.arange(30) % 3
    data = {
        "x_train": x,
        "y_train": y,
        "x_val": x[:7] + 1,
        "y_val": y[:7],
        "x_test": x,
        "y_test": y,
    }
    weights, metrics = {0: 5.0, 1: 1.0, 2: 0.5}, ["sparse_categorical_crossentropy"]
    objects = {"loss": "sparse_categorical_crossentropy", "metrics": metrics}
    options = {"class_weight": weights, "batch_size": 30, "epochs": 4}
    run = quick(
        linear(3, "softmax"),
        data,
        head=False,
        optimizer=keras.optimizers.SGD(0.5),
        **objects,
        **options,
    )
    plain = linear(3, "softmax")
    plain.compile(keras.optimizers.SGD(0.5), **objects)
    history = plain.fit(x, y, validation_data=(x[:7] + 1, y[:7]), verbose=0, **options).history
    assert_close(run.model(x), array(plain(x)))
    for key, values in history.items():
        assert run.history[key] == pytest.approx(values, 1e-5)
    assert run.metrics[f"test_{metrics[0]}"] == pytest.approx(run.metrics["test_loss"], 1e-5)
    assert run.settings.learning_rate is None


@pytest.mark.every_backend
def test_early_stopping_and_checkpoints_see_the_whole_model_on_cached_features():
    base, data = randomize(tiny(classes=5)), mcn.load_dataset(small_arrays())
    stop = callbacks.EarlyStopping("val_accuracy", 2, patience=2, restore_best_weights=True)
    save = callbacks.ModelCheckpoint("epoch{epoch}.keras")
    run = quick(base, data, head=True, epochs=9, label_smoothing=0, callbacks=[stop, save])
    assert (len(run.history["loss"]), run.metrics["epochs"]) == (3, 1)
    first, last = (keras.models.load_model(f"epoch{number}.keras") for number in (1, 3))
    np.testing.assert_equal(run.model.get_weights(), first.get_weights())
    assert not np.array_equal(first.get_weights()[-1], last.get_weights()[-1])
    assert {layer.compute_dtype for layer in last.layers} == {"float32"}
    assert mcn.class_names_of(last) == data.class_names and last.optimizer.iterations == 6


def test_tensorboard_and_a_callbacks_own_logs():
    steps = []
    own = callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(mine=epoch / 2),
        on_train_batch_end=lambda batch, logs: steps.append(batch),
    )
    run = quick(callbacks=[own, callbacks.TensorBoard("board", histogram_freq=1)])
    events = EventAccumulator("board/validation").Reload().Tensors("epoch_loss")
    assert [event.step for event in events] == [0, 1, 2] and steps == [0, 1] * 3
    assert run.history["mine"] == [0, 0.5, 1] and "mine" in (run.folder / "history.csv").read_text()


@pytest.mark.every_backend
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_callback_that_sets_the_rate_replaces_the_schedule(recipe):
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100)
    run = quick(
        "resnet18", width=1 / 64, recipe=recipe, learning_rate=0.01, epochs=4, callbacks=[plateau]
    )
    assert run.history["learning_rate"] == pytest.approx([0.01, 0.01, 0.005, 0.0025])


def test_a_rate_set_by_hand_stops_the_weights():
    class Halt(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.optimizer.learning_rate = 0.0
            seen.append(array(self.model.trainable_weights[0]))

    seen = []
    quick(callbacks=[Halt()])
    np.testing.assert_allclose(seen[2], seen[0], atol=1e-6)


@pytest.mark.parametrize("kind", ["pair", "batched", "unbatched", "PyDataset", "loaded"])
def test_each_form_of_data_gives_the_same_rows(kind):
    import tensorflow as tf

    x, y = pixels(40, 4, 4, 3), np.arange(40) % 2

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return x[7 * index :][:7], y[7 * index :][:7]

    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40)
    forms = {"batched": rows.batch(7), "unbatched": rows, "PyDataset": Batches(), "pair": (x, y)}
    spec = forms.get(kind) or mcn.load_dataset((x, y))
    data, again = mcn.load_dataset(spec), mcn.load_dataset(spec)
    found = [
        (a.tobytes(), b)
        for s in data.splits.values()
        for a, b in zip(s.inputs(), s.labels, strict=True)
    ]
    assert sorted(found) == sorted((a.tobytes(), b) for a, b in zip(x, y, strict=True))
    np.testing.assert_equal(data.test.inputs(), again.test.inputs())
    with pytest.raises(ValueError, match="must be finite"):
        mcn.load_dataset(rows.repeat())


@pytest.mark.every_backend
@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
def test_plain_fit_with_the_recipe_moves_on_to_the_hardest_images():
    data, model = mcn.load_dataset(small_arrays(), validation_share=0), tiny()
    options = {"batch_size": 6, "learning_rate": 0.0, "flip": False, "label_smoothing": 0}
    recipe = mcn.recipe(model, data, epochs=4, hard_share=1 / 3, precision="float32", **options)
    model.compile(
        **recipe.compile_args | {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    )
    history = model.fit(
        recipe.batches, epochs=recipe.epochs, callbacks=recipe.callbacks, verbose=0
    ).history
    sampler, confidence, losses = (
        Sampler(36, 6, 0, hard_share=0.5, first_share=0.5),
        np.full(36, 0.25),
        [],
    )
    epoch = sampler.first_epoch()
    for _ in range(4):
        for rows in epoch.order.reshape(-1, 6):
            answers = array(model(data.train.images(rows), training=True))
            confidence[rows] = answers[np.arange(6), data.train.labels[rows]]
        losses.append(-np.log(confidence[epoch.order]).mean())
        epoch = sampler.epoch_after(epoch, confidence, data.train.labels)
    assert history.keys() == {"loss", "accuracy"} and history["loss"] == pytest.approx(losses, 1e-4)


def test_a_recipe_trains_saves_and_reports():
    data, model = mcn.load_dataset(small_arrays()), tiny()
    recipe = mcn.recipe(model, data, epochs=12, hard_share=0.8)
    model.compile(**recipe.compile_args)
    options = {"epochs": recipe.epochs, "callbacks": recipe.callbacks, "shuffle": False}
    model.fit(recipe.batches, validation_data=recipe.validation, verbose=0, **options)
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    model.save("mine.keras")
    assert mcn.evaluate(keras.models.load_model("mine.keras"), data).accuracy == 1
    page = mcn.write_report(model, data, "out/report.html").read_text()
    assert "100.00%" in page and "data:image/svg" in page


def test_batches_without_their_callbacks_still_show_every_image():
    data = mcn.load_dataset(small_arrays(), validation_share=0)
    recipe = mcn.recipe(tiny(), data, hard_share=0.3, batch_size=4, flip=False, shift=0)
    seen = {image.tobytes() for _ in range(30) for x, _ in recipe.batches for image in x.numpy()}
    assert len(seen) == 36


def test_a_recipe_refuses_a_model_that_it_would_feed_wrongly():
    with pytest.raises(ValueError, match="out of range for the model's 2 classes"):
        mcn.recipe(tiny(classes=2), small_arrays())
    norm = layers.Normalization(mean=0.4, variance=0.1, axis=None)
    model = keras.Sequential([keras.Input((8, 8, 3)), norm, layers.Flatten(), layers.Dense(3)])
    with pytest.raises(ValueError, match="seems to take 0-1"):
        mcn.recipe(randomize(model), small_arrays())


@pytest.mark.parametrize("kind", ["new", "headed", "other classes"])
def test_our_models_are_trained_as_they_are(kind):
    model = tiny(classes=5 if kind == "other classes" else 3)
    model = mcn.append_mcn(randomize(model), classes=3) if kind == "headed" else model
    before = model.get_weights()
    run = quick(model, epochs=1)
    assert (run.settings.head, run.settings.freeze_backbone) == (False, kind == "headed")
    assert len(run.model.layers) >= len(model.layers) and run.model.output_shape == (None, 3)
    assert [w.shape for w in run.model.trainable_weights[:-2]] == [
        w.shape for w in model.trainable_weights[:-2]
    ]
    np.testing.assert_equal(model.get_weights(), before)


def test_a_metric_object_scores_the_test_split_alone():
    run = quick(
        epochs=1, metrics=[keras.metrics.TruePositives(0, name="seen"), "categorical_hinge"]
    )
    assert run.metrics["test_seen"] == len(run.dataset.test)


def test_no_head_trains_a_single_logit_as_it_is():
    x = normal(300, 4)
    run = quick(
        linear(1), (x, np.where(x[:, 0] > 0, "yes", "no")), head=False, epochs=40, saved_model=True
    )
    assert run.model.count_params() == 5 and run.metrics["test_accuracy"] > 0.9
    assert mcn.predict(run.folder, np.array([3.0, 0, 0, 0]))[0].label == "yes"
    served = layers.TFSMLayer(str(run.folder / "saved_model/1"), "serving_default")
    assert served(np.array([[-3, 0, 0, 0]], "float32"))["label"].numpy() == [b"no"]


def test_an_untrained_model_is_not_frozen_under_its_head():
    body = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)]
    run = quick(keras.Sequential([keras.Input((8, 8, 3)), *body]), epochs=1)
    assert (run.settings.head, run.settings.freeze_backbone) == (True, False)


@pytest.mark.slow
def test_no_new_model_looks_trained():
    assert not [x for x in mcn.list_models() if is_trained(mcn.create_model(x, width=0.05))]
    assert is_trained(mcn.create_model(weights="cifar10"))


def test_growing_uses_the_style(digits_run):
    options = {"max_blocks": 1, "epochs": 1, "limit": 64} | QUIET
    sizes = [
        mcn.train_deeper(digits_run.model, "digits", **options, **style).metrics["growth"][1][
            "parameters"
        ]
        for style in ({}, {"gamma_scale": 0, "kernel_size": 1})
    ]
    assert sizes[1] < sizes[0]


VECTORS = normal(40, 4), np.arange(40) % 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quick(optimizer="adam", learning_rate=0.1), "learning_rate cannot be set"),
        (lambda: quick(loss="mse", label_smoothing=0.1), "label_smoothing cannot be set"),
        (lambda: quick(loss="msee"), "msee"),
        (lambda: quick(callbacks=[print]), "must be Keras callbacks"),
        (lambda: quick(class_weight={3: 1}), "0 to 2, or their names"),
        (lambda: quick(head=False), "head cannot be set"),
        (lambda: quick(tiny(), blocks=3), "blocks cannot be set"),
        (lambda: quick(linear(5), VECTORS, head=False), "does not fit"),
        (
            lambda: quick("dense_mcn", VECTORS, flip=True, shift=1),
            "shift, flip cannot be set for rows",
        ),
        (lambda: quick("mcn_small", VECTORS), "dense_mcn takes vectors"),
        (lambda: quick("dense_mcn", VECTORS, task="regression", hard_share=0.5), "hard_share"),
        (lambda: mcn.train_deeper(tiny(), small_arrays(), fine_tune_epochs=1), "fine_tune_epochs"),
        (lambda: mcn.compare(small_arrays(), tiny(), taps=1), "taps cannot be set"),
        (lambda: mcn.recipe(tiny(), small_arrays(), width=2), "width cannot be set"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused_by_name(call, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        call()
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_python_prints_nothing_that_looks_like_a_failure(python, tmp_path):
    code = "import mcn_keras as mcn\nfor _ in range(6): mcn.train(epochs=1, limit=64, width=0.1)"
    result = python("import os; del os.environ['TF_CPP_MIN_LOG_LEVEL']\n" + code, cwd=tmp_path)
    assert result.stderr == "" and "SavedModel: runs" in result.stdout


@pytest.mark.slow
def test_a_run_is_quiet_where_keras_was_imported_first(python, tmp_path):
    code = "import os; del os.environ['TF_CPP_MIN_LOG_LEVEL']; import keras, mcn_keras as mcn\n"
    code += "print('imported', file=sys.stderr); mcn.train(epochs=1, limit=64, width=0.1)"
    assert python(code, cwd=tmp_path).stderr.endswith("imported\n")
