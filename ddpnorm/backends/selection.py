"""Picks the backend for a device, and decides once whether its kernels can be trusted there."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import loader, reference, self_check
from .interface import Backend
from .native import Native, NativeCuda

MODES = ("auto", "native", "reference")


def _checked(mode: str, source: str) -> str:
    if mode not in MODES:
        raise ValueError(f"expected {source} to be one of {MODES}, but got {mode!r}")
    return mode


class _Settings(threading.local):
    mode = _checked(os.environ.get("DDPNORM_BACKEND") or "auto", "DDPNORM_BACKEND")


settings = _Settings()

# By device index, with -1 for the CPU: its backend, or the cause of its having none.
devices: dict[int, Native | str] = {}


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose how this thread's layers compute, within a `with` block.

    A backward or a recomputation follows its forward. The default is the environment's
    DDPNORM_BACKEND, or else "auto".

    Args:
        name: "auto" takes the compiled kernels where it can, and "reference" takes plain torch.
            "native" raises where "auto" would fall back.

    Example:
        >>> with ddpnorm.use_backend("reference"):
        ...     output = ddpnorm.BatchNorm1d(4)(torch.randn(8, 4))
    """
    return _using(_checked(name, "the backend"))


@contextlib.contextmanager
def _using(mode: str) -> Iterator[None]:
    previous, settings.mode = settings.mode, mode
    try:
        yield
    finally:
        settings.mode = previous


def select(mode: str, main: Tensor) -> Backend:
    """Return the backend for plain tensors on the device of `main`."""
    if mode == "reference":
        return reference
    if not _may_have_kernels(main):
        fall_back(mode, "ROCm" if main.is_cuda else f"a {main.device.type} tensor")
        return reference
    index = main.get_device()
    backend = devices.get(index) or _open(index, warn=mode == "auto")
    if isinstance(backend, str):
        fall_back(mode, f"{main.device}: {backend}")
        return reference
    return backend


def is_settled(mode: str, main: Tensor) -> bool:
    """Return whether select(), having answered once, will always give the same answer."""
    return mode == "reference" or not _may_have_kernels(main) or main.get_device() in devices


def open_device(index: int) -> Native:
    """Return the kernels for a CUDA device, or for the CPU at -1."""
    if index >= 0:
        return open_gpu(index)
    module = loader.load("cpu")
    # Go no further than torch's own kernels, which obey ATEN_CPU_CAPABILITY.
    limit = {"DEFAULT": 0, "NO AVX": 0, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 2)
    return Native(module, min(limit, len(module.targets()) - 1))


def fall_back(mode: str, obstacle: str) -> None:
    if mode == "native":
        raise RuntimeError(f'the backend is "native", but no kernel can run for {obstacle}')


def _may_have_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)


def _open(index: int, warn: bool) -> Native | str:
    try:
        devices[index] = open_device(index)
    except loader.Unavailable as error:
        if warn:
            warnings.warn(f"ddpnorm is using its slower reference backend: {error}", stacklevel=2)
            if not isinstance(error, loader.NotYet):
                devices[index] = str(error)
        return str(error)
    return devices[index]


def open_gpu(index: int) -> NativeCuda:
    """Return the backend of a GPU, once it has agreed with the reference there."""
    if torch.version.hip is not None:
        raise loader.Unavailable(
            "the kernels are for NVIDIA GPUs, and this torch is built for ROCm"
        )
    module = loader.load("cuda")
    _check_architecture(module.targets(), *torch.cuda.get_device_capability(index))

    backend = NativeCuda(module, index)
    with torch.cuda.device(index):
        if torch.cuda.is_current_stream_capturing():
            raise loader.NotYet(
                "the kernels can't be checked while a CUDA graph is being captured; "
                "run a warm-up step before the capture"
            )
        try:
            with _synchronizing_allowed():
                self_check.check(backend, torch.device("cuda", index))
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernels
        except RuntimeError as error:
            raise loader.Unavailable(str(error)) from error
    return backend


def _check_architecture(targets: Sequence[str], major: int, minor: int) -> None:
    """Raise unless a target suits the GPU. Unlike PTX, machine code needs its major version."""
    for target in targets:
        kind, number = target.split("_")
        built = divmod(int(number), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return
    raise loader.Unavailable(
        f"the kernels were built for {', '.join(targets)}, and this GPU is sm_{major}{minor}; "
        f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor} and --no-cache-dir"
    )


@contextlib.contextmanager
def _synchronizing_allowed() -> Iterator[None]:
    """Pause a user's hunt for host syncs, since the self-check reads its results back."""
    with contextlib.ExitStack() as restore:
        if mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
            restore.callback(torch.cuda.set_sync_debug_mode, mode)
        yield
