"""`tune`: searching for the settings of `train` that score best on validation data."""

import csv
import json
import math
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras_tuner
import tomli_w

from mcn_keras.data.load import DataSpec
from mcn_keras.files import replacing
from mcn_keras.graph.names import in_head
from mcn_keras.layers import MCNBlock
from mcn_keras.logger import Logger
from mcn_keras.models.files import ModelOrPath
from mcn_keras.report.plots import save_trials
from mcn_keras.signals import signals
from mcn_keras.tasks import SCORE_FORMATS, TASKS
from mcn_keras.training import run_folder
from mcn_keras.training.checkpoints import CHECKPOINTS
from mcn_keras.training.devices import open_strategy
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import PAPER_L2
from mcn_keras.training.settings import Settings
from mcn_keras.training.setup import Job, Setup, prepare
from mcn_keras.tuning import oracles
from mcn_keras.tuning.hypermodel import optimizer_space, style_space
from mcn_keras.tuning.oracles import Figures, Values

MAX_TRIALS = 10_000
BEST, TABLE, PLOT, BOOKS = "best.toml", "trials.csv", "trials.png", "keras_tuner"


@dataclass(frozen=True)
class Search:
    """`trials` starts with the untuned settings. A worker's has none, and no `best`."""

    folder: Path
    best: Settings | None
    trials: list[dict[str, Any]]


@signals.heeded()
def tune(
    model: ModelOrPath | None = None,
    data: DataSpec | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    tuner: str = "random",
    trials: int = 20,
    config: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Search:
    """Trains many times, and writes the best settings to `best.toml`. The test split is not used.

    Args:
        model: As for `train`.
        data: As for `train`.
        out: The search's folder. Default: one under `runs/`. A search that is there goes on.
        tuner: `"random"`, `"hyperband"` or `"bayesian"`.
        trials: How many to run in all. Hyperband sets its own number, from the epochs.
        config: A TOML file of settings, which the other arguments override.
        verbose: Whether to show progress.
        **options: Fields of `Settings`. Those that are given are held fixed.

    Returns:
        A `Search`, with its `folder`, the `best` settings and a row for each of the `trials`.

    Example:

    ```python
    search = mcn.tune(data="photos/", trials=10)
    mcn.train(config=search.folder / "best.toml")
    ```
    """
    oracles.check_tuner(tuner)
    if not 1 <= trials <= MAX_TRIALS:
        raise ValueError(f"trials must be between 1 and {MAX_TRIALS}, not {trials}.")
    say, job = Logger(verbose), Job.read("tune", model, data, config, options)
    if open_strategy(job.settings.strategy).processes > 1:
        raise ValueError("A trial runs in one process. Spread a search with keras-tuner's chief.")
    job.settings.refuse(["fine_tune_epochs"], "for trials. Add it to the final `mcn train`")
    if job.overrides.optimizer or job.overrides.metrics:
        raise ValueError("optimizer and metrics cannot be set for trials.")
    if oracles.is_worker() and not out:
        raise ValueError("A worker needs the chief's --out.")
    work = run_folder.find_work(job, _prepare, out, say, tuner=tuner)
    trial, start = _Trials(work.setup, say), work.setup.start
    objective = keras_tuner.Objective(trial.objective, "max" if trial.sign > 0 else "min")
    make = partial(
        oracles.make_oracle,
        tuner,
        trial.space,
        objective,
        trials,
        trial.epochs,
        work.setup.plan.seed,
    )
    if work.out and oracles.is_worker():
        with tempfile.TemporaryDirectory() as scratch:
            oracles.run_search(make, Path(scratch) / BOOKS, partial(trial.score, work.out))
        return Search(work.out, None, [])
    with run_folder.lock(work, f"tune-{start.network.name}-{start.dataset.name}", say) as folder:
        say(f"Searching over {', '.join(trial.names)}, in {folder}.")
        if not run_folder.checkpoint_files(folder):
            shutil.rmtree(folder / BOOKS, ignore_errors=True)  # They may be another search's.
        found = oracles.run_search(make, folder / BOOKS, partial(trial.score, folder))
        return _conclude(folder, trial, [({}, trial.score(folder, "untuned", {})), *found], say)


def _prepare(job: Job) -> Setup:
    """Each trial lays out its own plan, so the search's settings leave those open."""
    setup = prepare(job)
    if not len(setup.start.dataset.validation):
        raise ValueError("Tuning needs validation data to judge each trial by.")
    found = setup.start.found | {key: getattr(setup.settings, key) for key in ("task", "series")}
    return replace(setup, settings=Settings.parse(found | job.settings.given()))


class _Trials:
    """Turns a trial's values into settings, and trains with them."""

    def __init__(self, setup: Setup, say: Logger) -> None:
        self.job, self.settings, self.say = setup.job, setup.settings, say
        self.dataset, plan = setup.start.dataset, setup.plan
        self.metric = TASKS[self.dataset.task].metric
        self.objective, self.sign = f"val_{self.metric}", 1 if self.metric == "accuracy" else -1
        self.epochs, self.space = plan.epochs, keras_tuner.HyperParameters()
        say(*plan.describe())
        everything = keras_tuner.HyperParameters()
        blocks = [layer for layer in setup.start.network.layers if isinstance(layer, MCNBlock)]
        # Blocks that trained weights fill must keep their form.
        if (
            blocks
            and self.settings.head is not False
            and (all(map(in_head, blocks)) or not self.settings.weights)
        ):
            style_space(everything)
        optimizer_space(everything, plan.learning_rate, plan.weight_decay or PAPER_L2)
        self.space.merge([x for x in everything.space if getattr(self.settings, x.name) is None])
        self.names = [x.name for x in self.space.space]
        if not self.names:
            raise ValueError(
                "Every setting that can be tuned was given, so none is left to search."
            )
        self.cache = FeatureCache(self.dataset, say) if self.settings.freeze_backbone else None

    def settings_for(self, values: Values) -> Settings:
        chosen = {name: values[name] for name in self.names if name in values}
        rounded: Values = {
            k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in chosen.items()
        }
        return replace(self.settings, epochs=values.get("tuner/epochs", self.epochs), **rounded)

    def score(self, folder: Path, name: str, values: Values) -> Figures:
        """Trains, unless the folder has the figures for these settings already."""
        settings = self.settings_for(values)
        key = "_".join(str(getattr(settings, key)) for key in (*self.names, "epochs"))
        if (path := folder / CHECKPOINTS / f"{key}.json").exists():
            return json.loads(path.read_text(encoding="utf-8"))
        figures = self._train(name, settings)
        if path.parent.exists():  # A worker need not share the chief's disk.
            with replacing(path) as file:
                file.write(json.dumps(figures).encode())
        return figures

    def _train(self, name: str, settings: Settings) -> Figures:
        setup = prepare(replace(self.job, settings=settings, dataset=self.dataset))
        network, plan, given = setup.start.network, setup.plan, self.job.overrides
        try:
            end = fit(network, self.dataset, plan, given, cache=self.cache, validate_once=True)
        except FloatingPointError:
            self.say(f"trial {name}: diverged")
            return {self.objective: 0.0 if self.sign > 0 else math.inf, "val_loss": math.inf}
        figures = {key: end.history[key][end.kept - 1] for key in (self.objective, "val_loss")}
        self.say(f"trial {name}: validation {self.describe(figures)} after {end.kept} epochs")
        return figures

    def describe(self, figures: Figures) -> str:
        title, form = SCORE_FORMATS[self.metric]
        return f"{title} {form.format(figures[self.objective])}"


def _conclude(
    folder: Path, trial: _Trials, found: list[tuple[Values, Figures]], say: Logger
) -> Search:
    settings, columns = (
        [trial.settings_for(values) for values, _ in found],
        [*trial.names, "epochs"],
    )
    rows: list[dict[str, Any]] = [
        {"trial": number - 1 if number else "untuned"}
        | {key: asdict(chosen)[key] for key in columns}
        | figures
        for number, (chosen, (_, figures)) in enumerate(zip(settings, found, strict=True))
    ]
    best = max(
        range(len(rows)),
        key=lambda i: (trial.sign * rows[i][trial.objective], -rows[i]["val_loss"]),
    )
    with (folder / TABLE).open("w", newline="", encoding="utf-8") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    save_trials(folder / PLOT, rows, trial.names, best, trial.metric)
    with replacing(folder / BEST) as file:
        tomli_w.dump(settings[best].given(), file)
    tuned, untuned = trial.describe(rows[best]), trial.describe(rows[0])
    say(
        f"Best validation {tuned}, against {untuned} untuned."
        if best
        else f"No trial beat the untuned settings, at validation {untuned}.",
        f"Trials: {folder / TABLE}, {folder / PLOT}",
        f"Next:   mcn train --config {folder / BEST}",
    )
    return Search(folder, settings[best], rows)
