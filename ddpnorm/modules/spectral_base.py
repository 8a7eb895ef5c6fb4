"""What the two spectral norms share: their options, their vectors, and their cached weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from .._compat import dynamo
from .._compat.checkpoint import OUTSIDE, Regions, find_regions, may_be_in_checkpoint
from .._compat.dynamo import not_compiled
from .._compat.module import (
    TorchHook,
    TorchParametrization,
    hooked_tensors,
    parametrization_vectors,
    spectral_hooks,
    warn_if_spectral_norms_are_hidden,
)
from .._compat.tensor import is_dtensor, stamp
from ..backends.interface import SpectralOptions, SpectralTensors, vector_sizes
from ..backends.reference.convolution import Convolution
from ..backends.reference.sharded import replicated_like, whole
from ..ops.checkpoint import TapeEntry, new_key, record
from ..ops.spectral_norm import spectral_norm, with_own_node

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class PowerIteration:
    """What the hook and the parametrization both add to torch's classes."""

    u_first: bool  # whether an iteration updates `u` before `v`. Torch's two classes differ.
    dim: int
    n_power_iterations: int
    eps: float
    _cached: CachedWeight | None = None

    def _set_iteration(self, n_power_iterations: int, dim: int, eps: float) -> None:
        if n_power_iterations <= 0:
            raise ValueError(
                f"expected n_power_iterations to be positive, got {n_power_iterations}"
            )
        self.n_power_iterations = n_power_iterations
        self.dim = dim
        self.eps = eps

    def _set_up(
        self, target: float = 1.0, clip: bool = False, convolution: Convolution | None = None
    ) -> None:
        """Add all that torch's spectral norm lacks."""
        if not (isinstance(target, int | float) and 0 < target < math.inf):
            raise ValueError(f"expected target to be a positive number, but got {target!r}")
        if not isinstance(clip, bool):
            raise TypeError(f"expected clip to be True or False, but got {clip!r}")
        self.target = target
        self.clip = clip
        self.convolution = convolution
        self._key = new_key()

    def has_torchs_options(self) -> bool:
        return self.target == 1 and not self.clip and self.convolution is None

    def draw_vectors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return a random `u` and `v`, by the same draws as torch's."""
        rows, columns = vector_sizes(weight, self.dim, self.convolution)
        return self._draw(weight, rows), self._draw(weight, columns)

    def _draw(self, weight: Any, size: int) -> Tensor:
        """Return a plain unit vector. For a DTensor, all its ranks get that of the first."""
        like = weight.to_local() if is_dtensor(weight) else weight
        vector = F.normalize(like.new_empty(size).normal_(), dim=0, eps=self.eps)
        return whole(replicated_like(weight, vector, broadcast=not like.is_meta))

    def options(self, training: bool) -> SpectralOptions:
        return SpectralOptions(*self.bare_options(training))

    def bare_options(self, training: bool) -> tuple[Any, ...]:
        # As a tensor, eps could change under a plan that depends on it.
        steps, eps = self.n_power_iterations if training else 0, float(self.eps)
        return steps, self.dim, self.u_first, eps, self.target, self.clip, self.convolution

    def iterate(self, tensors: SpectralTensors, iterations: int) -> Tensor:
        """Advance `u` and `v` outside any call, and give the normalized weight."""
        with torch.no_grad():
            return spectral_norm(tensors, self.options(False)._replace(iterations=iterations), None)


def default_dim(module: nn.Module) -> int:
    return 1 if isinstance(module, _TRANSPOSED) else 0


def require_initialized(weight: Tensor | None, name: str, error: type[Exception]) -> None:
    if weight is None or nn.parameter.is_lazy(weight):
        raise error(
            f"expected {name} to be an initialized parameter, but got {type(weight).__name__}"
        )


def describe_convolution(
    module: nn.Module, weight: Tensor, input_size: int | Sequence[int] | None
) -> Convolution | None:
    if input_size is None:
        return None
    if not isinstance(module, _CONVOLUTIONS + _TRANSPOSED) or weight.dim() < 3:
        raise ValueError(
            f"input_size needs a convolution's weight, but got {type(module).__name__}"
        )
    sizes = tuple(input_size) if isinstance(input_size, Sequence) else (input_size,)
    if len(sizes) != weight.dim() - 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        raise ValueError(
            f"expected input_size to be {weight.dim() - 2} positive integers, got {input_size!r}"
        )

    if isinstance(module.padding, str):
        spans = zip(module.dilation, module.kernel_size, strict=True)
        totals = [d * (k - 1) if module.padding == "same" else 0 for d, k in spans]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        padding = tuple((amount, amount) for amount in module.padding)
    convolution = Convolution(
        sizes,
        module.stride,
        module.dilation,
        module.groups,
        padding,
        module.padding_mode,
        module.output_padding if module.transposed else None,
    )
    if min(convolution.output_shape(weight)) < 1:
        raise ValueError(f"input_size={input_size!r} is too small for {module}")
    return convolution


class FoundNorm(NamedTuple):
    """A spectral norm in a model, torch's or ours."""

    path: str
    module: nn.Module
    name: str  # of the tensor that it normalizes
    norm: Any  # the hook or the parametrization

    def vectors(self) -> tuple[Tensor, ...]:
        """Return `u` and `v`, or nothing for a parametrized 1-D weight."""
        if isinstance(self.norm, TorchHook):
            return hooked_tensors(self.module, self.name)[1:]
        return parametrization_vectors(self.norm) or ()


def find_spectral_norms(model: nn.Module) -> Iterator[FoundNorm]:
    warn_if_spectral_norms_are_hidden()
    for path, module in list(model.named_modules()):
        for hook in spectral_hooks(module):
            yield FoundNorm(path, module, hook.name, hook)
        chains = module.parametrizations if parametrize.is_parametrized(module) else {}
        for name, chain in chains.items():
            for link in chain:
                if isinstance(link, TorchParametrization):
                    yield FoundNorm(path, module, name, link)


class CachedWeight:
    """The normalized weight `output`, which was made from the tensors `sources`.

    It is stale once any of those has been written or moved, or stepped by an optimizer.
    """

    was_stepped = False
    # Whether a compiled first run broke its graph here. Its recomputation must do the same, so the
    # layer then keeps this object after the block, without its `output`.
    breaks_graphs = False

    def __init__(
        self,
        output: Tensor,
        weight: Tensor | None,
        sources: Sequence[Tensor],
        training: bool,
        block: BlockEntry | None,
    ) -> None:
        """Hold `output`. `weight` is what calls must bring, or None if each makes that anew.

        `block` is None if one compiled graph holds the whole block.
        """
        self.output: Tensor | None = output
        self.weight, self.sources, self.training, self.block = weight, sources, training, block
        self.stamps = None if block is None else list(map(stamp, sources))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model is outside the block

    def is_fresh(self) -> bool:
        return not self.was_stepped and list(map(stamp, self.sources)) == self.stamps

    def serves(self, regions: Regions) -> bool:
        """Return whether the block is open, in the same run of any checkpoint as this code."""
        on_entry = OUTSIDE if self.block is None else self.block.regions
        is_same_run = regions.replaying is on_entry.replaying and regions.run == on_entry.run
        return self.output is not None and is_same_run

    def record_use(self, key: Tensor, regions: Regions) -> None:
        """Leave the weight with the checkpoints inside the block. Others will enter it again."""
        outer = [] if self.block is None else self.block.regions.recording
        entry = TapeEntry(False, (None, None), cached_weight=partial(_recomputed, self.output))
        record([region for region in regions.recording if region not in outer], key, entry)

    def use(self, norm: Any, tensors: SpectralTensors, training: bool, iterates: bool) -> Tensor:
        """Return what `norm` would compute with spectral_norm()."""
        if is_dynamo_compiling():
            if self.block is None:
                return self._checked(tensors.weight, training, True)
            if dynamo.guard_in_checkpoint:
                return _use_outside_the_graph(self, True, norm, tensors, training, iterates)
            if self.output is not None:
                if getattr(dynamo, self.block.guard):
                    return self._checked(tensors.weight, training, True)
                return _use_outside_the_graph(self, False, norm, tensors, training, iterates)
        elif self.output is not None and not may_be_in_checkpoint():
            return self._checked(tensors.weight, training, self.is_fresh())
        elif self.serves(regions := find_regions()):
            output = self._checked(tensors.weight, training, self.is_fresh())
            self.record_use(norm._key, regions)
            return output
        return spectral_norm(tensors, norm.options(iterates), norm._key)  # it may replay a use

    def _checked(self, weight: Tensor, training: bool, is_fresh: bool) -> Tensor:
        assert self.output is not None
        if not is_fresh:
            raise _out_of_date("an optimizer step, a load or a cast changed a weight")
        if training != self.training:
            raise _out_of_date("train() or eval() was called")
        if self.weight is not None and weight is not self.weight:
            raise _out_of_date("a weight was replaced, as by DataParallel or functional_call,")
        return _with_gradient_like(weight, self.output)


@dataclass
class BlockEntry:
    """What the weights of one entry into a block share."""

    regions: Regions  # the checkpoints around the block
    guard: str  # the name under which a compiled graph asks if they are all fresh


def _with_gradient_like(weight: Tensor, output: Tensor) -> Tensor:
    if weight.requires_grad == output.requires_grad or not is_grad_enabled():
        return output
    if weight.requires_grad:
        raise _out_of_date("gradients were turned on for a weight")
    return output.detach()


def _recomputed(output: Any, weight: Tensor) -> Tensor:
    return with_own_node(_with_gradient_like(weight, output))


def _out_of_date(event: str) -> RuntimeError:
    return RuntimeError(
        f"{event} inside ddpnorm.cached(), so the weight that it normalized on entry is out of "
        "date. End the block first."
    )


@not_compiled
def _use_outside_the_graph(cached: CachedWeight, in_checkpoint: bool, *args: Any) -> Tensor:
    cached.breaks_graphs |= in_checkpoint
    return cached.use(*args)
