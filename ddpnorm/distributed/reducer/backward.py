"""One wrapper's part in one backward.

Gradients go out as they arrive where that is safe, and the rest go when the backward ends. Then the
ranks sum their `StepFlags`, and fix or report whatever was unusual on any of them.
"""

import enum
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.autograd import current_task, task_accumulates_into, task_is_restricted
from ..._compat.distributed import forget_buckets_in_hooks, has_python_comm_hook
from ..._compat.module import all_modules
from ..._compat.tensor import has_accumulation_hooks, version
from .. import comm
from ..join import Event
from ..step_flags import Flags, StepFlags, checksum
from .refusals import refuse
from .state import WrapperState
from .tasks import Job


class Stage(enum.Enum):
    REACHED = enum.auto()  # a hook has run. `autograd.grad` gets no further, and so stays local.
    ACCUMULATING = enum.auto()  # the backward writes `.grad`, and will average it
    FINISHING = enum.auto()  # the outermost backward has ended


class BackwardState(Job):
    def __init__(self, state: WrapperState, first_active: int | None = None) -> None:
        """Begin a backward. `first_active` is given on a rank that has joined."""
        if state.sent:
            raise RuntimeError(
                "an earlier backward failed while its gradients were being averaged, so the ranks "
                "may be out of step. Wrap the module again on every rank, or restart."
            )
        super().__init__()
        self.state = state
        self.priority = state.priority
        self.arrivals: list[int] = []  # the indices of the parameters that got a gradient
        self._first_active = first_active
        self._stage = Stage.REACHED
        self._reentrant = self._restricted = False
        self._forwards_syncing: set[bool] = {True} if state.is_armed else set()
        self._considered = 0  # How many of the arrivals have had their chance to go early.
        self._late: dict[int, Tensor] = {}
        hooked = filter(has_accumulation_hooks, state.parameters)
        self._versions = [(parameter, version(parameter)) for parameter in hooked]

    def reach_output(self, syncing: bool) -> None:
        self._forwards_syncing.add(syncing)
        hooks = self.state.hooks
        if self._stage is Stage.REACHED and task_accumulates_into(hooks.accumulators()):
            self.note_accumulation()

    def note_accumulation(self) -> None:
        self._stage = Stage.ACCUMULATING
        self._restricted |= task_is_restricted()

    def reach_parameter(self, index: int) -> None:
        """Note a gradient that is about to be accumulated, and send those that have been."""
        state = self.state
        self.note_accumulation()
        self._reentrant |= current_task() != self.first_task
        if index in self.arrivals or (self._reentrant and not state.expects_late):
            state.reuses_gradients = True
        # Until an output says otherwise, this may be the backward of a forward under `no_sync`.
        will_average = True in self._forwards_syncing or not state.no_sync_graphs
        if will_average and not state.reuses_gradients and self._may_overlap:
            ready = self.arrivals[self._considered :]
            self._send(i for i in ready if state.parameters[i].grad is not None)
            self._considered = len(self.arrivals)
        self.arrivals.append(index)

    def set_aside(self, index: int, grad: Tensor) -> None:
        """Keep a gradient that reentrant checkpointing delivered while `.grad` was in flight."""
        if not self.state.parameters[index].requires_grad:
            return
        self.state.reuses_gradients = True
        if not self.state.expects_late:
            raise RuntimeError(
                "a parameter whose gradient was already being averaged got another one from a "
                "reentrant checkpoint. Pass use_reentrant=False, or checkpoint from the wrapper's "
                "first backward on."
            )
        self._late[index] = self._late[index] + grad if index in self._late else grad

    def finish(self) -> Iterator[None]:
        if self._stage is not Stage.ACCUMULATING or self._forwards_syncing == {False}:
            return
        self._stage = Stage.FINISHING
        state, wrapper = self.state, self.state.wrapper
        state.is_armed = False
        modules = all_modules(wrapper.module)
        state.hooks.require_known(modules)
        state.reuses_gradients |= len(set(self.arrivals)) < len(self.arrivals)
        unfrozen, source, joined = state.hooks.unfrozen(), 0, self._first_active is not None
        if join_state := state.join_state:
            source = (self._first_active or 0) if joined else join_state.announce(Event.BACKWARD)
            join_state.prepare(state.parameters, list(unfrozen.values()), joined)

        state.buffers.collect(modules, joined)
        flags = self._own_flags(unfrozen)
        self._send_the_rest()
        # A hook may chain further collectives from other threads, so let those finish first.
        if has_python_comm_hook(wrapper):
            yield
        # In the pause, the reducer waits for its buckets and writes the means.
        group = wrapper.process_group
        yield from state.buffers.at_backward.sync_with_a_pause(group, wrapper.device, source, flags)
        state.sent.clear()
        state.forwards.count = 0

        # On a GPU, reading makes the host wait for the whole backward, so only read for a reason.
        if state.expects_late or flags.has_news():
            yield from self._act_on(flags, source)
        state.has_averaged = True
        state.buffers.note_sync()
        if join_state:
            join_state.note_average(state.parameters)

    @cached_property
    def _may_overlap(self) -> bool:
        return self.state.may_overlap()

    def _own_flags(self, unfrozen: dict[int, Tensor]) -> StepFlags:
        state, parameters = self.state, self.state.parameters
        used = [parameter.grad is not None for parameter in parameters]
        was_cleared = any(not used[i] and parameters[i].requires_grad for i in self.arrivals)
        is_new = self._restricted and not state.uses_output_sink and not state.join_state
        state.has_seen_restricted |= self._restricted
        own = Flags(
            late=bool(self._late),
            reentrant=self._reentrant,
            stepped=was_cleared or any(version(p) != before for p, before in self._versions),
            restricted=is_new,
            forwards=state.forwards.count,
            unfrozen=checksum(list(unfrozen)) if unfrozen else 0,
            **state.buffers.at_backward.layout_flags(),
        )
        return StepFlags(used, own)

    def _act_on(self, flags: StepFlags, source: int) -> Iterator[None]:
        state = self.state
        group, device = state.wrapper.process_group, state.wrapper.device
        used = flags.read()
        self._raise_any_problem(flags)
        state.buffers.at_backward.sync_any_new_layout(group, device, source, flags)
        if flags.totals.late:
            # The mean of (mean + late) is the mean plus the mean of the late ones.
            for index, late in self._late.items():
                cast(Tensor, state.parameters[index].grad).detach().add_(late.detach())
            yield from self._average_again()
        self._drop_unused(used)

        if flags.totals.unfrozen:
            state.take_in_unfrozen()
            self.arrivals = []
            flags_of_all = StepFlags([parameter.grad is not None for parameter in state.parameters])
            dist.all_reduce(flags_of_all.place_on(device), group=group)
            yield from self._average_again()
            self._drop_unused(flags_of_all.read())
        if not state.has_averaged:
            state.expects_late = comm.is_free_to_read(device) or flags.totals.reentrant > 0
        if flags.totals.unfrozen or not state.has_averaged:
            state.buckets.rebuild()
        if flags.totals.unfrozen:
            forget_buckets_in_hooks(state.wrapper)

    def _raise_any_problem(self, flags: StepFlags) -> None:
        ranks = self.state.wrapper.process_group.size()
        if flags.totals.stepped:
            refuse("an optimizer step inside the backward", advice="Step after backward() returns")
        if not flags.all_agree_on("unfrozen", ranks):
            names = self.state.hooks.names_of_unfrozen() or "none"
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

    def _drop_unused(self, used: list[float]) -> None:
        for parameter, ranks in zip(self.state.parameters, used, strict=True):
            if not ranks:
                parameter.grad = None

    def _average_again(self) -> Iterator[None]:
        self._send_the_rest()
        yield
        self.state.sent.clear()

    def _send(self, indices: Iterable[int]) -> None:
        sent, buckets = self.state.sent, self.state.buckets
        for index in indices:
            if index not in sent:
                if not sent:
                    _require_no_graph()
                    buckets.open()
                sent.add(index)
                buckets.send(index)

    def _send_the_rest(self) -> None:
        # The order of the first backward becomes the order of the buckets.
        self._send([*self.arrivals, *reversed(range(len(self.state.parameters)))])


def average_without_a_backward(state: WrapperState, first_active: int | None = None) -> None:
    """Average what `.grad` holds. Torch's reducer only works in a backward, so run an empty one."""

    def begin(_: Tensor) -> None:
        backward = BackwardState(state, first_active)
        backward.note_accumulation()
        backward.follow_this_task()

    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device=state.wrapper.device, requires_grad=True)
        leaf.register_hook(begin)
        leaf.backward()


def _require_no_graph() -> None:
    if torch.is_grad_enabled():  # Inside a backward, this means `create_graph`.
        advice = "Use torch.autograd.grad(create_graph=True), and backward() on the result"
        refuse("backward(create_graph=True)", "the reducer isn't differentiable", advice)
