"""The one place that picks a backend."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from . import cuda, loader, reference
from .interface import Backend
from .native import Native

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
    """The backend for plain tensors on the device of `main`."""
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
    """Whether select(), having answered once, will always give the same answer."""
    return mode == "reference" or not _may_have_kernels(main) or main.get_device() in devices


def open_device(index: int) -> Native:
    """The kernels for a CUDA device, or for the CPU at -1."""
    if index >= 0:
        return cuda.open_device(index)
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
