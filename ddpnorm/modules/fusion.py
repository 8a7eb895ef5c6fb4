"""How a layer of a fused model runs: with the activation that it knows will follow, or deferred."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from .._compat.checkpoint import may_be_in_checkpoint
from .._compat.dynamo import is_in_compiled_call
from .._compat.hooks import has_global_hooks, is_hooked
from .._compat.modes import is_jit_tracing, is_watched
from .._compat.storage import record_streams_of_lazy_clones
from ..backends.interface import Unnamed, Variant
from ..ops.batch_norm import planned
from ..ops.deferred import start, write_at_once
from ..ops.memory import LazyCopy
from ..ops.pending import Outcome, Pending, context_of, is_on_side_stream
from ..ops.recompute import Kept, Recipe
from ..ops.stand_in import StandIn, new_stand_in, settle
from ..ops.traced import BatchNormOptions
from .activations import variant_of
from .scopes import Scope, call_compiled_functions, current_scope

# The forwards that return their batch norm's output untouched.
BARE_FORWARDS: set[Callable[..., Any]] = set()
_RETRY_INTERVAL = 32  # in calls, for a layer whose output has kept going to nothing fusible


class Fusion:
    """A layer's setting, and the outcome of its latest call."""

    outcome = Outcome()

    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute
        record_streams_of_lazy_clones()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.recompute,)

    def describe(self) -> str:
        """Return the end of the layer's `extra_repr`."""
        outcome = self.outcome
        fused = "+".join(filter(None, ("sum" * outcome.has_sum, outcome.activation)))
        text = f", fused={fused!r}" if fused else f", unfused={outcome.obstacle!r}"
        return text + ", recompute=True" * self.recompute

    def run(self, layer: Any, op: Callable[..., Any], tensors: Any, options: Unnamed) -> Any:
        """Call `op`, which is batch_norm() or frozen_batch_norm(), as the layer would have."""
        if is_in_compiled_call():
            return op(tensors, options, layer._key)
        if type(tensors[0]) is StandIn or type(tensors[3]) is StandIn:  # the input, or a residual
            obstacle = "its output went to another batch norm"
            tensors = tuple(settle(t, obstacle) if type(t) is StandIn else t for t in tensors)
        if is_jit_tracing(tensors[0]):
            return op(tensors, options, layer._key)
        call = _Call(self, layer)
        if call.may_be_in_checkpoint:
            options = taped = _TapedOptions(*options)
            taped.outcome = call.outcome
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
    """One call of a layer. Unless it `can_fuse`, it has no `scope`, and does only its own work."""

    scope: Scope
    can_fuse = False
    following: Variant | None = None  # the activation that is certain to get its output

    def __init__(self, fusion: Fusion, layer: nn.Module) -> None:
        self.fusion, self.latest = fusion, (latest := fusion.outcome)
        self.outcome = outcome = fusion.outcome = Outcome()
        if (latest.is_deferred or latest.misses) and not latest.is_fused:
            outcome.misses = latest.misses + 1
        self.may_be_in_checkpoint = is_possible = may_be_in_checkpoint()
        scope = current_scope()
        # The recomputation of a checkpoint inside the scope would have none.
        if scope is None or (is_possible and scope.has_checkpoint_inside()):
            outcome.obstacle = "it was called or checkpointed apart from its parent"
        elif has_global_hooks():
            outcome.obstacle = "there is a global module hook"
        else:
            self.scope, self.can_fuse = scope, True
            outcome.obstacle = "a tracer, or the kind or strides of its input, ruled that out"
            module = scope.successors.get(layer)
            if (
                module is not None
                and type(layer).forward in BARE_FORWARDS
                and not (is_hooked(layer) or is_hooked(module) or is_watched())
                and not ("forward" in layer.__dict__ or "forward" in module.__dict__)
                and type(module) is not nn.Identity
            ):
                self.following = variant_of(module)

    def run(self, tensors: Unnamed, options: Unnamed, mode: str) -> Any:
        """Take the place of planned(). In a recomputation, `options` are the first run's."""
        input, _, _, residual, mask, _, _, _ = tensors
        training, momentum, eps, variant, group = options
        outcome = first = self.outcome
        if type(options) is _TapedOptions and (first := options.outcome) is not outcome:
            self.fusion.outcome = self.latest
        may_activate = first is outcome or bool(first.activation)

        if variant.activation != "identity" or residual is not None:  # the layer's own
            outcome.has_sum = residual is not None
            return self._at_once(tensors, options, mode, variant)
        if mask is not None or variant.per_sample:
            outcome.obstacle = "it has a mask or a condition"
        elif not self.can_fuse or not (may_activate or first.is_deferred):
            pass  # it can't be fused, or its first run wasn't
        elif self.following is not None and may_activate:
            options = training, momentum, eps, self.following, group
            return _Activated(self._at_once(tensors, options, mode, self.following))
        elif not (input.is_cpu or input.is_cuda) or is_on_side_stream(input):
            outcome.obstacle = "it ran neither on the CPU nor on a GPU's default stream"
        elif first is outcome and self.scope.root in call_compiled_functions:
            outcome.obstacle = "the model calls a compiled function"
        elif first is outcome and outcome.misses > 1 and outcome.misses % _RETRY_INTERVAL:
            # A stand-in would cost the host its time, and probably fuse nothing again.
            outcome.obstacle = self.latest.obstacle
            return self._at_once(tensors, options, mode, variant)
        else:
            outcome.expected = self.latest.expected_next() if first is outcome else first.expected
            output = planned(tensors, options, mode, self._defer)
            return output if may_activate or type(output) is not StandIn else settle(output, "")
        return planned(tensors, options, mode)

    def _recomputes(self) -> bool:
        """Where hooks or a checkpoint take what is saved, a recipe would only keep it alive."""
        return self.fusion.recompute and not self.may_be_in_checkpoint and is_grad_enabled()

    def _at_once(self, tensors: Unnamed, options: Unnamed, mode: str, variant: Variant) -> Tensor:
        if variant.activation != "identity":
            self.outcome.activation = variant.activation
        if self.can_fuse and not self.outcome.has_sum and self._recomputes():
            return planned(tensors, options, mode, self._with_recipe)
        return planned(tensors, options, mode)

    def _with_recipe(self, plan: Any, tensors: Unnamed, *rest: Any) -> Tensor:
        input, recipes = tensors[0], self.scope.forward.recipes
        recipes.release_behind(input)
        output, call = write_at_once(plan, tensors, *rest)
        if plan.has_backward:
            recipes.add(Recipe(call, (Kept(input), None), plan.options.variant, output), output)
        return output

    def _defer(self, plan: Any, tensors: Unnamed, *rest: Any) -> Tensor:
        input, outcome, forward = tensors[0], self.outcome, self.scope.forward
        if not forward.stand_ins:
            self.scope.prepare_for_stand_ins()
        forward.recipes.forget_if_written(input)
        stand_in = new_stand_in(input, outcome.expected.fusion)
        call, activated = start(stand_in, plan, tensors, *rest)
        outcome.is_deferred, outcome.obstacle = True, "no Python code used its output"
        values = LazyCopy(input, forward.given)
        pending = Pending(call, values, context_of(input), forward, outcome)
        if activated is not None:
            pending.activated, pending.node = activated, activated.grad_fn
            if self._recomputes():
                forward.recipes.release_behind(input)
                pending.sources = Kept(input), None
        return stand_in.stand_for(pending, outcome.expected.fusion)
