"""keras-tuner's three searches, around any function that scores a set of values."""

import contextlib
import gc
import io
import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_tuner
from sklearn.exceptions import ConvergenceWarning

from mcn_keras.suggest import did_you_mean

TUNERS = ("random", "hyperband", "bayesian")
type Values = dict[str, Any]
type Figures = dict[str, float]


def is_worker() -> bool:
    """Whether another process is keras-tuner's chief, and keeps the search's books."""
    has_chief = "KERASTUNER_ORACLE_IP" in os.environ
    missing = sorted({"KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID"} - os.environ.keys())
    if has_chief and missing:
        raise ValueError(f"KERASTUNER_ORACLE_IP is set, so {' and '.join(missing)} must be too.")
    return has_chief and "chief" not in os.environ["KERASTUNER_TUNER_ID"]


def check_tuner(tuner: str) -> None:
    if tuner not in TUNERS:
        raise ValueError(
            f"tuner must be one of {TUNERS}, not {tuner!r}.{did_you_mean(tuner, TUNERS)}"
        )


def make_oracle(
    tuner: str,
    space: keras_tuner.HyperParameters,
    objective: keras_tuner.Objective,
    trials: int,
    epochs: int,
    seed: int,
) -> keras_tuner.Oracle:
    """Hyperband sets its own number of trials, from `epochs`."""
    # keras-tuner takes a seed of 0 for none.
    shared = {"objective": objective, "hyperparameters": space, "seed": seed + 1}
    oracles = keras_tuner.oracles
    if tuner == "hyperband":
        return oracles.HyperbandOracle(max_epochs=epochs, **shared)
    if tuner == "random":
        return oracles.RandomSearchOracle(max_trials=trials, **shared)
    start = max(trials // 3, 2)
    return oracles.BayesianOptimizationOracle(max_trials=trials, num_initial_points=start, **shared)


def run_search(
    make: Callable[[], keras_tuner.Oracle], books: Path, score: Callable[[str, Values], Figures]
) -> list[tuple[Values, Figures]]:
    """Goes on with the search in `books`. Returns its finished trials in order; a worker, none."""

    class Tuner(keras_tuner.Tuner):
        def run_trial(self, trial: keras_tuner.engine.trial.Trial, **_: object) -> Figures:
            try:
                return score(trial.trial_id, trial.hyperparameters.values)
            except Exception as error:
                # keras-tuner would print a traceback and carry on.
                raise keras_tuner.errors.FatalError from error
            finally:
                gc.collect()

    def open_books() -> tuple[keras_tuner.Oracle, Tuner]:
        oracle = make()
        with contextlib.redirect_stdout(io.StringIO()):
            tuner = Tuner(oracle, directory=books.parent, project_name=books.name)
        # keras-tuner itself reloads only what a process of the same name wrote.
        if (books / "oracle.json").exists() and not (books / f"{tuner.tuner_id}.json").exists():
            oracle.reload()
        oracle.verbose = 0
        return oracle, tuner

    try:
        oracle, tuner = open_books()
    except json.JSONDecodeError:
        # It writes in place, so a kill can cut a file short. Its seed repeats the same trials.
        shutil.rmtree(books)
        oracle, tuner = open_books()
    try:
        with warnings.catch_warnings():
            # The Bayesian search's model always warns while it has few trials to go on.
            warnings.simplefilter("ignore", ConvergenceWarning)
            tuner.search()
    except keras_tuner.errors.FatalError as error:
        raise error.__cause__ or error from None
    trials = [] if is_worker() else [oracle.trials[name] for name in oracle.start_order]
    return [
        (
            trial.hyperparameters.values,
            {k: trial.metrics.get_last_value(k) for k in trial.metrics.metrics},
        )
        for trial in trials
        if trial.status == "COMPLETED"
    ]
