"""ImageNet weights for ResNet18: `timm/resnet18.a1_in1k` (Wightman et al., Apache-2.0)."""

import hashlib
from pathlib import Path

import numpy as np

from mcn_keras.graph.names import LOGITS

REPOSITORY, FILE = "timm/resnet18.a1_in1k", "model.safetensors"
SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
MEAN, SPREAD = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255


def download() -> Path:
    """The weights file, from the Hugging Face cache if it is there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, FILE)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, FILE))
    except Exception as error:
        raise OSError(
            f"{REPOSITORY} could not be downloaded ({type(error).__name__}). Fetch its {FILE} from "
            "huggingface.co elsewhere, and give that file's folder as the weights."
        ) from error


def read_layers(path: Path) -> dict[str, list[np.ndarray]]:
    """The file's arrays in Keras's layout, by the names of our layers."""
    from safetensors.numpy import load

    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise ValueError(
            f"{path} is not {REPOSITORY}'s {FILE}: its SHA-256 differs. If it is damaged, delete "
            "it and download it again."
        )
    arrays = load(content)
    names = {"stem": ("conv1", "bn1")}
    for stage in range(1, 5):
        for block in (1, 2):
            ours, theirs = f"stage{stage}_block{block}", f"layer{stage}.{block - 1}"
            names |= {f"{ours}_conv{n}": (f"{theirs}.conv{n}", f"{theirs}.bn{n}") for n in (1, 2)}
            if stage > 1 and block == 1:
                names[f"{ours}_shortcut"] = (f"{theirs}.downsample.0", f"{theirs}.downsample.1")
    found = {}
    for ours, (conv, norm) in names.items():
        found[ours] = [arrays[f"{conv}.weight"].transpose(2, 3, 1, 0)]
        parts = ("weight", "bias", "running_mean", "running_var")
        found[f"{ours}_bn"] = [arrays[f"{norm}.{part}"] for part in parts]
    return found | {LOGITS: [arrays["fc.weight"].T, arrays["fc.bias"]]}
