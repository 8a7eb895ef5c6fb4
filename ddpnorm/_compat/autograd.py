"""The running backward and the nodes of its graph, which torch has no public way to ask about.

The engine calls one backward a task. Reentrant checkpointing starts a task within another's node.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from . import find, find_or_warn, warn_missing

TASK_ID = "torch._C._current_graph_task_id"
ENGINE = "torch.autograd.Variable._execution_engine"
# A caller must first see that those it needs were found.
ENGINE_NAMES = (
    TASK_ID,
    ENGINE,
    "torch._C._current_autograd_node",
    "torch._C._will_engine_execute_node",
    "torch.autograd._is_checkpoint_valid",
)
_task_id, _engine, _current_node, _will_execute, _is_plain_backward = map(find, ENGINE_NAMES)

NO_TASK = -1
current_task: Callable[[], int] = _task_id or (lambda: NO_TASK)
# The node whose backward or hook this is, or None.
running_node: Callable[[], Any] = _current_node or (lambda: None)


def call_when_task_ends(callback: Callable[[], Any]) -> None:
    """Queue a callback. They run in order, may queue more, and are dropped if the task raises."""
    _engine.queue_callback(callback)


_Callback = TypeVar("_Callback", bound=Callable[[], Any])
_callbacks: weakref.WeakValueDictionary[tuple[int, object], Any] = weakref.WeakValueDictionary()


def callback_of_task(make: Callable[[], _Callback]) -> _Callback:
    """Return this task's one `make()`, which is called when the task ends.

    Only the engine holds it, so it vanishes if the task raises.
    """
    if (callback := _callbacks.get(key := (current_task(), make))) is None:
        callback = _callbacks[key] = make()
        call_when_task_ends(callback)
    return callback


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a frame, by default the caller's, and those that called it."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def enclosing_node() -> Node | None:
    """Return the node that started this task, if it is reentrant. Call this in a callback.

    Callbacks run on the thread that ran the task's last node. If the task spans devices, the node
    that started it may be waiting on another thread.
    """
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return next(filter(None, map(_node_that_started_this_task, stacks.values())), _current_node())


def _node_that_started_this_task(innermost: FrameType) -> Node | None:
    """Look in a stack for the running task's `backward` call, within a Function's backward."""
    call = None
    for frame in frames(innermost):
        module = frame.f_globals.get("__name__")
        if module == "torch.autograd" and frame.f_code.co_name == "backward":
            call = frame
        elif call is not None and (node := running_function(frame)):
            if _is_this_task(call.f_locals["tensors"]):
                return node
            call = None
    return None


def _is_this_task(outputs: Any) -> bool:
    """Return whether the running task is the backward of these outputs.

    The engine doesn't list a task's only root among its nodes, so this looks at the next ones.
    """
    outputs = outputs if isinstance(outputs, tuple) else ()  # or that call has yet to start a task
    roots = filter(None, (getattr(output, "grad_fn", None) for output in outputs))
    nodes = [node for root in roots for node, _ in root.next_functions if node is not None]
    return bool(nodes) and _is_plain_backward() and all(map(_will_execute, nodes))


def running_function(frame: FrameType) -> Any:
    """Return the node of an autograd Function, if this is the frame that calls its backward."""
    is_torchs = frame.f_globals.get("__name__") == "torch.autograd.function"
    if not (is_torchs and frame.f_code.co_name in ("apply", "apply_boxed")):
        return None
    node = frame.f_locals.get(frame.f_code.co_varnames[0])
    return node if isinstance(node, BackwardCFunction) else None


def task_is_restricted() -> bool:
    """Return whether this is `autograd.grad`, or a `backward` with `inputs=`."""
    return not _is_plain_backward()


def task_accumulates_into(accumulators: Iterable[Node]) -> bool:
    """Return whether this is a plain `backward()`, or has one of these leaves in `inputs=`."""
    if _is_plain_backward():
        return True
    try:
        return any(map(_will_execute, accumulators))
    except RuntimeError:  # How torch answers for a leaf that `autograd.grad` is capturing.
        return False


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.name() == "CheckpointFunctionBackward"


ACCUMULATORS = 2**64 - 1  # the number that they all have

_DISORDER = "on a GPU, synchronized layers may raise under a gradient penalty"
_SET_NUMBER = "torch.autograd.function.BackwardCFunction._set_sequence_nr"
_lost = [name for name in (TASK_ID, ENGINE, _SET_NUMBER) if find(name) is None]

next_node_number = find_or_warn(
    "torch.autograd._get_sequence_nr",
    lambda: ACCUMULATORS,
    f"check can't find saved buffers, and {_DISORDER}",
)
_new_node = find_or_warn("torch._C._functions.UndefinedGrad", object, _DISORDER)  # the cheapest


def skip_node_numbers(end: int) -> None:
    """Use up this thread's sequence numbers below `end`."""
    for _ in range(next_node_number(), end):
        _new_node()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def renumber_when_task_ends(nodes: Iterable[weakref.ref[Any]]) -> None:
    """Give the nodes of these autograd Functions the sequence numbers 0, 1, 2 and so on."""

    def renumber() -> None:
        for number, reference in enumerate(list(nodes)):
            if (node := reference()) is not None:
                # A `ctx` can outlive its node. Then name() raises, where the setter would crash.
                with contextlib.suppress(RuntimeError):
                    node.name()
                    node._set_sequence_nr(number)

    if _lost:
        warn_missing(_lost[0], _DISORDER)
    else:
        call_when_task_ends(renumber)


def nodes_behind(outputs: Iterable[Tensor], first_number: int = 0) -> set[Node]:
    """Return the nodes of the graph that leads to `outputs`, back to this sequence number."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and number_of(node) >= first_number:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def saved_tensors_of(node: Node) -> Iterator[Tensor]:
    """Yield what a node has saved. This runs the unpack hook of any tensor that has one."""
    for name in _saved_names(node):
        with contextlib.suppress(RuntimeError):  # it has been freed, or written since
            yield from (tensor for tensor in _as_tuple(getattr(node, name)) if tensor is not None)


def may_ignore_statistics(node: Node) -> bool:
    """Return whether a node may have saved statistics that it won't read, as in training."""
    if isinstance(node, BackwardCFunction):
        return True
    return "BatchNorm" in node.name() and getattr(node, "_saved_training", True)


def _saved_names(node: Any) -> list[str]:
    is_function = isinstance(node, BackwardCFunction)
    return ["saved_tensors"] if is_function else _builtin_saved_names(node.__class__)


@functools.cache  # not for Functions, whose classes it would keep alive
def _builtin_saved_names(kind: type) -> list[str]:
    return [name[4:] for name in dir(kind) if name.startswith("_raw_saved_")]


def bare_apply(function: Any) -> Callable[..., Any]:
    """Return `function.apply` for plain tensors, without the Python that prepares torch.func.

    Its nodes also stop choosing between `backward` and `vjp` in each backward.
    """
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Older torch can't say whether a hook has packed a saved tensor. Reading one runs the hook.
SHOWS_PACKING = hasattr(find("torch._C._autograd.SavedTensor"), "unpack_hook")


def saved_slots(node: Node) -> Iterator[tuple[Tensor, Any]]:
    """Yield what a node has saved: each tensor, and where to register hooks."""
    for name in _saved_names(node):
        with contextlib.suppress(RuntimeError):  # it has been freed, or written since
            slots = _as_tuple(getattr(node, f"_raw_{name.lstrip('_')}"))
            if not any(getattr(slot, "unpack_hook", None) for slot in slots):
                pairs = zip(_as_tuple(getattr(node, name)), slots, strict=True)
                yield from (pair for pair in pairs if pair[0] is not None)


def _as_tuple(saved: Any) -> tuple[Any, ...]:
    return saved if isinstance(saved, tuple) else (saved,)


def hides_saved_tensors(node: Node) -> bool:
    """Return whether a node is an extension's, optimized TorchScript's, or a write's to a view."""
    return type(node).__name__ in ("CppFunction", "CopySlices")


def own_slot(ctx: Any) -> Any:
    """Return where to register hooks for the first tensor that a Function has saved."""
    return ctx._raw_saved_tensors[0]
