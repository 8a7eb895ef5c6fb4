"""Combines all ranks' values of a buffer: a norm's by a weighted mean, and others by rules."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.module import own_buffers
from .._compat.tensor import copy_all, version
from . import comm
from .buffer_packs import CUMULATIVE, Flats, Pack, Role
from .buffer_rules import baseline, baselines_of, check_dtype, moments_of

# A rank's weight in a mean. Each tier vanishes beside the next, so it counts only in its absence.
_IDLE, _RAN, _LEADS = 2.0**-600, 1.0, 2.0**300
_MOST_PATTERNS = 16

# For each module with buffers, how often they had been written when they were last synced.
_synced: weakref.WeakKeyDictionary[nn.Module, list[object]] = weakref.WeakKeyDictionary()


def count_as_idle(modules: Iterable[nn.Module]) -> None:
    """Let any other rank's statistics for these modules prevail, until they next run here."""
    for module in modules:
        if own_buffers(module):
            _synced[module] = _writes(module)


def _writes(module: nn.Module) -> list[object]:
    buffers = own_buffers(module).values()
    return [(id(b), version(b)) for b in buffers if b is not None and not is_lazy(b)]


class Weighting:
    """This rank's weights in the means of one layout, kept on the device for CUDA graphs."""

    def __init__(self, packs: list[Pack], device: torch.device) -> None:
        sizes = [buffer.numel() for pack in packs for buffer in pack.buffers]
        places = [place for pack in packs for place in pack.places]
        self.partners = _partners(places, sizes).to(device)
        self._sizes = torch.tensor(sizes, device="cpu")
        self._known: dict[tuple[bool, ...], Tensor] = {}

    def weights(self, packs: list[Pack], is_source: bool) -> Tensor:
        """Return each element's weight, which depends on whether its module has run here."""
        modules = {id(module): module for pack in packs for module, _ in pack.places}
        ran = {key: _synced.get(module) != _writes(module) for key, module in modules.items()}
        pattern = (is_source, *ran.values())
        if (known := self._known.get(pattern)) is not None:
            return known

        tiers = []
        for pack in packs:
            factor = _LEADS if is_source and pack.role is Role.FOLLOWED else 1
            tiers += [factor * (_RAN if ran[id(module)] else _IDLE) for module, _ in pack.places]
        by_buffer = torch.tensor(tiers, dtype=torch.float64, device="cpu")
        weights = by_buffer.repeat_interleave(self._sizes).to(self.partners.device)
        if len(self._known) < _MOST_PATTERNS:
            self._known[pattern] = weights
        return weights


class WeightedMean:
    """A mean over ranks, of offsets from the first rank's values, so that equal ones stay exact.

    `owns` and `firsts` are this rank's values and the first's. A mean and its variance are each
    other's `partners`, and count only if both are finite. Sum `shares` over the ranks, in place,
    and then ask for the results.
    """

    def __init__(self, owns: Flats, firsts: Flats, weights: Tensor, partners: Tensor) -> None:
        self._firsts = {pack: firsts[pack] for pack in owns}
        flats = (*owns.values(), *self._firsts.values())
        both = torch.cat([flat.double() for flat in flats]).view(2, -1)
        own, self._first = both.unbind()
        self._base, self._first_is_sound = self._first, None
        if comm.is_free_to_read(both.device) and math.isfinite(both.sum()):
            self.shares = [(own - self._base) * weights, weights.clone()]  # the same, but sooner
            return
        finite = both.abs() < math.inf
        is_sound, self._first_is_sound = (finite & finite.index_select(1, partners)).unbind()
        self._base = torch.where(self._first_is_sound, self._first, 0.0)
        weights = weights * is_sound
        self.shares = [torch.where(is_sound, own - self._base, 0.0) * weights, weights]

    def results(self) -> Flats:
        offsets, weights = self.shares
        stays = offsets == 0
        if self._first_is_sound is not None:
            stays = (weights == 0) | (self._first_is_sound & stays)
        means = torch.where(stays, self._first, self._base + offsets / weights)
        pieces = means.split([len(first) for first in self._firsts.values()])
        results = {}
        for (pack, first), mean in zip(self._firsts.items(), pieces, strict=True):
            if first.is_floating_point():  # A cast may change a NaN's bits.
                results[pack] = torch.where(mean.isnan(), first, mean.to(first.dtype))
            else:
                results[pack] = mean.round().to(first.dtype)
        return results


def _partners(places: list[tuple[nn.Module, str]], sizes: list[int]) -> Tensor:
    """Return the index of each mean's variance, and the reverse. Other elements get their own."""
    spans = dict(zip(places, torch.arange(sum(sizes), device="cpu").split(sizes), strict=True))
    swap = {"running_mean": "running_var", "running_var": "running_mean"}
    pairs = [
        (own, spans.get((module, swap.get(name, name)), own))
        for (module, name), own in spans.items()
    ]
    return torch.cat([other if len(other) == len(own) else own for own, other in pairs])


class Pool:
    """The packs that have rules. One all-gather brings every rank's, so all get the same bits."""

    def __init__(self, owns: Flats) -> None:
        self._owns = owns
        self._baselines: Flats = {}
        for pack in owns:  # A buffer may have been None when it got its rule, or cast since.
            check_dtype(pack.places[0][1], pack.dtype, pack.role.name.lower(), is_count=True)
            if pack.role in CUMULATIVE:
                pairs = zip(pack.places, pack.buffers, strict=True)
                flat = torch.cat([baseline(*place, buffer).flatten() for place, buffer in pairs])
                self._baselines[pack] = flat.to(owns[pack].device)

    def results(self, group: dist.ProcessGroup, source: int, has_joined: bool) -> Flats:
        if not self._owns:
            return {}
        flats = [*self._owns.values(), *self._baselines.values()]
        is_active = flats[0].new_full((1,), not has_joined, dtype=torch.bool)
        *rows, are_active = comm.gather_all([*flats, is_active], group)
        baselines = dict(zip(self._baselines, rows[len(self._owns) :], strict=True))
        results: Flats = {}
        moments: dict[tuple[nn.Module, str], Sequence[Tensor]] = {}
        for pack, values in zip(self._owns, rows, strict=False):
            if pack.role is Role.MEAN:
                results[pack] = _mean(values, are_active[:, 0], source)
            elif pack.role is Role.SUM:
                results[pack] = _sum(values, baselines[pack], source)
            elif pack.role is Role.MOMENTS:
                results[pack] = values[source].clone()
                parts = map(pack.split, (values, baselines[pack], results[pack]))
                moments.update(zip(pack.places, zip(*parts, strict=True), strict=True))
            else:
                results[pack] = values.amin(0) if pack.role is Role.MIN else values.amax(0)
        _pool_moments(moments, source)
        return results

    def note_sync(self, results: Flats, is_valid: Tensor | None) -> None:
        """Make the results the new baselines, unless `is_valid` holds False."""
        for pack, before in self._baselines.items():
            flat = results[pack]
            if is_valid is not None:
                flat = torch.where(is_valid, flat, before)
            for (module, name), value in zip(pack.places, pack.unflatten(flat), strict=True):
                baselines_of(module)[name] = value


def _pool_moments(parts: dict[tuple[nn.Module, str], Sequence[Tensor]], source: int) -> None:
    """Pool each mean, variance and count together.

    For each buffer, `parts` has the ranks' values, their baselines, and a place for the result.
    """
    for module in {module for module, _ in parts}:
        for names in moments_of(module):
            found = [parts[module, name] for name in names if (module, name) in parts]
            if not found:
                continue
            shapes = [result.shape for *_, result in found]
            if len(found) < 3 or shapes[0] != shapes[1] or not _fits(shapes[2], shapes[0]):
                raise ValueError(
                    f"expected {type(module).__name__}'s {list(names)} to be a mean and a variance "
                    f"of one shape, and a count that fits it, got {list(map(list, shapes))}"
                )
            values, baselines, results = map(list, zip(*found, strict=True))
            copy_all(results, _moments(values, baselines, source))


def _fits(count: torch.Size, mean: torch.Size) -> bool:
    return all(n in (1, m) for n, m in zip_longest(count[::-1], mean[::-1], fillvalue=1))


# These take tensors with a row for each rank. Where the others bring nothing new, the result has
# the bits of the row of `source`.


def _mean(values: Tensor, is_active: Tensor, source: int) -> Tensor:
    first, counts = values[source], is_active[:, None]
    mean = torch.where(counts, _widened(values), 0).sum(0) / is_active.sum()
    return torch.where((counts & (values != first)).any(0), mean.to(values.dtype), first)


def _sum(values: Tensor, baselines: Tensor, source: int) -> Tensor:
    added = torch.where(values == baselines, 0, _widened(values) - _widened(baselines))
    added[source] = 0
    return (_widened(values[source]) + added.sum(0)).to(values.dtype)


def _moments(values: list[Tensor], baselines: list[Tensor], source: int) -> list[Tensor]:
    """Return the mean, variance and count, given the rows of each."""
    # A baseline is a batch of negative size, which takes out the data that all ranks know of.
    means, variances, counts = (
        torch.cat([now, before]).double().movedim(0, -1)
        for now, before in zip(values, baselines, strict=True)
    )
    ranks = len(values[0])
    counts[..., ranks:].neg_()
    counts[..., ranks + source] = 0
    total = counts.sum(-1, keepdim=True)

    def weighted(rows: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
        first = rows[..., source, None]
        terms = torch.where(counts == 0, 0, counts * (rows - first + offsets))
        change = (terms[..., :ranks] + terms[..., ranks:]).sum(-1, keepdim=True)
        return torch.where(total == 0, first, first + change / total)

    mean = weighted(means)
    variance = weighted(variances, (means - mean).square()).clamp(min=0)
    pairs = zip((mean, variance), values, strict=False)
    pooled = [result.reshape(rows.shape[1:]).to(rows.dtype) for result, rows in pairs]
    return [*pooled, _sum(values[2], baselines[2], source)]


def _widened(tensor: Tensor) -> Tensor:
    widest = torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.to(torch.complex128 if tensor.is_complex() else widest)
