"""An output that is yet to be written, and all that keeps its values from changing meanwhile."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .._compat.checkpoint import find_regions, may_be_in_checkpoint
from .._compat.modes import is_transforming
from .._compat.tensor import current_stream
from ..backends.interface import Maybe, Variant
from .deferred import Deferred
from .memory import LazyCopy
from .recompute import Recipe, Recipes, Sources


class Expected(NamedTuple):
    """What a layer's previous call had, and so what a stand-in can wait for without values."""

    fusion: bool
    activation: bool


class Outcome:
    """What became of one call of a layer."""

    activation = ""
    has_sum = False
    is_deferred = False
    expected = Expected(fusion=False, activation=False)
    obstacle = "it has not run, or only in a compiler"  # why nothing was fused
    misses = 0  # the unfused calls in a row before this one, from the first that was deferred

    @property
    def is_fused(self) -> bool:
        return bool(self.activation) or self.has_sum

    def expected_next(self) -> Expected:
        return Expected(self.is_fused, bool(self.activation))


class Forward:
    """What the layers share within the outermost call of a fused module."""

    def __init__(self) -> None:
        self.stand_ins: list[weakref.ref[Tensor]] = []
        self.recipes = Recipes()
        self.given: set[int] = set()  # the addresses of its arguments' storages


def checkpoints_around() -> tuple[Any, ...]:
    if not may_be_in_checkpoint() or torch.is_inference_mode_enabled():
        return ()
    return tuple(find_regions().of_both_kinds())


def is_on_side_stream(tensor: Tensor) -> bool:
    """Torch copies a written lazy copy on the default stream, so no other may defer."""
    return tensor.is_cuda and current_stream(tensor.get_device()) != 0


def context_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return what two operations must share to be fused. A recomputation may repeat just one."""
    return is_grad_enabled(), is_transforming(), is_on_side_stream(tensor), checkpoints_around()


class Pending:
    """What a stand-in's values are to be: a deferred call's output, perhaps plus a residual."""

    residual: LazyCopy | None = None
    node: Any = None  # the stand-in's grad_fn
    activated: Maybe = None  # the batch norm's second output, until an activation takes it
    activation_node: Any = None  # that activation's, if it wasn't in place
    sources: Sources | None = None  # if the output is to be recomputed
    written: Maybe = None  # the stand-in's memory, if it has any: its values, with a mark

    def __init__(
        self, call: Deferred, input: LazyCopy, context: Any, forward: Forward, outcome: Outcome
    ) -> None:
        self.call, self.input, self.context = call, input, context
        self.forward, self.outcome = forward, outcome

    def write(self, variant: Variant, output: Maybe = None) -> Tensor:
        input, residual = self.input.values, None
        if self.residual is not None:
            residual, self.outcome.has_sum = self.residual.values, True
        if not is_on_side_stream(input):
            return self.call.write(input, residual, variant, output)
        with torch.cuda.stream(default := torch.cuda.default_stream(input.device)):
            output = self.call.write(input, residual, variant, output)
        torch.cuda.current_stream(input.device).wait_stream(default)
        return output

    def add_recipe(self, variant: Variant, output: Tensor) -> Recipe | None:
        if self.sources is None:
            return None
        recipe = Recipe(self.call, self.sources, variant, output)
        return self.forward.recipes.add(recipe, output) if recipe.is_unchanged() else None
