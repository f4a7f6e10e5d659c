"""What the layers need to know about the machine."""

import functools
import os
from pathlib import Path

import keras


@functools.cache
def on_cpu() -> bool:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
    if keras.backend.backend() == "jax":
        import jax

        return jax.default_backend() == "cpu"
    return False


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Only oneDNN uses those instructions, so only TensorFlow does."""
    info, is_off = Path("/proc/cpuinfo"), os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0"
    if keras.backend.backend() != "tensorflow" or is_off or not info.exists():
        return False
    return bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))
