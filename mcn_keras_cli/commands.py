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

DATA_HELP = "digits, a TFDS name such as cifar10, an .npz file, or a folder of class folders."
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A .keras file or a run folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON lines.")]


def tuning(help: str, *names: str, **bounds: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Chosen for you, unless given", **bounds)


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
    model: Annotated[str | None, Option(help="A name from `mcn list`. Default: mcn_small.")] = None,
    data: Annotated[str | None, Option(help=f"{DATA_HELP} Default: digits.")] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one in runs/.")] = None,
    recipe: Annotated[Literal["fast", "paper"] | None, Option(help="Default: fast.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Default: 0.")] = None,
    limit: Annotated[int | None, Option(min=2, help="The most training images to use.")] = None,
    weights: Annotated[
        str | None, Option(help="A .keras file or run folder to start from.")
    ] = None,
    freeze_backbone: Annotated[
        bool | None, Option("--freeze-backbone", help="Train only the head.")
    ] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file of settings, such as a run's config.toml.")
    ] = None,
    epochs: Annotated[int | None, tuning("Passes over the training images.", min=1)] = None,
    image_size: Annotated[int | None, tuning("The side to resize images to.", min=4)] = None,
    width: Annotated[float | None, tuning("A factor on the model's channels.")] = None,
    batch_size: Annotated[int | None, tuning("Images in a step.", min=2)] = None,
    learning_rate: Annotated[float | None, tuning("The starting rate.", min=0)] = None,
    flip: Annotated[bool | None, tuning("Mirror training images.", "--flip/--no-flip")] = None,
    precision: Annotated[str | None, tuning("float32, mixed_bfloat16 or mixed_float16.")] = None,
) -> None:
    """Train a classifier, and write its model, SavedModel and report to a run folder."""
    with library():
        import mcn_keras as mcn

        mcn.train(**context.params)


@app.command()
def evaluate(
    model: ModelFile, data: Annotated[str, Option(help=DATA_HELP)], as_json: Json = False
) -> None:
    """Score a model on the data's test split."""
    with library():
        import mcn_keras as mcn

        result = mcn.evaluate(model, data)
        for note in result.notes:
            typer.echo(note, err=True)
        count = len(result.labels)
        if as_json:
            figures = {"accuracy": result.accuracy, "loss": result.loss}
            typer.echo(json.dumps(figures | {"images": count, "split": result.split}))
        else:
            kind = "" if result.split == "train" else f" {result.split}"
            typer.echo(
                f"Accuracy {result.accuracy:.2%}, loss {result.loss:.4f}, on {count:,}{kind} images."
            )


@app.command()
def predict(
    model: ModelFile,
    paths: Annotated[list[Path], Argument(metavar="FILES_OR_FOLDERS...", help="The images.")],
    as_json: Json = False,
) -> None:
    """Classify images."""
    with library():
        from mcn_keras.inference import predictions

        for answer in predictions(model, paths):
            if as_json:
                typer.echo(json.dumps(vars(answer) | {"path": str(answer.path)}))
            else:
                path, probability = (
                    typer.format_filename(answer.path),
                    answer.probabilities[answer.label],
                )
                typer.echo(f"{path}\t{answer.label}\t{probability:.1%}")


@app.command()
def export(
    model: ModelFile,
    destination: Annotated[
        Path, Argument(metavar="DIR", help="Gets the next version folder, or model.keras.")
    ],
    format: Annotated[
        str, Option(help="savedmodel, for TF Serving; or keras, which needs only Keras to load.")
    ] = "savedmodel",
) -> None:
    """Write a folded copy of a model for serving."""
    with library():
        import mcn_keras as mcn

        typer.echo(f"Wrote {mcn.export(model, destination, format)}")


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
            typer.echo(f"{name:16}{REGISTRY[name].summary}")
