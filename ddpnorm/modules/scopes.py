"""The running calls of the modules around fused layers, which a pair of hooks on each keeps.

A layer hands out a stand-in only within such a call, since the outermost one settles those that are
left. For as long as that runs, any module with hooks of its own also gets plain tensors.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from types import FrameType
from typing import Any

from torch import nn

from .._compat.autograd import SHOWS_PACKING
from .._compat.dynamo import call_before_compiling, is_in_compiled_call
from .._compat.hooks import (
    LASTING,
    PASSING,
    is_hooked,
    put_hooks_first,
    remove_hooks,
)
from .._compat.module import all_modules, is_compile_wrapper
from .._compat.storage import storage_address
from .._compat.subclass import explain_missing_memory
from .._compat.tensor import from_weak_reference, tensors_in
from ..ops.pending import Forward, checkpoints_around
from ..ops.stand_in import NO_MEMORY, StandIn, settle_all


class Scope:
    """One call of a module."""

    depth = 0  # how far up the stack `frame` was last found, and so where to look first
    _hooked: Sequence[nn.Module] = ()

    def __init__(
        self, module: nn.Module, frame: FrameType, outer: Scope | None, arguments: Any
    ) -> None:
        self.module, self.frame, self.outer, self._arguments = module, frame, outer, arguments
        self.checkpoints = checkpoints_around()
        self.forward: Forward = Forward() if outer is None else outer.forward
        self.root: nn.Module = module if outer is None else outer.root
        is_sequential = type(module).forward is _SEQUENTIAL and "forward" not in vars(module)
        self.successors = _successors(module) if is_sequential else {}
        if self.checkpoints and not SHOWS_PACKING:
            self.forward.recipes.close()  # looking at what it has saved would recompute it

    def prepare_for_stand_ins(self) -> None:
        """Do once, in the outermost call, what a forward that defers nothing can do without."""
        if self.outer is not None:
            return self.outer.prepare_for_stand_ins()
        call_before_compiling(_settle_for_compiler)
        for tensor in tensors_in(self._arguments):
            with contextlib.suppress(RuntimeError):  # it has no storage
                self.forward.given.add(storage_address(tensor))
        add_scope(self.module)  # again, so that it ends before any other hook sees the output
        inner = all_modules(self.module)[1:]
        self._hooked = [m for m in inner if is_hooked(m) or is_compile_wrapper(m)]
        for module in self._hooked:
            put_hooks_first(module, PASSING, _settle_arguments, _settle_output)

    def has_checkpoint_inside(self) -> bool:
        return self.checkpoints != checkpoints_around()

    def stand_ins(self) -> list[StandIn]:
        tensors = (from_weak_reference(each()) for each in self.forward.stand_ins)
        return [tensor for tensor in tensors if type(tensor) is StandIn]

    def end(self, output: Any) -> None:
        _thread.scope = self.outer
        if self.outer is not None:
            return
        for module in self._hooked:
            remove_hooks(module, PASSING)
        if self.forward.stand_ins:
            explain_missing_memory(NO_MEMORY)
            settle_all(self.stand_ins(), "the forward returned or kept its output")
        if recipes := self.forward.recipes:
            for tensor in tensors_in(output):
                recipes.release_behind(tensor)
            recipes.close()


def _successors(sequential: Any) -> dict[nn.Module, nn.Module]:
    """Return the one module that gets each child's output. A repeated child has none."""
    children = list(sequential)
    if len(set(children)) == len(children):
        return dict(pairwise(children))
    return {a: b for a, b in pairwise(children) if children.count(a) == 1}


_SEQUENTIAL = nn.Sequential.forward

# The outermost modules that defer nothing, since each stand-in would make a function recompile.
call_compiled_functions: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


def current_scope() -> Scope | None:
    """Return the innermost call. Torch runs no hook after a KeyboardInterrupt, so this checks."""
    while (scope := _thread.scope) is not None:
        try:
            if sys._getframe(scope.depth) is scope.frame:
                return scope
        except ValueError:  # the stack is not that deep
            pass
        frame: FrameType | None = sys._getframe()
        scope.depth = 0
        while frame is not None:
            if frame is scope.frame:
                return scope
            frame, scope.depth = frame.f_back, scope.depth + 1
        scope.end(None)
    return None


def add_scope(module: nn.Module) -> None:
    put_hooks_first(module, LASTING, enter, leave)


def remove_scope(module: nn.Module) -> None:
    remove_hooks(module, LASTING)


# Pickles name these two hooks.


def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
    if not is_in_compiled_call():
        _thread.scope = Scope(module, sys._getframe(1), current_scope(), (args, kwargs))


def leave(module: nn.Module, args: Any, output: Any) -> None:
    if not is_in_compiled_call():
        scope = _thread.scope
        if scope is not None and scope.module is not module:
            scope = current_scope()
        if scope is not None and scope.module is module:
            scope.end(output)


def _settle_for_compiler(*_: Any) -> None:
    if (scope := current_scope()) and (stand_ins := scope.stand_ins()):
        settle_all(stand_ins, "its output went to a compiler")
        call_compiled_functions.add(scope.root)


def _settle_arguments(module: nn.Module, args: Any, kwargs: Any = None) -> None:
    if not is_in_compiled_call():
        settle_all((args, kwargs), "its output went to a module that is hooked or compiled")


def _settle_output(module: nn.Module, args: Any, output: Any) -> None:
    if not is_in_compiled_call():
        settle_all(output, "its output went to a hook")
