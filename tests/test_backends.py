"""A process has one Keras backend, so the others get a process each."""

import importlib.util
from pathlib import Path

import pytest

FILES = [
    path
    for path in sorted(Path(__file__).parent.glob("test_*.py"))
    if "mark.every_backend" in path.read_text(encoding="utf-8") and path.name != Path(__file__).name
]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_backend_without_tensorflow(python, backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "every_backend", *FILES]
    code = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    # These tests spend their time compiling, not computing.
    options = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = python(code, *arguments, without=["tensorflow"], check=False, **options)
    assert result.returncode == 0, result.stdout[-6000:]
