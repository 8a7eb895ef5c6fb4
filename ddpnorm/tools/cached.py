"""Computes all of a model's spectral norms at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._compat import short_cuts
from .._compat.checkpoints import find_regions, may_be_in_checkpoint
from .._compat.compiler import call_uncompiled, is_compiling_only
from .._compat.plain_layers import Columns
from .._compat.tensors import stamp, stamps
from ..distributed.groups import require_module
from ..modules import freshness
from ..modules.cached_weight import CachedWeight
from ..modules.power_iteration import PowerIteration
from ..ops.spectral_norm import spectral_norm
from ..ops.spectral_norms import spectral_norms
from .cached_survey import Layer, Survey


def cached(model: nn.Module) -> AbstractContextManager[None]:
    """Within a `with` block, compute each spectral norm of `model` once, and all of them together.

    On entry every one takes its iterations, even if the block never calls it, or none in eval mode.
    Every call in the block then uses that weight. The backward may come after the block. Using a
    layer after an optimiser step, a load or a switch of mode inside the block is an error.

    Args:
        model: Any module whose spectral norms are ddpnorm's.

    Example:
        >>> critic = ddpnorm.spectral_norm(nn.Linear(4, 1))
        >>> real, fake = torch.randn(2, 8, 4)
        >>> with ddpnorm.cached(critic):
        ...     loss = critic(fake).mean() - critic(real).mean()
        >>> loss.backward()
    """
    require_module(model)
    return _Block(model)


class _Block:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._entries: list[tuple[list[Any], Any]] = []  # the norms, and what to undo, for each

    def __enter__(self) -> None:
        if not is_dynamo_compiling() or is_compiling_only("__enter__"):
            return call_uncompiled(self._enter)
        found = Survey(self._model, may_share=False).apart
        for layer in found:
            layer.norm._cached = _alone(layer, traced=True)
        self._entries.append(([layer.norm for layer in found], None))

    def __exit__(self, *error: object) -> None:
        if is_dynamo_compiling() and self._entries[-1][1] is None:
            for norm in self._entries.pop()[0]:
                norm._cached = None
        else:
            call_uncompiled(self._exit)

    def _enter(self) -> None:
        found = Survey(self._model, may_share=True)
        together = found.together
        norms = together.norms + [layer.norm for layer in found.apart]
        made: list[CachedWeight] = []

        def note_step(optimiser: Optimizer, *_: object) -> None:
            # A fused optimiser leaves versions as they were.
            stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
            for each in made:
                each.was_stepped |= id(each.source) in stepped and each.source.grad is not None

        step_hook = register_optimizer_step_post_hook(note_step)
        self._entries.append((norms, (made, together.hooked, step_hook)))
        freshness.blocks[id(made)] = made
        try:
            made += _together(together) if together.norms else ()
            for layer in found.apart:
                made.append(_alone(layer, traced=False))
                _install([layer.norm], made[-1:])
        except BaseException:
            self._exit()
            raise

    def _exit(self) -> None:
        norms, (made, hooked, step_hook) = self._entries.pop()
        short_cuts.take_back_calls(hooked)
        step_hook.remove()
        del freshness.blocks[id(made)]
        for norm in norms:
            own = norm.__dict__
            if (each := own.get("_cached")) is None:  # it was reverted, or the entry failed
                continue
            if each.has_broken_graphs:
                each.output = None
            else:
                own["_cached"] = None


def _together(found: Columns) -> list[CachedWeight]:
    norms, modes, tensors, hooked, parametrized = found
    options = list(map(PowerIteration.options, norms, modes))
    outputs = spectral_norms(tensors, options, (norm._key for norm in norms))
    weights, regions = tensors[::3], find_regions() if may_be_in_checkpoint() else None
    made = list(
        map(CachedWeight, outputs, weights, modes, stamps(weights), itertools.repeat(regions))
    )
    _install(norms, made)
    short_cuts.lend_calls(hooked)
    short_cuts.shorten_reads(parametrized)
    return made


def _install(norms: Sequence[Any], made: list[CachedWeight]) -> None:
    for norm, new in zip(norms, made, strict=True):
        own = norm.__dict__
        if own.get("_cached") is not None:  # a recomputation of an earlier block may be to come
            new.has_broken_graphs = True
        own["_cached"] = new


def _alone(layer: Layer, traced: bool) -> CachedWeight:
    norm, training, (source, u, v), chain = layer
    weight = source
    for link in () if chain is None else chain:
        if link is norm:
            break
        weight = link(weight)
    output = spectral_norm((weight, u, v), norm.options(training), norm._key)
    if traced:
        return CachedWeight(output, source, training, None, is_direct=chain is None)
    regions = find_regions() if may_be_in_checkpoint() else None
    return CachedWeight(output, source, training, stamp(source), regions, chain is None)
