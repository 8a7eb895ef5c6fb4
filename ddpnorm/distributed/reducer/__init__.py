"""Averages every backward that reaches a wrapper. docs/internals.md describes the protocol.

Torch's DDP arms its reducer in the forward, for one backward that must touch each parameter once.
Here the backward arms it: hooks on the outputs and the parameters start a `BackwardState`.
"""

from __future__ import annotations

import enum
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..._compat.autograd import NO_TASK, current_task, task_accumulates_into, task_is_restricted
from ..._compat.distributed import (
    Buckets,
    ReducerStandIn,
    clones_outputs,
    comm_hook_names,
    forget_buckets_in_hooks,
    in_compiled_autograd,
    new_buckets,
    run_pipelines_weight_step,
)
from ..._compat.dynamo import not_compiled
from ..._compat.modes import is_watched
from ..._compat.module import all_modules
from ..._compat.tensor import has_accumulation_hooks, version
from .. import comm, sync_layers
from ..join import Event, JoinState, drop_unused
from ..step_flags import Flags, StepFlags, checksum
from ..sync_layers import is_synchronized
from .buffer_schedule import BufferSchedule
from .outputs import find_tensors, hook_outputs, through_output_sink
from .parameter_hooks import ParameterHooks
from .refusals import refuse
from .tasks import Job

_FIRST_BUCKET_BYTES = 1 << 20  # torch's default, small so that the traffic starts early

_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
_serial_numbers = itertools.count()


class Status(enum.Enum):
    ACTIVE = enum.auto()
    # A later wrapper has all its parameters. One that awaits garbage collection must not talk, as
    # it dies at a different time on each rank. Its next forward, if any, makes it active again.
    REPLACED = enum.auto()
    RETIRED = enum.auto()  # for good


@dataclass
class Forwards:
    """What the forwards since the last average tell the next backward."""

    count: int = 0
    is_syncing: bool = True  # the latest was outside `no_sync`
    input_has_history: bool = False
    has_sync_layer: bool = False

    def add(self, modules: list[nn.Module], inputs: object, is_syncing: bool) -> None:
        if not self.count:  # a retained graph's further backwards have used these until now
            self.input_has_history = self.has_sync_layer = False
        self.count, self.is_syncing = self.count + 1, is_syncing
        self.input_has_history |= any(tensor.grad_fn is not None for tensor in find_tensors(inputs))
        self.has_sync_layer = self.has_sync_layer or any(map(is_synchronized, modules))


def reducers_of(parameters: Iterable[nn.Parameter]) -> list[Reducer]:
    """Return the reducers in charge of any of these parameters, in one order on every rank."""
    wanted = set(parameters)
    found = [each for each in _active_reducers() if not wanted.isdisjoint(each.parameters)]
    return sorted(found, key=lambda reducer: reducer.priority, reverse=True)


def _active_reducers() -> list[Reducer]:
    return [reducer for reducer in _reducers if reducer.status is Status.ACTIVE]


class Reducer:
    """A wrapper's hooks, and what it remembers from one backward to the next."""

    def __init__(
        self, wrapper: TorchDDP, buckets: Buckets, always_overlap: bool, uses_output_sink: bool
    ) -> None:
        # Hooks keep this object alive, and the wrapper's death removes them.
        self.wrapper = cast(TorchDDP, weakref.proxy(wrapper))
        self._wrapper_if_alive = weakref.ref(wrapper)  # the collector may run at any moment
        self._serial_number, self._always_overlap = next(_serial_numbers), always_overlap
        self.status, self.forwards = Status.ACTIVE, Forwards()
        self.buffers = BufferSchedule(self.wrapper)
        self.join_state: JoinState | None = None  # inside `join`

        # What decides whether a backward averages, beside `require_backward_grad_sync`:
        self.is_armed = False  # other code has asked for one average, whatever `no_sync` says
        self.overrides_no_sync = False  # that of a forward which has already run
        self.no_sync_graphs: weakref.WeakSet[object] = weakref.WeakSet()  # that are still alive

        # What earlier backwards have shown:
        self.has_averaged = False
        self.reuses_gradients = False  # one parameter got two gradients in a backward
        self.uses_output_sink = uses_output_sink  # asked for, or after `backward(inputs=...)`
        self.expects_late = True  # each backward waits to hear of late gradients, on every rank

        # The running backward:
        self._backward: BackwardState | None = None
        self._lock = threading.Lock()  # each device's thread runs its own hooks, at the same time
        self.sent: set[int] = set()  # the indices of the gradients that torch's reducer has
        # What `_reach_parameter` may note, and where, before the backward has to attend to it.
        self._task, self._bytes_allowed = NO_TASK, 0
        self._arrivals: list[int] = []

        self._adopt(buckets)
        for other in _active_reducers():
            if self.hooks.covers(other.hooks):
                other.status = Status.REPLACED
        _reducers.add(self)
        weakref.finalize(wrapper, self.retire)

    @property
    def priority(self) -> tuple[int, ...]:
        # Ranks build their wrappers in one order, but needn't call them in one order.
        return (self.has_averaged, self._serial_number)

    def is_training(self) -> bool:
        return self.status is Status.ACTIVE and any(p.requires_grad for p in self.hooks.watched)

    def retire(self) -> None:
        self.status = Status.RETIRED
        self.hooks.detach()

    def take_in_unfrozen(self) -> None:
        """Rebuild torch's reducer. What is frozen for now stays in it, since that may change."""
        frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            self.hooks.detach()
            self._adopt(new_buckets(self.wrapper))
            forget_buckets_in_hooks(self.wrapper)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)

    def _adopt(self, buckets: Buckets) -> None:
        self.buckets, self.parameters = buckets, buckets.parameters
        vars(self.wrapper)["reducer"] = ReducerStandIn(buckets.reducer, self._arm)
        self.hooks = ParameterHooks(self.wrapper, self.parameters)
        self.hooks.attach(self._reach_parameter)

    def _arm(self) -> None:
        """Average the next backward, as other code asks by `reducer.prepare_for_backward`."""
        if run_pipelines_weight_step():
            self.average_without_a_backward()
        else:
            self.is_armed = True

    # The forward.

    def before_forward(self, inputs: object) -> None:
        self._forget_failed_backward()
        if self.status is Status.RETIRED:
            return
        module, join_state = self.wrapper.module, self.join_state
        if current_task() == NO_TASK:  # or else this is a recomputation
            if join_state and (module.training or torch.is_grad_enabled()):
                join_state.announce(Event.FORWARD)
            if self.buffers.is_broadcast_due():
                self.buffers.broadcast(join_state.announce(Event.BUFFERS) if join_state else 0)
            self.buffers.before_forward()
        if torch.is_grad_enabled():
            modules = all_modules(module)
            self.hooks.require_known(modules)
            self.hooks.attach(self._reach_parameter)
            self.status = Status.ACTIVE
            self.buffers.note_modes(modules)
            # Read it now: Lightning changes it while the module runs.
            self.forwards.add(modules, inputs, self.wrapper.require_backward_grad_sync)

    def after_forward(self, outputs: object) -> object:
        """Hook the outputs, so that a rank that uses no parameter at all still takes part."""
        if not (torch.is_grad_enabled() and self.is_training()):
            return outputs
        hook = partial(_reach_output, weakref.ref(self), self.forwards.is_syncing)
        if not self.forwards.is_syncing:
            self.no_sync_graphs.add(hook)
        hook_outputs(outputs, hook)
        if self.uses_output_sink and not is_watched():
            outputs = through_output_sink(outputs, self.hooks.watched, clones_outputs(self.wrapper))
            hook_outputs(outputs, hook)
        return outputs

    # The backward.

    def running_backward(self) -> BackwardState | None:
        """Return this wrapper's part in the running backward, or None if that stays local."""
        if self.status is not Status.ACTIVE:
            return None
        if not (self.wrapper.require_backward_grad_sync or self.is_armed):
            return None
        if in_compiled_autograd():
            refuse("compiled autograd")
        with self._lock:
            self._forget_failed_backward()
            if self._backward is None:
                if not self.is_training():
                    return None
                self._backward = BackwardState(self)
            self._backward.follow_this_task()
            return self._backward

    def average_without_a_backward(self, first_active: int | None = None) -> None:
        """Average what `.grad` holds, in an empty backward, since torch's reducer needs one."""

        def begin(_: Tensor) -> None:
            backward = BackwardState(self, first_active)
            backward.note_accumulation()
            backward.follow_this_task()

        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=self.wrapper.device, requires_grad=True)
            leaf.register_hook(begin)
            leaf.backward()

    def may_overlap(self) -> bool:
        """Return whether buckets may go out early, since nothing else can make a collective.

        Which parameters a rank uses decides when its buckets fill, so any other collective might
        come before a bucket on one rank and after it on the next. Ranks needn't agree on the
        answer: the buckets come in the same order either way.
        """
        # On several devices, each one's thread runs its own hooks.
        if not self.has_averaged or self.join_state or self.wrapper.is_multi_device_module:
            return False
        if self._always_overlap:
            return True
        others = _active_reducers()
        if any(other.priority > self.priority and other.is_training() for other in others):
            return False
        if self.forwards.input_has_history or sync_layers.is_used_outside_layers:
            return False
        return not any(other._has_sync_layer() for other in others)

    def _has_sync_layer(self) -> bool:
        if self.forwards.count:  # looking again in the backward, with cold caches, is slow
            return self.forwards.has_sync_layer
        wrapper = self._wrapper_if_alive()
        return wrapper is not None and any(map(is_synchronized, all_modules(wrapper.module)))

    def _forget_failed_backward(self) -> None:
        if self._backward is not None and not self._backward.is_pending():
            self._backward.drop_bridges()
            self._backward = None

    @not_compiled
    def _reach_parameter(self, index: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Note a gradient that is about to be accumulated. Most calls need do no more."""
        (grad,) = grads
        if index >= len(self.parameters):  # it was frozen when torch's reducer was built
            if backward := self.running_backward():
                backward.note_accumulation()
        elif grad is None:
            pass
        elif self._bytes_allowed > 0 and self._task == current_task() and index not in self.sent:
            self._bytes_allowed -= self.parameters[index].nbytes
            self._arrivals.append(index)
        else:
            return self._attend_to(index, grad)
        return None

    def _attend_to(self, index: int, grad: Tensor) -> tuple[None] | None:
        if self.join_state:
            self.join_state.note_accumulation(self.parameters)
        backward = self.running_backward()
        if backward is None:
            return None
        if index in self.sent:
            backward.set_aside(index, grad)
            return (None,)  # which keeps it out of `.grad`
        backward.reach_parameter(index)
        self._task, self._arrivals = current_task(), backward.arrivals
        # Sending in batches is cheaper, and delays a bucket by at most a quarter of its size.
        batch_bytes = self.wrapper.bucket_bytes_cap // 4
        if not self.sent:
            batch_bytes = min(batch_bytes, _FIRST_BUCKET_BYTES)
        self._bytes_allowed = batch_bytes - self.parameters[index].nbytes
        return None


@not_compiled
def _reach_output(reference: weakref.ref[Reducer], is_syncing: bool, _grads: object) -> None:
    if (reducer := reference()) and (backward := reducer.running_backward()):
        backward.reach_output(is_syncing or reducer.overrides_no_sync)


class Stage(enum.Enum):
    REACHED = enum.auto()  # a hook has run. `autograd.grad` gets no further, and so stays local.
    ACCUMULATING = enum.auto()  # the backward writes `.grad`, and will average it


class BackwardState(Job):
    """One wrapper's part in one backward.

    Gradients go out as they arrive where that is safe, and the rest go when the backward ends. Then
    the ranks sum their `StepFlags`, and fix or report whatever was unusual on any of them.
    """

    def __init__(self, reducer: Reducer, first_active: int | None = None) -> None:
        """Begin a backward. `first_active` is given on a rank that has joined."""
        if reducer.sent:
            raise RuntimeError(
                "an earlier backward failed while its gradients were being averaged, so the ranks "
                "may be out of step. Wrap the module again on every rank, or restart."
            )
        super().__init__(reducer.priority)
        self.arrivals: list[int] = []  # the indices of the parameters that got a gradient
        self._reducer, self._first_active = reducer, first_active
        self._stage = Stage.REACHED
        self._reentrant = self._restricted = False
        self._forwards_syncing: set[bool] = {True} if reducer.is_armed else set()
        self._considered = 0  # How many of the arrivals have had their chance to go early.
        self._late: dict[int, Tensor] = {}
        hooked = filter(has_accumulation_hooks, reducer.parameters)
        self._versions = [(parameter, version(parameter)) for parameter in hooked]

    def reach_output(self, syncing: bool) -> None:
        self._forwards_syncing.add(syncing)
        hooks = self._reducer.hooks
        if self._stage is Stage.REACHED and task_accumulates_into(hooks.accumulators()):
            self.note_accumulation()

    def note_accumulation(self) -> None:
        self._stage = Stage.ACCUMULATING
        self._restricted |= task_is_restricted()

    def reach_parameter(self, index: int) -> None:
        """Note a gradient that is about to be accumulated, and send those that have been."""
        reducer = self._reducer
        self.note_accumulation()
        self._reentrant |= current_task() != self.first_task
        if index in self.arrivals or (self._reentrant and not reducer.expects_late):
            reducer.reuses_gradients = True
        # Until an output says otherwise, this may be the backward of a forward under `no_sync`.
        will_average = True in self._forwards_syncing or not reducer.no_sync_graphs
        if will_average and not reducer.reuses_gradients and self._may_overlap:
            ready = self.arrivals[self._considered :]
            self._send(i for i in ready if reducer.parameters[i].grad is not None)
            self._considered = len(self.arrivals)
        self.arrivals.append(index)

    def set_aside(self, index: int, grad: Tensor) -> None:
        """Keep a gradient that reentrant checkpointing delivered while `.grad` was in flight."""
        if not self._reducer.parameters[index].requires_grad:
            return
        self._reducer.reuses_gradients = True
        if not self._reducer.expects_late:
            raise RuntimeError(
                "a parameter whose gradient was already being averaged got another one from a "
                "reentrant checkpoint. Pass use_reentrant=False, or checkpoint from the wrapper's "
                "first backward on."
            )
        self._late[index] = self._late[index] + grad if index in self._late else grad

    def finish(self) -> Iterator[None]:
        if self._stage is Stage.REACHED or self._forwards_syncing == {False}:
            return
        reducer = self._reducer
        reducer.is_armed = False
        modules = all_modules(reducer.wrapper.module)
        reducer.hooks.require_known(modules)
        reducer.reuses_gradients |= len(set(self.arrivals)) < len(self.arrivals)
        unfrozen, has_joined = reducer.hooks.unfrozen(), self._first_active is not None
        source = self._first_active or 0
        if join_state := reducer.join_state:
            if not has_joined:
                source = join_state.announce(Event.BACKWARD)
            join_state.prepare(reducer.parameters, list(unfrozen.values()), has_joined)

        reducer.buffers.collect(modules, has_joined)
        flags = self._own_flags(unfrozen)
        self._send_the_rest()
        # A Python hook may chain further collectives from other threads, so let those finish first.
        if comm_hook_names(reducer.wrapper):
            yield
        # In the pause, torch's reducer waits for its buckets and writes the means.
        yield from reducer.buffers.at_backward.sync_with_a_pause(source, flags)
        reducer.sent.clear()
        reducer.forwards.count = 0

        # On a GPU, reading makes the host wait for the whole backward, so only read for a reason.
        if reducer.expects_late or flags.has_news():
            yield from self._act_on(flags, source)
        reducer.has_averaged = True
        reducer.buffers.note_sync()
        if join_state:
            join_state.note_average(reducer.parameters)

    @cached_property
    def _may_overlap(self) -> bool:
        return self._reducer.may_overlap()

    def _own_flags(self, unfrozen: dict[int, Tensor]) -> StepFlags:
        reducer, parameters = self._reducer, self._reducer.parameters
        used = [parameter.grad is not None for parameter in parameters]
        was_cleared = any(not used[i] and parameters[i].requires_grad for i in self.arrivals)
        own = Flags(
            late=bool(self._late),
            reentrant=self._reentrant,
            stepped=was_cleared or any(version(p) != before for p, before in self._versions),
            restricted=self._restricted and not (reducer.uses_output_sink or reducer.join_state),
            forwards=reducer.forwards.count,
            unfrozen=checksum(list(unfrozen)) if unfrozen else 0,
            **reducer.buffers.at_backward.layout_flags(),
        )
        reducer.uses_output_sink |= self._restricted
        return StepFlags(used, own)

    def _act_on(self, flags: StepFlags, source: int) -> Iterator[None]:
        reducer = self._reducer
        used = flags.read()
        self._raise_any_problem(flags)
        reducer.buffers.at_backward.sync_any_new_layout(source, flags)
        if flags.totals.late:
            # The mean of (mean + late) is the mean plus the mean of the late ones.
            for index, late in self._late.items():
                cast(Tensor, reducer.parameters[index].grad).detach().add_(late.detach())
            yield from self._average_again()
        drop_unused(reducer.parameters, used)

        if flags.totals.unfrozen:
            yield from self._average_unfrozen()
        elif not reducer.has_averaged:
            reducer.buckets.rebuild()
        if not reducer.has_averaged:
            is_free = comm.is_free_to_read(reducer.wrapper.device)
            reducer.expects_late = is_free or flags.totals.reentrant > 0

    def _raise_any_problem(self, flags: StepFlags) -> None:
        ranks = self._reducer.wrapper.process_group.size()
        if flags.totals.stepped:
            refuse("an optimizer step inside the backward", advice="Step after backward() returns")
        if not flags.all_agree_on("unfrozen", ranks):
            names = self._reducer.hooks.names_of_unfrozen() or "none"
            raise RuntimeError(
                "expected all ranks to unfreeze the same parameters at the same step, but they "
                f"differ. This rank unfroze: {names}."
            )
        if flags.totals.restricted and not flags.all_agree_on("forwards", ranks):
            raise RuntimeError(
                "the ranks have run different numbers of forwards, so one seems to have missed a "
                "backward(inputs=...) by using none of those parameters. Wrap the module with "
                "find_unused_parameters=True."
            )

    def _average_unfrozen(self) -> Iterator[None]:
        """Average once more, in new buckets that hold the unfrozen parameters too."""
        reducer, wrapper = self._reducer, self._reducer.wrapper
        reducer.take_in_unfrozen()
        self.arrivals = []
        has_grad = [parameter.grad is not None for parameter in reducer.parameters]
        used = comm.count_ranks(has_grad, wrapper.process_group, wrapper.device)
        yield from self._average_again()
        drop_unused(reducer.parameters, used)
        reducer.buckets.rebuild()
        forget_buckets_in_hooks(wrapper)

    def _average_again(self) -> Iterator[None]:
        self._send_the_rest()
        yield
        self._reducer.sent.clear()

    def _send(self, indices: Iterable[int]) -> None:
        sent, buckets = self._reducer.sent, self._reducer.buckets
        for index in indices:
            if index not in sent:
                if not sent:
                    _require_no_graph()
                    buckets.open()
                sent.add(index)
                buckets.send(index)

    def _send_the_rest(self) -> None:
        # The order of the first backward becomes the order of the buckets.
        self._send([*self.arrivals, *reversed(range(len(self._reducer.parameters)))])


def _require_no_graph() -> None:
    if torch.is_grad_enabled():  # Inside a backward, this means `create_graph`.
        advice = "Use torch.autograd.grad(create_graph=True), and backward() on the result"
        refuse("backward(create_graph=True)", "the reducer isn't differentiable", advice)
