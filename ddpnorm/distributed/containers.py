"""Finds the tensors in whatever a forward takes or returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

from torch import Tensor

# Deep enough for a result that holds a distribution that holds a transform, and shallow enough
# not to wander through a whole program from a batch that refers to its data set.
_OBJECT_DEPTH = 4
_NOT_CONTAINERS = (str, bytes, int, float, type(None), type, ModuleType)


def find_tensors(root: object) -> Iterator[Tensor]:
    """The tensors in nested collections, and in the attributes of objects such as dataclasses."""
    pending = [(root, 0)]
    seen: dict[int, object] = {}  # Holds each item, so that its `id` can't be reused.
    while pending:
        item, depth = pending.pop()
        if isinstance(item, _NOT_CONTAINERS) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Mapping):
            pending += [(value, depth) for value in item.values()]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += [(value, depth) for value in item]
        elif depth < _OBJECT_DEPTH and not callable(item):  # Modules and functions are not data.
            pending += [(value, depth + 1) for value in _attributes(item)]


def _attributes(item: object) -> Iterable[object]:
    yield from getattr(item, "__dict__", {}).values()
    for cls in type(item).__mro__:
        for slot in vars(cls).get("__slots__", ()):
            yield getattr(item, slot, None)
