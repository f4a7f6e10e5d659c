import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, suppress_health_check=HealthCheck
)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MCN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def clean_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="session")
def shared():
    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs the reference data {name} in ../shared/data")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def python():
    """Runs code in a new process, in which the modules in `without` cannot be imported."""

    def run(code, *arguments, without=(), check=True, cwd=None, **environment):
        hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
        result = subprocess.run(
            [sys.executable, "-c", hide + code, *map(str, arguments)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            cwd=cwd,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    import mcn_keras as mcn

    return mcn.train(out=tmp_path_factory.mktemp("digits") / "run", width=0.25, epochs=6)
