"""Batch norm on torch's own fused operators."""

import torch
from torch import Tensor

from ..._compat.compiler import uses_cudnn
from ..interface import Maybe, Wanted, accumulation_dtype
from .formulas import Transform, affine, batch_count, finish, masked, spread
from .moments import Running, Statistics, publish, record_dtype


def stock_batch_norm(
    input: Tensor, transform: Transform, running: Running | None, training: bool, eps: float
) -> Tensor:
    """The operator that exporters and graph rewriters know by name, as torch's layer calls it.

    So it saves `running` for its backward. In training it takes no mask, and needs a momentum.
    """
    mean, var, batches, momentum = (None, None, None, 0.0) if running is None else running
    weight, bias = (None, None) if transform.per_sample else (transform.weight, transform.bias)
    if len({vector.dtype for vector in (mean, var, weight, bias) if vector is not None}) > 1:
        mean, var, weight, bias = (_cast(v, torch.float32) for v in (mean, var, weight, bias))
    if batches is not None:
        batches.add_(1)
    input = masked(input, transform.mask)
    # Not F.batch_norm, which a protected module around this one would send back to us.
    options = (training, momentum or 0.0, eps, uses_cudnn())
    output = torch.batch_norm(input, weight, bias, mean, var, *options)
    if training and running is not None:
        for buffer, updated in ((running.mean, mean), (running.var, var)):
            if updated is not None and updated.dtype != buffer.dtype:
                buffer.copy_(updated)
    return finish(affine(output, transform) if transform.per_sample else output, transform)


def stock_training(
    input: Tensor, transform: Transform, running: Running | None, eps: float
) -> Tensor:
    """For a compiler: torch's operator on private statistics, then published by our rules."""
    vectors = (None, None) if transform.per_sample else (transform.weight, transform.bias)
    weight, bias = (_cast(vector, input.dtype) for vector in vectors)
    mean, var = input.new_zeros(input.shape[1]), input.new_zeros(input.shape[1])
    output, _, invstd = torch.native_batch_norm(input, weight, bias, mean, var, True, 1.0, eps)
    if running is not None:
        publish(running, mean, var, batch_count(input, None))
    output = finish(affine(output, transform) if transform.per_sample else output, transform)
    # An infinite variance would give a finite, wrong output. A compiled backward may repeat this
    # test for each element, so it must be a cheap one, on a value that is at hand there.
    return output + spread(torch.where(invstd == 0, torch.nan, 0.0), output)


def can_fuse(input: Tensor, transform: Transform) -> bool:
    """Torch's fused kernels know no variant, and their higher derivatives aren't exact."""
    return (
        not torch.is_grad_enabled()
        and transform.activation == "identity"
        and transform.residual is None
        and transform.mask is None
        and not transform.per_sample
        and input.numel() > 0
        and (input.is_cpu or input.is_cuda)  # others may keep the variance where these keep invstd
    )


def train(
    input: Tensor, transform: Transform, running: Running | None, eps: float
) -> tuple[Tensor, Statistics]:
    dtype = accumulation_dtype(input.dtype)
    weight, bias = _cast(transform.weight, dtype), _cast(transform.bias, dtype)
    unused, var = input.new_zeros(2, input.shape[1], dtype=dtype)  # private running statistics
    output, mean, invstd = torch.native_batch_norm(input, weight, bias, unused, var, True, 1.0, eps)
    count = input.new_full((1,), input.numel() // input.shape[1], dtype=record_dtype(input))
    if running is not None:
        publish(running, mean, var, count)
    return output, Statistics(mean, invstd, count)


def evaluate(input: Tensor, transform: Transform, running: Running, eps: float) -> Tensor:
    dtype = accumulation_dtype(input.dtype)
    weight, bias, mean, var = (_cast(vector, dtype) for vector in (*transform[:2], *running[:2]))
    return torch.native_batch_norm(input, weight, bias, mean, var, False, 0.0, eps)[0]


def normalise(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    mean, invstd, weight, bias = _arguments(input, transform, statistics)
    scale = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(input, scale, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


def gradients(
    grad: Tensor,
    input: Tensor,
    transform: Transform,
    statistics: Statistics,
    training: bool,
    wanted: Wanted,
) -> tuple[Maybe, Maybe, Maybe]:
    if 1 in input.shape and grad.stride() != input.stride():
        grad = torch.empty_like(input).copy_(grad)  # or torch may take one layout for the other
    mean, invstd, weight, _ = _arguments(input, transform, statistics)
    running = (None, None) if training else (mean, statistics.invstd.pow(-2).to(mean.dtype))
    return torch.ops.aten.native_batch_norm_backward(
        grad, input, weight, *running, mean, invstd, training, 0.0, wanted[:3]
    )


def _arguments(
    input: Tensor, transform: Transform, statistics: Statistics
) -> tuple[Tensor, Tensor, Maybe, Maybe]:
    dtype = accumulation_dtype(input.dtype)
    mean, invstd = statistics.mean.to(dtype), statistics.invstd.to(dtype)
    return mean, invstd, _cast(transform.weight, dtype), _cast(transform.bias, dtype)


def _cast(tensor: Maybe, dtype: torch.dtype) -> Maybe:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)
