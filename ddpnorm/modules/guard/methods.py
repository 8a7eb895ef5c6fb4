"""The methods of a protected module's class, each of which wraps that of its original class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.fx import GraphModule

from ..._compat.checkpoint import may_be_in_checkpoint
from ..._compat.dynamo import call_uncompiled
from .compiled import instances
from .replay import note_access
from .run import run


def guarded_methods(derived: Any, original: Any) -> dict[str, Callable[..., Any]]:
    """Return the methods to put in `derived`, which is a subclass of `original`."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        new = super(derived, cls).__new__
        module = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
        instances.add(module)
        return module

    # These two let a checkpoint see a use of the module by a function that isn't its method.
    def __getattr__(self: Any, name: str) -> Any:
        value = original.__getattr__(self, name)
        if not is_compiling() and may_be_in_checkpoint():
            call_uncompiled(note_access, self, name, value)
        return value

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if not is_compiling():
            call_uncompiled(note_access, self, name, value)
        super(derived, self).__setattr__(name, value)

    def recompile(self: Any) -> Any:
        self.__class__ = original  # which is to get the new forward
        try:
            return self.recompile()
        finally:
            self.__class__ = derived

    methods: dict[str, Any] = {name: _guarded(derived, name) for name in _entry_points(original)}
    methods.update(__new__=staticmethod(__new__), __getattr__=__getattr__, __setattr__=__setattr__)
    return methods | ({"recompile": recompile} if issubclass(original, GraphModule) else {})


def _entry_points(cls: type) -> set[str]:
    """Return the names of the methods through which a call can reach the module's state."""
    written = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for base in written for name in vars(base) if not hasattr(nn.Module, name)}
    methods = {name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))}
    return {"__call__", "forward"} | {name for name in methods if not name.startswith("__")}


def _guarded(derived: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, getattr(super(derived, self), name), args, kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo allows a few graphs for each code object
    return functools.wraps(getattr(derived, name), updated=())(method)
