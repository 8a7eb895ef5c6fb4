"""A large batch's moments on the CPU, from torch's fused operator.

That operator rounds the mean to the input's precision, and in most cases adds up a whole channel
in float32. So it gets short groups of values as channels of their own, and those are merged in
float64. The few channels for which that isn't accurate enough are done again by the formulas.
"""

import torch
from torch import Tensor

from ..interface import Maybe, accumulation_dtype
from . import formulas
from .moments import Moments, merge

_FEWEST_ELEMENTS = 2**16
_FEWEST_GROUPS, _MOST_ROWS = 8, 256


def batch_moments(input: Tensor, mask: Maybe) -> Moments:
    is_plain = mask is None and input.is_cpu and not torch.is_grad_enabled()
    if not is_plain or input.numel() < _FEWEST_ELEMENTS or input.dtype == torch.float64:
        return formulas.batch_moments(input, mask)
    if (last := input.movedim(1, -1)).is_contiguous():
        return _by_rows(input, last.view(-1, input.shape[1]))
    if not input.is_contiguous():
        return formulas.batch_moments(input, None)
    # In this layout float32 is added up in float64, and 16 bits in many lanes side by side.
    if input.dtype == torch.float32 or input[:, 0].numel() <= 2**16:
        return _checked(input, _records(input, 1))
    return _checked(input, _records(input.view(1, -1, input[0, 0].numel()), len(input)))


def _by_rows(input: Tensor, rows: Tensor) -> Moments:
    length = min(len(rows) // _FEWEST_GROUPS, _MOST_ROWS)
    if length < 2:
        return formulas.batch_moments(input, None)
    groups = len(rows) // length
    records = _records(rows[: length * groups].view(length, -1), groups)
    if len(rest := rows[length * groups :]):
        records = torch.cat([records, torch.cat(formulas.batch_moments(rest, None))[None]])
    return _checked(input, records)


def _records(batch: Tensor, groups: int) -> Tensor:
    """A row of moments for each group, of a batch whose channels are [groups, channels]."""
    unused = batch.new_zeros(2, batch.shape[1], dtype=accumulation_dtype(batch.dtype))
    mean, var = torch.batch_norm_update_stats(batch, *unused, 0.0)
    count = batch.numel() // batch.shape[1]
    mean, squares = mean.view(groups, -1).double(), var.view(groups, -1).double() * count
    return torch.cat([mean, squares, mean.new_full((groups, 1), count)], dim=1)


def _checked(input: Tensor, records: Tensor) -> Moments:
    mean, squares, count = moments = merge(records)
    # A rounded mean matters if it is many deviations from 0. A group's rounding matters if an
    # outlier gives it most of the total. NaN, infinity and a constant fail the first test.
    trusted = (mean.square() * count < 64**2 * squares) & squares.isfinite()
    if len(records) >= _FEWEST_GROUPS:
        trusted &= records[:, len(mean) : -1].amax(0) <= squares / 2
    if not trusted.all():
        mean[~trusted], squares[~trusted], _ = formulas.batch_moments(input[:, ~trusted], None)
    return moments
