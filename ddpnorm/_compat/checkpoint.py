"""Finds the activation checkpoints around the running code, which torch has no way to ask.

A checkpoint is recognized by its frame on the Python stack. It is represented by a region: an
object of torch's that lives as long as the checkpoint's graph.
"""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from . import find, found
from .autograd import (
    ENGINE,
    NO_TASK,
    TASK_ID,
    call_when_task_ends,
    current_task,
    next_node_number,
    running_function,
    saved_slots,
)

_forward_grad_enabled = find("torch._C._is_fwd_grad_enabled")
_top_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks")  # 2.6 has only these:
_hooks_allowed = find("torch._C._autograd._saved_tensors_hooks_is_enabled")
_forbid_hooks = find("torch._C._autograd._saved_tensors_hooks_disable")
_allow_hooks = find("torch._C._autograd._saved_tensors_hooks_enable")
_can_rule_out = bool(
    found[TASK_ID]
    and _forward_grad_enabled
    and (_top_hooks or (_hooks_allowed and _forbid_hooks and _allow_hooks))
)

_CHECKPOINTING = frozenset({"torch.utils.checkpoint", "torch.random", "torch.cuda.random"})


class Regions(NamedTuple):
    recording: list[Any]  # checkpoints in their first run
    replaying: Any  # the innermost that is being recomputed, or None
    run: object  # tells one recomputation of it from the next

    def of_both_kinds(self) -> list[Any]:
        return self.recording if self.replaying is None else [*self.recording, self.replaying]


OUTSIDE = Regions([], None, None)  # of all checkpoints


def may_be_in_checkpoint() -> bool:
    """Return False only outside all checkpoints, cheaply. A Function turns forward grad off."""
    if not _can_rule_out or not _forward_grad_enabled() or current_task() != NO_TASK:
        return True
    return _top_hooks(True) is not None if _top_hooks else _hooks_are_installed()


def checkpoint_marker() -> object:
    """Return a value that changes whenever a checkpoint starts, far faster than find_regions()."""
    if not _can_rule_out:
        return object()
    hooks = _top_hooks(True) if _top_hooks else _hooks_are_installed() and object()
    return hooks, None if _forward_grad_enabled() else next_node_number(), current_task()


def has_saved_tensor_hooks() -> bool:
    if not _can_rule_out:
        return True
    return _top_hooks(True) is not None if _top_hooks else _hooks_are_installed()


def users_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return the innermost hooks, unless they are a checkpoint's or ours, or torch can't say."""
    if not (hooks := _top_hooks and _top_hooks(True)):
        return None
    module = str(getattr(hooks[0], "__module__", ""))
    return None if module.startswith(("torch.utils.checkpoint", "ddpnorm.")) else hooks


def is_in_function() -> bool:
    """Return whether this may be the forward of an autograd Function."""
    is_off = _forward_grad_enabled is not None and not _forward_grad_enabled()
    return is_off and not torch.is_inference_mode_enabled()  # which also turns forward grad off


@contextlib.contextmanager
def allowing_saved_tensor_hooks() -> Iterator[None]:
    """Lift any ban on them, such as that of `torch.func.grad`."""
    if not (_hooks_allowed and _allow_hooks) or _hooks_allowed():
        yield
        return
    with torch.autograd.graph.disable_saved_tensors_hooks(""):  # whose exit restores the old ban
        _allow_hooks()
        yield


def regions_around() -> Regions:
    """Return the checkpoints around the running code, quickly if there are none."""
    return find_regions() if may_be_in_checkpoint() else OUTSIDE


def is_in_checkpoint() -> bool:
    """Return whether this code is in a checkpoint's first run, or in its recomputation."""
    return bool(regions_around().of_both_kinds())


def is_in_opaque_checkpoint() -> bool:
    """Return whether this code is in a Function that doesn't say what it will recompute."""
    return not all(map(recomputed_function, regions_around().of_both_kinds()))


def find_regions() -> Regions:
    pack: Any = ((_top_hooks and _top_hooks(True)) or (None,))[0]
    kind = getattr(pack, "__qualname__", "").partition(".")[0]
    if kind not in ("_checkpoint_hook", "_recomputation_hook"):
        return _walk_stack(None)

    # Those hooks serve one run of one checkpoint. While they are the innermost, only a Function or
    # a backward can start another, so the last answer stands.
    task, in_function = current_task(), not (_can_rule_out and _forward_grad_enabled())
    known = getattr(pack, "_ddpnorm", None)
    if known is not None and known[0] == task and not in_function:
        return known[1]
    hooked = None
    if kind == "_checkpoint_hook":  # the composable checkpoint has no frame on the stack
        hooked = pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
    regions = _walk_stack(hooked)
    if not in_function:
        pack._ddpnorm = task, regions
    return regions


def _walk_stack(hooked: Any) -> Regions:
    recording = [] if hooked is None else [hooked]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        known = _readers.get(id(code)) or _readers.setdefault(id(code), (_reader_for(frame), code))
        if known[0] is not None:
            region, run = known[0](frame)
            if run is not None:
                return Regions(recording, region, run)
            if region is not None and region is not hooked:
                recording.append(region)
        frame = frame.f_back
    return Regions(recording, None, None)


def is_from_checkpointing(frame: FrameType) -> bool:
    """Return whether this is torch's checkpoint, or its saving and restoring of random states."""
    return frame.f_globals.get("__name__") in _CHECKPOINTING


def is_starting_checkpoint(frame: FrameType) -> bool:
    """Return whether this frame asks for an input's device, the last that a mode sees before it."""
    return frame.f_code.co_name == "add_device_types"


def is_torch_checkpoint(region: Any) -> bool:
    """Return False for any other Function, whose backward may call layers in any order."""
    return getattr(region, "_forward_cls", CheckpointFunction) is CheckpointFunction


def recomputed_function(region: Any) -> str | None:
    """Return the name of the region's attribute that holds what it recomputes, if it has one.

    Hand-written checkpoints usually follow torch's reentrant one in calling it `run_function`.
    """
    return next((name for name in ("recompute_fn", "run_function") if name in vars(region)), None)


def saved_by(region: Any) -> list[tuple[Tensor, Any]]:
    """Return what a Function saved, or a checkpoint's inputs, each unpacked and as a SavedTensor.

    No saved-tensor hooks may have been installed at the time, since this would run them.
    """
    with contextlib.suppress(RuntimeError):  # they have been freed, or written since
        if hasattr(region, "saved_args"):
            saved = [each for each in region.saved_args if type(each).__name__ == "SavedTensor"]
            return [(each.unpack(), each) for each in saved]
        node = region.input_saver.grad_fn if hasattr(region, "input_saver") else region
        if node is not None:  # or else grad was disabled
            return list(saved_slots(node))
    return []


def call_if_freed(region: Any, callback: Callable[[], None]) -> None:
    """Call back at the end of this backward, if it frees a Function's saved tensors."""

    def call() -> None:
        try:
            _ = region._raw_saved_tensors
        except RuntimeError:
            callback()

    if isinstance(region, BackwardCFunction) and current_task() != NO_TASK and found[ENGINE]:
        call_when_task_ends(call)


def replace_recomputed(region: Any, replace: Callable[[Tensor], Tensor]) -> None:
    """Apply `replace` to what a non-reentrant checkpoint's recomputation has saved so far."""
    for tensors in getattr(region, "recomputed", {}).values():
        for handle, tensor in list(tensors.items()):
            tensors[handle] = replace(tensor)


def _hooks_are_installed() -> bool:
    """Return whether saved-tensor hooks are installed. Older torch then refuses to forbid them."""
    if not _hooks_allowed():
        return False
    try:
        _forbid_hooks("")
    except RuntimeError:
        return True
    finally:
        _allow_hooks()
    return False


# A reader gives a frame's region, and the id of its recomputation or None for a first run.
_Reader = Callable[[FrameType], tuple[Any, object]]
_readers: dict[int, tuple[_Reader | None, CodeType]] = {}  # holding the code keeps its id unique


def _reader_for(frame: FrameType) -> _Reader | None:
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    if module == "torch.utils.checkpoint" and "gen" in code.co_varnames:
        return _non_reentrant_forward
    if module == "torch.utils.checkpoint" and code.co_name == "unpack_hook":
        return _non_reentrant_backward if "frame" in code.co_freevars else None
    if not code.co_argcount or not isinstance(_first_argument(frame), BackwardCFunction):
        return None
    if running_function(frame):
        return _function_backward
    # A compiled graph is a Function too, but its backward never calls a layer.
    if code.co_name == "forward" and not module.startswith("torch._functorch"):
        return _function_forward
    return None


def _first_argument(frame: FrameType) -> Any:
    if frame.f_code.co_name not in ("apply", "apply_boxed", "forward"):
        return None  # before Python 3.13, reading a frame's locals keeps them all alive
    return frame.f_locals.get(frame.f_code.co_varnames[0])


def _non_reentrant_forward(frame: FrameType) -> tuple[Any, object]:
    generator = frame.f_locals.get("gen")  # unbound when use_reentrant=True
    frame_of_generator = generator and generator.gi_frame  # None once it has finished
    return frame_of_generator and frame_of_generator.f_locals.get("new_frame"), None


def _non_reentrant_backward(frame: FrameType) -> tuple[Any, object]:
    return frame.f_locals["frame"], frame.f_locals["gid"]


def _function_forward(frame: FrameType) -> tuple[Any, object]:
    context = _first_argument(frame)
    return context if isinstance(context, BackwardCFunction) else None, None


def _function_backward(frame: FrameType) -> tuple[Any, object]:
    task = current_task()
    return _first_argument(frame), frame if task == NO_TASK else task


@functools.cache
def warn_if_checkpoints_are_hidden() -> None:
    # A new thread is outside the caller's checkpoints, hooks and modes.
    failures: list[Exception] = []
    thread = threading.Thread(target=_probe, args=(failures,))
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts none after the main one has ended
        thread.start()
        thread.join()
    if failures:
        warnings.warn(
            f"ddpnorm can't follow activation checkpointing on torch {torch.__version__} with "
            f"Python {sys.version.split()[0]} ({failures[0]!r}). Checkpointed layers will update "
            "their state twice, and their gradients may be wrong.",
            stacklevel=3,
        )


def _probe(failures: list[Exception]) -> None:
    seen = []

    def look(input: Tensor) -> Tensor:
        seen.append(may_be_in_checkpoint() and find_regions())
        return input * input

    try:
        for reentrant in (False, True):
            input = torch.ones((), device="cpu", requires_grad=True)
            checkpoint(look, input, use_reentrant=reentrant, preserve_rng_state=False).backward()
            first, again = seen[-2:]
            if not (first and again and first.recording == [again.replaying]):
                raise LookupError(f"use_reentrant={reentrant} went unnoticed")
    except Exception as error:
        failures.append(error)
