"""`tune`: searching for the settings of `train` that score best on validation data."""

import csv
import json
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
from mcn_keras.graph.names import in_head
from mcn_keras.layers import MCNBlock
from mcn_keras.models.files import ModelOrPath
from mcn_keras.report.plots import save_trials
from mcn_keras.training import run_folder
from mcn_keras.training.checkpoints import replacing
from mcn_keras.training.device import detect_device
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fitting import fit
from mcn_keras.training.journal import CHECKPOINTS
from mcn_keras.training.preparing import Request, Setup, prepare
from mcn_keras.training.progress import Narrator
from mcn_keras.training.recipes import PAPER_L2, make_plan
from mcn_keras.training.settings import Settings
from mcn_keras.training.strategies import open_strategy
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
    """
    oracles.check_tuner(tuner)
    if not 1 <= trials <= MAX_TRIALS:
        raise ValueError(f"trials must be between 1 and {MAX_TRIALS}, not {trials}.")
    say, request = Narrator(verbose), Request.read(model, data, config, options)
    if open_strategy(request.settings.strategy).processes > 1:
        raise ValueError("A trial runs in one process. Spread a search with keras-tuner's chief.")
    if request.settings.fine_tune_epochs:
        raise ValueError("Trials do not fine-tune. Add fine_tune_epochs to the final `mcn train`.")
    if oracles.is_worker() and not out:
        raise ValueError("A worker needs the chief's --out.")
    setup = prepare(request, say)
    if not len(setup.dataset.validation):
        raise ValueError("Tuning needs validation images to judge each trial by.")
    trial, objective = _Trials(request, setup, say), keras_tuner.Objective("val_accuracy", "max")
    make = partial(
        oracles.make_oracle,
        tuner,
        trial.space,
        objective,
        trials,
        trial.epochs,
        setup.settings.seed,
    )
    description = setup.describe(detect_device().name, "tune", tuner=tuner)
    if out and oracles.is_worker():
        run_folder.check_same(folder := Path(out).expanduser(), description)
        with tempfile.TemporaryDirectory() as scratch:
            oracles.run_search(make, Path(scratch) / BOOKS, partial(trial.score, folder))
        return Search(folder, None, [])
    name = f"tune-{setup.network.name}-{setup.dataset.name}"
    with run_folder.claim(out, name, description, say) as folder:
        say(f"Searching over {', '.join(trial.names)}, in {folder}.")
        if not run_folder.checkpoint_files(folder):
            shutil.rmtree(folder / BOOKS, ignore_errors=True)  # They may be another search's.
        found = oracles.run_search(make, folder / BOOKS, partial(trial.score, folder))
        return _conclude(folder, trial, [({}, trial.score(folder, "untuned", {})), *found], say)


class _Trials:
    """Turns a trial's values into settings, and trains with them."""

    def __init__(self, request: Request, setup: Setup, say: Narrator) -> None:
        self.request, self.settings, self.say = request, setup.settings, say
        self.dataset, self.quiet = setup.dataset, Narrator(False)
        plan = make_plan(setup.settings, setup.dataset, detect_device(), setup.family)
        self.epochs, self.space = plan.epochs, keras_tuner.HyperParameters()
        say(*plan.describe(detect_device()))
        everything = keras_tuner.HyperParameters()
        blocks = [layer for layer in setup.network.layers if isinstance(layer, MCNBlock)]
        # Blocks that trained weights fill must keep their form.
        if blocks and (all(map(in_head, blocks)) or not self.settings.weights):
            style_space(everything)
        optimizer_space(everything, plan.learning_rate, PAPER_L2)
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
        request = replace(self.request, settings=settings, dataset=self.dataset)
        setup = prepare(request, self.quiet)
        plan = make_plan(setup.settings, self.dataset, detect_device(), setup.family)
        try:
            history = fit(setup.network, self.dataset, plan, cache=self.cache, validate_once=True)
        except FloatingPointError:
            self.say(f"trial {name}: diverged")
            return {"val_accuracy": 0.0, "val_loss": float("inf")}
        figures = {key: history[key][-1] for key in ("val_accuracy", "val_loss")}
        self.say(
            f"trial {name}: validation {figures['val_accuracy']:.2%} after {plan.epochs} epochs"
        )
        return figures


def _conclude(
    folder: Path, trial: _Trials, found: list[tuple[Values, Figures]], say: Narrator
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
    best = max(range(len(rows)), key=lambda i: (rows[i]["val_accuracy"], -rows[i]["val_loss"]))
    with (folder / TABLE).open("w", newline="", encoding="utf-8") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    save_trials(folder / PLOT, rows, trial.names, best)
    with replacing(folder / BEST) as file:
        tomli_w.dump(settings[best].given(), file)
    accuracies = [f"{rows[number]['val_accuracy']:.2%}" for number in (best, 0)]
    say(
        f"Best validation accuracy {accuracies[0]}, against {accuracies[1]} untuned."
        if best
        else f"No trial beat the untuned settings, at {accuracies[1]} validation accuracy.",
        f"Trials: {folder / TABLE}, {folder / PLOT}",
        f"Next:   mcn train --config {folder / BEST}",
    )
    return Search(folder, settings[best], rows)
