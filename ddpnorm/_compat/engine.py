"""The backward that is running, which the autograd engine has no public way to ask about."""

import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .private import find

TASK_ID = "torch._C._current_graph_task_id"
ENGINE = "torch.autograd.Variable._execution_engine"
# A caller must first see that those it needs were found.
NAMES = (
    TASK_ID,
    ENGINE,
    "torch._C._current_autograd_node",
    "torch._C._will_engine_execute_node",
    "torch.autograd._is_checkpoint_valid",
)
_task_id, _engine, _current_node, _will_execute, _is_plain_backward = map(find, NAMES)

NO_TASK = -1
current_task: Callable[[], int] = _task_id or (lambda: NO_TASK)


def call_when_task_ends(callback: Callable[[], Any]) -> None:
    """Callbacks run in order, and one may queue another. A task that raises drops them."""
    _engine.queue_callback(callback)


def enclosing_node() -> Node | None:
    """In an end-of-task callback: the node that started this task, if it is a reentrant one.

    Callbacks run on the thread that ran the task's last node. If the task spans devices, the node
    that started it may be waiting on another thread.
    """
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return next(filter(None, map(_node_that_started_this_task, stacks.values())), _current_node())


def _node_that_started_this_task(frame: FrameType | None) -> Node | None:
    """Look in a stack for the running task's `backward` call, within a Function's backward."""
    call = None
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch.autograd" and frame.f_code.co_name == "backward":
            call = frame
        elif call is not None and (node := running_function(frame)):
            if _is_this_task(call.f_locals["tensors"]):
                return node
            call = None
        frame = frame.f_back
    return None


def _is_this_task(outputs: Any) -> bool:
    """The engine doesn't list a task's only root among its nodes, so look at those that follow."""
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
    """Whether this is `autograd.grad`, or a `backward` with `inputs=`."""
    return not _is_plain_backward()


def task_accumulates_into(accumulators: Iterable[Node]) -> bool:
    """Whether this is a plain `backward()`, or one whose `inputs=` has one of these leaves."""
    if _is_plain_backward():
        return True
    try:
        return any(map(_will_execute, accumulators))
    except RuntimeError:  # How torch answers for a leaf that `autograd.grad` is capturing.
        return False


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.name() == "CheckpointFunctionBackward"
