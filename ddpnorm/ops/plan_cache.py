"""Decides once for each kind of call how it will run, and recognizes the calls of that kind.

Checking a call and choosing its backend cost a small layer more than its arithmetic does. A plan
holds those decisions. It holds no tensor, belongs to no layer and never changes, so layers and
threads share it, and no pickle or copy contains it.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, is_grad_enabled

from .._compat.modes import active_tracer, is_jit_tracing, is_watched, without_function_modes
from .._compat.tensor import Pattern, first_unusual, matcher
from ..backends import reference
from ..backends.interface import FLOATS, Backend
from ..backends.selection import fall_back, is_settled, select

Plan = TypeVar("Plan")
Result = TypeVar("Result")
Tensors = tuple[Any, ...]  # the first is a tensor, and the rest may be None

# A mode beside use_backend()'s, for a call that is to be made of torch's operators.
TRACED = "traced"

_MAX_HINTS, _MAX_KINDS_PER_HINT = 4096, 256
_every_cache: list[dict[Any, Any]] = []


class _Kind(NamedTuple):
    key: object
    present: Callable[[Tensors], Tensors]  # picks out the tensors that aren't None
    matches: Callable[..., bool]
    plan: Any


class PlanCache(Generic[Plan]):
    """The plans for one operation.

    Args:
        check: Raises on bad input, given `(tensors, key)`. It may look at metadata only.
        make: Returns the plan for `(backend, tensors, key)`, or None if there can be none.
        batched: Returns, for a key, the names of the tensors whose strides may differ within a
            kind, and their sizes too, except in dimension 1. The caller checks those each time.
    """

    def __init__(
        self,
        check: Callable[[Any, Any], None],
        make: Callable[[Backend, Any, Any], Plan | None],
        batched: Callable[[Any], Sequence[str]] = lambda key: (),
    ) -> None:
        self._check, self._make, self._batched = check, make, batched
        self._known: dict[Hashable, tuple[_Kind, ...]] = {}
        _every_cache.append(self._known)

    def find(self, tensors: Tensors, key: object, hint: Hashable) -> Plan | None:
        """Return the plan that an earlier call of this kind left, if there was one.

        `key` and `hint` must hold all that a plan depends on, the mode and which tensors are None
        included, except for the tensors' metadata. Only `hint` is hashed, which keeps the search
        short and cheap.
        """
        for known, present, matches, plan in self._known.get(hint, ()):
            if known == key and matches(*present(tensors)):
                return plan
        return None

    def add(
        self,
        mode: str,
        tensors: Tensors,
        key: object,
        hint: Hashable,
        backend: Backend | None = None,
    ) -> Plan | None:
        """Check a call and make its plan. Return None if no backend can take the call."""
        if obstacle(tensors):
            return None
        self._check(tensors, key)
        plan = self._make(backend or select(mode, tensors[0]), tensors, key)
        if plan is not None and is_settled(mode, tensors[0]):
            if len(self._known) >= _MAX_HINTS:
                self._known.clear()
            kinds = (self._kind_of(tensors, key, plan), *self._known.get(hint, ()))
            self._known[hint] = kinds[:_MAX_KINDS_PER_HINT]
        return plan

    def run_backward(
        self,
        forward: Any,
        tensors: Tensors,
        key: object,
        use: Callable[[Plan, Any], Result],
    ) -> Result:
        """Return `use(plan, tensors)`, with a plan on the `backend` and `mode` of `forward`.

        The reference takes over under a tracer, and with grad enabled, where only it will do.
        """
        if (
            not is_grad_enabled()
            and not is_watched()
            and (plan := self.find(tensors, key, forward))
        ):
            return use(plan, tensors)
        if not is_grad_enabled() and not active_tracer():
            with without_function_modes():
                plan = self.find(tensors, key, forward)
                if plan := plan or self.add(forward.mode, tensors, key, forward, forward.backend):
                    return use(plan, tensors)
        if any(tensor is not None and tensor.is_sparse for tensor in tensors):
            dense = (tensor if tensor is None else tensor.to_dense() for tensor in tensors)
            return self.run_backward(forward, getattr(tensors, "_make", tuple)(dense), key, use)
        if not is_grad_enabled():
            self._check(tensors, key)
            refuse_if_native(forward.mode, tensors)
        plan = self._make(reference, tensors, key)
        assert plan is not None
        return use(plan, tensors)

    def _kind_of(self, tensors: Tensors, key: object, plan: Plan) -> _Kind:
        positions = [index for index, tensor in enumerate(tensors) if tensor is not None]
        # Given one position, itemgetter would not return a tuple.
        present = operator.itemgetter(*positions if len(positions) > 1 else [slice(1)])
        batched = [getattr(tensors, "_fields", ()).index(name) for name in self._batched(key)]
        patterns = [_patterns(tensors[index], index in batched) for index in positions]
        return _Kind(key, present, matcher(present(tensors), *zip(*patterns, strict=True)), plan)


def refuse_if_native(mode: str, tensors: Tensors) -> None:
    """Raise for a call that has no plan, if the kernels were demanded."""
    if mode == "native" and (cause := obstacle(tensors)):
        fall_back(mode, cause)


def forget_plans() -> None:
    """Drop every plan, after a device's backend has been replaced."""
    for cache in _every_cache:
        cache.clear()


def obstacle(tensors: Tensors) -> str | None:
    """Describe what keeps these tensors from a backend, if anything does."""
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
