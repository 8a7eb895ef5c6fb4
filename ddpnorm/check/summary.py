"""Summaries: a few hundred numbers that stand for a tensor, and say how far it is from another."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.module import own_buffers, own_parameters
from .._compat.watching import is_in_memory

# How far rounding, or a nondeterministic kernel, may move a result. In indices and masks it can
# flip an element outright.
_TOLERANCES = {
    **dict.fromkeys([torch.float64, torch.complex128], 1e-6),
    **dict.fromkeys([torch.float32, torch.complex64], 1e-3),
    torch.float16: 4e-3,
    torch.bfloat16: 2e-2,
    **dict.fromkeys([torch.bool, torch.uint8, torch.int8, torch.int16], 0.1),
    **dict.fromkeys([torch.int32, torch.int64], 0.1),
}
_MOST_TENSORS = 8


class Summary(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The elements at fixed places, and last the norm that so many would have on average.
    values: Tensor

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]


def autocast_tolerance() -> float:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return max((_TOLERANCES[torch.get_autocast_dtype(device)] for device in devices), default=0.0)


def is_readable(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _TOLERANCES and is_in_memory(value)


def summarize(tensor: Any, size: int = 512) -> Summary | None:
    """Return None for anything but a dense tensor with values. A small one is kept whole."""
    if not is_readable(tensor):
        return None
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    count, dtype = values.numel(), torch.promote_types(values.dtype, torch.float32)
    sample = values.take(_places(count, size, values.device)) if count > size else values.flatten()
    if count > size and values.is_floating_point():
        norm = torch.linalg.vector_norm(values, dtype=dtype) * math.sqrt(size / count)
    else:
        norm = torch.linalg.vector_norm(sample := sample.to(dtype))
    return Summary(tuple(tensor.shape), tensor.dtype, torch.cat([sample, norm[None]]))


@functools.lru_cache(256)
def _places(count: int, size: int, device: torch.device) -> Tensor:
    """Step by the golden ratio, which falls in with no shape and draws no random number."""
    turns = torch.arange(size, dtype=torch.float64, device="cpu") * (math.sqrt(5) - 1) / 2
    return (turns.frac() * count).long().to(device)


def difference(actual: Summary | None, reference: Summary | None) -> float:
    """Estimate the relative L2 error. It is 0 if either is unknown, and infinite across shapes."""
    if actual is None or reference is None:
        return 0.0
    if actual.shape != reference.shape:
        return math.inf
    return distance(actual.values.to(reference.values.device), reference.values)


def distance(actual: Tensor | list[float], reference: Tensor | list[float]) -> float:
    """Do the same for two summaries' values, which come from other ranks as lists."""
    if (
        actual == reference
        if isinstance(actual, list)
        else actual.equal(torch.as_tensor(reference))
    ):
        return 0.0
    a, b = (
        torch.as_tensor(values, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)
        for values in (actual, reference)
    )
    if a.shape != b.shape:
        return math.inf
    # The norms show a change in a few elements, which the sample may have missed.
    gap = max(float((a - b)[:-1].norm()), float((a - b)[-1].abs()))
    return gap and gap / float(b[-1] or b.norm() or gap)


def listed(tensor: Any, size: int = 32) -> list[float]:
    """Return a short summary that can go into JSON, or an empty list."""
    summary = summarize(tensor, size)
    return [] if summary is None else summary.values.tolist()


def fingerprint(summaries: Iterable[Summary | None]) -> int:
    """Return a number that is the same for equal tensors."""
    return hash(tuple((s.shape, *s.values.nan_to_num().tolist()) for s in summaries if s))


def summarize_all(nest: object) -> list[Summary | None]:
    return list(map(summarize, first_tensors(nest)))


def first_tensors(nest: object) -> list[Tensor]:
    """Return the first few tensors in a call's arguments or its result."""
    return list(itertools.islice(_tensors(nest, 3), _MOST_TENSORS))


def _tensors(nest: object, depth: int) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif depth and isinstance(nest, tuple | list | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors(item, depth - 1)


def stored_state(module: nn.Module) -> dict[str, Summary]:
    """Summarize a module's own buffers and frozen parameters."""
    frozen = {n: p for n, p in own_parameters(module).items() if not getattr(p, "requires_grad", 1)}
    named = {**own_buffers(module), **frozen}
    return {name: summary for name, tensor in named.items() if (summary := summarize(tensor))}


def is_due(count: int) -> bool:
    """Return whether to take a costly look at the `count`th time: often at first, then less."""
    return count & (count - 1) == 0 or count % 16 == 0
