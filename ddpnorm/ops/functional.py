"""Batch norm from the arguments of torch's function, and a way to catch calls of that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.interface import PLAIN, Maybe
from ..distributed.sync_batch_norm import SyncGroup
from .batch_norm import batch_norm, synchronised_batch_norm


class Arguments(NamedTuple):
    input: Tensor
    running_mean: Maybe
    running_var: Maybe
    weight: Maybe = None
    bias: Maybe = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def stock_call(arguments: tuple[Any, ...], group: SyncGroup | None, key: Tensor | None) -> Tensor:
    """`arguments` has the fields of Arguments."""
    input, mean, var, weight, bias, training, momentum, eps = arguments
    if not isinstance(input, Tensor):
        raise TypeError(f"expected input to be a tensor, but got {type(input).__name__}")
    if input.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
    if momentum is None:
        raise TypeError("expected momentum to be a number, but got None")
    if not training and (mean is None or var is None):
        raise RuntimeError("expected running_mean and running_var in evaluation mode")
    if (mean is None) != (var is None):
        raise ValueError("expected running_mean and running_var both to be None, or neither")
    tensors = (input, weight, bias, None, None, mean, var, None)
    run = batch_norm if group is None else synchronised_batch_norm
    return run(tensors, (bool(training), momentum, eps, PLAIN, group), key)


class Redirect(TorchFunctionMode):
    """Within it, `F.batch_norm` calls `replacement`, however it was imported."""

    def __init__(self, replacement: Callable[[Arguments], Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self.replacement(Arguments(*args, **(kwargs or {})))
        return func(*args, **(kwargs or {}))
