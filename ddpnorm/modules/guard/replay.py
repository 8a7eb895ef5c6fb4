"""Makes a checkpoint recompute protected modules on copies of the state that its first run saw.

When a first run first touches a module, the module goes into that checkpoint's snapshot, and the
function that the checkpoint will recompute is wrapped so that it runs with the snapshot installed.
A checkpoint that a call starts can also use state without touching a module: it may read a plain
attribute, or a tensor in its closure.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from ..._compat.autograd import next_node_number
from ..._compat.checkpoint import (
    call_if_freed,
    find_regions,
    may_be_in_checkpoint,
    recomputed_function,
    replace_recomputed,
    warn_if_checkpoints_are_hidden,
)
from ..._compat.modes import without_function_modes
from ..._compat.module import (
    all_modules,
    children_of,
    forward_pre_hooks,
    has_forward_hooks,
    own_buffers,
)
from ...distributed.sync_layers import GUARD
from ...ops.memory import plain_address, unseen
from ..snapshot import FreedSnapshot, Snapshot
from . import opaque
from .attributes import Attributes, attributes_of, replayed
from .call import Call
from .late_writes import install
from .lost_gradients import GradientCheck
from .mode import StateMode, active_mode
from .stale_reads import refusal_of_unseen_writes


class _Replay:
    """Takes the place of the function that a checkpoint recomputes."""

    function: Callable[..., Any]
    is_late = False  # the caller may have changed a list or a generator before its snapshot

    def __init__(self, is_reentrant: bool = False) -> None:
        self.snapshot, self.gradient_check = Snapshot(), GradientCheck(is_reentrant)
        self.caller: nn.Module | None = None  # whose method started the checkpoint
        self._outer_callers: tuple[nn.Module, ...] = ()
        self._attributes: dict[nn.Module, Attributes] = {}
        self._addresses: frozenset[int] = frozenset()  # of the state that it didn't make itself

    def start_from(self, call: Call, mode: StateMode) -> None:
        """Keep what the checkpoint can reach from `call`, which is starting it."""
        self.caller, self._outer_callers, mode.has_checkpoints = call.module, call.callers, True
        with without_function_modes():
            mode.attributes = attributes_of(call.modules_in_reach(), mode.attributes)
            self._attributes = mode.attributes
            self._addresses = frozenset(mode.state())
        attributes = self._attributes.values()
        self.snapshot.add_containers(v for a in attributes if a.mutable for v in a.mutable.values())

    def add(self, modules: Iterable[nn.Module]) -> None:
        if new := [module for module in modules if module not in self.snapshot]:
            with without_function_modes():
                for attributes in filter(None, map(self._attributes.get, new)):
                    self.snapshot.add_table(attributes.table)
                self.gradient_check.add(new)
                self.snapshot.add(new)

    def add_used(self, tensor: Tensor, owner: Tensor) -> None:
        if id(tensor) not in self.snapshot.captured and plain_address(tensor) in self._addresses:
            self.snapshot.add_captured(tensor, owner)

    def _free(self) -> None:
        self.snapshot, self.gradient_check = FreedSnapshot(), GradientCheck(False)
        self._attributes = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        region = find_regions().replaying
        call_if_freed(region, self._free)
        with contextlib.ExitStack() as stack:
            with without_function_modes():
                stack.enter_context(replayed(self._attributes.values(), self.snapshot))
                copies = install(self.snapshot, stack)
                stack.callback(_detach_recomputed, region, self.snapshot)
                stack.enter_context(self.gradient_check.recomputing(copies))
                if self.caller is not None:
                    call = Call(self.caller)
                    call.callers = self._outer_callers
                    stack.enter_context(call.cleanup)
                    mode = enter(call, None, self.snapshot.modules)
                    mode.add_state([*copies.by_id.values(), *self.snapshot.captured.values()])
                    if self.is_late:
                        mode.on_next_event = refusal_of_unseen_writes(self._attributes.values())
            return self.function(*args, **kwargs)


def _detach_recomputed(region: Any, snapshot: Snapshot) -> None:
    """Keep the copy's memory for any captured tensor that an autograd Function has just saved."""
    with unseen():
        replace_recomputed(region, lambda t: t.detach() if id(t) in snapshot.captured else t)


def _new_replay(region: Any, mode: StateMode | None) -> _Replay:
    """Return the replay that a call made before it started this checkpoint, or else a new one."""
    is_reentrant = isinstance(region, BackwardCFunction)
    replay = _Replay(is_reentrant)
    outer = [call for call in (mode.calls if mode else ()) if not call.began_in(region)]
    if mode is not None and outer:
        caller = outer[-1]
        if not is_reentrant and caller.early_replay is not None:
            replay, caller.early_replay = caller.early_replay, None
        else:
            replay.start_from(caller, mode)
            replay.is_late = not is_reentrant  # whose `no_grad` is the call's first operator
    return replay


def _replay_of(region: Any, mode: StateMode | None) -> _Replay | None:
    """Return a checkpoint's replay, and put it in place if need be. An opaque one has none."""
    if (name := recomputed_function(region)) is None:
        return None
    if "_ddpnorm_replay" not in vars(region):
        warn_if_checkpoints_are_hidden()
        replay = _new_replay(region, mode)
        replay.function, region._ddpnorm_replay = vars(region)[name], replay
        setattr(region, name, replay)
    return region._ddpnorm_replay


def add_to_snapshots(modules: list[nn.Module], mode: StateMode | None) -> None:
    for region in find_regions().recording:
        if (replay := _replay_of(region, mode)) is not None:
            replay.add(modules)


def enter(
    call: Call, mode: StateMode | None, modules: Iterable[nn.Module] | None = None
) -> StateMode:
    """Make `call` the innermost of `mode`, or of a new one, until it ends."""
    mode = mode or StateMode(_on_own_operator, _before_checkpoint, _on_use)
    mode.begin_call(call, modules)
    call.cleanup.callback(mode.end_call)
    call.wrap_callers_hooks(mode.owner_of)
    return mode


def begin_in_checkpoints(call: Call, mode: StateMode | None) -> None:
    """Put the call's module in the snapshots of the checkpoints around it."""
    if call.regions.of_both_kinds():
        opaque.record_or_replay_call(call, mode)
        add_to_snapshots(all_modules(call.module), mode)


def _before_checkpoint(mode: StateMode) -> None:
    """Begin the snapshot now, since a list or a generator can change with no operator."""
    call = mode.calls[-1]
    # This runs for each of the checkpoint's inputs, with no new autograd node between them.
    is_repeat = call.early_replay is not None and call.early_node == next_node_number()
    if is_grad_enabled() and not is_repeat:
        mode.before_own_code()
        call.early_replay, call.early_node = _Replay(), next_node_number()
        call.early_replay.start_from(call, mode)


def _on_use(mode: StateMode, tensor: Tensor, owner: Tensor) -> None:
    for call in mode.calls:
        for region in call.started:
            if (replay := _replay_of(region, mode)) is not None:
                replay.add_used(tensor, owner)


def _on_own_operator(mode: StateMode) -> None:
    """Handle an operator that a call's own code runs, in a checkpoint that the call started."""
    module = mode.calls[-1].module
    # Torch's plain layers, such as a frozen embedding, change nothing by themselves.
    inside = [m for m in _unguarded_in(module) if own_buffers(m) or has_forward_hooks(m)]
    add_to_snapshots([module, *inside], mode)


def _unguarded_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules inside this one that can't tell a checkpoint of their own use."""
    for child in children_of(module).values():
        if child is not None and GUARD not in vars(child):
            yield child
            yield from _unguarded_in(child)


def note_access(module: nn.Module, name: str, value: Any) -> None:
    """Handle a read of a module's buffer, parameter or child, or any assignment."""
    mode = active_mode()
    if mode is not None and isinstance(value, Tensor):
        with without_function_modes():
            mode.add_state([value])
    if mode is not None:
        mode.follow_regions()
    if GUARD in vars(module) and may_be_in_checkpoint() and not (mode and mode.is_running(module)):
        children = [value, *_unguarded_in(value)] if isinstance(value, nn.Module) else []
        add_to_snapshots([module, *children], mode)
        opaque.check_access(module, name, value, mode)


def add_call_hook(module: nn.Module) -> None:
    """Let checkpoints see the calls of a module that must keep its exact class."""
    remove_call_hook(module)
    module.register_forward_pre_hook(note_hooked_call, prepend=True)


def remove_call_hook(module: nn.Module) -> None:
    hooks = forward_pre_hooks(module)
    for key in [key for key, hook in hooks.items() if hook is note_hooked_call]:
        del hooks[key]


def note_hooked_call(module: nn.Module, args: Any) -> None:
    if not is_compiling() and may_be_in_checkpoint():
        add_to_snapshots(all_modules(module), active_mode())
