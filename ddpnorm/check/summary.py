"""Summaries: a few hundred numbers that stand for a tensor, and say how far it is from another."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._compat.storage import storage_address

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
    shape: torch.Size
    dtype: torch.dtype
    sample: Tensor  # the elements at fixed places, or all of a small tensor's
    norm: Tensor | None  # of the whole, which shows a change in a few elements

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def numbers(self) -> list[float]:
        """Return the sample, and last the norm that so many elements have on average."""
        sample = self.sample.tolist()
        if self.norm is None:
            return [*sample, math.hypot(*filter(math.isfinite, sample))]
        return [*sample, float(self.norm) * math.sqrt(len(sample) / math.prod(self.shape))]


def autocast_tolerance() -> float:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return max((_TOLERANCES[torch.get_autocast_dtype(device)] for device in devices), default=0.0)


def is_readable(value: object) -> TypeGuard[Tensor]:
    """Return whether this is a dense tensor with storage. FSDP frees that of a live tensor."""
    if not isinstance(value, Tensor) or value.dtype not in _TOLERANCES:
        return False
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    try:
        return storage_address(value) != 0
    except RuntimeError:  # it belongs to a torch.func transform
        return False


def summarize(tensor: Any, size: int = 512, reads_all: bool = True) -> Summary | None:
    """Sample `size` elements and, if `reads_all`, take the norm. Return None if unreadable."""
    if not is_readable(tensor):
        return None
    values, norm = tensor.detach(), None
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.numel() <= size:
        return Summary(values.shape, tensor.dtype, values.flatten().clone(), None)
    if reads_all and values.is_floating_point():
        norm = torch.linalg.vector_norm(
            values, dtype=torch.promote_types(values.dtype, torch.float)
        )
    sample = values.take(_places(values.numel(), size, values.device))
    return Summary(values.shape, tensor.dtype, sample, norm)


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
    is_same = actual.sample.equal(reference.sample.to(actual.sample))
    if is_same and (actual.norm is None or reference.norm is None or actual.norm == reference.norm):
        return 0.0
    return distance(actual.numbers(), reference.numbers())


def distance(actual: list[float], reference: list[float]) -> float:
    """Estimate the relative L2 error from two summaries' numbers. Non-finite ones count as 0."""
    if len(actual) != len(reference):
        return math.inf
    if actual == reference:
        return 0.0
    (*a, a_norm), (*b, b_norm) = map(_finite, (actual, reference))
    gap = max(math.dist(a, b), abs(a_norm - b_norm))
    return gap and gap / (b_norm or math.hypot(*b) or gap)


def _finite(numbers: list[float]) -> list[float]:
    if math.isfinite(sum(numbers)):
        return numbers
    return [x if math.isfinite(x) else 0 for x in numbers]


def listed(tensor: Any) -> list[float]:
    """Return the numbers of a short summary, for other ranks, or an empty list."""
    summary = summarize(tensor, 32)
    return [] if summary is None else summary.numbers()


def fingerprint(summaries: Iterable[Summary | None]) -> int:
    """Return a number that is the same for equal tensors."""
    return hash(tuple((s.shape, *_finite(s.numbers())) for s in summaries if s))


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
