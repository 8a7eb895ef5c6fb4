"""Puts back the attributes that a checkpoint's recomputation has to set."""

import weakref
from typing import Any

from torch import Tensor, nn

from .._compat import engine
from .._compat.layers import set_weight
from .._compat.private import found, warn_missing


class _Displaced:
    """One backward's. Only the engine holds it, and drops it when that ends or raises."""

    def __init__(self) -> None:
        self.weights: dict[tuple[int, str], tuple[nn.Module, Any, Tensor]] = {}

    def __call__(self) -> None:
        while self.weights:
            (_, name), (module, original, recomputed) = self.weights.popitem()
            if getattr(module, name, None) is recomputed:
                set_weight(module, name, original)

    __del__ = __call__


_by_task: weakref.WeakValueDictionary[int, _Displaced] = weakref.WeakValueDictionary()


def restore_after_backward(module: nn.Module, name: str, recomputed: Tensor) -> None:
    """Call this just before setting the attribute, which the rest of the region may read."""
    if not found[engine.ENGINE]:
        return warn_missing(engine.ENGINE, "a checkpoint's backward replaces a hooked weight")
    task = engine.current_task()
    displaced = _by_task.get(task)
    if displaced is None:
        displaced = _by_task[task] = _Displaced()
        engine.call_when_task_ends(displaced)
    earlier = displaced.weights.get((id(module), name))
    original = getattr(module, name) if earlier is None else earlier[1]
    displaced.weights[id(module), name] = module, original, recomputed
