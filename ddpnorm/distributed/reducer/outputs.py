"""Finds the tensors in what a forward returns, hooks them, and links them to the parameters."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensor import has_gradient_hooks, map_tensors, view_base

# Deep enough for a result that holds a distribution that holds a transform, and shallow enough
# not to wander through a whole program from a batch that refers to its data set.
_OBJECT_DEPTH = 4
_NOT_CONTAINERS = (str, bytes, int, float, type(None), type, ModuleType)


def find_tensors(root: object) -> Iterator[Tensor]:
    """Yield the tensors in nested collections, and in the attributes of objects in those."""
    pending = [(root, 0)]
    seen: dict[int, object] = {}  # Holds each item, so that its `id` can't be reused.
    while pending:
        item, depth = pending.pop()
        if isinstance(item, _NOT_CONTAINERS) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Mapping):
            pending += [(value, depth) for value in item.values()]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += [(value, depth) for value in item]
        elif depth < _OBJECT_DEPTH and not callable(item):  # Modules and functions are not data.
            pending += [(value, depth + 1) for value in _attributes(item)]


def _attributes(item: object) -> Iterable[object]:
    yield from getattr(item, "__dict__", {}).values()
    for cls in type(item).__mro__:
        for slot in vars(cls).get("__slots__", ()):
            yield getattr(item, slot, None)


def hook_outputs(outputs: object, hook: Callable[..., None]) -> None:
    for output in find_tensors(outputs):
        # Editing a view in place drops the view's node from the graph, but not its base's.
        for tensor in (output, view_base(output)):
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)


def through_output_sink(outputs: object, parameters: list[Tensor], clone: bool) -> object:
    """Make `outputs` depend on every parameter, without giving any of them a gradient.

    `backward(inputs=...)` runs only the nodes that lead to those inputs. On a rank that used none
    of them it would run nothing at all, and the wrapper there would miss that backward.
    """
    # A gradient hook would be called with None.
    wanted = [p for p in parameters if p.requires_grad and not has_gradient_hooks(p)]
    if not wanted:
        return outputs
    anchor, sunk = _Anchor.apply(*wanted), {}

    def sink(output: Tensor) -> Tensor:
        if output.grad_fn is not None and output not in sunk:
            sunk[output] = _OutputSink.apply(output, anchor, clone)
        return sunk.get(output, output)

    return map_tensors(Tensor, sink, outputs)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(parameters)
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * ctx.count


class _OutputSink(torch.autograd.Function):
    """Passes one output on. Each has its own, so one head's backward leaves the others alone."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, clone: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.clone() if clone else output  # A Function's view can't be edited in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return grad, None, None
