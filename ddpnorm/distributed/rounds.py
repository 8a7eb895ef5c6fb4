"""One wrapper's part in one backward.

Gradients go out as they arrive where that is safe, and the rest go when the backward ends. Then the
ranks sum a `Tally`, and mend or report whatever was unusual on any of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._compat import ddp as compat
from .._compat import engine
from .._compat.tensors import version
from . import late_errors
from .backward import Job
from .refusals import refuse
from .tally import Tally, checksum


class Round(Job):
    """`first_active` is given on a rank that has joined, which has no backward of its own."""

    def __init__(self, averager: Any, first_active: int | None = None) -> None:
        if averager.sent:
            raise RuntimeError(
                "an earlier backward failed while its gradients were being averaged, so the ranks "
                "may be out of step. Wrap the module again on every rank, or restart."
            )
        super().__init__()
        self.averager = averager
        self.priority = averager.priority
        self.arrivals: list[int] = []
        self._first_active = first_active
        self._accumulates = first_active is not None  # Stays False in `autograd.grad`.
        self._reentrant = self._restricted = False
        self._forwards_syncing: set[bool] = set()
        self._considered = 0  # How many of the arrivals have had their chance to go early.
        self._late: dict[int, Tensor] = {}
        hooked = filter(compat.has_accumulation_hooks, averager.parameters)
        self._versions = [(parameter, version(parameter)) for parameter in hooked]

    def reach_output(self, syncing: bool) -> None:
        self._forwards_syncing.add(syncing)
        if not self._accumulates and engine.task_accumulates_into(
            self.averager.roster.accumulators()
        ):
            self.note_accumulation()

    def note_accumulation(self) -> None:
        self._accumulates = True
        self._restricted |= engine.task_is_restricted()

    def reach_parameter(self, index: int) -> None:
        """Note a gradient that is about to be accumulated, and send those that have been."""
        averager = self.averager
        self.note_accumulation()
        self._reentrant |= engine.current_task() != self.first_task
        if index in self.arrivals or (self._reentrant and not averager.expects_late):
            averager.reuses_gradients = True
        # Until an output says otherwise, this may be the backward of a forward under `no_sync`.
        will_average = True in self._forwards_syncing or not averager.no_sync_graphs
        if will_average and not averager.reuses_gradients and self._may_overlap:
            ready = self.arrivals[self._considered :]
            self._send(i for i in ready if averager.parameters[i].grad is not None)
            self._considered = len(self.arrivals)
        self.arrivals.append(index)

    def set_aside(self, index: int, grad: Tensor) -> None:
        """Keep a gradient that reentrant checkpointing delivered while `.grad` was in flight."""
        if not self.averager.parameters[index].requires_grad:
            return
        self.averager.reuses_gradients = True
        if not self.averager.expects_late:
            raise RuntimeError(
                "a parameter whose gradient was already being averaged got another one from a "
                "reentrant checkpoint. Pass use_reentrant=False, or checkpoint from the wrapper's "
                "first backward on."
            )
        self._late[index] = self._late[index] + grad if index in self._late else grad

    def finish(self) -> Iterator[None]:
        if not self._accumulates or self._forwards_syncing == {False}:
            return
        averager, wrapper = self.averager, self.averager.wrapper
        modules = compat.all_modules(wrapper.module)
        averager.roster.require_known(modules)
        averager.reuses_gradients |= len(set(self.arrivals)) < len(self.arrivals)
        thawed, source = averager.roster.thawed(), 0
        if attendance := averager.attendance:
            joined = self._first_active is not None
            source = attendance.announce() if self._first_active is None else self._first_active
            attendance.prepare(averager.parameters, list(thawed.values()), joined)

        averager.survey_buffers(modules)
        tally = self._tally(thawed)
        self._send_the_rest()
        # A hook may chain further collectives from other threads, so let those finish first.
        if wrapper._has_python_comm_hook():
            yield
        # In the pause, the reducer waits for its buckets and writes the means.
        group = wrapper.process_group
        yield from averager.buffers.sync_with_a_pause(group, wrapper.device, source, tally)
        averager.sent.clear()
        averager.forwards = 0

        # On a GPU, reading makes the host wait for the whole backward, so only read for a reason.
        if averager.expects_late or tally.has_news():
            yield from self._act_on(tally, source)
        averager.has_averaged = True
        if attendance:
            attendance.note_average(averager.parameters)

    @cached_property
    def _may_overlap(self) -> bool:
        return self.averager.may_overlap()

    def _tally(self, thawed: dict[int, Tensor]) -> Tally:
        averager, parameters = self.averager, self.averager.parameters
        used = [parameter.grad is not None for parameter in parameters]
        was_cleared = any(not used[i] and parameters[i].requires_grad for i in self.arrivals)
        is_new = self._restricted and not averager.ties_outputs and not averager.attendance
        averager.has_seen_restricted |= self._restricted
        layout = averager.buffers.new_layout()
        return Tally(
            used,
            late=bool(self._late),
            reentrant=self._reentrant,
            stepped=was_cleared or any(version(p) != before for p, before in self._versions),
            restricted=is_new,
            forwards=averager.forwards,
            thawed=checksum(list(thawed)) if thawed else 0,
            new_layout=layout is not None,
            layout=0 if layout is None else checksum(layout),
        )

    def _act_on(self, tally: Tally, source: int) -> Iterator[None]:
        averager, group, device = (
            self.averager,
            self.averager.wrapper.process_group,
            self.averager.wrapper.device,
        )
        used = tally.read()
        self._raise_any_problem(tally)
        if tally["new_layout"]:
            averager.buffers.adopt_layout(group, device, tally)
            averager.buffers.sync(group, device, source)
        if tally["late"]:
            # The mean of (mean + late) is the mean plus the mean of the late ones.
            for index, late in self._late.items():
                averager.parameters[index].grad.detach().add_(late.detach())
            yield from self._average_again()
        self._drop_unused(used)

        if tally["thawed"]:
            averager.take_in_thawed()
            self.arrivals = []
            tally_of_all = Tally([parameter.grad is not None for parameter in averager.parameters])
            torch.distributed.all_reduce(tally_of_all.place_on(device), group=group)
            yield from self._average_again()
            self._drop_unused(tally_of_all.read())
        if not averager.has_averaged:
            averager.expects_late = late_errors.is_free_to_read(device) or bool(tally["reentrant"])
        if tally["thawed"] or not averager.has_averaged:
            averager.buckets.rebuild()

    def _raise_any_problem(self, tally: Tally) -> None:
        ranks = self.averager.wrapper.process_group.size()
        if tally["stepped"]:
            refuse("an optimiser step inside the backward", advice="Step after backward() returns")
        if not tally.agrees("thawed", ranks):
            names = self.averager.roster.names_of_thawed() or "none"
            raise RuntimeError(
                "expected all ranks to thaw the same parameters at the same step, but they differ. "
                f"This rank thawed: {names}."
            )
        if tally["restricted"] and not tally.agrees("forwards", ranks):
            raise RuntimeError(
                "the ranks have run different numbers of forwards, so one seems to have missed a "
                "backward(inputs=...) by using none of those parameters. Wrap the module with "
                "find_unused_parameters=True."
            )

    def _drop_unused(self, used: list[float]) -> None:
        for parameter, ranks in zip(self.averager.parameters, used, strict=True):
            if not ranks:
                parameter.grad = None

    def _average_again(self) -> Iterator[None]:
        self._send_the_rest()
        yield
        self.averager.sent.clear()

    def _send(self, indices: Iterable[int]) -> None:
        sent, buckets = self.averager.sent, self.averager.buckets
        for index in indices:
            if index not in sent:
                if not sent:
                    _require_no_graph()
                    buckets.open()
                sent.add(index)
                buckets.send(index)

    def _send_the_rest(self) -> None:
        # The order of the first round becomes the order of the buckets.
        self._send([*self.arrivals, *reversed(range(len(self.averager.parameters)))])


def _require_no_graph() -> None:
    if torch.is_grad_enabled():  # Inside a backward, this means `create_graph`.
        advice = "Use torch.autograd.grad(create_graph=True), and backward() on the result"
        refuse("backward(create_graph=True)", "the reducer isn't differentiable", advice)
