"""The compiled kernels as a backend. They get bare addresses, and trust ops/validation.py."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensor import allocator, current_stream
from .batch_norm import BatchNormKernels
from .spectral_norm import SpectralNormKernels


class Native(BatchNormKernels, SpectralNormKernels):
    """A compiled module on the CPU."""

    def __init__(self, module: ModuleType, instruction_set: int = 0) -> None:
        self.module = module
        self.instruction_set = instruction_set

    def prepare(self, kernel: str, *others: Any, **fields: Any) -> Callable[..., object]:
        """Return a function that runs `kernel`. csrc/bindings.cpp explains the fields."""
        return getattr(self.module, kernel)(
            *others, instruction_set=self.instruction_set, threads=torch.get_num_threads, **fields
        )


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
