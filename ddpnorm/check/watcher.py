"""Connects the inspections to torch's global hooks."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._compat.autograd import frames
from .._compat.dynamo import call_uncompiled
from .._compat.module import is_scripted, own_buffers
from .._compat.watching import after_each_module, compiled_graphs, following_checkpoints
from .buffer_writes import PendingBackwards, following_saved_tensors_hooks
from .checkpoints import Checkpoints, Tape
from .inspection import Call, Calls, Inspection, look, look_now
from .lockstep import Lockstep
from .rank_state import DiscardedState, FewSamples, UnsyncedState
from .repeats import RepeatedPasses
from .replicas import Replicas
from .report import EVALUATIONS, LAYERS, MODULES, STEPS, Findings
from .spectral import IdleHooks, StaleVectors
from .statistics import FrozenLayers, LeftBehind, NotFinite, Stalls
from .store import Stores
from .unused import UnusedParameters

_INSPECTIONS = (
    *(PendingBackwards, RepeatedPasses, NotFinite, Stalls, LeftBehind, FrozenLayers),
    *(StaleVectors, IdleHooks),
    *(UnusedParameters, Replicas, DiscardedState, UnsyncedState, FewSamples, Lockstep),
)
_COMPILED = "compiled code is not checked. TORCHDYNAMO_DISABLE=1 runs it uncompiled."
_SCRIPTED = "TorchScript is not checked. PYTORCH_JIT=0 runs it as Python."
_TRACED = "calls under torch.func, forward-mode differentiation or a tracer are not checked."


class Enough(SystemExit):
    """Ends the script after the steps that were asked for. `except Exception` lets it pass."""


class Census(Inspection):
    """Counts what has been seen, so that the report can say what its verdict rests on."""

    def start(self) -> None:
        self._layers = weakref.WeakSet[nn.Module]()
        self._graphs = compiled_graphs()

    def before(self, call: Call) -> None:
        module = call.module
        if call.outer is None:
            self.findings.count(MODULES)
            self.stores.current()
        if any(buffer is not None for buffer in own_buffers(module).values()):
            if not module.training:
                self.findings.count(EVALUATIONS)
            if module not in self._layers:
                self._layers.add(module)
                self.findings.count(LAYERS)

    def wrapped(self, wrapper: Any) -> None:
        self.findings.note_trainer()
        self.stores.current()

    def stepped(self, parameters: list[Tensor]) -> None:
        self.findings.note_trainer()

    def finish(self) -> None:
        if compiled_graphs() > self._graphs:
            self.findings.remark("compiled", _COMPILED)


class Watcher:
    """Tells the inspections of each event, and raises Enough after `most_steps` steps."""

    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps
        self.start_over(Stores())

    def start_over(self, stores: Stores) -> None:
        """Forget everything, as a forked process must."""
        self.findings, self.stores, self._calls = Findings(), stores, Calls()
        shared = self.findings, stores, self._calls
        self._checkpoints = Checkpoints(*shared)
        self.inspections = [Census(*shared), self._checkpoints]
        self.inspections += [kind(*shared) for kind in _INSPECTIONS]

    @property
    def has_had_enough(self) -> bool:
        return self.findings.seen.get(STEPS, 0) == self.most_steps

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._before),
            after_each_module(self._after),
            register_optimizer_step_pre_hook(self._stepping),
            register_optimizer_step_post_hook(self._stepped),
            _after_each_wrapper(lambda wrapper: self.tell(lambda each: each.wrapped(wrapper))),
            following_saved_tensors_hooks(),
            following_checkpoints(
                lambda preserves_rng: Tape(self._checkpoints, preserves_rng),
                lambda why: self.findings.remark(why, f"{why}, so some checkpoints go unchecked."),
            ),
        ):
            yield

    def tell(self, function: Callable[[Inspection], object]) -> None:
        look(self.inspections, function)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_compiling():
            call_uncompiled(self._enter, module, args)

    def _after(self, module: nn.Module, args: object, *rest: Any) -> None:
        if not is_compiling():
            call_uncompiled(self._leave, module, *rest)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_scripted(module):
            return self.findings.remark("scripted", _SCRIPTED)
        call = self._calls.innermost = Call(module, args, self._calls.innermost)
        if not look_now(self.inspections, methodcaller("before", call)):
            self._calls.innermost = call.outer
            self.findings.remark("traced", _TRACED)

    def _leave(self, module: nn.Module, *rest: Any) -> None:
        kwargs, output = rest if len(rest) == 2 else ({}, *rest)  # after an error there is one
        # Torch calls no hook after a KeyboardInterrupt, so inner calls may have been left open.
        if call := next((each for each in self._calls.outward() if each.module is module), None):
            self._calls.innermost, call.kwargs = call.outer, kwargs
            look_now(self.inspections, methodcaller("after", call, output))

    def _stepping(self, optimizer: Optimizer, *_: object) -> None:
        if not is_compiling() and not _is_inner_step():
            self.tell(methodcaller("stepping", _parameters(optimizer)))

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if not is_compiling() and not _is_inner_step():
            self.tell(methodcaller("stepped", _parameters(optimizer)))
            self.findings.count(STEPS)
            # A pool would wait forever for a worker that had stopped.
            if self.has_had_enough and not multiprocessing.current_process().daemon:
                raise Enough


def _is_inner_step() -> bool:
    """Return whether a hook's optimizer is stepped by another, as in a sharded one."""
    caller = sys._getframe(2).f_code
    return sum(frame.f_code is caller for frame in frames()) > 1


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _after_each_wrapper(notify: Callable[[Any], None]) -> Any:
    """Return a context in which `notify` gets each new DDP wrapper. Torch has no hook for that."""
    construct = TorchDDP.__init__

    @functools.wraps(construct)
    def construct_and_notify(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        notify(self)

    return mock.patch.object(TorchDDP, "__init__", construct_and_notify)
