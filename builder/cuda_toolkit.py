"""Finds out what of CUDA this machine has: a compiler, a driver, GPUs."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .ninja import BuildError

# The parts of one release of CUDA 13.0, whose programs need driver 580 or later.
WHEELS = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)
WHEELS_VERSION = (13, 0)
HAS_WHEELS = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

USUAL_HOME = "/usr/local/cuda"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


class Driver(NamedTuple):
    version: tuple[int, int] = (0, 0)  # the newest CUDA that it supports
    gpus: tuple[int, ...] = ()  # the architectures of those that are visible


def driver() -> Driver:
    """Asks the driver itself, which obeys CUDA_VISIBLE_DEVICES. No context is created."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()  # which a failure leaves at 0
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    library.cuInit(0)
    devices = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    gpus = tuple(
        10 * ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        + ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        for device in devices
    )
    return Driver((version // 1000, version % 1000 // 10), gpus)


def find_nvcc() -> str | None:
    folders = [f"{home}/bin" for home in map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")) if home]
    folders += [*os.get_exec_path(), f"{USUAL_HOME}/bin"]
    folders += [f"{entry}/nvidia/cu{WHEELS_VERSION[0]}/bin" for entry in sys.path if entry]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def require_nvcc() -> str:
    if nvcc := find_nvcc():
        return nvcc
    major, minor = version = driver().version
    if not major:
        advice = "nor was an NVIDIA driver; DDPNORM_CUDA=1 fetches a compiler anyway"
    elif version >= WHEELS_VERSION:
        advice = f"so use build isolation, or first run `pip install {' '.join(WHEELS)}`"
    else:
        advice = (
            f"and this driver is too old for the one on PyPI. Install a CUDA {major}.{minor} "
            "toolkit, from https://developer.nvidia.com/cuda-toolkit-archive or with "
            f"`conda install -c conda-forge cuda-nvcc cuda-version={major}.{minor}`, "
            "or update the driver to 580 or later. Then reinstall with --no-cache-dir"
        )
    raise BuildError(f"nvcc was not found, {advice}")


def architectures(nvcc: str) -> set[int]:
    listing = _run(nvcc, "--list-gpu-arch")
    if known := set(map(int, re.findall(r"^compute_(\d+)$", listing, re.MULTILINE))):
        return known
    raise BuildError(f"{nvcc} lists no architectures")


def library_folders(nvcc: str) -> list[Path]:
    """Where the runtime may be. nvcc is asked, since it is often a link or a script."""
    plan = _run(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    folders = re.findall(r'"-L([^"]+)"', plan)
    # A wheel has lib, though its nvcc looks in lib64.
    folders += [f"{top}/lib" for top in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)]
    return [Path(folder) for folder in folders if not folder.endswith("stubs")]


def _run(*command: str) -> str:
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{error} {getattr(error, 'output', '')}") from error
