"""Averages every backward that reaches a wrapper. docs/internals.md describes the protocol.

Torch's DDP arms its reducer in the forward, for one backward that must touch each parameter once.
Here the backward arms it: hooks on the outputs and the parameters start a `BackwardState`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..._compat.autograd import NO_TASK, current_task
from ..._compat.distributed import (
    Buckets,
    clones_outputs,
    in_compiled_autograd,
    run_pipelines_weight_step,
)
from ..._compat.dynamo import not_compiled
from ..._compat.modes import is_watched
from ..._compat.tensor import view_base
from .. import backward_order
from ..buffers import count_as_idle
from ..join import Event
from ..sync_layers import is_synchronized
from .backward import BackwardState, average_without_a_backward
from .outputs import find_tensors, through_output_sink
from .refusals import refuse
from .state import JoinState, Options, Status, WrapperState

_FIRST_BUCKET_BYTES = 1 << 20  # torch's default, small so that the traffic starts early


class Reducer:
    """A wrapper's hooks, which tell the running backward's state what it has reached."""

    def __init__(self, wrapper: TorchDDP, buckets: Buckets, options: Options) -> None:
        self.overrides_no_sync = False  # that of a forward which has already run
        self._backward: BackwardState | None = None
        self._lock = threading.Lock()  # each device's thread runs its own hooks, at the same time
        # What `_reach_parameter` may note, and where, before the backward has to attend to it.
        self._task, self._bytes_allowed = NO_TASK, 0
        self._arrivals: list[int] = []
        self.state = WrapperState(wrapper, buckets, options, self._hook_for, self._arm)

    def before_forward(self, inputs: object) -> None:
        self._forget_failed_backward()
        state, join_state = self.state, self.state.join_state
        if current_task() == NO_TASK and state.status is not Status.RETIRED:  # no recomputation
            if join_state and (state.wrapper.module.training or torch.is_grad_enabled()):
                join_state.announce(Event.FORWARD)
            if state.buffers.is_broadcast_due():
                state.buffers.broadcast(join_state.announce(Event.BUFFERS) if join_state else 0)
            state.buffers.before_forward()
        if torch.is_grad_enabled():
            state.note_forward(inputs)

    def after_forward(self, outputs: object) -> object:
        """Hook the outputs, so that a rank that uses no parameter at all still takes part."""
        state = self.state
        if not (torch.is_grad_enabled() and state.is_training()):
            return outputs
        hook = partial(_reach_output, weakref.ref(self), state.forwards.is_syncing)
        if not state.forwards.is_syncing:
            state.no_sync_graphs.add(hook)
        _hook_outputs(outputs, hook)
        if state.uses_output_sink and not is_watched():
            everything = [*state.parameters, *state.hooks.frozen]
            outputs = through_output_sink(outputs, everything, clones_outputs(state.wrapper))
            _hook_outputs(outputs, hook)
        return outputs

    def running_backward(self) -> BackwardState | None:
        """Return this wrapper's part in the running backward, or None if that stays local."""
        state = self.state
        if state.status is not Status.ACTIVE:
            return None
        if not (state.wrapper.require_backward_grad_sync or state.is_armed):
            return None
        if in_compiled_autograd():
            refuse("compiled autograd")
        with self._lock:
            self._forget_failed_backward()
            if self._backward is None:
                if not state.is_training():
                    return None
                self._backward = BackwardState(state)
            self._backward.follow_this_task()
            return self._backward

    def _arm(self) -> None:
        """Average the next backward, as other code asks by `reducer.prepare_for_backward`."""
        if run_pipelines_weight_step():
            average_without_a_backward(self.state)
        else:
            self.state.is_armed = True

    def _forget_failed_backward(self) -> None:
        if self._backward is not None and not self._backward.is_pending():
            self._backward.drop_bridges()
            self._backward = None

    def _hook_for(self, index: int) -> Callable[..., Any]:
        return partial(self._reach_parameter, index)

    @not_compiled
    def _reach_parameter(self, index: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Note a gradient that is about to be accumulated. Most calls need do no more."""
        state, (grad,) = self.state, grads
        if index >= len(state.parameters):  # it was frozen when torch's reducer was built
            if backward := self.running_backward():
                backward.note_accumulation()
        elif grad is None:
            pass
        elif self._bytes_allowed > 0 and self._task == current_task() and index not in state.sent:
            self._bytes_allowed -= state.parameters[index].nbytes
            self._arrivals.append(index)
        else:
            return self._attend_to(index, grad)
        return None

    def _attend_to(self, index: int, grad: Tensor) -> tuple[None] | None:
        state = self.state
        if state.join_state:
            state.join_state.note_accumulation(state.parameters)
        backward = self.running_backward()
        if backward is None:
            return None
        if index in state.sent:
            backward.set_aside(index, grad)
            return (None,)  # which keeps it out of `.grad`
        backward.reach_parameter(index)
        self._task, self._arrivals = current_task(), backward.arrivals
        # Sending in batches is cheaper, and delays a bucket by at most a quarter of its size.
        batch_bytes = state.wrapper.bucket_bytes_cap // 4
        if not state.sent:
            batch_bytes = min(batch_bytes, _FIRST_BUCKET_BYTES)
        self._bytes_allowed = batch_bytes - state.parameters[index].nbytes
        return None


def _hook_outputs(outputs: object, hook: Callable[..., None]) -> None:
    for output in find_tensors(outputs):
        # Editing a view in place drops the view's node from the graph, but not its base's.
        for tensor in (output, view_base(output)):
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)


@not_compiled
def _reach_output(reference: weakref.ref[Reducer], is_syncing: bool, _grads: object) -> None:
    if torch.is_grad_enabled():  # `create_graph`, whose nodes may lead to synchronized layers
        backward_order.restore_after_this_backward()
    if (reducer := reference()) and (backward := reducer.running_backward()):
        backward.reach_output(is_syncing or reducer.overrides_no_sync)


class JoiningWrapper:
    """A wrapper as a member of a `join` session."""

    def __init__(self, wrapper: TorchDDP, state: WrapperState, divides_by_all: bool) -> None:
        self.wrapper, self._state, self._divides_by_all = wrapper, state, divides_by_all

    def start(self, announce: Callable[[Event], int]) -> None:
        self._state.join_state = JoinState(self.wrapper, self._divides_by_all, announce)

    def broadcast_as_joined(self, first_active: int) -> None:
        self._state.buffers.broadcast(first_active)

    def average_as_joined(self, first_active: int) -> None:
        # These layers have gone on without this rank, and hold all that it gave them.
        count_as_idle(filter(is_synchronized, self.wrapper.modules()))
        average_without_a_backward(self._state, first_active)

    def close(self, has_joined: bool) -> None:
        assert self._state.join_state is not None
        self._state.join_state.close(self._state.parameters, has_joined)
        self._state.buffers.end_join(has_joined)

    def stop(self) -> None:
        self._state.join_state = None
