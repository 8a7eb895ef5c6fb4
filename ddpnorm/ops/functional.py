"""Torch's batch norm and instance norm functions on our terms, and a way to catch their calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat.modes import is_exporting
from ..backends.interface import PLAIN, BatchTensors, Maybe, accumulation_dtype
from ..backends.reference import formulas
from ..backends.reference.formulas import Running
from ..distributed.sync_batch_norm import SyncGroup
from .batch_norm import batch_norm
from .traced import BatchNormOptions


class BatchNormArguments(NamedTuple):
    input: Tensor
    running_mean: Maybe
    running_var: Maybe
    weight: Maybe = None
    bias: Maybe = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def functional_batch_norm(
    arguments: BatchNormArguments, group: SyncGroup | None, key: Maybe
) -> Tensor:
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
    tensors = BatchTensors(input, weight, bias, None, None, mean, var, None)
    return batch_norm(
        tensors, BatchNormOptions(bool(training), momentum, float(eps), PLAIN, group), key
    )


def instance_norm(
    input: Tensor,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    weight: Maybe = None,
    bias: Maybe = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Call `F.instance_norm`, and update the running statistics by the rules of our batch norm."""
    if running_mean is None or running_var is None or not use_input_stats or is_exporting(input):
        return F.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    mean, var = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    output = F.instance_norm(input, mean, var, weight, bias, True, 1.0, eps)
    dtype = accumulation_dtype(mean.dtype)
    running = Running(running_mean, running_var, None, momentum)
    formulas.publish(running, mean.to(dtype), var.to(dtype), formulas.batch_count(input, None))
    return output


class Redirect(TorchFunctionMode):
    """Within it, `F.batch_norm` calls `replacement`, and `F.instance_norm` calls ours."""

    def __init__(self, replacement: Callable[[BatchNormArguments], Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self.replacement(BatchNormArguments(*args, **(kwargs or {})))
        return (instance_norm if func is F.instance_norm else func)(*args, **(kwargs or {}))
