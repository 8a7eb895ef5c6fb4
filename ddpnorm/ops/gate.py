"""Decides whether a call's tensors may reach a backend, and remembers the kinds that have."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._compat.tensors import active_tracer, first_unusual, metadata_matcher
from ..backends.native import FLOATS
from ..backends.selection import fall_back

_MAX_KEYS, _MAX_KINDS_PER_KEY = 4096, 8


class Gate:
    """`check(*tensors, *options)` raises on bad input, and may look at metadata only.

    Checking costs a small layer more than its arithmetic does, so a call that matches an earlier
    one in every type, device, size and stride is let straight through.
    """

    def __init__(self, check: Callable[..., None]) -> None:
        self._check = check
        self._passed: dict[Hashable, tuple[Callable[..., bool], ...]] = {}

    def admits(self, mode: str, tensors: tuple[Any, ...], options: tuple[Hashable, ...]) -> bool:
        """False if torch must see the reference's every operator instead."""
        obstacle = active_tracer()
        if obstacle is None:
            key = (tensors[0].shape, options, *map(type, tensors))
            present = [tensor for tensor in tensors if tensor is not None]
            for matches in self._passed.get(key, ()):
                if matches(*present):
                    return True

        if not torch.jit.is_tracing():  # there, sizes are tensors
            self._check(*tensors, *options)
        obstacle = obstacle or first_unusual(tensors)
        if obstacle is None and tensors[0].dtype not in FLOATS:
            obstacle = f"a {tensors[0].dtype} tensor"
        if obstacle is not None:
            fall_back(mode, obstacle)
            return False

        if len(self._passed) >= _MAX_KEYS:
            self._passed.clear()
        kinds = (metadata_matcher(present), *self._passed.get(key, ()))
        self._passed[key] = kinds[:_MAX_KINDS_PER_KEY]
        return True
