"""Reads the nodes of an autograd graph, and what they have saved."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from . import engine
from .private import find, find_or_warn, warn_missing

_ACCUMULATORS = 2**64 - 1  # the number that they all have

_DISORDER = "on a GPU, synchronized layers may raise under a gradient penalty"
_SET_NUMBER = "torch.autograd.function.BackwardCFunction._set_sequence_nr"
_missing = [name for name in (engine.TASK_ID, engine.ENGINE, _SET_NUMBER) if find(name) is None]

next_node_number = find_or_warn(
    "torch.autograd._get_sequence_nr",
    lambda: _ACCUMULATORS,
    f"check can't find saved buffers, and {_DISORDER}",
)


def renumber_when_task_ends(nodes: Iterable[weakref.ref[Any]]) -> None:
    """Give the nodes of these autograd Functions the sequence numbers 0, 1, 2 and so on."""

    def renumber() -> None:
        for number, reference in enumerate(list(nodes)):
            if (node := reference()) is not None:
                # A `ctx` can outlive its node. Then name() raises, where the setter would crash.
                with contextlib.suppress(RuntimeError):
                    node.name()
                    node._set_sequence_nr(number)

    if _missing:
        warn_missing(_missing[0], _DISORDER)
    else:
        engine.call_when_task_ends(renumber)


def nodes_since(number: int, outputs: Iterable[Tensor], seen: set[Node]) -> Iterator[Node]:
    """Those that lead to `outputs`, from `number` on, and that aren't in `seen`. It adds them."""
    waiting, met = [output.grad_fn for output in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in met or not number <= node._sequence_nr() < _ACCUMULATORS:
            continue
        met.add(node)
        waiting += [following for following, _ in node.next_functions]
        if node not in seen:
            seen.add(node)
            yield node


class SavedTensors(threading.local):
    """Reads those that no saved-tensor hook has packed, since unpacking runs the user's code.

    Older torch can't say which those are, so this notes which nodes are made under such hooks.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._spans: list[range] = []

    @contextlib.contextmanager
    def following_hooks(self) -> Iterator[None]:
        enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__

        def note_and_enter(hooks: Any) -> None:
            enter(hooks)
            self._starts.append(next_node_number())

        def note_and_leave(hooks: Any, *error: Any) -> None:
            if self._starts:
                self._spans.append(range(self._starts.pop(), next_node_number()))
            leave(hooks, *error)

        with mock.patch.multiple(
            saved_tensors_hooks, __enter__=note_and_enter, __exit__=note_and_leave
        ):
            yield

    def forget_earlier_nodes(self) -> None:
        self._spans.clear()

    def of(self, node: Node) -> Iterator[Tensor]:
        number = node._sequence_nr()
        if (self._starts and number >= self._starts[0]) or any(number in s for s in self._spans):
            return
        is_custom = isinstance(node, BackwardCFunction)
        for name in ["saved_tensors"] if is_custom else _saved_names(type(node)):
            with contextlib.suppress(RuntimeError):  # it has been freed, or written since
                saved = getattr(node, name)
                tensors = saved if isinstance(saved, tuple) else [saved]
                yield from (tensor for tensor in tensors if tensor is not None)


def may_ignore_statistics(node: Node) -> bool:
    """In training, a batch norm saves its running statistics and never reads them."""
    if isinstance(node, BackwardCFunction):
        return True
    return "BatchNorm" in node.name() and getattr(node, "_saved_training", True)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name[4:] for name in dir(kind) if name.startswith("_raw_saved_")]
