"""What a wrapper remembers from one backward to the next."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..._compat.distributed import Buckets, ReducerStandIn, forget_buckets_in_hooks, new_buckets
from ..._compat.module import all_modules
from ..._compat.tensor import version
from .. import sync_layers
from ..join import Event
from ..sync_layers import is_synchronized
from .buffer_schedule import BufferSchedule
from .outputs import find_tensors
from .parameter_hooks import ParameterHooks

_states: weakref.WeakSet[WrapperState] = weakref.WeakSet()
_serial_numbers = itertools.count()


class Status(enum.Enum):
    ACTIVE = enum.auto()
    # A later wrapper has all its parameters. One that awaits garbage collection must not talk, as
    # it dies at a different time on each rank. Its next forward, if any, makes it active again.
    REPLACED = enum.auto()
    RETIRED = enum.auto()  # for good


@dataclass
class Options:
    """The wrapper's arguments that torch's wrapper doesn't keep for us."""

    always_overlap: bool
    find_unused_parameters: bool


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


def reducers_of(parameters: list[nn.Parameter]) -> list[WrapperState]:
    """Return the wrappers in charge of any of these parameters, in one order on every rank."""
    wanted = set(parameters)
    found = [state for state in _active_states() if not wanted.isdisjoint(state.parameters)]
    return sorted(found, key=lambda state: state.priority, reverse=True)


def _active_states() -> list[WrapperState]:
    return [state for state in _states if state.status is Status.ACTIVE]


class WrapperState:
    def __init__(
        self,
        wrapper: TorchDDP,
        buckets: Buckets,
        options: Options,
        hook_for: Callable[[int], Callable[..., Any]],
        arm: Callable[[], None],
    ) -> None:
        """Hook a wrapper's parameters, each with `hook_for(index)`, and its reducer with `arm`."""
        # Hooks keep this object alive, and the wrapper's death removes them.
        self.wrapper = cast(TorchDDP, weakref.proxy(wrapper))
        self._wrapper_if_alive = weakref.ref(wrapper)  # the collector may run at any moment
        self._serial_number, self._hook_for, self._arm = next(_serial_numbers), hook_for, arm
        self.options, self.status, self.forwards = options, Status.ACTIVE, Forwards()
        self.buffers = BufferSchedule(self.wrapper)
        self.join_state: JoinState | None = None  # inside `join`

        self.sent: set[int] = set()  # the indices of the gradients that torch's reducer has
        self.is_armed = False  # other code has asked for an average, whatever `no_sync` says
        self.no_sync_graphs: weakref.WeakSet[object] = weakref.WeakSet()  # that are still alive
        # What earlier backwards have shown:
        self.has_averaged = False
        self.reuses_gradients = False  # one parameter got two gradients in a backward
        self.has_seen_restricted = False  # a `backward(inputs=...)`
        self.expects_late = True  # each backward waits to hear of late gradients, on every rank

        self._adopt(buckets)
        for other in _active_states():
            if self.hooks.covers([*other.parameters, *other.hooks.frozen]):
                other.status = Status.REPLACED
        _states.add(self)
        weakref.finalize(wrapper, self.retire)

    @property
    def priority(self) -> tuple[int, ...]:
        # Ranks build their wrappers in one order, but needn't call them in one order.
        return (self.has_averaged, self._serial_number)

    @property
    def uses_output_sink(self) -> bool:
        return self.has_seen_restricted or self.options.find_unused_parameters

    def is_training(self) -> bool:
        return self.status is Status.ACTIVE and self.hooks.is_training()

    def note_forward(self, inputs: object) -> None:
        if self.status is not Status.RETIRED:
            modules = all_modules(self.wrapper.module)
            self.hooks.require_known(modules)
            self.hooks.attach(self._hook_for)
            self.status = Status.ACTIVE
            self.buffers.note_modes(modules)
            # Read it now: Lightning changes it while the module runs.
            self.forwards.add(modules, inputs, self.wrapper.require_backward_grad_sync)

    def may_overlap(self) -> bool:
        """Return whether buckets may go out early, since nothing else can make a collective.

        Which parameters a rank uses decides when its buckets fill, so any other collective might
        come before a bucket on one rank and after it on the next. Ranks needn't agree on the
        answer: the buckets come in the same order either way.
        """
        # On several devices, each one's thread runs its own hooks.
        if not self.has_averaged or self.join_state or self.wrapper.is_multi_device_module:
            return False
        if self.options.always_overlap:
            return True
        others = _active_states()
        if any(other.priority > self.priority and other.is_training() for other in others):
            return False
        if self.forwards.input_has_history or sync_layers.is_used_outside_layers:
            return False
        return not any(other._has_sync_layer() for other in others)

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

    def retire(self) -> None:
        self.status = Status.RETIRED
        self.hooks.detach()

    def _has_sync_layer(self) -> bool:
        if self.forwards.count:  # looking again in the backward, with cold caches, is slow
            return self.forwards.has_sync_layer
        wrapper = self._wrapper_if_alive()
        return wrapper is not None and any(map(is_synchronized, all_modules(wrapper.module)))

    def _adopt(self, buckets: Buckets) -> None:
        self.buckets, self.parameters = buckets, buckets.parameters
        vars(self.wrapper)["reducer"] = ReducerStandIn(buckets.reducer, self._arm)
        self.hooks = ParameterHooks(self.wrapper, self.parameters)
        self.hooks.attach(self._hook_for)


class JoinState:
    """What this rank adds to an average in `join`. Once joined, that is zeros, but for two cases.

    It adds what it accumulated under `no_sync` before it joined. And where the others accumulate on
    top of an earlier average, it keeps its copy of that, or the mean would shrink it.
    """

    def __init__(
        self, wrapper: TorchDDP, divides_by_all: bool, announce: Callable[[Event], int]
    ) -> None:
        self.announce = announce
        self._wrapper, self._divides_by_all = wrapper, divides_by_all
        self._averages: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}  # By parameter.
        self._kept: list[bool] | None = None  # As the first backward since then found them.

    def note_accumulation(self, parameters: list[Tensor]) -> None:
        if self._kept is None:
            self._kept = [self._holds_average(parameter) for parameter in parameters]

    def note_average(self, parameters: list[Tensor]) -> None:
        grads = {id(p): p.grad for p in parameters if p.grad is not None}
        self._averages = {key: (weakref.ref(grad), version(grad)) for key, grad in grads.items()}
        self._kept = None

    def prepare(self, parameters: list[Tensor], unfrozen: list[Tensor], joined: bool) -> None:
        """Set this rank's gradients so that their mean over all ranks is the one wanted."""
        has_own = self._kept is not None and any(p.grad is not None for p in parameters)
        self.note_accumulation(parameters)
        assert self._kept is not None
        contributes = has_own or not joined
        contributors, *kept = self._sum([contributes, *(k and not joined for k in self._kept)])
        if not contributes:
            self._drop(parameters, kept if self._divides_by_all else [0] * len(kept))
        ranks = self._wrapper.process_group.size()
        if contributors < ranks and not self._divides_by_all:
            for parameter in (*parameters, *unfrozen):
                if parameter.grad is not None:
                    parameter.grad.mul_(ranks / contributors)

    def close(self, parameters: list[Tensor], joined: bool) -> None:
        """Drop the gradients of a joined rank that the last one to finish no longer has."""
        self.note_accumulation(parameters)
        assert self._kept is not None
        _, *kept = self._sum([False, *(k and not joined for k in self._kept)])
        if joined:
            self._drop(parameters, kept)

    def _holds_average(self, parameter: Tensor) -> bool:
        grad, known = parameter.grad, self._averages.get(id(parameter))
        return (
            grad is not None
            and known is not None
            and known[0]() is grad
            and known[1] == version(grad)
        )

    def _sum(self, flags: list[bool]) -> list[int]:
        counts = torch.tensor(flags, dtype=torch.int32, device=self._wrapper.device)
        dist.all_reduce(counts, group=self._wrapper.process_group)
        return counts.tolist()

    @staticmethod
    def _drop(parameters: list[Tensor], kept: list[int]) -> None:
        for parameter, ranks in zip(parameters, kept, strict=True):
            if not ranks:
                parameter.grad = None
