"""Installing where the kernels can't be built. CI's own wheel covers the ordinary case."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.toolchain


def python(*arguments, cwd, **environment):
    environment = {**os.environ, "DDPNORM_CUDA": "0", "DDPNORM_BACKEND": "auto", **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_an_sdist_has_every_source_and_installs_offline_without_a_compiler(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    clutter = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__", "out")
    shutil.copytree(ROOT, source, ignore=clutter)
    python("-c", "from setuptools.build_meta import *; build_sdist('dist')", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*source.glob("csrc/**/*.*"), *source.glob("builder/*.py")]
    assert {str(path.relative_to(source)) for path in needed} <= packed

    pip = ["-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps"]
    python(*pip, "--no-cache-dir", "--target", target, sdist, cwd=tmp_path, CXX="no-such-compiler")
    assert not list(target.glob("*.so"))
    program = (
        "import sys; sys.modules['_ddpnorm_cpu'] = None\n"  # hide the environment's own
        "import torch, ddpnorm\n"
        "print(ddpnorm.BatchNorm1d(1, eps=3.0)(torch.tensor([[0.0], [2.0]])).tolist())"
    )
    result = python("-c", program, cwd=target)
    assert result.stdout == "[[-0.5], [0.5]]\n"
    assert "'no-such-compiler' was not found" in result.stderr
