"""Torch's Join tells a joinable neither when its block starts nor that an exception ended it."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch.distributed.algorithms.join import Join, JoinHook


def calling_join() -> Join | None:
    """The Join whose constructor is asking for hooks."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Join.__init__.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def surround(
    join: Any, scope: Callable[[Callable[[], None]], AbstractContextManager[None]]
) -> None:
    """Run the block of an enabled `join` in `scope(finish)`, which calls torch's own exit."""
    base: Any = type(join)
    join.__class__ = _surrounded(base)
    join._ddpnorm_scope = scope


def hooks_of(join: Any) -> list[JoinHook]:
    return join._join_hooks


@functools.cache
def _surrounded(base: Any) -> type:
    class Surrounded(base):
        def __enter__(self) -> None:
            super().__enter__()
            if self._enable:
                finish = functools.partial(super().__exit__, None, None, None)
                self._ddpnorm_entered = self._ddpnorm_scope(finish)
                self._ddpnorm_entered.__enter__()

        def __exit__(self, *error: Any) -> None:
            if self._enable:
                self.__dict__.pop("_ddpnorm_entered").__exit__(*error)

    return type(base.__name__, (Surrounded,), {})
