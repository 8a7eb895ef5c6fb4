"""A spectral norm's weight for the length of a `cached` block, and the check that it is fresh."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._compat import surroundings
from .._compat.checkpoints import Regions, find_regions, may_be_in_checkpoint
from .._compat.compiler import not_compiled
from .._compat.tensors import stamp as stamp_of
from ..ops import replay
from ..ops.spectral_norm import Given, spectral_norm
from . import freshness

_OUTSIDE = Regions([], None, None)


class CachedWeight:
    """`output` came from the parameter `source`, by way of other steps unless `is_direct`.

    `stamp` is the source's version and address, or None if a compiled graph holds the whole block.
    """

    was_stepped = has_broken_graphs = False

    def __init__(
        self,
        output: Tensor,
        source: Tensor,
        training: bool,
        stamp: tuple[int | None, int] | None,
        regions: Regions | None = None,
        is_direct: bool = True,
    ) -> None:
        self.output: Tensor | None = output
        self.source, self.training, self.stamp = source, training, stamp
        self.regions, self.is_direct = regions, is_direct

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model is outside the block

    def is_fresh(self) -> bool:
        return not self.was_stepped and stamp_of(self.source) == self.stamp

    def use(self, norm: Any, tensors: Any, training: bool, iterates: bool) -> Tensor:
        """In place of `norm`'s call of spectral_norm()."""
        if is_dynamo_compiling():
            if self.stamp is None:
                return self._checked(tensors[0], training, True)
            if surroundings.in_checkpoint:
                return _outside_the_graph(self, norm, tensors, training, iterates)
            if self.output is not None:
                return self._checked(tensors[0], training, freshness.of_every_block)
        if self.output is None:
            return spectral_norm(tensors, norm.options(iterates), norm._key)
        if not may_be_in_checkpoint():
            return self._checked(tensors[0], training, self.is_fresh())

        recording, replaying, run = find_regions()
        on_entry = self.regions or _OUTSIDE
        if replaying is not on_entry.replaying or run != on_entry.run:
            # This recalls what its first run used.
            return spectral_norm(tensors, norm.options(iterates), norm._key)
        output = self._checked(tensors[0], training, self.is_fresh())
        # A checkpoint around the whole block will enter it again.
        inner = [region for region in recording if region not in on_entry.recording]
        state = replay.State((None, None), Given(0, output), "auto")
        replay.record(inner, norm._key, state, state)
        return output

    def _checked(self, weight: Tensor, training: bool, is_fresh: bool) -> Tensor:
        output = self.output
        assert output is not None
        if not is_fresh:
            event = "an optimiser step, a load or a cast changed a weight"
        elif training != self.training:
            event = "train() or eval() was called"
        elif self.is_direct and weight is not self.source:
            event = "a weight was replaced, as by DataParallel or functional_call,"
        elif weight.requires_grad == output.requires_grad or not is_grad_enabled():
            return output
        elif output.requires_grad:
            return output.detach()
        else:
            event = "gradients were turned on for a weight"
        raise RuntimeError(
            f"{event} inside ddpnorm.cached(), so the weight that it normalised on entry is out of "
            "date. End the block first."
        )


@not_compiled
def _outside_the_graph(cached: CachedWeight, *args: Any) -> Tensor:
    """The recomputation must break its graphs here too, so the layer keeps this object."""
    cached.has_broken_graphs = True
    return cached.use(*args)
