"""Connects the inspections to torch's global hooks."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._compat.autograd import SavedTensors
from .._compat.dynamo import call_uncompiled
from .._compat.modes import active_tracer, without_dispatch_modes
from .._compat.module import is_compiled
from .buffer_writes import PendingBackwards, Recomputations
from .lockstep import Lockstep
from .report import Call, Findings, frames
from .spectral import IdleHooks, StaleVectors
from .statistics import NotFinite, Stalls
from .store import Stores
from .wrappers import Replicas, UnusedParameters


class Enough(BaseException):
    """Ends the script after the steps that were asked for. `except Exception` lets it pass."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


class Watcher:
    def __init__(self, most_steps: int | None) -> None:
        self.findings, self.stores = findings, stores = Findings(), Stores()
        self.steps, self._most_steps = 0, most_steps
        self.has_seen_a_module = self.has_seen_compiled = False
        self._thread = _Thread()
        self._saved = SavedTensors()
        self._inspections = [
            PendingBackwards(findings, self._saved),
            *(kind(findings) for kind in (Recomputations, NotFinite, Stalls)),
            *(kind(findings) for kind in (StaleVectors, UnusedParameters, IdleHooks)),
            *(kind(findings, stores) for kind in (Replicas, Lockstep)),
        ]
        self.hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self.hooks as hooks:
            for handle in (
                module_hooks.register_module_forward_pre_hook(self._before),
                module_hooks.register_module_forward_hook(self._after, always_call=True),
                register_optimizer_step_post_hook(self._stepped),
            ):
                hooks.enter_context(handle)
            hooks.enter_context(_after_each_wrapper(self._wrapped))
            hooks.enter_context(self._saved.following_hooks())
            yield

    def finish(self) -> None:
        for inspection in self._inspections:
            inspection.finish()

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_compiling():
            call_uncompiled(lambda: self._enter(module, args))

    def _after(self, module: nn.Module, args: object, output: object) -> None:
        if not is_compiling():
            call_uncompiled(lambda: self._leave(module, output))

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if active_tracer() not in (None, "a dispatch mode"):
            return
        calls = self._thread.calls
        calls.append(Call(module, args, calls[-1] if calls else None))
        self.has_seen_a_module = True
        self.has_seen_compiled |= is_compiled(module)
        with _unseen():
            for inspection in self._inspections:
                inspection.before(calls[-1])

    def _leave(self, module: nn.Module, output: object) -> None:
        calls = self._thread.calls
        if calls and calls[-1].module is module:
            call = calls.pop()
            with _unseen():
                for inspection in self._inspections:
                    inspection.after(call, output)

    def _wrapped(self, wrapper: nn.Module) -> None:
        self.stores.current()
        for inspection in self._inspections:
            inspection.wrapped(wrapper)

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if is_compiling():
            return
        # One optimizer may step another, as a sharded one does.
        caller = sys._getframe(1).f_code
        if sum(frame.f_code is caller for frame in frames()) > 1:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for inspection in self._inspections:
            inspection.stepped(parameters)
        self.steps += 1
        if self.steps == self._most_steps:
            raise Enough


def _unseen() -> AbstractContextManager[object]:
    """Hide work from selective checkpointing, which expects the same operators in both runs."""
    return without_dispatch_modes() if active_tracer() else contextlib.nullcontext()


@contextlib.contextmanager
def _after_each_wrapper(notify: Any) -> Iterator[None]:
    """Call `notify` with each new DDP wrapper. Torch has no hook for that."""
    cls: Any = TorchDDP
    construct = cls.__init__

    @functools.wraps(construct)
    def construct_and_notify(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        notify(self)

    cls.__init__ = construct_and_notify
    try:
        yield
    finally:
        cls.__init__ = construct
