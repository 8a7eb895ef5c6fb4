"""The methods of a protected module's class, each of which wraps that of its original class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.fx import GraphModule, Proxy

from ..._compat.checkpoint import may_be_in_checkpoint
from ..._compat.dynamo import call_uncompiled, is_in_compiled_call
from ..._compat.modes import is_jit_tracing, is_transforming, without_function_modes
from ..._compat.module import MODULE_GETATTR, all_modules, awaits_initialization, own_buffers
from ...distributed.sync_layers import GUARD
from ...ops.memory import watched
from ..norm_base import record_call
from .call import Call
from .compiled import instances, run_traced
from .local_state import watch_for_local_state
from .mode import active_mode
from .replay import begin_in_checkpoints, enter, note_access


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
        return _run(self, getattr(super(derived, self), name), args, kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo allows a few graphs for each code object
    return functools.wraps(getattr(derived, name), updated=())(method)


def _run(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `method(*args, **kwargs)`, where that is a bound method of `module`."""
    if is_compiling():
        # Dynamo can't resume in a `try`. So at a graph break it leaves this function uncompiled.
        try:
            return run_traced(module, method, args, kwargs)
        finally:
            pass
    if nn.Module.__getattr__ is not MODULE_GETATTR:
        return _run_under_fx(module, method, args, kwargs)
    call = call_uncompiled(_begin, module, (args, kwargs))
    if call is None:
        return method(*args, **kwargs)
    try:
        # Compiled in pieces, a method would compute from the buffers themselves.
        if is_in_compiled_call() and call_uncompiled(_is_stateful_leaf, module):
            call.output = call_uncompiled(method, *args, **kwargs)
        else:
            call.output = method(*args, **kwargs)
        return call.output
    finally:
        call_uncompiled(call.cleanup.close)


def _begin(module: nn.Module, arguments: Any) -> Call | None:
    """Begin a call, which its `cleanup` ends. Return None if the method can run as it is."""
    is_inference = not (is_grad_enabled() or vars(module).get("training") or watched)
    if is_inference and (not may_be_in_checkpoint() or torch.is_inference_mode_enabled()):
        return None
    guard, mode = vars(module).get(GUARD), active_mode()
    if mode is not None and mode.is_running(module):  # it is calling its own method
        return None
    if guard is None or awaits_initialization(module):  # it is still being made
        return None
    with without_function_modes():
        if is_transforming() or is_jit_tracing(guard._calls_key):  # these keep track of writes
            return None
        if mode is not None:
            mode.follow_regions()
        call = Call(module, arguments)
        try:
            begin_in_checkpoints(call, mode)
            watch_for_local_state(enter(call, mode))
        except BaseException:
            call.cleanup.close()
            raise
    return call


def _is_stateful_leaf(module: nn.Module) -> bool:
    """Return whether a module has buffers, and no protected module inside it."""
    return bool(own_buffers(module)) and not any(GUARD in vars(m) for m in all_modules(module)[1:])


def _run_under_fx(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a module with buffers a leaf of the graph, which would otherwise lose their updates."""
    is_forward = method.__name__ == "forward" and args and isinstance(args[0], Proxy)
    if is_forward and any(buffer is not None for buffer in own_buffers(module).values()):
        return record_call(module, *args, **kwargs)
    return method(*args, **kwargs)
