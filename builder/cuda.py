"""The CUDA module, with the runtime linked statically so that it needs only a driver."""

import os
from collections.abc import Sequence
from pathlib import Path

from . import cuda_architectures, cuda_toolkit, ninja
from .cuda_architectures import Target

MODULE = "_ddpnorm_cuda"
SOURCES = ninja.CSRC / "cuda"


def is_required() -> bool:
    return _setting() == "1"


def build_requirements() -> list[str]:
    """NVIDIA's compiler wheels, where they are wanted and there is no toolkit."""
    if _setting() == "0" or not cuda_toolkit.HAS_WHEELS or cuda_toolkit.find_nvcc():
        return []
    suits_driver = cuda_toolkit.driver().version >= cuda_toolkit.WHEELS_VERSION
    return list(cuda_toolkit.WHEELS) if suits_driver or is_required() else []


def build(directory: Path, output: Path) -> None:
    if _setting() == "0":
        raise ninja.BuildError("DDPNORM_CUDA=0 was set at install")
    nvcc = cuda_toolkit.require_nvcc()
    known = cuda_toolkit.architectures(nvcc)
    targets = cuda_architectures.choose(
        os.environ.get("TORCH_CUDA_ARCH_LIST", ""), cuda_toolkit.driver().gpus, known
    )
    kernels = compile_command(nvcc, *cuda_architectures.flags(targets, known))
    units = [ninja.Unit(source.stem, source, kernels) for source in sorted(SOURCES.glob("*.cu"))]
    units += [ninja.bindings(MODULE, "cuda"), _launcher(nvcc, targets)]
    link_flags = [f"-L{folder}" for folder in cuda_toolkit.library_folders(nvcc)]
    # Hidden, so that neither this runtime nor torch's can take the other's calls.
    link_flags += ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-lpthread"]
    ninja.build(units, link_flags, directory, output)


def compile_command(nvcc: str, *flags: str) -> list[str]:
    command = [nvcc, "-std=c++17", "-O3", f"-I{ninja.CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    # The source says where it fuses. Every kernel, and so every rank, then rounds alike.
    command.append("--fmad=false")
    if "CXX" in os.environ:
        programs = [word for word in ninja.host_compiler() if not word.startswith("-")]
        command += ["-ccbin", programs[-1]]  # after any launcher, such as ccache
    return [*command, *flags]


def _launcher(nvcc: str, targets: Sequence[Target]) -> ninja.Unit:
    names = "+".join(map(str, targets))  # nvcc splits an option at commas
    command = compile_command(nvcc, f'-DDDPNORM_ARCHITECTURES="{names}"')
    return ninja.Unit("launch", SOURCES / "launch.cpp", command)


def _setting() -> str:
    setting = os.environ.get("DDPNORM_CUDA", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"expected DDPNORM_CUDA to be 0 or 1, but got {setting!r}")
    return setting
