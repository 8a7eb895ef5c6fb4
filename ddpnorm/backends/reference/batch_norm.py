"""Batch norm's four primitives in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Gradients, Running, Transform, Wanted, accumulation_dtype
from .moments import batch_statistics, merge, publish, record_dtype, running_statistics, unpack


def batch_norm_statistics(input: Tensor, mask: Tensor | None) -> Tensor:
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    dims, dtype = _batch_dims(input), record_dtype(input)
    if mask is None:
        # Not torch.full(), for which Inductor in 2.6 fixes a dynamic size.
        count = torch.ones(1, dtype=dtype, device=input.device) * input[:, :1].numel()
    else:
        count = mask.sum().to(dtype)[None]

    if mask is None and torch.compiler.is_compiling() and input.numel() > 0:
        var, mean = torch.var_mean(values, dims, correction=0)  # one pass, but slow in CPU eager
        mean, squares = mean.to(dtype), var * count
    else:  # two passes, the second corrected for the rounding of the first
        divisor = count.clamp(min=1)
        centre = (values.detach().sum(dims) / divisor).to(values.dtype)
        deviations = masked(values - _spread(centre, values), mask)
        drift = deviations.sum(dims).to(dtype)
        mean = centre + drift / divisor
        squares = (deviations * deviations).sum(dims) - drift * drift / divisor
    # An infinite variance would give a finite, wrong output.
    return torch.cat([mean, torch.where(squares.isinf(), torch.nan, squares), count])


def batch_norm_normalise(
    input: Tensor,
    transform: Transform,
    running: Running | None,
    training: bool,
    eps: float,
    moments: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if not training:
        assert running is not None
        statistics = running_statistics(running, eps)
    elif moments is None and _can_fuse(input, transform) and _torch_statistics_are_exact(input):
        return _train_fused(input, transform, running, eps)
    elif moments is None:
        statistics = batch_statistics(batch_norm_statistics(input, transform.mask), eps, running)
    else:
        statistics = batch_statistics(merge(moments), eps, running)
    if not _can_fuse(input, transform):
        return normalise(input, transform, statistics), statistics

    mean, invstd, weight, bias = _fused_arguments(input, transform, statistics)
    scale = invstd if weight is None else invstd * weight
    output = torch.native_batch_norm(input, scale, bias, mean, torch.ones_like(mean), False, 0, 0)
    return output[0], statistics


def batch_norm_gradient_sums(
    grad: Tensor, input: Tensor, transform: Transform, statistics: Tensor, wanted: Wanted
) -> tuple[Tensor, Gradients]:
    xhat = standardise(input, transform.mask, statistics)
    return _sums(_through_activation(grad, xhat, transform), xhat, transform, wanted)


def batch_norm_input_gradient(
    grad: Tensor,
    input: Tensor,
    transform: Transform,
    statistics: Tensor,
    wanted: Wanted,
    training: bool,
    sums: Tensor | None,
) -> Gradients:
    if training and sums is None and not wanted.residual and _can_fuse(input, transform):
        mean, invstd, weight, _ = _fused_arguments(input, transform, statistics)
        return Gradients(
            *torch.ops.aten.native_batch_norm_backward(
                grad, input, weight, None, None, mean, invstd, True, 0.0, wanted[:3]
            )
        )

    xhat = standardise(input, transform.mask, statistics)
    grad = _through_activation(grad, xhat, transform)
    if sums is None:
        total, gradients = _sums(grad, xhat, transform, wanted)
    else:
        total, gradients = sums.sum(0), Gradients()

    grad_input = None
    if wanted.input:
        scale = _spread(unpack(statistics)[1], xhat)
        if transform.weight is not None:
            scale = scale * _spread(transform.weight, xhat)
        grad_input = grad * scale
        if training:
            grad_input = grad_input + through_statistics(xhat, statistics, total)
        grad_input = masked(grad_input, transform.mask).to(input.dtype)
    grad_residual = grad.to(input.dtype) if wanted.residual else None
    return Gradients(grad_input, gradients.weight, gradients.bias, grad_residual)


def normalise(input: Tensor, transform: Transform, statistics: Tensor) -> Tensor:
    xhat = standardise(input, transform.mask, statistics)
    return _activate(_plus_residual(_affine(xhat, transform), transform), transform).to(input.dtype)


def normalise_running(input: Tensor, transform: Transform, running: Running, eps: float) -> Tensor:
    """Eval through torch's own operator, which exporters and graph rewriters know by name."""
    mean, var = running.mean, running.var
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        mean, var = mean.clone(), var.clone()  # the operator saves them
    weight, bias = (None, None) if transform.per_sample else (transform.weight, transform.bias)
    if any(vector is not None and vector.dtype != mean.dtype for vector in (var, weight, bias)):
        mean, var = mean.float(), var.float()
        weight, bias = _cast(weight, torch.float32), _cast(bias, torch.float32)
    output = F.batch_norm(masked(input, transform.mask), mean, var, weight, bias, False, 0.0, eps)
    if transform.per_sample:
        output = _affine(output, transform)
    return _activate(_plus_residual(output, transform), transform)


def standardise(input: Tensor, mask: Tensor | None, statistics: Tensor) -> Tensor:
    mean, invstd, _ = unpack(statistics)
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    return (values - _spread(mean, values)) * _spread(invstd, values)


def through_statistics(xhat: Tensor, statistics: Tensor, sums: Tensor) -> Tensor:
    """The part of the input's gradient that flows through the batch's mean and variance."""
    _, invstd, count = unpack(statistics)
    offset, slope = sums.view(2, -1) * (-invstd / count.clamp(min=1))
    return xhat * _spread(slope, xhat) + _spread(offset, xhat)


def _affine(xhat: Tensor, transform: Transform) -> Tensor:
    if transform.weight is not None:
        xhat = xhat * _spread(transform.weight, xhat)
    return xhat if transform.bias is None else xhat + _spread(transform.bias, xhat)


def _plus_residual(values: Tensor, transform: Transform) -> Tensor:
    if transform.residual is None:
        return values
    return values + masked(transform.residual, transform.mask)


def _activate(values: Tensor, transform: Transform) -> Tensor:
    if transform.activation == "relu":
        values = F.relu(values).clone()  # relu saves its result, which a caller may edit in place
    elif transform.activation == "leaky_relu":
        values = F.leaky_relu(values, transform.negative_slope)
    elif transform.activation == "silu":
        values = F.silu(values)
    return masked(values, transform.mask)


def _through_activation(grad: Tensor, xhat: Tensor, transform: Transform) -> Tensor:
    grad = masked(grad, transform.mask).to(xhat.dtype)
    if transform.activation == "identity":
        return grad
    values = _plus_residual(_affine(xhat, transform), transform)
    if transform.activation == "relu":
        return torch.where(values <= 0, 0.0, grad)
    if transform.activation == "leaky_relu":
        return torch.where(values > 0, grad, grad * transform.negative_slope)
    sigmoid = values.sigmoid()
    return grad * sigmoid * (1 + values * (1 - sigmoid))


def _sums(
    grad: Tensor, xhat: Tensor, transform: Transform, wanted: Wanted
) -> tuple[Tensor, Gradients]:
    weight, bias = transform.weight, transform.bias
    groups = (len(xhat), xhat.shape[1]) if transform.per_sample else (1, xhat.shape[1])
    shape = (*groups, *[1] * (xhat.dim() - 2))
    plain, tilted = (term.sum_to_size(shape).reshape(groups) for term in (grad, grad * xhat))
    gradients = Gradients(
        weight=tilted.view(weight.shape) if wanted.weight and weight is not None else None,
        bias=plain.view(bias.shape) if wanted.bias and bias is not None else None,
    )
    sums = torch.stack([plain, tilted]).to(record_dtype(xhat))
    return (sums if weight is None else sums * weight).sum(1).view(-1), gradients


def _can_fuse(input: Tensor, transform: Transform) -> bool:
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


def _torch_statistics_are_exact(input: Tensor) -> bool:
    """On the CPU they round the mean to float32, and some add up long runs in float32 too."""
    if input.is_cuda:
        return True
    count = input.numel() // input.shape[1]
    return input.dtype == torch.bfloat16 and input.is_contiguous() and len(input) < count <= 2**16


def _train_fused(
    input: Tensor, transform: Transform, running: Running | None, eps: float
) -> tuple[Tensor, Tensor]:
    dtype = accumulation_dtype(input.dtype)
    weight, bias = _cast(transform.weight, dtype), _cast(transform.bias, dtype)
    unused, var = input.new_zeros(2, input.shape[1], dtype=dtype)  # private running statistics
    output, mean, invstd = torch.native_batch_norm(input, weight, bias, unused, var, True, 1.0, eps)
    count = input.new_full((1,), input.numel() // input.shape[1], dtype=record_dtype(input))
    if running is not None:
        publish(running, mean, var, count)
    return output, torch.cat([mean, invstd, count])


def _fused_arguments(
    input: Tensor, transform: Transform, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    dtype = accumulation_dtype(input.dtype)
    mean, invstd, _ = unpack(statistics.to(dtype))
    return mean, invstd, _cast(transform.weight, dtype), _cast(transform.bias, dtype)


def _batch_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(vector: Tensor, like: Tensor) -> Tensor:
    """A [channels] or [samples, channels] tensor, ready to broadcast against `like`."""
    return vector.to(like.dtype).reshape(*vector.shape, *[1] * (like.dim() - 2))


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0.0)


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
