"""Runs the CUDA kernels and their launch code on the CPU. docs/cuda.md says what it checks."""

import functools

from .build import build
from .device import Backend, Device


@functools.cache
def device() -> Device:
    """The checkout's kernels, built on first use."""
    return Device(build())


@functools.cache
def backend() -> Backend:
    return Backend(device())
