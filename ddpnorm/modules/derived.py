"""Changes a layer's class in place, and makes the classes that are both someone else's and ours.

The layer stays the same object, so its parameters, its hooks and all references to it survive. In a
derived class, ours comes between a subclass and torch's class. So the subclass's methods still win,
and its `super().forward` is our forward.
"""

from __future__ import annotations

import abc
import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any, Literal

from torch import nn
from torch.nn.utils import parametrize

from .._compat.module import is_instance_norm, is_scripted
from ..distributed.sync_layers import GUARD
from .guard import Guard
from .guard.compiled import instances
from .guard.methods import guarded_methods
from .norm_base import NormBase
from .timm import FUSED_ATTRIBUTES, timm_forward
from .variants import BatchNormAct2d

# Whose forward it has: ours, ours for timm's layer, or its own under a Guard. Pickles hold these.
ForwardKind = Literal["ours", "timm", "guarded"]


def nearest_torch_class(cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__.startswith("torch.nn."))


@functools.cache
def derive(original: Any, ours: Any, kind: ForwardKind) -> type:
    """Return a subclass of `original`, with the batch norm `ours` under it unless that is None."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(self, *args, **kwargs)
        if ours is not None and "_key" not in vars(self):
            self._set_up(False, None)
        equip(self)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__ and arguments == (derived,):  # type: ignore[attr-defined]
            return blank, (original, ours, kind), *state
        if ours is None:
            return guard_again, (make, arguments, vars(self)[GUARD]), *state
        return make, arguments, *state

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        guard = copy.deepcopy(vars(self)[GUARD], memo)
        return guard_again(original.__deepcopy__, (self, memo), guard)

    is_torchs = original.__module__.startswith("torch.")  # tools take such a class for torch's own
    members: dict[str, Any] = {
        "__init__": functools.wraps(original.__init__)(__init__),
        "__reduce_ex__": __reduce_ex__,
        "__module__": __name__ if is_torchs or ours is not None else original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_ddpnorm_recipe": (original, ours, kind),
    }
    if kind == "timm":
        members["forward"] = timm_forward
    if ours is None and hasattr(original, "__deepcopy__"):
        members["__deepcopy__"] = __deepcopy__
    if ours is BatchNormAct2d:
        members |= FUSED_ATTRIBUTES
    if (later := getattr(original, "cls_to_become", None)) is not None:  # it is lazy
        later_ours = getattr(ours, "cls_to_become", None)
        is_twin = later_ours is not None and issubclass(later_ours, later)
        members["cls_to_become"] = later_ours if is_twin else derive(later, later_ours, kind)
    between = [cls for cls in getattr(ours, "__mro__", ()) if issubclass(cls, NormBase)]
    bases = (original, *between, nearest_torch_class(original)) if between else (original,)
    derived = _unannounced_class(original, bases, members)
    for name, method in guarded_methods(derived, original).items() if kind == "guarded" else ():
        setattr(derived, name, method)
    return derived


def _unannounced_class(original: Any, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """Make a class without calling `__init_subclass__` or its metaclass, which may keep lists."""
    layout = original  # an object can only change to a class with the same layout
    while layout.__dictoffset__:
        layout = layout.__base__
    silent = type(layout)("Silent", (layout,), {"__init_subclass__": lambda cls: None})
    make: Any = abc.ABCMeta if isinstance(original, abc.ABCMeta) else type
    cls = make.__new__(type(original), original.__name__, (silent, *bases), members)
    cls.__bases__ = bases
    return cls


def guard_again(make: Callable[..., Any], arguments: Any, guard: Guard) -> Any:
    """Return `make(*arguments)`, a copy of a protected module whose class has its own way."""
    module = make(*arguments)
    if recipe_of(module)[0] is None:
        vars(module).pop(GUARD, None)
        add_guard(module)
    vars(module)[GUARD] = guard
    return module


def blank(original: type, ours: type | None, kind: ForwardKind) -> Any:
    """Return an empty instance of a derived class. Pickles name this, as they can't the class."""
    cls: Any = derive(original, ours, kind)
    return cls.__new__(cls)


def equip(module: nn.Module) -> None:
    """Give an instance of a derived class the Guard that its forward needs."""
    if recipe_of(module)[2] == "guarded":
        instances.add(module)
        # An instance norm may call F.batch_norm on a reshaped batch, which is no batch to share.
        vars(module).setdefault(GUARD, Guard(redirects=not is_instance_norm(module)))


def recipe_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """Return the arguments that derived the module's class, or Nones."""
    cls = parametrize.type_before_parametrizations(module)
    return getattr(cls, "_ddpnorm_recipe", (None, None, None))


def is_ours(module: nn.Module) -> bool:
    return isinstance(module, NormBase) or GUARD in vars(module)


def can_change_forward(module: nn.Module) -> bool:
    """Return False for a module that is scripted or quantized, or whose forward is patched."""
    is_quantized = type(module).__module__.startswith("torch.ao.nn.quantized")
    return not ("forward" in vars(module) or is_scripted(module) or is_quantized)


def add_guard(module: nn.Module) -> None:
    if not is_ours(module):
        become(module, derive(parametrize.type_before_parametrizations(module), None, "guarded"))
        equip(module)


def become(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # torch has put a class of its own on top
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls
