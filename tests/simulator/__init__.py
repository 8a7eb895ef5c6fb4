"""Runs the CUDA kernels and their launch code on the CPU. docs/cuda.md says what it checks."""

import functools

from ddpnorm.backends.native import Native

from .build import build
from .device import Device


@functools.cache
def device() -> Device:
    """The checkout's kernels, built on first use."""
    return Device(build())


@functools.cache
def backend() -> Native:
    """A backend for CPU tensors that runs the CUDA kernels."""
    return Native(device())
