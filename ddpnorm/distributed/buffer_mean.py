"""The weighted mean of buffers over the ranks whose values are finite."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from . import late_errors


class Mean:
    """Taken over offsets from the first rank's values, since three equal numbers over 3 may round.

    `owns` and `firsts` are this rank's flat buffers and the first's. An element counts only if its
    partner is finite too. Sum `shares` over the ranks, in place, and then ask for the results.
    """

    def __init__(
        self, owns: list[Tensor], firsts: list[Tensor], weights: Tensor, partners: Tensor
    ) -> None:
        both = torch.cat([flat.double() for flat in (*owns, *firsts)]).view(2, -1)
        (own, self._first), self._firsts = both.unbind(), firsts
        self._base, self._first_is_sound = self._first, None
        if late_errors.is_free_to_read(both.device) and math.isfinite(both.sum()):
            self.shares = [(own - self._base) * weights, weights.clone()]  # the same, but sooner
            return
        finite = both.abs() < math.inf
        is_sound, self._first_is_sound = (finite & finite.index_select(1, partners)).unbind()
        self._base = torch.where(self._first_is_sound, self._first, 0.0)
        weights = weights * is_sound
        self.shares = [torch.where(is_sound, own - self._base, 0.0) * weights, weights]

    def results(self) -> Iterator[Tensor]:
        offsets, weights = self.shares
        stays = offsets == 0
        if self._first_is_sound is not None:
            stays = (weights == 0) | (self._first_is_sound & stays)
        means = torch.where(stays, self._first, self._base + offsets / weights)
        pieces = means.split([len(first) for first in self._firsts])
        for first, mean in zip(self._firsts, pieces, strict=True):
            if first.is_floating_point():  # A cast may change a NaN's bits.
                yield torch.where(mean.isnan(), first, mean.to(first.dtype))
            else:
                yield mean.round().to(first.dtype)


def partners_of(places: list[tuple[nn.Module, str]], sizes: list[int]) -> Tensor:
    """For each channel's mean, the index of its variance, and the reverse. Others get their own."""
    spans = dict(zip(places, torch.arange(sum(sizes), device="cpu").split(sizes), strict=True))
    swap = {"running_mean": "running_var", "running_var": "running_mean"}
    pairs = [
        (own, spans.get((module, swap.get(name, name)), own))
        for (module, name), own in spans.items()
    ]
    return torch.cat([other if len(other) == len(own) else own for own, other in pairs])
