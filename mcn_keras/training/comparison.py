"""`compare`: whether an MCN head beats the plain alternatives on this data."""

import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import KerasTensor

from mcn_keras.data.load import DataSpec
from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.precision import float32_policy
from mcn_keras.logger import Logger
from mcn_keras.models import heads
from mcn_keras.models.append import Surgery, append_mcn
from mcn_keras.models.files import ModelOrPath
from mcn_keras.models.style import ALL_TAPS, USUAL
from mcn_keras.models.transfer import means_imagenet
from mcn_keras.signals import signals
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fit import fit
from mcn_keras.training.settings import STYLE, Values, check_seeds
from mcn_keras.training.setup import Job, Setup, own_model, registered_model

# MCN goes first, since it needs every tap that the others do.
TITLES = {
    "mcn": "MCN head",
    "conv_taps": "two convolutions, same taps",
    "conv": "two convolutions",
    "linear": "linear probe",
}


@dataclass
class HeadResult:
    """One head's test accuracy and training time, for each seed."""

    title: str
    parameters: int = 0
    accuracies: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.accuracies)

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return statistics.stdev(self.accuracies) if len(self.accuracies) > 1 else None


@dataclass(frozen=True)
class Comparison:
    heads: dict[str, HeadResult]
    test_images: int
    backbone_seconds: float

    def __str__(self) -> str:
        lines = [f"{'head':30}{'test accuracy':>16}{'parameters':>13}{'seconds':>9}"]
        for head in reversed(self.heads.values()):
            accuracy = f"{head.accuracy:.2%}"
            accuracy += "" if head.spread is None else f" +- {100 * head.spread:.2f}"
            seconds = statistics.fmean(head.seconds)
            lines.append(f"{head.title:30}{accuracy:>16}{head.parameters:>13,}{seconds:>9.1f}")
        shared = f"The shared backbone took {self.backbone_seconds:.0f} s more."
        return "\n".join([*lines, f"{self.test_images:,} test images. {shared}", self.verdict()])

    def verdict(self) -> str:
        ours, *others = self.heads.values()
        rival = max(others, key=lambda head: head.accuracy)
        gap = ours.accuracy - rival.accuracy
        words = f"{abs(100 * gap):.2f} points {'ahead of' if gap >= 0 else 'behind'}"
        sentence = f"The MCN head is {words} the best control ({rival.title})"
        if ours.spread is None or rival.spread is None:
            return f"{sentence}; one seed cannot say whether that is noise."
        error = ((ours.spread**2 + rival.spread**2) / len(ours.accuracies)) ** 0.5
        # Seeds that happen to agree do not make a gap of an image or two real.
        noise = abs(gap) <= max(2 * error, 2 / self.test_images)
        return f"{sentence}, which is {'within' if noise else 'beyond'} the seeds' noise."


@signals.heeded()
def compare(
    data: DataSpec,
    model: ModelOrPath | None = None,
    *,
    seeds: int = 3,
    verbose: bool = True,
    **options: Any,
) -> Comparison:
    """Trains four heads on one frozen backbone, with the same recipe, epochs and seeds.

    They are a linear probe, the MCN head, and two controls with its number of weights: two
    convolutions, and two convolutions fed the same three taps.

    Args:
        data: As for `train`.
        model: The backbone: your own model or `.keras` file. Default: ImageNet ResNet18.
        seeds: How many times to train each head.
        verbose: Whether to show progress.
        **options: Fields of `Settings`, such as `epochs`, `limit` or `image_size`.

    Returns:
        A `Comparison`, which prints as a table with a verdict.

    Example:

    ```python
    print(mcn.compare("photos/", seeds=2))
    ```
    """
    check_seeds(seeds)
    say, job = Logger(verbose), Job.read("compare", model, data, None, options)
    if job.overrides.callbacks or job.overrides.metrics:
        raise ValueError("callbacks and metrics cannot be set when comparing heads.")
    job.settings.refuse([*STYLE, "head", "fine_tune_epochs"], "when comparing heads")
    if job.source.task != "classification" or job.settings.freeze_backbone is False:
        raise ValueError("Comparing needs the task classification, and a frozen backbone.")
    fixed: Values = {"freeze_backbone": True, "weights": None}
    if job.model is None:
        fixed["weights"] = weights = job.settings.weights or "imagenet"
        fixed["model"] = job.settings.model or ("resnet18" if means_imagenet(weights) else None)
    job = replace(job, settings=replace(job.settings, **fixed))
    with float32_policy():
        start = registered_model(job) if job.model is None else own_model(job)
        # The plan is for the heads, whatever the backbone is made of.
        headed = append_mcn(start.network, class_names=start.dataset.class_names)
    headed.name = start.network.name
    plan = Setup.of(job, replace(start, network=headed)).plan
    # Nothing is chosen by these runs, so the cache's held-out images are the test split.
    dataset = replace(start.dataset, validation=start.dataset.test)
    say(*dataset.notes, *start.notes, *plan.describe())
    cache, surgery = FeatureCache(dataset, say), Surgery(start.network, True, demote_head=True)
    results = {kind: HeadResult(title) for kind, title in TITLES.items()}
    for seed in range(plan.seed, plan.seed + seeds):
        for kind, result in results.items():

            def head(taps: heads.Taps, kind: str = kind) -> KerasTensor:
                x = taps[0].tensor
                name, style = ("conv", ALL_TAPS) if kind == "conv_taps" else (kind, USUAL)
                filters = heads.default_filters(x)
                return x if kind == "linear" else heads.transfer_head(name, taps, filters, style)

            keras.utils.set_random_seed(seed)
            with float32_policy():
                names = dataset.class_names
                network = surgery.replace_top(None, head, len(names), "softmax", names)
            began, its_plan = time.perf_counter() - cache.seconds, replace(plan, seed=seed)
            history = fit(
                network, dataset, its_plan, job.overrides, cache=cache, validate_once=True
            ).history
            result.seconds.append(time.perf_counter() - cache.seconds - began)
            result.accuracies.append(history["val_accuracy"][-1])
            result.parameters = count_parameters(network.trainable_weights)
            say(f"seed {seed}  {result.title}: {result.accuracies[-1]:.2%}")
    return Comparison(results, len(dataset.test), cache.seconds)
