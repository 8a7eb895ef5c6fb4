"""One call of a protected method."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from ..._compat.checkpoint import may_be_in_checkpoint
from ..._compat.dynamo import call_uncompiled
from ..._compat.modes import is_jit_tracing, is_transforming, without_function_modes
from ..._compat.module import MODULE_GETATTR, all_modules, awaits_initialization, own_buffers
from ...distributed.sync_layers import GUARD
from ...ops.memory import watched
from ..norm_base import record_call
from .call import Call
from .compiled import run_traced
from .local_state import watch_for_local_state
from .mode import active_mode
from .replay import begin_in_checkpoints, enter


def run(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `method(*args, **kwargs)`, where that is a bound method of `module`."""
    if is_compiling():
        # Dynamo can't resume in a `try`. So at a graph break it leaves this function uncompiled.
        try:
            return run_traced(module, method, args, kwargs)
        finally:
            pass
    if nn.Module.__getattr__ is not MODULE_GETATTR:
        return _run_under_fx(module, method, args, kwargs)
    if call_uncompiled(_can_run_directly, module):
        return method(*args, **kwargs)

    stack = contextlib.ExitStack()
    try:
        call = call_uncompiled(_begin, module, (args, kwargs), stack)
        if call is None:
            return method(*args, **kwargs)
        if call.stays_uncompiled:
            call.output = call_uncompiled(method, *args, **kwargs)
        else:
            call.output = method(*args, **kwargs)
        return call.output
    finally:
        call_uncompiled(stack.close)


def _can_run_directly(module: nn.Module) -> bool:
    """Return True in inference, and where the module is calling its own method."""
    is_inference = not (is_grad_enabled() or vars(module).get("training") or watched)
    if is_inference and (not may_be_in_checkpoint() or torch.is_inference_mode_enabled()):
        return True
    mode = active_mode()
    return mode is not None and mode.is_running(module)


def _begin(module: nn.Module, arguments: Any, stack: contextlib.ExitStack) -> Call | None:
    """Begin a call, which `stack` ends. Return None if there is nothing to do."""
    guard, mode = vars(module).get(GUARD), active_mode()
    if guard is None or awaits_initialization(module):  # it is still being made
        return None
    with without_function_modes():
        if is_transforming() or is_jit_tracing(guard._calls_key):  # these keep track of writes
            return None
        if mode is not None:
            mode.follow_regions()
        call = Call(module, arguments)
        # Compiled in pieces, a method would compute from the buffers themselves.
        call.stays_uncompiled = _is_stateful_leaf(module)
        begin_in_checkpoints(call, mode, stack)
        mode = enter(call, mode, stack)
        watch_for_local_state(mode, stack)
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
