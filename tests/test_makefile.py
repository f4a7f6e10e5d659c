import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_a_platform_without_tensorflow_is_told_before_anything_is_installed(tmp_path):
    for name in ("Makefile", ".python-version", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (uname := tmp_path / "uname").write_text("#!/bin/sh\necho Darwin x86_64\n")
    uname.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["make", "demo"], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode and b"TensorFlow has no build for Darwin x86_64" in result.stderr
    assert not any(path.is_dir() for path in tmp_path.iterdir())
