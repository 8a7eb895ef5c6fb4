"""One running method of a protected module, and what its end must put right."""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.autograd.function import BackwardCFunction

from ..._compat.autograd import next_node_number
from ..._compat.checkpoint import (
    OUTSIDE,
    checkpoint_marker,
    has_saved_tensor_hooks,
    regions_around,
    saved_by,
)
from ..._compat.module import all_modules, own_buffers
from ..._compat.tensor import may_be_saved
from ...ops.memory import plain_address, unseen
from ..state import places_in, state_tensors
from .lost_gradients import is_from_a_first_run
from .saved_state import OwnerOf, around_users_hooks, keep_saved
from .stale_reads import watch_closures


class Call:
    """A running method. A region, to it, is the forward of a checkpoint or an autograd Function."""

    awaits_snapshot = False  # its own code may be about to use state in a region that it started
    early_replay: Any = None  # for the checkpoint that it is about to start
    early_node = 0  # the number of the next autograd node, when that replay was made

    def __init__(self, module: nn.Module, arguments: Any = ()) -> None:
        self.module, self.arguments = module, arguments
        self.output: Any = None
        self.cleanup = contextlib.ExitStack()  # closing it ends the call
        self.regions = regions_around()
        self._marker = self._first_marker = checkpoint_marker()
        self._buffers = dict(own_buffers(module))
        self._has_hooks = self.regions is not OUTSIDE and has_saved_tensor_hooks()
        # The running regions that it has started, and whether each saves tensors without hooks.
        self.started: dict[Any, bool] = {}
        self._last_ctx_size = 0
        self.first_node = next_node_number()
        self.callers: tuple[nn.Module, ...] = ()  # whose calls are around this one, outermost first

    @cached_property
    def modules(self) -> dict[nn.Module, None]:
        """Its module and all those inside, as an ordered set."""
        return dict.fromkeys(all_modules(self.module))

    def modules_in_reach(self) -> dict[nn.Module, None]:
        """Return the modules inside this call or its callers, which may pass it their closures."""
        found: dict[nn.Module, None] = {}
        for module in (*self.callers, self.module):
            if module not in found:
                found.update(dict.fromkeys(all_modules(module)))
        return found

    def wrap_callers_hooks(self, owner_of: OwnerOf) -> None:
        """Wrap any saved-tensor hooks of the user's, until the call ends."""
        if self._has_hooks and (hooks := around_users_hooks(owner_of)):
            self.cleanup.enter_context(hooks)
            self._marker = self._first_marker = checkpoint_marker()

    def began_in(self, region: Any) -> bool:
        return region is self.regions.replaying or region in self.regions.recording

    def is_in_no_new_region(self) -> bool:
        """Return True only if no region has started since the call began. This test is cheap."""
        return checkpoint_marker() == self._first_marker

    def must_follow_regions(self) -> bool:
        """Return whether a region may have started or ended, or put a closure on its `ctx`."""
        if checkpoint_marker() != self._marker:
            return True
        return bool(self.started) and self._ctx_size() != self._last_ctx_size

    def _ctx_size(self) -> int:
        """Return how many attributes the regions that it has started have now."""
        return sum(len(vars(region)) for region in self.started)

    def follow_regions(self, owner_of: OwnerOf) -> None:
        """Finish with the regions that have ended, and note those that have started."""
        if hooks := around_users_hooks(owner_of):  # the call's own code has installed some
            hooks.__exit__()  # which removes those, so that the end of their block removes these
            hooks.__enter__()
        self._marker = checkpoint_marker()
        running = [region for region in regions_around().recording if not self.began_in(region)]
        for region in [region for region in self.started if region not in running]:
            _end_first_run(region)
            watch_closures(region, self.modules_in_reach, owner_of)
            if self.started.pop(region):
                keep_saved(saved_by(region), owner_of)
        for region in running:
            watch_closures(region, self.modules_in_reach, owner_of)
            # A non-reentrant checkpoint saves its inputs before it installs its own hooks.
            has_hooks = isinstance(region, BackwardCFunction) and has_saved_tensor_hooks()
            is_outermost = region is running[-1]
            self.started.setdefault(region, is_outermost and not (self._has_hooks or has_hooks))
        self.awaits_snapshot, self._last_ctx_size = bool(running), self._ctx_size()

    def end(self, owner_of: OwnerOf, is_outermost: bool) -> None:
        if self.started:
            self.follow_regions(owner_of)
        for region in self.regions.recording if is_outermost else ():
            _end_first_run(region)
        if is_grad_enabled() and (new := self._new_buffers()):
            self._unshare(new)

    def _new_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in own_buffers(self.module).items()
            if buffer is not None and buffer is not self._buffers.get(name)
            if not (buffer.requires_grad or is_from_a_first_run(buffer))
            if plain_address(buffer) and may_be_saved(buffer)
        }

    @unseen()
    def _unshare(self, buffers: dict[str, Tensor]) -> None:
        """Copy the buffers that only autograd shares. It saved them before they were assigned."""
        others = state_tensors(all_modules(self.module))
        others.update(places_in((self.arguments, self.output, self._buffers)))
        addresses = list(map(plain_address, others.values()))
        for name, buffer in buffers.items():
            if addresses.count(plain_address(buffer)) == 1 and buffer.grad is None:
                own_buffers(self.module)[name] = buffer.clone()


def _end_first_run(region: Any) -> None:
    replay = vars(region).get("_ddpnorm_replay")
    if replay is not None and isinstance(region, BackwardCFunction):
        replay.gradient_check.end_first_run()
