"""The compiled kernels as a backend. They get bare addresses, and trust ops/checks.py."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import allocator, current_stream
from ..interface import (
    BatchNormBackward,
    BatchNormForward,
    BatchOptions,
    BatchTensors,
    GradientTensors,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralNormsBackward,
    SpectralNormsForward,
    SpectralOptions,
    Wanted,
)
from . import batch_norm, spectral_norm, spectral_norms


class Native:
    """A compiled module on the CPU."""

    def __init__(self, module: ModuleType, instruction_set: int = 0) -> None:
        self.module = module
        self.instruction_set = instruction_set

    def prepare(self, kernel: str, *others: Any, **fields: Any) -> Callable[..., object]:
        """A function that runs `kernel`. csrc/bindings.cpp explains the fields."""
        return getattr(self.module, kernel)(
            *others, instruction_set=self.instruction_set, threads=torch.get_num_threads, **fields
        )

    def batch_norm_forward(self, tensors: BatchTensors, options: BatchOptions) -> BatchNormForward:
        return batch_norm.prepare_forward(self.prepare, tensors, options)

    def batch_norm_backward(
        self, tensors: GradientTensors, options: BatchOptions, wanted: Wanted
    ) -> BatchNormBackward:
        return batch_norm.prepare_backward(self.prepare, tensors, options, wanted)

    def spectral_norm_forward(
        self,
        weight: Tensor,
        u: Tensor,
        v: Tensor,
        options: SpectralOptions,
        has_backward: bool = True,
    ) -> SpectralNormForward:
        return spectral_norm.prepare_forward(self.prepare, weight, u, v, options, has_backward)

    def spectral_norm_backward(
        self, weight: Tensor, options: SpectralOptions
    ) -> SpectralNormBackward:
        return spectral_norm.prepare_backward(self.prepare, weight, options)

    def spectral_norms_forward(
        self, tensors: Sequence[Tensor], options: Sequence[SpectralOptions], has_backward: bool
    ) -> SpectralNormsForward:
        return spectral_norms.prepare_forward(self.prepare, tensors, options, has_backward)

    def spectral_norms_backward(
        self, weights: Sequence[Tensor], options: Sequence[SpectralOptions]
    ) -> SpectralNormsBackward:
        return spectral_norms.prepare_backward(self.prepare, weights, options)


class NativeCuda(Native):
    """A compiled module on one GPU."""

    def __init__(self, module: ModuleType, index: int) -> None:
        self.module = module
        self.index = index
        self.device = torch.device("cuda", index)
        self.stream: Callable[[], int] = functools.partial(current_stream, index)

    def prepare(self, kernel: str, *others: Any, **fields: Any) -> Callable[..., object]:
        where = {"device": self.index, "stream": self.stream}
        call = getattr(self.module, kernel)(
            *others, **where, scratch_memory=torch.bool, scratch_bytes=..., **fields
        )
        device = self.device
        # The most bytes that a call has asked for, and what allocates them.
        scratch: tuple[int, Callable[[], Tensor | None]] = 0, lambda: None

        def launch(*values: Any) -> None:
            nonlocal scratch
            size, allocate = scratch
            while size := call(allocate(), size, *values):
                allocate = allocator([size], torch.bool, device)
                scratch = size, allocate

        return launch
