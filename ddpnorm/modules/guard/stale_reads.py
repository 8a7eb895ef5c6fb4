"""Raises if a checkpoint recomputes from state that has changed, and that no snapshot covers.

In a hand-written one, that is all code other than a call. `__getattr__` reports each use of a
buffer. Nothing reports a plain attribute's, so while the checkpoint repeats a call, or a function
that it has kept on its `ctx`, those that have changed are trapped.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NoReturn
from unittest import mock

from torch import Tensor, is_grad_enabled, nn

from ..._compat.checkpoint import find_regions, recomputed_function
from ..._compat.tensor import are_equal
from ...distributed.sync_layers import GUARD
from ...ops.memory import plain_address, shared_copy, unseen
from ..snapshot import write_back
from ..state import (
    ATOMS,
    Place,
    as_generator,
    bytes_of_array,
    can_change_unseen,
    leaves_in,
    plain_attributes,
)
from .attributes import Attributes, has_attributes
from .saved_state import OwnerOf

Values = dict[Place, Any]


class StaleReads:
    """What one such checkpoint's first run saw, by module and attribute."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._accessed: dict[Place, Values] = {}
        self._at_start: dict[nn.Module, dict[str, Values]] = {}
        self._trapped: set[Place] = set()
        self._captured: list[tuple[Tensor, Values]] = []
        self._has_wrapped_closures = False

    @staticmethod
    def of(region: Any) -> StaleReads:
        return vars(region).setdefault("_ddpnorm_reads", StaleReads(type(region).__name__))

    def note(self, place: Place, value: Any) -> None:
        if place not in self._accessed and not getattr(value, "requires_grad", False):
            self._accessed[place] = _values_in(value)

    def check(self, place: Place, value: Any) -> None:
        self._trapped.discard(place)  # it is being assigned
        is_state = place in self._accessed and not getattr(value, "requires_grad", False)
        if is_state and _affects_gradients() and _has_changed(self._accessed[place], value):
            self._refuse(place)

    def watch(self, modules: Iterable[nn.Module]) -> None:
        """Keep the plain attributes of those modules that it hasn't seen yet."""
        for module in modules:
            if module not in self._at_start and has_attributes(module):
                attributes = plain_attributes(module).items()
                self._at_start[module] = {name: _values_in(value) for name, value in attributes}

    def allowing(self, modules: Container[nn.Module]) -> contextlib.AbstractContextManager[None]:
        """Trap none of these modules' attributes, since a call has their old values installed."""
        return self._trapping({place for place in self._trapped if place[0] not in modules})

    @contextlib.contextmanager
    def recomputing(self, replayed: Container[nn.Module] = ()) -> Iterator[None]:
        """Trap the attributes that have changed, other than those of the `replayed` modules."""
        modules = [module for module in self._at_start if module not in replayed]
        before, present = self._changed(modules), list(map(Attributes, modules))
        with self._trapping(set(before)):
            yield
        if not is_grad_enabled():
            return
        # Its first run may have made the same change before the start could be seen.
        for module, name in self._changed(modules) - before:
            if can_change_unseen(vars(module).get(name)) or GUARD not in vars(module):
                self._refuse((module, name))
        write_back(each.table for each in present if not each.are_current())

    @contextlib.contextmanager
    def _trapping(self, places: set[Place]) -> Iterator[None]:
        before, self._trapped = self._trapped, places
        try:
            with contextlib.ExitStack() as stack:
                modules = {module for module, _ in places}
                for module in modules:
                    if GUARD not in vars(module):  # its class is torch's, or one of our layers
                        set_class = functools.partial(object.__setattr__, module, "__class__")
                        stack.callback(set_class, type(module))
                        set_class(self._reporting_assignments(type(module)))
                for cls in set(map(type, modules)):
                    stack.enter_context(mock.patch.object(cls, "__getattribute__", self._trap(cls)))
                yield
        finally:
            self._trapped = before

    def _reporting_assignments(self, cls: Any) -> type:
        def __setattr__(module: nn.Module, name: str, value: Any) -> None:
            self._trapped.discard((module, name))
            cls.__setattr__(module, name, value)

        return type(cls.__name__, (cls,), {"__setattr__": __setattr__})

    def _trap(self, cls: Any) -> Callable[[nn.Module, str], Any]:
        def __getattribute__(module: nn.Module, name: str, get: Any = cls.__getattribute__) -> Any:
            if (module, name) in self._trapped and _affects_gradients():
                reader = sys._getframe(1).f_globals.get("__name__", "")
                # Our layers take their options from the tape. A nested trap reads for anyone.
                if reader == __name__ or not reader.startswith("ddpnorm."):
                    self._refuse((module, name))
            return get(module, name)

        return __getattribute__

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if getattr(find_regions().replaying, "_ddpnorm_reads", None) is not self:
                return function(*args, **kwargs)
            for tensor, old in self._captured if is_grad_enabled() else ():
                if _has_changed(old, tensor):
                    self._refuse_use_of(f"a tensor of shape {list(tensor.shape)} in its closure")
            with self.recomputing():
                return function(*args, **kwargs)

        return functools.update_wrapper(run, function)

    def _changed(self, modules: Iterable[nn.Module]) -> set[Place]:
        changed = set()
        for module in modules:
            old, new = self._at_start[module], plain_attributes(module)
            changed |= {(module, name) for name in old.keys() ^ new.keys()}
            changed |= {
                (module, n) for n in old.keys() & new.keys() if _has_changed(old[n], new[n])
            }
        return changed

    def _refuse(self, place: Place) -> NoReturn:
        module, name = place
        self._refuse_use_of(f"{type(module).__name__}.{name}")

    def _refuse_use_of(self, state: str) -> NoReturn:
        raise RuntimeError(
            f"{self._name} recomputes code that uses {state}, which has changed since its forward. "
            "Move that code into a method of the module, or use torch.utils.checkpoint."
        )


def _affects_gradients() -> bool:
    """Return whether a recomputation builds a graph here. In a nested Function, grad is off."""
    return is_grad_enabled() or bool(find_regions().recording)


def watch_closures(
    region: Any, modules: Callable[[], Iterable[nn.Module]], owner_of: OwnerOf
) -> None:
    """Wrap the functions that a Function keeps on its `ctx`. They may use any of `modules()`."""
    if recomputed_function(region):
        return
    functions, captured = {}, []
    for name, value in vars(region).items():
        held = _held_by(value)
        tensors = [t for t in held if isinstance(t, Tensor) and owner_of(t) is not None]
        # Any other function, such as an activation, stays: a backward may know it by identity.
        if tensors or any(isinstance(each, nn.Module) for each in held):
            functions[name] = value
            captured += tensors
    if not functions or StaleReads.of(region)._has_wrapped_closures:
        return
    reads = StaleReads.of(region)
    reads._captured = [(tensor, _values_in(tensor)) for tensor in captured]
    reads.watch(modules())
    reads._has_wrapped_closures = True
    vars(region).update((name, reads._wrapped(function)) for name, function in functions.items())


def _held_by(function: Any, depth: int = 3) -> list[Any]:
    """Return what a closure or a partial holds, and what the functions among that hold."""
    if type(function) is functools.partial:
        held = [function.func, *function.args, *function.keywords.values()]
    elif type(function) is FunctionType:
        # Unlike `cell_contents`, this passes over a cell that is empty.
        held = [*(function.__defaults__ or ()), *gc.get_referents(*function.__closure__ or ())]
    else:
        return []
    inner = [each for outer in held if depth > 0 for each in _held_by(outer, depth - 1)]
    return [each.__self__ if type(each) is MethodType else each for each in held] + inner


def refusal_of_unseen_writes(attributes: Iterable[Attributes]) -> Callable[[], None]:
    """Return a function that raises if one of these lists or generators has changed."""
    places = {id(v): (each.module, name) for each in attributes for name, v in each.mutable.items()}
    before = {(m, name): _values_in(vars(m).get(name)) for m, name in places.values()}

    def refuse() -> None:
        for (module, name), old in before.items():
            if _has_changed(old, vars(module).get(name)):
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
