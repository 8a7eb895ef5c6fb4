"""When a wrapper syncs which buffers. docs/internals.md describes the schedule."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Container, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..._compat.distributed import broadcast_from_last
from ..._compat.module import all_modules, own_buffers
from .. import comm, held_buffers
from ..buffer_packs import EVERY_ROLE, RULED, Role, find_packs
from ..buffer_pooling import count_as_idle
from ..buffer_rules import hiding, note_zeroing, reset_baselines, rules_of
from ..buffers import BufferSync
from ..replicas import ids_of
from ..step_flags import Flags, StepFlags
from ..sync_layers import group_of, is_synchronized

# How often each group's wrappers have been built or have averaged. All its ranks agree on that, so
# the count at a wrapper's latest such *turn* tells it from the others.
_turns: collections.Counter[str] = collections.Counter()


@contextlib.contextmanager
def first_broadcast(model: nn.Module) -> Iterator[None]:
    """Surround the constructor, which gives every rank the first one's buffers."""
    modules = all_modules(model)
    held_buffers.release(model)
    with hiding(modules, ["local"]):
        yield
    for module in modules:
        reset_baselines(module, rules_of(module))


class BufferSchedule:
    """Syncs all buffers when a backward ends, and those of `Role.OTHER` again in a forward."""

    def __init__(self, wrapper: TorchDDP) -> None:
        self._wrapper = wrapper
        self.at_backward = BufferSync(wrapper.process_group, wrapper.device, holds=True)
        self._at_forward = BufferSync(wrapper.process_group, wrapper.device)
        self._in_eval: set[int] = set()  # modules, by `id`, in any forward since the last sync
        self._may_have_rules = True
        self._turn = 0  # It is 0 if a forward has nothing to broadcast.
        count_as_idle(all_modules(wrapper.module))

    def note_construction(self) -> None:
        modules = all_modules(self._wrapper.module)
        self._take_turn(bool(find_packs(modules, self._ignored(), self._roles() & {Role.OTHER})))

    def note_modes(self, modules: list[nn.Module]) -> None:
        self._in_eval.update(id(module) for module in modules if not module.training)

    def collect(self, modules: list[nn.Module], has_joined: bool = False) -> None:
        """Find what the end of a backward is to sync."""
        in_eval, self._in_eval = self._in_eval, set()
        self.at_backward.collect(modules, self._ignored(), self._roles(), in_eval, has_joined)

    def note_sync(self) -> None:
        self._may_have_rules = any(map(self.at_backward.has_agreed_on, RULED))
        self._take_turn(self.at_backward.has_agreed_on(Role.OTHER))
        self._wrapper.require_forward_param_sync = True

    def sync_without_a_backward(self) -> None:
        wrapper, modules = self._wrapper, all_modules(self._wrapper.module)
        if self._roles() and (wrapper.broadcast_buffers or any(map(rules_of, modules))):
            self.collect(modules)
            self.at_backward.sync_after_checking()
            self.note_sync()

    def is_broadcast_due(self) -> bool:
        wrapper = self._wrapper
        is_due = self._turn > 0 and wrapper.require_forward_param_sync and wrapper.broadcast_buffers
        return is_due and wrapper.module.training and torch.is_grad_enabled()

    def broadcast(self, source: int) -> None:
        """Give every rank the present values of `source`, for the buffers of `Role.OTHER`."""
        wrapper, buffers = self._wrapper, self._at_forward
        wrapper.require_forward_param_sync = False
        buffers.collect(all_modules(wrapper.module), self._ignored(), {Role.OTHER})
        # A forward has no count of forwards to compare, so that field carries the turn.
        flags = StepFlags([], Flags(forwards=self._turn, **buffers.layout_flags()))
        buffers.sync(source, flags)
        if comm.is_free_to_read(wrapper.device) or flags.has_news():
            flags.read()
            if not flags.all_agree_on("forwards", wrapper.process_group.size()):
                raise RuntimeError(
                    "the ranks have called different wrappers, whose forwards broadcast buffers. "
                    "Call them in one order, or give those buffers a rule with "
                    "ddpnorm.register_buffer_sync."
                )
            buffers.sync_any_new_layout(source, flags)

    def before_forward(self) -> None:
        held_buffers.release(self._wrapper.module)
        if self._may_have_rules:
            note_zeroing(all_modules(self._wrapper.module))

    def end_join(self, has_joined: bool) -> None:
        """Give every rank the model of the last to finish, but with the ruled buffers of all."""
        wrapper, group = self._wrapper, self._wrapper.process_group
        modules = all_modules(wrapper.module)
        held_buffers.release(wrapper.module)
        with hiding(modules):
            last = broadcast_from_last(wrapper, is_candidate=not has_joined)
            for layer in () if wrapper.broadcast_buffers else modules:
                if group_of(layer) is group and is_synchronized(layer):
                    for buffer in own_buffers(layer).values():
                        if buffer is not None:
                            dist.broadcast(buffer, group=group, group_src=last)
        if any(map(rules_of, modules)):
            ruled = BufferSync(group, wrapper.device)
            ruled.collect(modules, self._ignored(), self._roles() & RULED, has_joined=has_joined)
            ruled.sync_after_checking(last)

    def _take_turn(self, has_other_buffers: bool) -> None:
        name = self._wrapper.process_group.group_name
        _turns[name] += 1
        self._turn = _turns[name] if has_other_buffers else 0

    def _roles(self) -> frozenset[Role]:
        if self._wrapper.process_group.size() == 1:
            return frozenset()
        return EVERY_ROLE if self._wrapper.broadcast_buffers else RULED

    def _ignored(self) -> Container[int]:
        return ids_of(self._wrapper.module, self._wrapper.parameters_to_ignore)
