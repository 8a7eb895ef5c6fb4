"""A large batch's moments on the CPU, from torch's fused operator.

That operator rounds the mean to the input's precision, and in most cases adds up a whole channel
in float32. So it gets short groups of values as channels of their own, and those are merged in
float64. The few channels for which that isn't accurate enough are done again by the formulas.
"""

import torch
from torch import Tensor

from ..interface import Maybe, accumulation_dtype
from . import formulas
from .moments import Moments

_FEWEST_ELEMENTS = 2**16
_SIDE = 1024  # a chunk's rows, and about its columns, so that its second pass finds it in the cache


def batch_moments(input: Tensor, mask: Maybe) -> Moments:
    is_plain = mask is None and input.is_cpu and not torch.is_grad_enabled()
    is_worth_it = input.numel() >= _FEWEST_ELEMENTS and input.dtype != torch.float64
    if not (is_plain and is_worth_it and (chunks := _chunks(input))):
        return formulas.batch_moments(input, mask)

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
        again = formulas.batch_moments(input[:, ~trusted], None)
        moments.mean[~trusted], moments.squares[~trusted] = again.mean, again.squares
    return moments


def _chunks(input: Tensor) -> list[Tensor]:
    """Views that cover a dense input, as batches whose channels are [groups, input's channels]."""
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
