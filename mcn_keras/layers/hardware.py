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
    return keras.ops.zeros(()).device.type == "cpu"


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether it has those instructions, and oneDNN is not switched off."""
    info, is_off = Path("/proc/cpuinfo"), os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0"
    if is_off or not info.exists():
        return False
    return bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))
