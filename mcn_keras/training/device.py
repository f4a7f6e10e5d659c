"""The precision and compilation that are fastest on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

import joblib
import keras


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    precision: str
    jit_compile: bool


def detect_device() -> Device:
    backend = keras.backend.backend()
    kind, name, capability = {"tensorflow": _tensorflow, "jax": _jax}.get(backend, _torch)()
    if kind == "cpu":
        # Only oneDNN uses the bfloat16 instructions, and XLA would bypass it.
        native = backend == "tensorflow" and _cpu_has_bfloat16()
        precision = "mixed_bfloat16" if native else "float32"
        return Device(kind, name, precision, jit_compile=backend == "jax")
    if kind == "tpu" or capability >= 8:
        precision = "mixed_bfloat16"
    else:
        precision = "mixed_float16" if capability >= 7 else "float32"
    return Device(kind, name, precision, jit_compile=backend != "torch")


def describe_hardware() -> str:
    return f"{detect_device().name} ({keras.backend.backend()})"


def _cpu() -> tuple[str, str, float]:
    cores = joblib.cpu_count()  # Those that this process may use.
    return "cpu", f"{cores} CPU core{'s' * (cores > 1)}", 0


def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" or not info.exists():
        return False
    return bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))


def _tensorflow() -> tuple[str, str, float]:
    import tensorflow as tf

    if not (gpus := tf.config.get_visible_devices("GPU")):
        return _cpu()
    details = tf.config.experimental.get_device_details(gpus[0])
    return "gpu", details.get("device_name", "GPU"), details.get("compute_capability", (0,))[0]


def _jax() -> tuple[str, str, float]:
    import jax

    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _cpu()
    capability = str(getattr(device, "compute_capability", 0))
    return device.platform, device.device_kind, float(capability) if capability[0].isdigit() else 0


def _torch() -> tuple[str, str, float]:
    import torch

    if not torch.cuda.is_available():
        return _cpu()
    return "gpu", torch.cuda.get_device_name(), torch.cuda.get_device_capability()[0]
