"""Averages one wrapper's gradients in every backward that reaches it.

Stock DDP arms its reducer in the forward, for one backward that must touch each parameter once.
Here the backward arms it: hooks on the outputs and the parameters open a `_Round`, gradients go
out as they arrive where that is safe, and the rest go when the backward ends.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from .._compat import compiler, engine
from .._compat import ddp as compat
from .backward import running_backward
from .buffers import Buffers
from .containers import find_tensors
from .groups import rank_local_ids

_averagers: weakref.WeakSet[Averager] = weakref.WeakSet()
_serial_numbers = itertools.count()
_FIRST_BUCKET_BYTES = 1 << 20  # The reducer's default, small so that the traffic starts early.


def averagers_of(parameters: list[nn.Parameter]) -> list[Averager]:
    """Those in charge of any of these parameters, in the same order on every rank."""
    wanted = set(parameters)
    found = [a for a in _averagers if not a.replaced and not wanted.isdisjoint(a.parameters)]
    return sorted(found, key=lambda averager: averager.priority, reverse=True)


class Averager:
    """What a wrapper remembers from one backward to the next."""

    def __init__(self, wrapper: DistributedDataParallel, buckets: compat.Buckets) -> None:
        # Hooks keep this object alive, and the wrapper's death removes them.
        self.wrapper = cast(DistributedDataParallel, weakref.proxy(wrapper))
        self.buckets = buckets
        self.parameters = buckets.parameters
        self._known = {*map(id, self.parameters), *rank_local_ids([wrapper.module])}
        self.serial_number = next(_serial_numbers)

        self.sent: set[int] = set()  # Indices of the gradients that the reducer is working on.
        self.has_averaged = False
        self.replaced = False
        self.reuses_gradients = False
        self.forward_syncing = True
        self.input_has_history = False
        self.has_run_forward = False  # Since the last average.
        self.were_in_eval: set[int] = set()  # The `id`s of modules, since the last sync.
        self.no_sync_graphs: weakref.WeakSet[object] = weakref.WeakSet()
        # Whether each backward waits to hear of late gradients. The same on every rank.
        self.expects_late = True

        # A wrapper that awaits garbage collection must not talk, since it dies at a different
        # time on each rank. Its next forward, if it has one, puts it back to work.
        mine = set(self.parameters)
        for other in _averagers:
            other.replaced |= mine.issuperset(other.parameters)
        _averagers.add(self)

        # What `_reach_parameter` may note, and where, before the round has to attend to it.
        self._task, self._allowance = engine.NO_TASK, 0
        self._arrivals: list[int] = []
        self._sizes = [parameter.nbytes for parameter in self.parameters]
        compiler.leave_frame_uncompiled(Averager._reach_parameter)

        # A parameter only has a weak reference to its accumulator, where the hooks live.
        self.accumulators = [get_gradient_edge(p).node for p in self.parameters]
        self._hooks = [
            node.register_prehook(partial(self._reach_parameter, index))
            for index, node in enumerate(self.accumulators)
        ]
        weakref.finalize(wrapper, self._retire)

    @property
    def priority(self) -> tuple[int, ...]:
        # Ranks build their wrappers in one order, but needn't call them in one order.
        return (self.has_averaged, self.serial_number)

    def is_training(self) -> bool:
        return not self.replaced and any(p.requires_grad for p in self.parameters)

    def before_forward(self, inputs: object) -> None:
        modules = compat.all_modules(self.wrapper.module)
        self.require_known_parameters(modules)
        self.replaced = False
        # Read it now: Lightning changes it while the module runs.
        self.forward_syncing = self.wrapper.require_backward_grad_sync
        if not self.has_run_forward:
            self.has_run_forward, self.input_has_history = True, False
        self.input_has_history |= any(t.grad_fn is not None for t in find_tensors(inputs))
        self.were_in_eval.update(id(module) for module in modules if not module.training)

    def after_forward(self, outputs: object) -> None:
        """Hook the outputs, so that a rank that uses no parameter at all still takes part."""
        if not self.is_training():
            return
        hook = partial(_reach_output, weakref.ref(self), self.forward_syncing)
        if not self.forward_syncing:
            self.no_sync_graphs.add(hook)
        for output in find_tensors(outputs):
            # Editing a view in place drops the view's node from the graph, but not its base's.
            for tensor in (output, compat.view_base(output)):
                if tensor is not None and tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(hook)

    def require_known_parameters(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for parameter in compat.own_parameters(module):
                # `functional_call` puts plain tensors here, whose gradients flow to the originals.
                if id(parameter) in self._known or not isinstance(parameter, nn.Parameter):
                    continue
                if parameter.requires_grad:
                    names = {p: name for name, p in self.wrapper.module.named_parameters()}
                    raise RuntimeError(
                        f"{names[parameter]} was frozen or absent when its module was wrapped, so "
                        "its gradient would not be averaged. Wrap the module again, or wrap it "
                        "first and freeze it afterwards."
                    )

    def sync_buffers(self, counts: Tensor | None = None) -> None:
        """Also sums `counts` over ranks, in the same message where it can."""
        wrapper = self.wrapper
        if wrapper.broadcast_buffers and wrapper.process_group.size() > 1:
            buffers = Buffers(wrapper.module, self.were_in_eval)
            buffers.sync(wrapper.process_group, wrapper.device, counts)
        elif counts is not None:
            dist.all_reduce(counts, group=wrapper.process_group)
        self.were_in_eval.clear()

    def current_round(self) -> _Round | None:
        """This wrapper's part in the running backward, or None if that stays local."""
        if self.replaced or not self.wrapper.require_backward_grad_sync:
            return None
        if compat.in_compiled_autograd():
            compat.refuse("compiled autograd", "it moves hooks away from their accumulations")
        rounds = running_backward().jobs
        if self not in rounds:
            if not self.is_training():
                return None
            rounds[self] = _Round(self)
        return rounds[self]

    def _reach_parameter(self, index: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Runs just before each accumulation, with cold caches, so most calls only take a note."""
        if self._allowance > 0 and self._task == engine.current_task() and index not in self.sent:
            self._allowance -= self._sizes[index]
            self._arrivals.append(index)
            return None
        return self._attend_to(index, grads[0])

    @compiler.not_compiled
    def _attend_to(self, index: int, grad: Tensor | None) -> tuple[None] | None:
        round_ = self.current_round()
        if round_ is None:
            return None
        if index in self.sent:
            round_.set_aside(index, grad)
            return (None,)
        round_.reach_parameter(index)
        self._task, self._arrivals = engine.current_task(), round_.arrivals
        # Sending in batches is cheaper, and delays a bucket by at most a quarter of its size.
        batch_bytes = self.wrapper.bucket_bytes_cap // 4
        if not self.sent:
            batch_bytes = min(batch_bytes, _FIRST_BUCKET_BYTES)
        self._allowance = batch_bytes - self._sizes[index]
        return None

    def _retire(self) -> None:
        self.replaced = True
        for hook in self._hooks:
            hook.remove()


@compiler.not_compiled
def _reach_output(averager_ref: weakref.ref[Averager], syncing: bool, _grads: object) -> None:
    if (averager := averager_ref()) and (round_ := averager.current_round()):
        round_.reach_output(syncing)


class _Round:
    """One wrapper's part in one backward."""

    def __init__(self, averager: Averager) -> None:
        if averager.sent:
            raise RuntimeError(
                "an earlier backward failed while its gradients were being averaged, so the ranks "
                "may be out of step. Wrap the module again on every rank, or restart."
            )
        self.averager = averager
        self.priority = averager.priority
        self.task = engine.current_task()
        self.accumulates = False  # Stays False in `autograd.grad`.
        self.reentrant = False
        self.forwards_syncing: set[bool] = set()
        self.arrivals: list[int] = []
        self.considered = 0  # How many of the arrivals have had their chance to go early.
        self.late: dict[int, Tensor] = {}

    def reach_output(self, syncing: bool) -> None:
        self.forwards_syncing.add(syncing)
        if not self.accumulates:
            self.accumulates = engine.task_accumulates_into(self.averager.accumulators)

    def reach_parameter(self, index: int) -> None:
        """Note a gradient that is about to be accumulated, and send those that have been."""
        averager = self.averager
        self.accumulates = True
        self.reentrant |= engine.current_task() != self.task
        if index in self.arrivals or (self.reentrant and not averager.expects_late):
            averager.reuses_gradients = True
        # Until an output says otherwise, this may be the backward of a forward under `no_sync`.
        will_average = True in self.forwards_syncing or not averager.no_sync_graphs
        if will_average and not averager.reuses_gradients and self.may_overlap:
            ready = self.arrivals[self.considered :]
            self._send(i for i in ready if averager.parameters[i].grad is not None)
            self.considered = len(self.arrivals)
        self.arrivals.append(index)

    def set_aside(self, index: int, grad: Tensor | None) -> None:
        """Keep a gradient that reentrant checkpointing delivered while `.grad` was in flight."""
        if grad is None or not self.averager.parameters[index].requires_grad:
            return
        self.averager.reuses_gradients = True
        if not self.averager.expects_late:
            raise RuntimeError(
                "a parameter whose gradient was already being averaged got another one from a "
                "reentrant checkpoint. Pass use_reentrant=False, or checkpoint from the wrapper's "
                "first backward on."
            )
        self.late[index] = self.late[index] + grad if index in self.late else grad

    @cached_property
    def may_overlap(self) -> bool:
        """Whether nothing else in this backward can make a collective.

        Which parameters a rank uses decides when its buckets fill, so any other collective might
        come before a bucket on one rank and after it on the next. Ranks needn't agree on the
        answer: the buckets come in the same order either way.
        """
        averager = self.averager
        if not averager.has_averaged or averager.input_has_history:
            return False
        if averager.wrapper.is_multi_device_module:  # Each device's thread runs its own hooks.
            return False
        others = list(_averagers)
        if any(other.priority > self.priority and other.is_training() for other in others):
            return False
        return not any(_has_synchronised_layer(a.wrapper.module) for a in others if not a.replaced)

    def finish(self) -> Iterator[None]:
        if not self.accumulates or self.forwards_syncing == {False}:
            return
        averager, parameters = self.averager, self.averager.parameters
        averager.require_known_parameters(compat.all_modules(averager.wrapper.module))
        averager.reuses_gradients |= len(set(self.arrivals)) < len(self.arrivals)
        has_grad = [parameter.grad is not None for parameter in parameters]
        self._send_the_rest()
        # A hook may chain further collectives from other threads, so let those finish first.
        if compat.has_python_comm_hook(averager.wrapper):
            yield
        device = averager.wrapper.device
        flags = _flags_on(device, has_grad, bool(self.late), self.reentrant)
        averager.sync_buffers(flags)
        yield  # The reducer waits for its buckets and writes the means.
        averager.sent.clear()

        # On a GPU, reading makes the host wait for the whole backward, so only read for a reason.
        if averager.expects_late or not all(has_grad):
            *used, any_late, any_reentrant = flags.tolist()
            if any_late:
                yield from self._average_late_gradients()
            for parameter, ranks in zip(parameters, used, strict=True):
                if not ranks:
                    parameter.grad = None
            if not averager.has_averaged:
                averager.expects_late = _is_free_to_read(device) or bool(any_reentrant)
                averager.buckets.rebuild()
        averager.has_averaged, averager.has_run_forward = True, False

    def _send(self, indices: Iterable[int]) -> None:
        sent, buckets = self.averager.sent, self.averager.buckets
        for index in indices:
            if index not in sent:
                if not sent:
                    buckets.open()
                sent.add(index)
                buckets.send(index)

    def _send_the_rest(self) -> None:
        # The order of the first round becomes the order of the buckets.
        self._send([*self.arrivals, *reversed(range(len(self.averager.parameters)))])

    def _average_late_gradients(self) -> Iterator[None]:
        # The mean of (mean + late) is the mean plus the mean of the late ones.
        for index, late in self.late.items():
            grad = self.averager.parameters[index].grad
            assert grad is not None
            grad.detach().add_(late.detach())
        self._send_the_rest()
        yield
        self.averager.sent.clear()


def _flags_on(device: torch.device, has_grad: list[bool], *others: bool) -> Tensor:
    """The usual flags are written by the device itself, so that a CUDA graph can capture them."""
    if all(has_grad) and not any(others):
        flags = torch.ones(len(has_grad) + len(others), dtype=torch.float64, device=device)
        flags[len(has_grad) :].zero_()
        return flags
    flags = torch.tensor([*has_grad, *others], dtype=torch.float64, device="cpu")
    return flags.to(device, non_blocking=True)


def _has_synchronised_layer(model: nn.Module) -> bool:
    return any(
        getattr(module, "sync", False) or isinstance(module, nn.SyncBatchNorm)
        for module in compat.all_modules(model)
        if "running_mean" in compat.own_buffers(module)
    )


def _is_free_to_read(device: torch.device) -> bool:
    return device.type == "cpu"
