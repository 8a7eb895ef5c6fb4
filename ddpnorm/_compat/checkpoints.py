"""Finds the activation checkpoints around the running code, which torch has no way to ask.

A checkpoint is recognised by its frame on the Python stack, and stands for itself by an object
that lives as long as its graph. ops/replay.py checks that this works before it relies on it.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

# Work done inside is invisible to selective checkpointing, which counts operators.
hidden_from_dispatch_modes = torch._C._DisableTorchDispatch

_autograd: Any = torch._C._autograd
_backward_id = torch._C._current_graph_task_id
_forward_grad_enabled = torch._C._is_fwd_grad_enabled
_top_hooks = getattr(_autograd, "_top_saved_tensors_default_hooks", None)


class Regions(NamedTuple):
    recording: list[Any]  # checkpoints in their first run
    replaying: Any  # the innermost that is being recomputed, or None
    run: object  # tells one recomputation of it from the next


def may_be_in_checkpoint() -> bool:
    """A cheap test with no false negatives. An autograd Function turns forward grad off."""
    return _has_saved_tensor_hooks() or not _forward_grad_enabled() or _backward_id() != -1


def find_regions() -> Regions:
    recording: list[Any] = []
    if hooked := _innermost_hooked_region():
        recording.append(hooked)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        known = _readers.get(id(code)) or _readers.setdefault(id(code), (_reader(frame), code))
        if known[0] is not None:
            region, run = known[0](frame)
            if run is not None:
                return Regions(recording, region, run)
            if region is not None and region is not hooked:
                recording.append(region)
        frame = frame.f_back
    return Regions(recording, None, None)


def is_torch_checkpoint(region: Any) -> bool:
    """False for other autograd Functions, whose backward may call layers in any order."""
    return getattr(region, "_forward_cls", CheckpointFunction) is CheckpointFunction


def _has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(True) is not None
    # Older torch can't say, but refuses to disable hooks while any are installed.
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False


def _innermost_hooked_region() -> Any:
    """The composable `checkpoint` works from module hooks, so it has no frame on the stack."""
    pack: Any = ((_top_hooks and _top_hooks(True)) or (None,))[0]
    if not getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


# A reader gives a frame's region, and the id of its recomputation or None for a first run.
_Reader = Callable[[FrameType], tuple[Any, object]]
_readers: dict[int, tuple[_Reader | None, CodeType]] = {}  # holding the code keeps its id unique


def _reader(frame: FrameType) -> _Reader | None:
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    if module == "torch.utils.checkpoint" and "gen" in code.co_varnames:
        return _non_reentrant_forward
    if module == "torch.utils.checkpoint" and code.co_name == "unpack_hook":
        return _non_reentrant_backward if "frame" in code.co_freevars else None
    if not code.co_argcount or not isinstance(_first_argument(frame), BackwardCFunction):
        return None
    if module == "torch.autograd.function" and code.co_name in ("apply", "apply_boxed"):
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
    return generator and generator.gi_frame.f_locals["new_frame"], None


def _non_reentrant_backward(frame: FrameType) -> tuple[Any, object]:
    return frame.f_locals["frame"], frame.f_locals["gid"]


def _function_forward(frame: FrameType) -> tuple[Any, object]:
    context = _first_argument(frame)
    return context if isinstance(context, BackwardCFunction) else None, None


def _function_backward(frame: FrameType) -> tuple[Any, object]:
    return _first_argument(frame), _backward_id()
