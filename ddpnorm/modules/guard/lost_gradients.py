"""Raises if a reentrant checkpoint has cut a gradient that should pass through state.

Its first run has grad disabled, so the state that it leaves has no graph. Only its recomputation
shows whether that state should have had one. By then all its users have been run or recomputed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..snapshot import Copies
from ..state import Place, StateVersions, state_tensors

_WITHOUT_GRADIENT = ("detach", "new_", "size", "dim", "numel", "is_", "__len__", "__bool__")


@dataclass
class _Product:
    """A tensor of state that a first run with grad disabled has assigned or written."""

    place: Place
    tensor: Tensor
    is_used: bool = False


_by_id: weakref.WeakValueDictionary[int, _Product] = weakref.WeakValueDictionary()


class GradientCheck:
    """What one checkpoint's first run leaves in the state, and what it finds there of others'."""

    def __init__(self, is_reentrant: bool) -> None:
        self._is_reentrant = is_reentrant
        self._versions = StateVersions()
        self._found: dict[int, _Product] = {}
        self._left: list[_Product] = []

    def add(self, modules: list[nn.Module]) -> None:
        if self._is_reentrant or _by_id:
            self._found |= _products_among(self._versions.add(modules))

    def end_first_run(self) -> None:
        changed = self._versions.changed().items()
        self._left = [_Product(place, t) for place, t in changed if not t.requires_grad]
        _by_id.update((id(product.tensor), product) for product in self._left)

    @contextlib.contextmanager
    def recomputing(self, copies: Copies) -> Iterator[None]:
        stand_ins = {id(copies.by_id[k]): p for k, p in self._found.items() if k in copies.by_id}
        _by_id.update(stand_ins)
        try:
            yield
        finally:
            for key in stand_ins:
                _by_id.pop(key, None)
        for product in self._left:
            if product.is_used:
                _refuse_if_differentiable(product.place)


def _refuse_if_differentiable(place: Place) -> None:
    module, name, *_ = place
    if (tensor := state_tensors([module]).get(place)) is None:
        return
    if tensor.requires_grad:
        raise RuntimeError(
            f"a gradient should pass through {type(module).__name__}.{name} from one call to a "
            "later one, but a reentrant checkpoint computed it without a graph. Pass "
            "use_reentrant=False, or detach it."
        )
    note_use("", [tensor])  # a checkpoint inside this one may have left it


def _products_among(tensors: Iterable[Any]) -> dict[int, _Product]:
    return {id(t): product for t in tensors if (product := _by_id.get(id(t))) is not None}


def is_from_a_first_run(tensor: Tensor) -> bool:
    return id(tensor) in _by_id


def note_use(function_name: str, tensors: list[Tensor]) -> None:
    """Note the arguments of an operator that runs with grad enabled."""
    if _by_id and not (function_name.startswith(_WITHOUT_GRADIENT) or "_like" in function_name):
        for product in _products_among(tensors).values():
            product.is_used = True
