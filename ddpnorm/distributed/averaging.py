"""Notices every backward that reaches a wrapper.

Stock DDP arms its reducer in the forward, for one backward that must touch each parameter once.
Here the backward arms it: hooks on the outputs and the parameters open a `Round`.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import compiler, engine
from .._compat import ddp as compat
from .._compat.tracers import is_watched
from . import backward_order, synchronised
from .attendance import Attendance
from .buffers import BufferSync, count_as_idle
from .containers import find_tensors
from .groups import ids_of
from .refusals import refuse
from .roster import Roster
from .rounds import Round
from .synchronised import is_synchronised
from .ties import tie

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

    def __init__(self, wrapper: Any, buckets: compat.Buckets) -> None:
        # Hooks keep this object alive, and the wrapper's death removes them.
        self.wrapper = weakref.proxy(wrapper)
        self._wrapper_if_alive = weakref.ref(wrapper)  # The collector may run at any moment.
        self.serial_number = next(_serial_numbers)
        self.buffers = BufferSync(wrapper.module)
        self.attendance: Attendance | None = None  # Inside `join`.

        self.sent: set[int] = set()  # Indices of the gradients that the reducer is working on.
        self.has_averaged = self.replaced = self._retired = False
        self.reuses_gradients = False
        self.forward_syncing = True
        self.overrides_no_sync = False  # That of a forward which has already run.
        self.input_has_history = False
        self.forwards = 0  # Since the last average.
        self._had_synchronised = False  # In any of those.
        self.were_in_eval: set[int] = set()  # The `id`s of modules, since the last sync.
        self.no_sync_graphs: weakref.WeakSet[object] = weakref.WeakSet()
        # Whether each backward waits to hear of late gradients. The same on every rank.
        self.expects_late = True
        self.has_seen_restricted = False  # A `backward(inputs=...)`.

        self._round: Round | None = None
        self._lock = threading.Lock()  # Each device's thread runs its own hooks, at the same time.
        # What `_reach_parameter` may note, and where, before the round has to attend to it.
        self._task, self._allowance = engine.NO_TASK, 0
        self._arrivals: list[int] = []
        compiler.leave_frame_uncompiled(Averager._reach_parameter)
        self._adopt(buckets)

        # A wrapper that awaits garbage collection must not talk, since it dies at a different
        # time on each rank. Its next forward, if it has one, puts it back to work.
        for other in _averagers:
            other.replaced |= self.roster.covers([*other.parameters, *other.roster.frozen])
        _averagers.add(self)
        weakref.finalize(wrapper, self.retire)

    @property
    def priority(self) -> tuple[int, ...]:
        # Ranks build their wrappers in one order, but needn't call them in one order.
        return (self.has_averaged, self.serial_number)

    @property
    def ties_outputs(self) -> bool:
        return self.has_seen_restricted or self.wrapper._expects_unused

    def is_training(self) -> bool:
        return not self.replaced and self.roster.is_training()

    def before_forward(self, inputs: object) -> None:
        if self._retired:
            return
        modules = compat.all_modules(self.wrapper.module)
        self.roster.require_known(modules)
        self.roster.watch(self._hook_for)
        self.replaced = False
        # Read it now: Lightning changes it while the module runs.
        self.forward_syncing = self.wrapper.require_backward_grad_sync
        has_history = any(tensor.grad_fn is not None for tensor in find_tensors(inputs))
        self.input_has_history = has_history or (self.forwards > 0 and self.input_has_history)
        had_synchronised = self.forwards > 0 and self._had_synchronised
        self._had_synchronised = had_synchronised or any(map(is_synchronised, modules))
        self.forwards += 1
        self.were_in_eval.update(id(module) for module in modules if not module.training)

    def after_forward(self, outputs: object) -> object:
        """Hook the outputs, so that a rank that uses no parameter at all still takes part."""
        if not self.is_training():
            return outputs
        hook = partial(_reach_output, weakref.ref(self), self.forward_syncing)
        if not self.forward_syncing:
            self.no_sync_graphs.add(hook)
        self._hook_outputs(outputs, hook)
        if self.ties_outputs and not is_watched():
            everything = [*self.parameters, *self.roster.frozen]
            outputs = tie(outputs, everything, self.wrapper._clones_outputs())
            self._hook_outputs(outputs, hook)
        return outputs

    def forget_failed_backward(self) -> None:
        if self._round is not None and not self._round.is_pending():
            self._round.drop_bridges()
            self._round = None

    def current_round(self) -> Round | None:
        """This wrapper's part in the running backward, or None if that stays local."""
        if self.replaced or not self.wrapper.require_backward_grad_sync:
            return None
        if compat.in_compiled_autograd():
            refuse("compiled autograd")
        with self._lock:
            self.forget_failed_backward()
            if self._round is None:
                if not self.is_training():
                    return None
                self._round = Round(self)
            self._round.follow_this_task()
            return self._round

    def may_overlap(self) -> bool:
        """Whether nothing else in this backward can make a collective.

        Which parameters a rank uses decides when its buckets fill, so any other collective might
        come before a bucket on one rank and after it on the next. Ranks needn't agree on the
        answer: the buckets come in the same order either way.
        """
        # On several devices, each one's thread runs its own hooks.
        if not self.has_averaged or self.attendance or self.wrapper.is_multi_device_module:
            return False
        if self.wrapper.always_overlap:
            return True
        others = [other for other in _averagers if not other.replaced]
        if any(other.priority > self.priority and other.is_training() for other in others):
            return False
        if self.input_has_history or synchronised.outside_layers:
            return False
        return not any(other._has_synchronised() for other in others)

    def syncs_buffers(self) -> bool:
        return self.wrapper.broadcast_buffers and self.wrapper.process_group.size() > 1

    def survey_buffers(self, modules: list[nn.Module]) -> None:
        ignored = ids_of(self.wrapper.module, self.wrapper.parameters_to_ignore)
        self.buffers.survey(modules if self.syncs_buffers() else [], ignored, self.were_in_eval)
        self.were_in_eval = set()

    def sync_buffers_alone(self) -> None:
        """Outside a backward."""
        if self.syncs_buffers():
            self.survey_buffers(compat.all_modules(self.wrapper.module))
            self.buffers.sync_after_checking(self.wrapper.process_group, self.wrapper.device)

    def take_in_thawed(self) -> None:
        """Rebuild the reducer. What is frozen for now stays in it, since it may be thawed again."""
        frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            self.roster.unwatch()
            self._adopt(self.wrapper._new_buckets())
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)

    def average_as_joined(self, first_active: int) -> None:
        """The reducer only works inside a backward, so run an empty one."""
        # These have gone on without this rank, and hold all that it gave them.
        count_as_idle(filter(is_synchronised, self.wrapper.modules()))

        def open_round(_grad: Tensor) -> None:
            Round(self, first_active).follow_this_task()

        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=self.wrapper.device, requires_grad=True)
            leaf.register_hook(open_round)
            leaf.backward()

    def retire(self) -> None:
        self.replaced = self._retired = True
        self.roster.unwatch()

    def _has_synchronised(self) -> bool:
        if self.forwards:  # Looking again in the backward, with cold caches, is slow.
            return self._had_synchronised
        wrapper = self._wrapper_if_alive()
        return wrapper is not None and any(map(is_synchronised, compat.all_modules(wrapper.module)))

    def _adopt(self, buckets: compat.Buckets) -> None:
        self.buckets, self.parameters = buckets, buckets.parameters
        self._sizes = [parameter.nbytes for parameter in self.parameters]
        self.roster = Roster(self.wrapper, self.parameters)
        self.roster.watch(self._hook_for)

    def _hook_for(self, index: int) -> Callable[..., Any]:
        is_listed = index < len(self.parameters)
        return partial(self._reach_parameter, index) if is_listed else self._reach_thawed

    @staticmethod
    def _hook_outputs(outputs: object, hook: Callable[..., None]) -> None:
        for output in find_tensors(outputs):
            # Editing a view in place drops the view's node from the graph, but not its base's.
            for tensor in (output, compat.view_base(output)):
                if tensor is not None and tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(hook)

    def _reach_parameter(self, index: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Runs just before each accumulation, with cold caches, so most calls only take a note."""
        if grads[0] is None:
            return None
        if self._allowance > 0 and self._task == engine.current_task() and index not in self.sent:
            self._allowance -= self._sizes[index]
            self._arrivals.append(index)
            return None
        return self._attend_to(index, grads[0])

    @compiler.not_compiled
    def _attend_to(self, index: int, grad: Tensor) -> tuple[None] | None:
        if self.attendance:
            self.attendance.note_accumulation(self.parameters)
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

    @compiler.not_compiled
    def _reach_thawed(self, _grads: object) -> None:
        if round_ := self.current_round():
            round_.note_accumulation()


@compiler.not_compiled
def _reach_output(averager_ref: weakref.ref[Averager], syncing: bool, _grads: object) -> None:
    if torch.is_grad_enabled():  # `create_graph`, whose nodes may lead to synchronized layers
        backward_order.restore_after_this_backward()
    if (averager := averager_ref()) and (round_ := averager.current_round()):
        round_.reach_output(syncing or averager.overrides_no_sync)
