"""Batch norm's four primitives: torch's fused operators where they are exact, or else formulas."""

from functools import partial

import torch
from torch import Tensor

from ..._compat.dynamo import uses_cudnn
from ...distributed.records import Gathered, Tag, compare_tags, tagged
from ..interface import (
    BatchNormBackward,
    BatchNormForward,
    BatchNormOutput,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Unnamed,
    Variant,
    Wanted,
    accumulation_dtype,
)
from . import formulas
from .formulas import (
    Moments,
    Running,
    Statistics,
    Transform,
    affine,
    batch_count,
    batch_moments,
    batch_statistics,
    finish,
    masked,
    merge,
    publish,
    record_dtype,
    running_of,
    running_statistics,
    spread,
    transform_of,
    unpack,
)


def batch_norm_forward(tensors: BatchTensors, options: BatchOptions) -> BatchNormForward:
    return BatchNormForward(_moments, partial(_normalize, options))


def batch_norm_output(input: Tensor, variant: Variant) -> BatchNormOutput:
    return partial(_write_output, variant)


def batch_norm_backward(
    tensors: GradientTensors, options: BatchOptions, wanted: Wanted
) -> BatchNormBackward:
    return BatchNormBackward(partial(_sums, options, wanted), partial(_gradients, options, wanted))


def _moments(tensors: BatchTensors, tag: Tag) -> Tensor:
    return tagged(torch.cat(_fused_moments(tensors.input.detach(), tensors.mask)), tag)


def _checked_values(gathered: Gathered, is_forward: bool) -> Tensor:
    values, verdict = compare_tags(gathered.records, is_forward)
    gathered.verdict.copy_(verdict)
    return values


def _normalize(
    options: BatchOptions, fields: Unnamed, momentum: float | None, moments: Gathered | None
) -> tuple[Tensor, Maybe]:
    tensors = BatchTensors(*fields)
    input, transform, eps = tensors.input, transform_of(tensors, options.variant), options.eps
    running = running_of(tensors, momentum)
    fused = _can_fuse(input, transform) and not options.is_deferred
    output = None
    if not options.training:
        assert running is not None
        if fused and eps > 0:
            output = _fused_eval(input, transform, running, eps)
            if not options.has_backward:
                return output, None
        statistics = running_statistics(running, eps)
    elif moments is not None:
        statistics = batch_statistics(merge(_checked_values(moments, True)), eps, running)
    elif fused and input.is_cuda:  # where torch's statistics are exact
        output, statistics = _fused_training(input, transform, running, eps)
    else:
        statistics = batch_statistics(_fused_moments(input, transform.mask), eps, running)
    if options.is_deferred:
        ones = statistics.mean.new_ones(input.shape[1])
        weight = ones if transform.weight is None else transform.weight.detach()
        bias = ones - 1 if transform.bias is None else transform.bias.detach()
        return torch.stack([weight.to(ones), bias.to(ones)]), torch.cat(statistics)
    if output is None:
        output = (_fused_normalize if fused else formulas.normalize)(input, transform, statistics)
    return output, torch.cat(statistics) if options.has_backward else None


@torch.no_grad()
def _write_output(
    variant: Variant,
    input: Tensor,
    residual: Maybe,
    affine: Tensor,
    statistics: Tensor,
    output: Tensor,
) -> None:
    transform = Transform(affine[0], affine[1], residual, None, *variant)
    output.copy_(formulas.normalize(input, transform, Statistics(*unpack(statistics))))


def _sums(
    options: BatchOptions, wanted: Wanted, tensors: GradientTensors, tag: Tag
) -> tuple[Tensor, Maybe, Maybe]:
    grad, input = tensors.grad_output, tensors.input
    statistics = Statistics(*unpack(tensors.statistics))
    transform = transform_of(tensors, options.variant)
    xhat = formulas.standardize(input, transform.mask, statistics)
    grad = formulas.through_activation(grad, xhat, transform)
    sum_dy, sum_dy_xhat = formulas.gradient_sums(grad, xhat, transform)
    sums = [formulas.weighted(part, transform) for part in (sum_dy, sum_dy_xhat)]
    record = tagged(torch.cat([*sums, sums[0].new_zeros(1)]), tag)
    return record, sum_dy_xhat if wanted.weight else None, sum_dy if wanted.bias else None


def _gradients(
    options: BatchOptions, wanted: Wanted, tensors: GradientTensors, sums: Gathered | None
) -> Gradients:
    grad, input = tensors.grad_output, tensors.input
    statistics = Statistics(*unpack(tensors.statistics))
    transform, training = transform_of(tensors, options.variant), options.training
    if sums is None and not wanted.residual and _can_fuse(input, transform):
        return *_fused_gradients(grad, input, transform, statistics, training, wanted), None
    shared = None if sums is None else unpack(_checked_values(sums, False).sum(0))[:2]
    return formulas.gradients(grad, input, transform, statistics, training, wanted, shared)


_FEWEST_ELEMENTS = 2**16
_SIDE = 1024  # a chunk's rows, and about its columns, so that its second pass finds it in the cache


def torch_batch_norm(
    input: Tensor, transform: Transform, running: Running | None, training: bool, eps: float
) -> Tensor:
    """Call the operator that exporters and graph rewriters know by name, as torch's layer does.

    So it saves `running` for its backward. In training it takes no mask, and needs a momentum.
    """
    mean, var, batches, momentum = (None, None, None, 0.0) if running is None else running
    weight, bias = (None, None) if transform.per_sample else (transform.weight, transform.bias)
    dtypes = {vector.dtype for vector in (mean, var, weight, bias) if vector is not None}
    dtype = torch.float32 if len(dtypes) > 1 else None
    mean, var, weight, bias = (_cast(vector, dtype) for vector in (mean, var, weight, bias))
    if batches is not None:
        batches.add_(1)
    input = masked(input, transform.mask)
    # Not F.batch_norm, which a protected module around this one would send back to us.
    options = (training, momentum or 0.0, eps, uses_cudnn())
    output = torch.batch_norm(input, weight, bias, mean, var, *options)
    if training and running is not None:
        for buffer, updated in ((running.mean, mean), (running.var, var)):
            if updated is not None and updated is not buffer:
                buffer.copy_(updated)
    return finish(affine(output, transform) if transform.per_sample else output, transform)


def compiled_training(
    input: Tensor, transform: Transform, running: Running | None, eps: float
) -> Tensor:
    """Call torch's operator on private statistics, for a compiler, and publish by our rules."""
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


def _can_fuse(input: Tensor, transform: Transform) -> bool:
    """Return whether torch's kernels will do. They know no variant, and no exact higher order."""
    return (
        not torch.is_grad_enabled()
        and transform.activation == "identity"
        and transform.residual is None
        and transform.mask is None
        and not transform.per_sample
        and input.numel() > 0
        and (input.is_cpu or input.is_cuda)  # others may keep the variance where these keep invstd
    )


def _fused_training(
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


def _fused_eval(input: Tensor, transform: Transform, running: Running, eps: float) -> Tensor:
    dtype = accumulation_dtype(input.dtype)
    vectors = transform.weight, transform.bias, running.mean, running.var
    weight, bias, mean, var = (_cast(vector, dtype) for vector in vectors)
    return torch.native_batch_norm(input, weight, bias, mean, var, False, 0.0, eps)[0]


def _fused_normalize(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    mean, invstd, weight, bias = _fused_arguments(input, transform, statistics)
    scale = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(input, scale, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


def _fused_gradients(
    grad: Tensor,
    input: Tensor,
    transform: Transform,
    statistics: Statistics,
    training: bool,
    wanted: Wanted,
) -> tuple[Maybe, Maybe, Maybe]:
    if 1 in input.shape and grad.stride() != input.stride():
        grad = torch.empty_like(input).copy_(grad)  # or torch may take one layout for the other
    mean, invstd, weight, _ = _fused_arguments(input, transform, statistics)
    running = (None, None) if training else (mean, statistics.invstd.pow(-2).to(mean.dtype))
    return torch.ops.aten.native_batch_norm_backward(
        grad,
        input,
        weight,
        *running,
        mean,
        invstd,
        training,
        0.0,
        (wanted.input, wanted.weight, wanted.bias),
    )


def _fused_arguments(
    input: Tensor, transform: Transform, statistics: Statistics
) -> tuple[Tensor, Tensor, Maybe, Maybe]:
    dtype = accumulation_dtype(input.dtype)
    mean, invstd = statistics.mean.to(dtype), statistics.invstd.to(dtype)
    return mean, invstd, _cast(transform.weight, dtype), _cast(transform.bias, dtype)


def _cast(vector: Maybe, dtype: torch.dtype | None) -> Maybe:
    """Return `vector` in this type, and contiguous, since torch's kernels ignore its strides."""
    if vector is None:
        return None
    vector = vector if dtype in (None, vector.dtype) else vector.to(dtype)
    return vector if vector.is_contiguous() else vector.contiguous()


def _fused_moments(input: Tensor, mask: Maybe) -> Moments:
    """Return a batch's moments, from torch's operator if the batch is large and on the CPU.

    That operator rounds the mean to the input's precision, and mostly adds up a whole channel in
    float32. So it gets short groups of values as channels of their own, which are merged in
    float64. The few channels for which that isn't accurate enough are done again by the formulas.
    """
    is_plain = mask is None and input.is_cpu and not torch.is_grad_enabled()
    is_worth_it = input.numel() >= _FEWEST_ELEMENTS and input.dtype != torch.float64
    if not (is_plain and is_worth_it and (chunks := _chunks(input))):
        return batch_moments(input, mask)

    channels, count = input.shape[1], input.numel() // input.shape[1]
    parts = zip(*map(_mean_and_variance, chunks), strict=True)
    means, variances = (torch.cat(part).view(-1, channels).double() for part in parts)
    shares = means.new_tensor(
        [c.numel() / c.shape[1] / count for c in chunks for _ in range(c.shape[1] // channels)]
    )
    mean = shares @ means
    variance = shares @ (variances + (means - mean).square())

    # A rounded mean matters if it is many deviations from 0, and a group's rounding if an outlier
    # gives it most of the total. NaN and a constant fail the first test.
    trusted = (mean.square() < 64**2 * variance) & (variance < torch.inf)
    if len(shares) >= 8:
        trusted &= (shares[:, None] * variances).amax(0) <= variance / 2
    moments = Moments(mean, variance * count, mean.new_full((1,), count))
    if not trusted.all():
        again = batch_moments(input[:, ~trusted], None)
        moments.mean[~trusted], moments.squares[~trusted] = again.mean, again.squares
    return moments


def _chunks(input: Tensor) -> list[Tensor]:
    """Return views that cover a dense input, as batches whose channels are [groups, channels]."""
    channels = input.shape[1]
    if (last := input.movedim(1, -1)).is_contiguous():
        rows, groups = last.view(-1, channels), max(_SIDE // channels, 1)
        whole, rest = rows.tensor_split([len(rows) // groups * groups])
        chunks = [*whole.view(-1, groups * channels).split(_SIDE), rest]
        return [chunk for chunk in chunks if len(chunk)]
    if not input.is_contiguous():
        return []
    # In this layout float32 is added up in float64, and 16 bits in many lanes side by side.
    if input.dtype == torch.float32 or input.numel() <= channels * 2**16:
        return [input]
    return [input.view(1, len(input) * channels, -1)]


def _mean_and_variance(batch: Tensor) -> tuple[Tensor, Tensor]:
    # Running statistics, only so that the results take their type.
    unused = batch.new_zeros(batch.shape[1], dtype=accumulation_dtype(batch.dtype))
    return torch.batch_norm_update_stats(batch, unused, unused, 0.0)
