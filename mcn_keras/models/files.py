"""Reading and writing `.keras` files, with their class names."""

import copy
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras

type ModelOrPath = keras.Model | str | os.PathLike[str]

# A model of stock layers has no layer to hold its class names, so they travel beside it.
NAMES_MEMBER = "assets/class_names.json"
CONFIG_MEMBER = "config.json"
HUB = "hf://"
# Arguments that Keras 3.13 rejects, with the defaults at which they can go unsaid.
NEWER_DEFAULTS = (
    ("input_axes", None),
    ("output_axes", None),
    ("renorm", False),
    ("renorm_clipping", None),
    ("renorm_momentum", 0.99),
)


def load_model(model: ModelOrPath) -> keras.Model:
    """Opens a `.keras` file, a run folder or an `hf://` address in Keras's safe mode."""
    if isinstance(model, keras.Model):
        return model
    is_remote = isinstance(model, str) and model.startswith(HUB)
    path = _download(str(model)) if is_remote else _model_file(Path(model).expanduser())
    try:
        names = None if path.is_dir() else _check_archive(path)
        loaded = keras.models.load_model(path, compile=False, safe_mode=True)
    except PermissionError:
        raise
    except Exception as error:
        if "safe_mode" in str(error):
            raise ValueError(
                f"{path} holds Python code, such as a Lambda layer, and loading it would run that. "
                "Use stock layers such as Rescaling, or load it in Python and pass the model."
            ) from error
        cause = str(error).split("Exception encountered:")[-1].strip().split("\n")[0][:400]
        raise ValueError(f"{path} is damaged or is not a loadable Keras model: {cause}") from error
    if names:
        loaded.class_names = tuple(json.loads(names))
    if path.name == "model.keras" and (path.parent / "config.toml").exists():
        loaded.run_folder = str(path.parent.absolute())
    return loaded


def _check_archive(path: Path) -> bytes | None:
    """Returns the class names that travel beside the model, if any do."""
    with zipfile.ZipFile(path) as archive:
        # Keras reads weights straight from the archive, without checking its checksums.
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        return archive.read(NAMES_MEMBER) if NAMES_MEMBER in archive.namelist() else None


def _download(address: str) -> Path:
    """The named `.keras` file; or else `model.keras`, or the files of `model.save("hf://...")`."""
    from huggingface_hub import snapshot_download

    parts = address.removeprefix(HUB).strip("/").split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    if len(parts) < 2 or ".." in parts or (file and not file.endswith(".keras")):
        raise ValueError(f"{address} must be hf://OWNER/NAME or hf://OWNER/NAME/FILE.keras.")
    unzipped = [CONFIG_MEMBER, "metadata.json", "model.weights.h5"]
    try:
        wanted = [file] if file else ["model.keras", *unzipped]
        folder = Path(snapshot_download(repository, allow_patterns=wanted))
    except Exception as error:
        raise OSError(
            f"{address} could not be downloaded ({type(error).__name__}). Check its name, and "
            "that you are online and, for a private model, logged in."
        ) from error
    if (path := folder / (file or "model.keras")).is_file():
        return path
    if not file and all((folder / name).is_file() for name in unzipped):
        return folder
    raise FileNotFoundError(f"{HUB}{repository} holds no {file or 'Keras model'}.")


def save_model(model: keras.Model, path: Path) -> None:
    """Writes a `.keras` file that older Keras reads too, and that appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        plain, draft = Path(scratch) / "plain.keras", Path(scratch) / "draft.keras"
        model.save(plain)
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(draft, "w") as archive:
            config = json.loads(source.read(CONFIG_MEMBER), object_hook=_without_newer_defaults)
            archive.writestr(CONFIG_MEMBER, json.dumps(config))
            for member in source.infolist():
                if member.filename != CONFIG_MEMBER:
                    with source.open(member) as old, archive.open(copy.copy(member), "w") as new:
                        shutil.copyfileobj(old, new)
            if names := getattr(model, "class_names", None):
                archive.writestr(NAMES_MEMBER, json.dumps(list(names)))
        draft.replace(path)


def _without_newer_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if (key, value) not in NEWER_DEFAULTS}


def _model_file(path: Path) -> Path:
    if (path / "model.keras").is_file():
        return path / "model.keras"
    if not path.exists():
        raise FileNotFoundError(f"There is no model file {path}.")
    if path.name == "saved_model.pb" or any(
        any(path.glob(pattern)) for pattern in ("saved_model.pb", "*/saved_model.pb")
    ):
        raise ValueError(
            f"{path} is a SavedModel, which is for TF Serving; Keras cannot load it as a model. "
            "Pass the run's model.keras."
        )
    if path.is_dir():
        raise ValueError(f"{path} is a folder that holds no model.keras.")
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file.")
    return path
