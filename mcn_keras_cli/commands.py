"""The commands. Each is a thin shell over one function of `mcn_keras`."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from mcn_keras_cli.library import library

app = typer.Typer(
    help="Train, use and export Maximum-and-Concatenation Networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DATA_HELP = (
    "A folder of class folders, a table of files or numbers, a zip or tar archive, an .npz file, "
    "a TFDS name such as cifar10, or digits."
)
ModelFile = Annotated[
    str, Argument(metavar="MODEL", help="A .keras file, a run folder, or an hf:// address.")
]
Json = Annotated[bool, Option("--json", help="Print JSON lines.")]


def tuning(help: str, *names: str, **bounds: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Chosen for you, unless given", **bounds)


Data = Annotated[str, Option(help=DATA_HELP)]
DataOrDigits = Annotated[str | None, Option(help=f"{DATA_HELP} Default: digits.")]
Label = Annotated[
    str | None,
    Option(
        help="A table's label columns, as in 'breed' or '2,3'. For nested folders: top or leaf."
    ),
]
Group = Annotated[str | None, tuning("A table's column whose rows stay in one split, or none.")]
Model = Annotated[
    str | None,
    Option(
        help="A name from `mcn list`, or your own .keras file. Default: mcn_small; for photos "
        "resnet18_mcn on ImageNet weights; for vectors dense_mcn."
    ),
]
FreezeBackbone = Annotated[
    bool | None,
    Option(
        help="Train only the head. Default: for your trained model, and photos with no --model."
    ),
]
Config = Annotated[
    Path | None, Option(help="A TOML file of settings, such as a run's config.toml.")
]
Width = Annotated[float | None, tuning("A factor on the model's channels.")]
Out = Annotated[
    Path | None, Option(help="The run folder. Default: one in runs/. An unfinished run goes on.")
]
Seed = Annotated[int | None, Option(min=0, help="Default: 0.")]
Limit = Annotated[int | None, Option(min=2, help="The most training images to use.")]
Weights = Annotated[
    str | None, Option(help="A .keras file, run folder or hf:// address; imagenet or cifar10.")
]
Views = Annotated[int, Option(help="Test-time views to average: 1, 2 (mirror) or 6 (and shifts).")]
Epochs = Annotated[
    int | None, tuning("Epochs. All but the first show --hard-share of the images.", min=1)
]
ImageSize = Annotated[int | None, tuning("The side to resize images to.", min=4)]
InputScale = Annotated[str | None, tuning("Your model's pixels: 0-255, 0-1, tf, torch or caffe.")]
BatchSize = Annotated[int | None, tuning("Images in a step.", min=2)]
LearningRate = Annotated[float | None, tuning("The starting rate.", min=0)]
Strategy = Annotated[
    Literal["auto", "single", "mirrored", "multi-worker", "tpu"] | None,
    tuning("Which devices train. multi-worker reads TF_CONFIG."),
]
Precision = Annotated[str | None, tuning("float32, mixed_bfloat16 or mixed_float16.")]
SyncBatchNorm = Annotated[
    bool | None, tuning("Normalise over the global batch, as JAX always does.")
]
Recipe = Annotated[Literal["fast", "paper"] | None, Option(help="Default: fast.")]
Task = Annotated[
    Literal["classification", "multilabel", "regression"] | None,
    tuning("Default: from the labels."),
]
Series = Annotated[bool | None, tuning("Read arrays with three axes as series, not as images.")]
Head = Annotated[
    bool | None, Option(help="Give your own model an MCN head. Default: unless it has one.")
]
Flip = Annotated[bool | None, tuning("Mirror training images.", "--flip/--no-flip")]


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mcn-keras {version('mcn-keras')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None: ...


@app.command()
def train(
    context: typer.Context,
    model: Model = None,
    data: DataOrDigits = None,
    label: Label = None,
    group: Group = None,
    out: Out = None,
    recipe: Recipe = None,
    seed: Seed = None,
    limit: Limit = None,
    weights: Weights = None,
    head: Head = None,
    freeze_backbone: FreezeBackbone = None,
    task: Task = None,
    series: Series = None,
    fine_tune_epochs: Annotated[
        int | None, Option(min=0, help="Further epochs with the frozen backbone unfrozen.")
    ] = None,
    config: Config = None,
    epochs: Epochs = None,
    image_size: ImageSize = None,
    input_scale: InputScale = None,
    width: Width = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    flip: Flip = None,
    precision: Precision = None,
    hard_share: Annotated[
        float | None, tuning("The hardest share of the images, which later epochs show.")
    ] = None,
    strategy: Strategy = None,
    sync_batch_norm: SyncBatchNorm = None,
) -> None:
    """Train a model, and write it, its SavedModel and its report to a run folder."""
    with library():
        import mcn_keras as mcn

        mcn.train(**context.params)


@app.command()
def grow(
    context: typer.Context,
    model: ModelFile,
    data: Data,
    label: Label = None,
    group: Group = None,
    out: Out = None,
    max_blocks: Annotated[int, Option(min=1, help="The most blocks to add.")] = 4,
    freeze_backbone: Annotated[bool | None, Option(help="Train only the new block.")] = None,
    task: Task = None,
    seed: Seed = None,
    limit: Limit = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    epochs: Annotated[int | None, tuning("Epochs for each block.", min=1)] = None,
    input_scale: InputScale = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    flip: Flip = None,
    precision: Precision = None,
    strategy: Strategy = None,
    sync_batch_norm: SyncBatchNorm = None,
) -> None:
    """Add MCN blocks to a trained model for as long as they help on validation data."""
    with library():
        import mcn_keras as mcn

        mcn.train_deeper(**context.params)


@app.command()
def compare(
    context: typer.Context,
    data: Data,
    label: Label = None,
    group: Group = None,
    model: Annotated[
        str | None, Option(help="Your own .keras file as the backbone. Default: ImageNet ResNet18.")
    ] = None,
    weights: Weights = None,
    seeds: Annotated[int, Option(min=1, help="How many times to train each head.")] = 3,
    limit: Limit = None,
    epochs: Epochs = None,
    image_size: ImageSize = None,
    input_scale: InputScale = None,
    flip: Flip = None,
    precision: Precision = None,
    strategy: Strategy = None,
    sync_batch_norm: SyncBatchNorm = None,
) -> None:
    """Train an MCN head and three plain alternatives on a frozen backbone, and compare them."""
    with library():
        import mcn_keras as mcn

        typer.echo(mcn.compare(**context.params))


@app.command()
def tune(
    context: typer.Context,
    model: Model = None,
    data: DataOrDigits = None,
    label: Label = None,
    group: Group = None,
    out: Annotated[Path | None, Option(help="The search's folder. A search there goes on.")] = None,
    tuner: Annotated[
        Literal["random", "hyperband", "bayesian"], Option(help="How to search.")
    ] = "random",
    trials: Annotated[int, Option(min=1, help="How many in all. Hyperband sets its own.")] = 20,
    recipe: Recipe = None,
    seed: Seed = None,
    limit: Limit = None,
    weights: Weights = None,
    head: Head = None,
    freeze_backbone: FreezeBackbone = None,
    task: Task = None,
    series: Series = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings to hold fixed.")] = None,
    epochs: Epochs = None,
    image_size: ImageSize = None,
    input_scale: InputScale = None,
    width: Width = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    flip: Flip = None,
    precision: Precision = None,
    strategy: Strategy = None,
    sync_batch_norm: SyncBatchNorm = None,
) -> None:
    """Search for the best blocks, rate and decay, and write a best.toml for `mcn train`."""
    with library():
        import mcn_keras as mcn

        mcn.tune(**context.params)


@app.command()
def reproduce(
    context: typer.Context,
    experiment: Annotated[
        str, Argument(help="figure2, table1 or table2 (MCN); locality or compositional (Poggio).")
    ],
    scale: Annotated[
        Literal["paper", "gpu", "cpu", "smoke"] | None,
        Option(help="Default: cpu, or gpu on an accelerator."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Default: runs/EXPERIMENT-SCALE. Work that is there goes on.")
    ] = None,
    data: Annotated[
        str | None, Option(help="A local copy of CIFAR, as .npz or folders. Default: TFDS's.")
    ] = None,
    cells: Annotated[
        list[str] | None, Option(help="Only these: a row, a column, or a pattern of ROW/COLUMN.")
    ] = None,
    seeds: Annotated[int | None, Option(min=1, help="How many times to run each cell.")] = None,
    minutes: Annotated[
        float | None, Option(help="Start only the cells that should end within this time.")
    ] = None,
    merge: Annotated[
        list[Path] | None, Option(help="Add another machine's folder or results.csv first.")
    ] = None,
    train: Annotated[bool, Option(help="--no-train only merges, estimates and reports.")] = True,
) -> None:
    """Run one of the papers' experiments, and write its results.csv and report.html."""
    with library():
        import mcn_keras as mcn

        mcn.reproduce(**context.params)


@app.command()
def evaluate(
    model: ModelFile,
    data: Data,
    label: Label = None,
    views: Views = 1,
    input_scale: InputScale = None,
    as_json: Json = False,
) -> None:
    """Score a model on the data's test split."""
    with library():
        import mcn_keras as mcn
        from mcn_keras.data.dataset import noun_for
        from mcn_keras.tasks import describe_scores

        result = mcn.evaluate(model, data, views, input_scale, label=label)
        for note in result.notes:
            typer.echo(note, err=True)
        count, facts = len(result.labels), {"split": result.split, "views": views}
        if as_json:
            typer.echo(json.dumps(result.scores | {"loss": result.loss, "images": count} | facts))
            return
        scores = ", ".join(map(" ".join, describe_scores(result.scores).items()))
        inputs = "" if result.split == "train" else f"{result.split} "
        inputs += noun_for(result.data.inputs([0]).shape[1:])
        inputs += f", {views} views of each" if views > 1 else ""
        typer.echo(
            f"{scores[0].upper()}{scores[1:]}, loss {result.loss:.4f}, on {count:,} {inputs}."
        )


@app.command()
def predict(
    model: ModelFile,
    paths: Annotated[
        list[Path],
        Argument(metavar="FILES_OR_FOLDERS...", help="Images; or tables or .npy files of rows."),
    ],
    views: Views = 1,
    input_scale: InputScale = None,
    as_json: Json = False,
) -> None:
    """Give a model's answer for each image, or for each row of an array."""
    with library():
        from mcn_keras.inference import predictions

        for answer in predictions(model, paths, views, input_scale):
            facts = {key: value for key, value in vars(answer).items() if value is not None}
            place = typer.format_filename(facts["path"])
            place += "" if answer.row is None else f":{answer.row}"
            if as_json:
                typer.echo(json.dumps(facts | {"path": str(answer.path)}))
            elif answer.values is not None:
                typer.echo("\t".join([place, *(f"{value:.7g}" for value in answer.values)]))
            else:
                labels, chances = facts.get("labels", [answer.label]), facts["probabilities"]
                typer.echo("\t".join([place, *(f"{x}\t{chances[x]:.1%}" for x in labels)]))


@app.command()
def export(
    model: ModelFile,
    destination: Annotated[
        Path, Argument(metavar="DIR", help="Gets the next version folder, or the file.")
    ],
    format: Annotated[
        str | None,
        Option(
            help="savedmodel (the default), for TF Serving; keras, of stock layers; litert; onnx."
        ),
    ] = None,
    int8: Annotated[
        str | None, Option(metavar="DATA", help="Quantise a LiteRT model, calibrated on this data.")
    ] = None,
    views: Views = 1,
    input_scale: InputScale = None,
) -> None:
    """Write a folded copy of a model for serving, and check it against the model."""
    with library():
        import mcn_keras as mcn

        mcn.export(model, destination, format, views, input_scale, int8=int8, verbose=True)


@app.command("list")
def list_models(
    pattern: Annotated[str, Argument(help="A shell-style pattern, such as 'resnet*'.")] = "*",
) -> None:
    """Name the models that `mcn train --model` takes."""
    with library():
        from mcn_keras.models.registry import REGISTRY, list_models

        names = list_models(pattern) or list_models(f"*{pattern}*")
        if not names:
            raise ValueError(f"No model matches {pattern!r}.")
        for name in names:
            typer.echo(f"{name:19}{REGISTRY[name].summary}")
