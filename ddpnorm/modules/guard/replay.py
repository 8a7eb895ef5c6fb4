"""Makes a checkpoint recompute protected modules on copies of the state that its first run saw.

When a first run first touches a module, the module goes into that checkpoint's snapshot, and the
function that the checkpoint will recompute is wrapped so that it runs with the snapshot installed.
An opaque checkpoint doesn't say what that function is. There each call has a snapshot of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat import found
from ..._compat.autograd import ENGINE, NO_TASK, call_when_task_ends, current_task
from ..._compat.checkpoint import (
    find_regions,
    may_be_in_checkpoint,
    recomputed_function,
    warn_if_checkpoints_are_hidden,
)
from ..._compat.modes import without_function_modes
from ..._compat.module import all_modules, children_of, has_forward_hooks, own_buffers
from ..._compat.tensor import version
from ...distributed.sync_layers import GUARD
from ...ops.checkpoint import TapeEntry, has_next_entry, record, record_or_replay
from ...ops.memory import SMALL
from ..state import Copies, Snapshot, state_tensors
from .call import Call
from .lost_gradients import GradientCheck
from .mode import StateMode, active_mode


class _Replay:
    """Takes the place of the function that a checkpoint recomputes."""

    def __init__(self, function: Callable[..., Any], caller: nn.Module | None) -> None:
        """`caller` is the protected module whose method started the checkpoint, if any."""
        self.function, self.caller, self.snapshot = function, caller, Snapshot()
        self.gradient_check = GradientCheck()

    def add(self, modules: Iterable[nn.Module]) -> None:
        if new := [module for module in modules if module not in self.snapshot]:
            with without_function_modes():
                self.gradient_check.add(new)
                self.snapshot.add(new)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with without_function_modes():
                copies = _install(self.snapshot, stack)
                stack.enter_context(self.gradient_check.recomputing(copies))
                if self.caller is not None:
                    mode = stack.enter_context(StateMode(_on_own_operator))
                    mode.add_state(copies.by_id.values())
                    enter(Call(self.caller), mode, stack)
            return self.function(*args, **kwargs)


def _install(snapshot: Snapshot, stack: contextlib.ExitStack) -> Copies:
    copies = stack.enter_context(snapshot.installed())
    if current_task() != NO_TASK and found[ENGINE]:
        stack.callback(_refuse_later_writes, copies)
    return copies


def _refuse_later_writes(copies: Copies) -> None:
    """A hook or a Function may keep a copy in order to write to it, and that would be lost."""
    small = [copy for copy in copies.by_id.values() if copy.nbytes <= SMALL]
    versions = list(map(version, small))

    def check() -> None:
        if list(map(version, small)) != versions:
            raise RuntimeError(
                "a backward wrote to a protected module's tensor that it had kept from a "
                "checkpoint's recomputation, which runs on copies. Keep the module instead, and "
                "look the tensor up in the backward."
            )

    call_when_task_ends(check)


def _replay_of(region: Any, mode: StateMode | None) -> _Replay | None:
    """Return a checkpoint's replay, and put it in place if need be. An opaque one has none."""
    if (name := recomputed_function(region)) is None:
        return None
    if "_ddpnorm_replay" not in vars(region):
        warn_if_checkpoints_are_hidden()
        outer = [call for call in (mode.calls if mode else ()) if not call.began_in(region)]
        region._ddpnorm_replay = _Replay(vars(region)[name], outer[-1].module if outer else None)
        setattr(region, name, region._ddpnorm_replay)
    return region._ddpnorm_replay


def add_to_snapshots(modules: list[nn.Module], mode: StateMode | None) -> None:
    for region in find_regions().recording:
        if (replay := _replay_of(region, mode)) is not None:
            replay.add(modules)


def enter(call: Call, mode: StateMode | None, stack: contextlib.ExitStack) -> StateMode:
    """Make `call` the innermost, until `stack` is closed."""
    modules = all_modules(call.module) if mode is None else [call.module]
    mode = mode or stack.enter_context(StateMode(_on_own_operator))
    mode.add_state(state_tensors(modules).values())
    mode.calls.append(call)
    stack.callback(mode.end_call)
    return mode


def begin_in_checkpoints(call: Call, mode: StateMode | None, stack: contextlib.ExitStack) -> None:
    """Put the call's module in the snapshots of the checkpoints around it."""
    recording, replaying, _ = call.regions
    if not (recording or replaying):
        return
    outer, modules = mode.calls[-1] if mode else None, all_modules(call.module)
    opaque = [
        region
        for region in (*recording, replaying)
        if region is not None and not recomputed_function(region)
        if outer is None or not outer.began_in(region)
    ]
    if replaying in opaque:
        _replay_call(call, stack)
    elif opaque:
        record(opaque, vars(call.module)[GUARD]._buffers_key, _entry(call, Snapshot(modules)))
    add_to_snapshots(modules, mode)


def _entry(call: Call, snapshot: Snapshot) -> TapeEntry:
    buffers = [buffer for buffer in own_buffers(call.module).values() if buffer is not None]
    return TapeEntry(call.module.training, buffers, snapshot)


def _replay_call(call: Call, stack: contextlib.ExitStack) -> None:
    key, present = vars(call.module)[GUARD]._buffers_key, _entry(call, Snapshot())
    # A backward may also call a module without repeating anything, as an adjoint method's does.
    if present.buffers or has_next_entry(call.regions, key):
        first = record_or_replay(key, present, len(present.buffers))
        _install((first or present).options, stack)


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


def note_access(module: nn.Module, value: Any) -> None:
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


def note_hooked_call(module: nn.Module, args: Any) -> None:
    """A forward pre-hook, for a module of torch's that has state but must keep its exact class."""
    if not is_compiling() and may_be_in_checkpoint():
        add_to_snapshots(all_modules(module), active_mode())
