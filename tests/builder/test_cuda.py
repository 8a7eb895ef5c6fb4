"""How an install finds a compiler, picks architectures, and copes with having no CUDA."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from builder import cuda, cuda_architectures, cuda_toolkit, ninja
from builder.cuda_toolkit import Driver

pytestmark = pytest.mark.toolchain

CUDA_13 = {75, 80, 86, 89, 90, 100, 120}
CUDA_11 = {50, 60, 70, 75, 80, 86}


@pytest.mark.parametrize(
    ("listed", "gpus", "expected"),
    [
        ("", (), "compute_75 sm_80 sm_90 compute_90"),
        ("", (89, 86, 89), "sm_86 sm_89 compute_89"),
        ("native", (90,), "sm_90 compute_90"),
        ("", (130,), "compute_120"),
        ("8.0;9.0+PTX", (75,), "sm_80 sm_90 compute_90"),
        (" 7.5  9.0a 12.0f;", (), "sm_75 sm_90 sm_120"),
        ("Ampere;Hopper", (), "sm_80 sm_86 compute_86 sm_90 compute_90"),
    ],
)
def test_architectures(listed, gpus, expected):
    assert " ".join(map(str, cuda_architectures.choose(listed, gpus, CUDA_13))) == expected


@pytest.mark.parametrize(
    ("listed", "known", "skipped", "kept"),
    [
        ("7.0 8.0", CUDA_13, "sm_70", ["sm_80"]),
        ("", CUDA_11, "sm_90", ["compute_75", "sm_80", "compute_80"]),
    ],
)
def test_an_architecture_that_nvcc_lacks_is_skipped(listed, known, skipped, kept):
    with pytest.warns(UserWarning, match=f"skipping {skipped},"):
        assert list(map(str, cuda_architectures.choose(listed, (), known))) == kept


@pytest.mark.parametrize(
    ("listed", "gpus", "cause"),
    [("", (70,), "can't compile for sm_70"), ("sm_90", (), "TORCH_CUDA_ARCH_LIST.*'sm_90'")],
)
def test_no_usable_architecture_is_a_build_error(listed, gpus, cause):
    with pytest.raises(ninja.BuildError, match=cause):
        cuda_architectures.choose(listed, gpus, CUDA_13)


def test_machine_code_shares_ptx_and_embedded_ptx_is_its_own():
    targets = cuda_architectures.choose("7.5+PTX 8.6 9.0+PTX", (), CUDA_13)
    assert cuda_architectures.flags(targets, CUDA_13) == [
        "-gencode=arch=compute_75,code=[sm_75,compute_75]",
        "-gencode=arch=compute_80,code=[sm_86,sm_90]",
        "-gencode=arch=compute_90,code=[compute_90]",
    ]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def no_toolkit(monkeypatch, tmp_path):
    for name in ("CUDA_HOME", "CUDA_PATH", "DDPNORM_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(cuda_toolkit, "USUAL_HOME", str(tmp_path / "usual"))
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "nvidia").exists()])


def test_where_nvcc_is_looked_for(no_toolkit, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    sys.path.insert(0, str(tmp_path / "site"))  # the list that no_toolkit put there
    assert cuda_toolkit.find_nvcc() is None
    for folder in ("site/nvidia/cu13/bin", "usual/bin", "path", "home/bin"):  # each beats the last
        nvcc = script(tmp_path / folder / "nvcc", "")
        assert cuda_toolkit.find_nvcc() == nvcc


@pytest.mark.parametrize(
    ("setting", "driver", "has_nvcc", "requested"),
    [
        ("", (13, 0), False, True),
        ("", (13, 2), False, True),
        ("", (12, 9), False, False),
        ("", (0, 0), False, False),
        ("1", (0, 0), False, True),
        ("0", (13, 0), False, False),
        ("1", (13, 0), True, False),
    ],
)
def test_when_wheels_are_requested(
    no_toolkit, monkeypatch, tmp_path, setting, driver, has_nvcc, requested
):
    monkeypatch.setenv("DDPNORM_CUDA", setting)
    monkeypatch.setattr(cuda_toolkit, "driver", lambda: Driver(driver))
    if has_nvcc:
        script(tmp_path / "path/nvcc", "")
    assert cuda.build_requirements() == (list(cuda_toolkit.WHEELS) if requested else [])


@pytest.mark.parametrize(
    ("driver", "advice"),
    [
        ((12, 4), "Install a CUDA 12.4 toolkit"),
        ((13, 0), "pip install nvidia"),
        ((0, 0), "nor was"),
    ],
)
def test_a_missing_compiler_comes_with_advice(no_toolkit, monkeypatch, tmp_path, driver, advice):
    monkeypatch.setattr(cuda_toolkit, "driver", lambda: Driver(driver))
    with pytest.raises(ninja.BuildError, match=advice):
        cuda.build(tmp_path, tmp_path / "module.so")


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("DDPNORM_CUDA", "yes")
    with pytest.raises(ValueError, match=r"DDPNORM_CUDA.*'yes'"):
        cuda.build_requirements()


def python(folder, *arguments, **environment):
    environment = {**os.environ, "MAX_JOBS": "1", "TORCH_CUDA_ARCH_LIST": "", **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


_DRIVER = """
#include <cuda.h>
static bool ready;
CUresult cuDriverGetVersion(int* version) { *version = 12080; return CUDA_SUCCESS; }
CUresult cuInit(unsigned) { ready = true; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { if (ready) *count = 2; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device ? 12 : 8;
  if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = device ? 0 : 6;
  return CUDA_SUCCESS;
}
"""


def test_the_driver_is_asked_as_its_header_says(nvcc, tmp_path):
    (tmp_path / "driver.cpp").write_text(_DRIVER)
    subprocess.run([nvcc, "-Xcompiler=-fPIC", "-c", "driver.cpp"], cwd=tmp_path, check=True)
    link = [*ninja.host_compiler(), "-shared", "driver.o", "-o", "libcuda.so.1"]
    subprocess.run(link, cwd=tmp_path, check=True)
    code = "from builder.cuda_toolkit import driver; print(driver())"
    libraries = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    result = python(ninja.ROOT, "-c", code, LD_LIBRARY_PATH=libraries)
    assert result.stdout.strip() == str(Driver((12, 8), (86, 120))), result.stderr


@pytest.fixture
def project(tmp_path):
    """A copy whose CPU module is quick to build, and in `broken`, a toolkit that can't compile."""
    for name in ("builder", "csrc", "ddpnorm"):
        shutil.copytree(ninja.ROOT / name, tmp_path / name)
    for name in ("setup.py", "pyproject.toml"):
        shutil.copy(ninja.ROOT / name, tmp_path)
    (tmp_path / "README.md").touch()
    with (tmp_path / "builder/cpu.py").open("a") as file:
        file.write("def build(_, output): output.parent.mkdir(parents=True); output.touch()\n")
    script(
        tmp_path / "broken/bin/nvcc",
        "case $1 in --list-gpu-arch) echo compute_80;; --dryrun) ;; *) echo no luck; exit 1;; esac",
    )
    return tmp_path


def build_in_place(project, setting):
    arguments = ("setup.py", "build_ext", "--inplace")
    return python(project, *arguments, DDPNORM_CUDA=setting, CUDA_HOME=str(project / "broken"))


@pytest.mark.parametrize(("setting", "cause"), [("", "no luck"), ("0", "DDPNORM_CUDA=0")])
def test_without_the_module_the_install_works_and_records_why(project, setting, cause):
    result = build_in_place(project, setting)
    assert result.returncode == 0, result.stderr
    assert [path.name.split(".")[0] for path in project.glob("*.so")] == ["_ddpnorm_cpu"]
    failures = runpy.run_path(project / "_ddpnorm_build.py")["failures"]
    assert list(failures) == [cuda.MODULE]
    assert cause in failures[cuda.MODULE]


def test_a_required_module_fails_the_install(project):
    result = build_in_place(project, "1")
    assert result.returncode != 0
    assert "DDPNORM_CUDA=1" in result.stderr
    assert "no luck" in result.stderr


def test_pip_is_told_of_the_wheels(project):
    code = (
        "from builder import cuda_toolkit; cuda_toolkit.find_nvcc = lambda: None\n"
        "from setuptools import build_meta; print(*build_meta.get_requires_for_build_wheel())"
    )
    result = python(project, "-c", code, DDPNORM_CUDA="1")
    assert {word.split("==13.0.")[0] for word in result.stdout.split() if "nvidia" in word} == {
        "nvidia-cuda-nvcc",
        "nvidia-nvvm",
        "nvidia-cuda-crt",
        "nvidia-cuda-runtime",
        "nvidia-cuda-cccl",
    }, result.stderr
