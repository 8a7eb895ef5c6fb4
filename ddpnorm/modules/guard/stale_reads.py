"""Raises if a checkpoint recomputes from state that has changed, and that no snapshot covers.

In a hand-written one, that is all code other than a call. `__getattr__` reports each use of a
buffer. Nothing reports a plain attribute's, so while a function that the checkpoint has kept on its
`ctx` runs again, those that have changed are trapped.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NoReturn
from unittest import mock

from torch import Tensor, is_grad_enabled, nn

from ..._compat.checkpoint import find_regions, recomputed_function
from ..._compat.module import all_modules
from ..._compat.tensor import are_equal
from ...distributed.sync_layers import GUARD
from ...ops.memory import plain_address, shared_copy, unseen
from ..state import (
    ATOMS,
    Place,
    as_generator,
    bytes_of_array,
    can_change_unseen,
    leaves_in,
    plain_attributes,
)

Values = dict[Place, Any]


class StaleReads:
    """What one such checkpoint's first run saw, by module and attribute."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._accessed: dict[Place, Values] = {}
        self._at_start: dict[Place, Values] = {}
        self._trapped: set[Place] = set()

    @staticmethod
    def of(region: Any) -> StaleReads:
        return vars(region).setdefault("_ddpnorm_reads", StaleReads(type(region).__name__))

    def note(self, place: Place, value: Any) -> None:
        if place not in self._accessed and not getattr(value, "requires_grad", False):
            self._accessed[place] = _values_in(value)

    def check(self, place: Place, value: Any) -> None:
        self._trapped.discard(place)  # it is being assigned
        is_state = place in self._accessed and not getattr(value, "requires_grad", False)
        if is_state and is_grad_enabled() and _has_changed(self._accessed[place], value):
            self._refuse(place)

    @contextlib.contextmanager
    def trapping(self, places: set[Place]) -> Iterator[None]:
        before, self._trapped = self._trapped, places
        try:
            with contextlib.ExitStack() as stack:
                for cls in {type(module) for module, _ in places}:  # which `protect` has derived
                    stack.enter_context(mock.patch.object(cls, "__getattribute__", self._trap(cls)))
                yield
        finally:
            self._trapped = before

    def _trap(self, cls: Any) -> Callable[[nn.Module, str], Any]:
        def __getattribute__(module: nn.Module, name: str, get: Any = cls.__getattribute__) -> Any:
            if (module, name) in self._trapped and is_grad_enabled():
                self._refuse((module, name))
            return get(module, name)

        return __getattribute__

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if getattr(find_regions().replaying, "_ddpnorm_reads", None) is not self:
                return function(*args, **kwargs)
            before = self._changed()
            with self.trapping(set(before)):
                result = function(*args, **kwargs)
            # Its first run may have used a list or a generator before the start could be seen.
            for module, name in self._changed() - before if is_grad_enabled() else ():
                if can_change_unseen(vars(module).get(name)):
                    self._refuse((module, name))
            return result

        return functools.update_wrapper(run, function)

    def _changed(self) -> set[Place]:
        at_start = self._at_start.items()
        return {(m, name) for (m, name), old in at_start if _has_changed(old, vars(m).get(name))}

    def _refuse(self, place: Place) -> NoReturn:
        module, name = place
        raise RuntimeError(
            f"{self._name} recomputes code that uses {type(module).__name__}.{name}, which has "
            "changed since its forward. Move that code into a method of the module, or use "
            "torch.utils.checkpoint."
        )


def watch_closures(region: Any, caller: nn.Module) -> None:
    """Wrap the functions that a Function, which `caller` has applied, keeps on its `ctx`."""
    functions = {name: value for name, value in vars(region).items() if _has_module_inside(value)}
    if not functions or recomputed_function(region) or StaleReads.of(region)._at_start:
        return
    reads = StaleReads.of(region)
    for module in all_modules(caller):
        for name, value in plain_attributes(module).items() if GUARD in vars(module) else ():
            reads._at_start[module, name] = _values_in(value)
    vars(region).update((name, reads._wrapped(function)) for name, function in functions.items())


def _has_module_inside(function: Any, depth: int = 3) -> bool:
    """Return False for a function such as an activation, which a backward may know by identity."""
    if type(function) is functools.partial:
        held = [function.func, *function.args, *function.keywords.values()]
    elif type(function) is FunctionType:
        # Unlike `cell_contents`, this passes over a cell that is empty.
        held = [*(function.__defaults__ or ()), *gc.get_referents(*function.__closure__ or ())]
    else:
        return False
    return any(
        isinstance(each.__self__ if type(each) is MethodType else each, nn.Module)
        or (depth > 0 and _has_module_inside(each, depth - 1))
        for each in held
    )


def refusal_of_unseen_writes(module: nn.Module) -> Callable[[], None]:
    """Return a function that raises if one of the module's lists or generators has changed."""
    attributes = {n: v for n, v in plain_attributes(module).items() if can_change_unseen(v)}
    before = {name: _values_in(value) for name, value in attributes.items()}

    def refuse() -> None:
        for name, value in attributes.items():
            if _has_changed(before[name], value):
                raise RuntimeError(
                    f"a checkpoint changes {type(module).__name__}.{name} before ddpnorm can see "
                    "that it has started. Pass it a tensor as a positional argument."
                )

    return refuse


@unseen()
def _values_in(value: Any) -> Values:
    """Return copies of the state that an attribute holds."""
    values = {}
    for place, leaf in leaves_in(value):
        if (memory := bytes_of_array(leaf)) is not None:
            values[place] = shared_copy(memory)
        elif generator := as_generator(leaf):
            values.update(((*place, *at), v) for at, v in _values_in(generator.get_state()).items())
        elif isinstance(leaf, Tensor) and plain_address(leaf):
            values[place] = shared_copy(leaf.detach())
        elif type(leaf) in ATOMS:
            values[place] = leaf
    return values


@unseen()
def _has_changed(old: Values, value: Any) -> bool:
    new = _values_in(value)
    return old.keys() != new.keys() or not all(_are_same(old[at], new[at]) for at in old)


def _are_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        return isinstance(old, Tensor) and isinstance(new, Tensor) and are_equal(old, new)
    return old is new or old == new
