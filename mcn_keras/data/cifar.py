"""The binary version of CIFAR-10 and CIFAR-100, as their authors publish it."""

from pathlib import Path

import numpy as np

from mcn_keras.data.arrays import array_source
from mcn_keras.data.dataset import Source

# The file of class names, the training and test files, and the label bytes before each image.
LAYOUTS = {
    "cifar10": ("batches.meta.txt", "data_batch_*.bin", "test_batch.bin", 1),
    "cifar100": ("fine_label_names.txt", "train.bin", "test.bin", 2),
}
PIXELS = 3 * 32 * 32


def cifar_source(root: Path) -> Source | None:
    """`None` unless the folder, or the one folder in it, has such files."""
    for folder in (root, *root.glob("cifar-10*")):
        if (folder / "data_batch_1").is_file() or all(
            (folder / x).is_file() for x in ("meta", "train")
        ):
            raise ValueError(
                f"{folder.name} is CIFAR's Python version: pickles, and loading those could run "
                "code. Use its binary version."
            )
        for name, (names, train, test, label_bytes) in LAYOUTS.items():
            if (folder / names).is_file() and (folder / test).is_file():
                arrays = {"class_names": (folder / names).read_text(encoding="utf-8").split()}
                for split, pattern in (("train", train), ("test", test)):
                    arrays |= _read(sorted(folder.glob(pattern)), label_bytes, split)  # type: ignore[arg-type]
                return array_source(arrays, name)
    return None


def _read(files: list[Path], label_bytes: int, split: str) -> dict[str, np.ndarray]:
    size = label_bytes + PIXELS
    if cut := [file.name for file in files if file.stat().st_size % size]:
        raise ValueError(f"{cut[0]} is damaged: it does not hold a whole number of images.")
    if not files:
        return {}
    rows = np.concatenate([np.fromfile(file, "uint8").reshape(-1, size) for file in files])
    images = rows[:, label_bytes:].reshape(-1, 3, 32, 32)
    return {f"x_{split}": images, f"y_{split}": rows[:, label_bytes - 1]}
