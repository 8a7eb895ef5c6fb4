"""How a layer of a fused model runs: with the activation that it knows will follow, or deferred."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.checkpoint import may_be_in_checkpoint
from .._compat.hooks import calls_only_forward, has_global_hooks, is_in_compiled_call
from .._compat.modes import is_jit_tracing, is_watched
from ..backends.interface import PLAIN, BatchTensors, Variant
from ..ops.batch_norm import planned
from ..ops.deferred import start
from ..ops.recompute import Kept
from ..ops.stand_in import (
    Forward,
    Outcome,
    Pending,
    Snapshot,
    StandIn,
    checkpoints_around,
    context_of,
    is_on_side_stream,
    new_stand_in,
    settle,
)
from ..ops.traced import BatchNormOptions
from .activations import variant_of
from .scopes import Scope, current_scope

# The forwards that return their batch norm's output untouched.
BARE_FORWARDS: set[Callable[..., Any]] = set()


class Fusion:
    """A layer's setting, and the outcome of its latest call."""

    outcome: Outcome | None = None

    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.recompute,)

    def describe(self) -> str:
        """Return the end of the layer's `extra_repr`."""
        recompute = ", recompute=True" if self.recompute else ""
        if (outcome := self.outcome) is None:
            return f", unfused='it has not run, or only in a compiler'{recompute}"
        if fused := "+".join(filter(None, ("sum" * outcome.has_sum, outcome.activation))):
            return f", fused={fused!r}{recompute}"
        return f", unfused={outcome.obstacle!r}{recompute}"

    def run(self, layer: Any, op: Callable[..., Any], tensors: Any, options: Any) -> Any:
        """Call `op`, which is batch_norm() or frozen_batch_norm(), as the layer would have."""
        if is_in_compiled_call() or is_jit_tracing(tensors.input):
            return op(tensors, options, layer._key)
        if StandIn in map(type, tensors):
            obstacle = "its output went to another batch norm"
            tensors = tensors._make(
                settle(t, obstacle) if type(t) is StandIn else t for t in tensors
            )
        call = _Call(self, layer)
        if may_be_in_checkpoint():
            options = _TapedOptions(*options)
            options.outcome = call.outcome
        return op(tensors, options, layer._key, call.run)


class _TapedOptions(BatchNormOptions):
    """A checkpoint hands these to the recomputation, which must save what its first run did."""

    outcome: Outcome


class _Activated:
    """An output on its way through the activation module whose work is already in it."""

    __slots__ = ("output",)

    def __init__(self, output: Tensor) -> None:
        self.output = output

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        return args[0].output


class _Call:
    __slots__ = ("following", "fusion", "latest", "outcome", "scope")

    def __init__(self, fusion: Fusion, layer: nn.Module) -> None:
        self.fusion, self.latest = fusion, fusion.outcome
        self.outcome = outcome = fusion.outcome = Outcome()
        self.following: Variant | None = None
        scope: Scope | None = current_scope()
        # A recomputation would call the layer with no module around it.
        if scope is None or scope.checkpoints != checkpoints_around():
            scope, outcome.obstacle = None, "it was called or checkpointed apart from its parent"
        elif has_global_hooks():
            scope, outcome.obstacle = None, "there is a global module hook"
        else:
            outcome.obstacle = "a tracer or its input's kind kept it from the kernels"
            if (module := scope.successor_of(layer)) is not None and (
                variant := variant_of(module)
            ):
                is_bare = type(layer).forward in BARE_FORWARDS and calls_only_forward(layer)
                if is_bare and variant != PLAIN and calls_only_forward(module) and not is_watched():
                    self.following = variant
        self.scope = scope

    def run(self, tensors: BatchTensors, options: BatchNormOptions, mode: str) -> Any:
        """Take the place of planned(). In a recomputation, `options` are the first run's."""
        outcome, scope = self.outcome, self.scope
        first = getattr(options, "outcome", outcome)
        if first is not outcome:
            self.fusion.outcome = self.latest
        input, variant = tensors.input, options.variant
        if variant.activation != "identity" or tensors.residual is not None:  # as the layer's own
            outcome.has_sum = tensors.residual is not None
            return self._activated(tensors, options, mode)
        if scope is None or not (first is outcome or first.is_deferred or first.activation):
            return planned(tensors, options, mode)
        if tensors.mask is not None or variant.per_sample:
            outcome.obstacle = "it has a mask or a condition"
            return planned(tensors, options, mode)

        may_activate = first is outcome or first.activation
        if self.following is not None and may_activate:
            training, momentum, eps, _, group = options
            options = BatchNormOptions(training, momentum, eps, self.following, group)
            return _Activated(self._activated(tensors, options, mode))
        if not (input.is_cpu or input.is_cuda) or is_on_side_stream(input):
            outcome.obstacle = "it ran neither on the CPU nor on a GPU's default stream"
            return planned(tensors, options, mode)
        output = planned(tensors, options, mode, partial(self._defer, scope.forward))
        return output if may_activate or type(output) is not StandIn else settle(output, "")

    def _recomputes(self) -> bool:
        """Where hooks or a checkpoint take what is saved, a recipe would only keep it alive."""
        return self.fusion.recompute and torch.is_grad_enabled() and not may_be_in_checkpoint()

    def _activated(self, tensors: BatchTensors, options: BatchNormOptions, mode: str) -> Tensor:
        if (activation := options.variant.activation) != "identity":
            self.outcome.activation = activation
        if self.scope is None or tensors.residual is not None or not self._recomputes():
            return planned(tensors, options, mode)
        return planned(tensors, options, mode, partial(_with_recipe, self.scope.forward))

    def _defer(self, forward: Forward, plan: Any, tensors: BatchTensors, *rest: Any) -> Tensor:
        input, outcome = tensors.input, self.outcome
        stand_in, call, activated = start(new_stand_in, plan, tensors, *rest)
        outcome.is_deferred, outcome.obstacle = True, "nothing used its output"
        pending = Pending(call, Snapshot(input, forward), context_of(input), forward, outcome)
        if activated is not None:
            pending.activated, pending.node = activated, activated.grad_fn
            if self._recomputes():
                forward.recipes.release_behind(input)
                pending.sources = Kept(input), None
        return pending.attach_to(stand_in)


def _with_recipe(forward: Forward, plan: Any, tensors: BatchTensors, *rest: Any) -> Tensor:
    """Write an activated output at once, by the kernel that will recompute it."""
    input, variant = tensors.input, plan.options.variant
    forward.recipes.release_behind(input)
    _, call, activated = start(_nothing, plan, tensors, *rest)
    output = call.write(input, None, variant, activated)
    if (node := output.grad_fn) is not None:
        node.variant = variant  # type: ignore[attr-defined]
        forward.recipes.add(call, Kept(input), None, variant, output)
    return output


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty(0)
