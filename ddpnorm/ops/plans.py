"""Decides once for each kind of call how it will run, and recognises the calls of that kind.

Checking a call and choosing its backend cost a small layer more than its arithmetic does. A plan
holds those decisions. It holds no tensor, belongs to no layer and never changes, so layers and
threads share it, and no pickle or copy contains it.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from .._compat.tensors import Pattern, first_unusual, matcher
from .._compat.tracers import active_tracer, is_jit_tracing
from ..backends.interface import FLOATS, Backend
from ..backends.selection import fall_back, is_settled, select

Plan = TypeVar("Plan")
Tensors = tuple[Any, ...]  # the first is a tensor, and the rest may be None

# A mode beside use_backend()'s, for a call that is to be made of torch's operators.
TRACED = "traced"

_MAX_HINTS, _MAX_KINDS_PER_HINT = 4096, 256
_every_cache: list[dict[Any, Any]] = []


class Plans(Generic[Plan]):
    """The plans for one operation.

    Args:
        check: Raises on bad input, given `(tensors, key)`. It may look at metadata only.
        make: Gives the plan for `(backend, tensors, key)`, or None if there can be none.
        batched: Gives, for a key, the positions of the tensors whose strides may differ within a
            kind, and their sizes too, except in dimension 1. The caller checks those each time.
    """

    def __init__(
        self,
        check: Callable[[Tensors, Any], None],
        make: Callable[[Backend, Tensors, Any], Plan | None],
        batched: Callable[[Any], Sequence[int]] = lambda key: (),
    ) -> None:
        self._check, self._make, self._batched = check, make, batched
        self._known: dict[Hashable, tuple[tuple[object, Any, Any, Plan], ...]] = {}
        _every_cache.append(self._known)

    def find(self, mode: str | None, tensors: Tensors, key: object, hint: Hashable) -> Plan | None:
        """The plan for a call that nothing is watching, or None if a backend can't take it.

        `key` and `hint` must hold all that a plan depends on, the mode and which tensors are None
        included, except for the tensors' metadata. Only `hint` is hashed, which keeps the search
        short and cheap. With no `mode`, no new plan is made.
        """
        for known, present, matches, plan in self._known.get(hint, ()):
            if known == key and matches(*present(tensors)):
                return plan
        if mode is None or mode == TRACED or obstacle(tensors):
            return None

        self._check(tensors, key)
        made = self._make(select(mode, tensors[0]), tensors, key)
        if made is not None and is_settled(mode, tensors[0]):
            self._remember(made, tensors, key, hint)
        return made

    def _remember(self, plan: Plan, tensors: Tensors, key: object, hint: Hashable) -> None:
        positions = [index for index, tensor in enumerate(tensors) if tensor is not None]
        # Given one position, itemgetter would not return a tuple.
        present = operator.itemgetter(*positions if len(positions) > 1 else [slice(1)])
        patterns = [_patterns(tensors[index], index in self._batched(key)) for index in positions]
        matches = matcher(present(tensors), *zip(*patterns, strict=True))
        if len(self._known) >= _MAX_HINTS:
            self._known.clear()
        kinds = ((key, present, matches, plan), *self._known.get(hint, ()))
        self._known[hint] = kinds[:_MAX_KINDS_PER_HINT]


def go_without(mode: str, tensors: Tensors) -> None:
    """Announce that a call has no plan, which is an error if the kernels were demanded."""
    if mode == "native" and (cause := obstacle(tensors)):
        fall_back(mode, cause)


def forget() -> None:
    """Drop every plan, after a device's backend has been replaced."""
    for cache in _every_cache:
        cache.clear()


def obstacle(tensors: Tensors) -> str | None:
    """What keeps these tensors from a backend."""
    if tracer := active_tracer():
        return tracer
    if is_jit_tracing(tensors[0]):
        return "the JIT's tracer"
    if tensors[0].dtype not in FLOATS:
        return f"a {tensors[0].dtype} tensor"
    return first_unusual(tensor for tensor in tensors if tensor is not None)


def _patterns(tensor: Tensor, batched: bool) -> tuple[Pattern, Pattern]:
    if not batched:
        return tensor.shape, tensor.stride()
    sizes = [size if dim == 1 else None for dim, size in enumerate(tensor.shape)]
    return sizes, [None] * tensor.dim()
