"""The backward that is running, which the autograd engine has no public way to ask about."""

from collections.abc import Callable, Iterable
from typing import Any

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
    """In an end-of-task callback: the node that started this task, if it is a reentrant one."""
    return _current_node()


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
