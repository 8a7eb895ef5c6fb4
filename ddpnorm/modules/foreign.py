"""State that isn't in a tensor or a container: NumPy's arrays, and random number generators."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.memory import bytes_of


def _is_numpys(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.partition(".")[0] == "numpy"


def is_array(kind: type) -> bool:
    return _is_numpys(kind, "ndarray")


def bytes_of_array(array: Any) -> Tensor | None:
    """Return all the memory that a writable array of numbers shares with its views, or None."""
    if not is_array(type(array)):
        return None
    while is_array(type(array.base)):
        array = array.base
    if isinstance(array.base, Tensor):
        return bytes_of(array.base)
    if array.dtype.hasobject or not (array.flags.writeable and array.size):
        return None
    return torch.from_numpy(array.ravel("K").view("uint8"))


def array_like(memory: Tensor, array: Any, old_memory: Tensor) -> Any:
    """Return the part of `memory` that `array` is of `old_memory`."""
    offset = array.ctypes.data - old_memory.data_ptr()
    return type(array)(array.shape, array.dtype, memory.numpy(), offset, array.strides)


class GeneratorAccess(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def as_generator(value: Any) -> GeneratorAccess | None:
    """Return how to read and set the state of one of torch's, Python's or NumPy's generators."""
    if isinstance(value, torch.Generator) or _is_numpys(type(value), "RandomState"):
        return GeneratorAccess(value.get_state, value.set_state)
    if type(value) is random.Random:
        return GeneratorAccess(value.getstate, value.setstate)
    if _is_numpys(type(value), "Generator"):
        bits = value.bit_generator
        return GeneratorAccess(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    return None
