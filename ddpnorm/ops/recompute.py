"""Takes a fused layer's output out of the nodes that saved it, and makes it again for the backward.

Torch lets hooks be registered on one saved tensor after the fact. So no hook is in force while the
forward runs, and all else that it saves is torch's business, with torch's checks.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._compat.autograd import ACCUMULATORS, next_node_number, number_of, saved_slots
from .._compat.modes import unobserved, without_function_modes
from .._compat.storage import is_copy_on_write, mark, storage_address
from .._compat.tensor import are_plain, is_capturing, version
from ..backends.interface import Variant
from .deferred import Deferred
from .memory import LazyCopy

_LONGEST_CHAIN = 16  # of recipes that each need the one before, which is made by recursion


class Kept:
    """A tensor that a recipe needs."""

    __slots__ = ("__weakref__", "_copy", "_tensor", "_version")
    depth = 0

    def __init__(self, tensor: Tensor, copy: LazyCopy | None = None) -> None:
        """A `copy` has the values after a write that torch doesn't count, as through `.data`."""
        self._tensor, self._version, self._copy = tensor.detach(), version(tensor), copy

    def drop_unneeded_copy(self) -> None:
        if storage_address(self.peek()) == storage_address(self._tensor):
            self._copy = None

    def is_unchanged(self) -> bool:
        return version(self._tensor) == self._version

    def peek(self) -> Tensor:
        return self._tensor if self._copy is None else self._copy.values

    def take(self) -> Tensor:
        if not self.is_unchanged():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {list(self._tensor.shape)} is at version "
                f"{version(self._tensor)}; expected version {self._version} instead. It is the "
                "input or the residual of a batch norm whose output is recomputed. Write to a "
                "copy of it, or call ddpnorm.fuse without recompute=True."
            )
        return self.peek()


class Recipe:
    """How to make one output again. It does so once in a backward, and keeps it for each user."""

    def __init__(self, call: Deferred, sources: Sources, variant: Variant, output: Tensor) -> None:
        self._call, self._variant = call, variant
        self._input, self._residual = sources
        self.depth: int = 1 if self._residual is None else self._residual.depth + 1
        self.storage = weakref.ref(output.untyped_storage())
        self._form = _form(output)
        self._users = self._waiting = 0
        self._made: Tensor | None = None

    def makes(self, tensor: Tensor) -> bool:
        """Return whether this is the output, and still has the values that it was given."""
        is_dense = are_plain([tensor]) and tensor.layout is torch.strided
        is_alias = is_dense and tensor.untyped_storage() is self.storage()
        if not is_alias or _form(tensor) != self._form:
            return False
        if is_copy_on_write(tensor):
            return True
        # The mark is gone. But a few operators clear it though they only read.
        is_freed = tensor.untyped_storage().nbytes() < tensor.nbytes
        if is_freed or not self.is_unchanged() or is_capturing(tensor):
            return False
        with without_function_modes(), unobserved():
            return torch.equal(tensor, self.peek()) and mark(tensor)

    def is_unchanged(self) -> bool:
        residual = self._residual
        return self._input.is_unchanged() and (residual is None or residual.is_unchanged())

    def peek(self) -> Tensor:
        """Make the output for no user, and keep nothing."""
        added = None if self._residual is None else self._residual.peek()
        return self._call.write(self._input.peek(), added, self._variant)

    def for_one_more_user(self, _: object = None) -> Recipe:
        self._users = self._waiting = self._users + 1
        return self

    def replace(self, slot: Any) -> None:
        slot.register_hooks(self.for_one_more_user, Recipe.take)

    def take(self) -> Tensor:
        if (output := self._made) is None:
            added = None if self._residual is None else self._residual.take()
            output = self._call.write(self._input.take(), added, self._variant)
        self._waiting = self._waiting - 1 or self._users  # a retained graph starts again
        self._made = None if self._waiting == self._users else output
        return output


Sources = tuple[Kept, Kept | Recipe | None]  # a layer's input, and its residual


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, version(tensor)


class Recipes:
    """The recipes of one forward, by the number of the node that gave each output."""

    def __init__(self) -> None:
        self._by_node: dict[int, Recipe] = {}
        self._first_node = next_node_number()
        self._seen: set[int] = set()
        self._residuals: list[weakref.ref[Kept]] = []

    def __bool__(self) -> bool:
        return bool(self._by_node or self._residuals)

    def add(self, recipe: Recipe, output: Tensor) -> Recipe | None:
        if not mark(output):
            return None
        self._by_node[number := number_of(output.grad_fn)] = recipe
        self._seen.add(number)  # what is behind it was released before it was made
        return recipe

    def _of(self, output: Tensor) -> Recipe | None:
        node = output.grad_fn if self._by_node else None
        return None if node is None else self._by_node.get(number_of(node))

    def forget_if_written(self, output: Tensor) -> None:
        """Call this before a LazyCopy is made, which would mark the tensor as unwritten."""
        recipe = self._of(output)
        if not (recipe is None or is_copy_on_write(output) or recipe.makes(output)):
            del self._by_node[number_of(output.grad_fn)]

    def source_of(self, residual: Tensor, copy: LazyCopy) -> Kept | Recipe:
        recipe = self._of(residual)
        if recipe is not None and recipe.depth < _LONGEST_CHAIN and recipe.makes(residual):
            return recipe.for_one_more_user()
        # Torch wouldn't have saved it, so the rest of the forward is free to write to it unseen.
        self._residuals.append(weakref.ref(kept := Kept(residual, copy)))
        return kept

    def release_behind(self, tensor: Tensor) -> None:
        """Put recipes in place of the outputs that the new nodes behind `tensor` have saved."""
        waiting = [tensor.grad_fn] if self._by_node else []
        while waiting:
            if (node := waiting.pop()) is None:
                continue
            number = number_of(node)
            if number in self._seen or not self._first_node <= number < ACCUMULATORS:
                continue
            self._seen.add(number)
            inputs = [following for following, _ in node.next_functions if following is not None]
            waiting += inputs
            if isinstance(node, BackwardCFunction):
                continue
            for each in inputs:
                if recipe := self._by_node.get(number_of(each)):
                    for saved, slot in saved_slots(node):
                        if recipe.makes(saved):
                            with contextlib.suppress(RuntimeError):  # older torch hides its hooks
                                recipe.replace(slot)

    def close(self) -> None:
        """Forget the recipes so far. The outputs that are still alive become ordinary tensors."""
        while self._residuals:  # the first copy of a tensor unmarks it, so that one goes last
            if kept := self._residuals.pop()():
                kept.drop_unneeded_copy()
        for recipe in self._by_node.values():
            if (storage := recipe.storage()) is not None:
                storage.data_ptr()  # which clears the mark
        self._by_node.clear()
