"""Computes all of a model's spectral norms at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._compat import layers
from .._compat.checkpoints import find_regions, may_be_in_checkpoint
from .._compat.compiler import call_uncompiled, is_compiling_only
from .._compat.ddp import all_modules
from .._compat.tensors import stamp
from ..distributed.groups import require_module
from ..modules import freshness
from ..modules.cached_weight import CachedWeight
from ..modules.power_iteration import PowerIteration
from ..ops.spectral_norm import spectral_norm
from ..ops.spectral_norms import spectral_norms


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


# The norm, whether it is training, its weight, `u` and `v`, and its list of parametrizations unless
# it comes first in that. A named tuple takes longer to make than a small layer's kernel to run.
_Layer = tuple[Any, bool, tuple[Tensor, ...], Any]


class _Block:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._entries: list[tuple[list[Any], Any]] = []  # the norms, and what to undo, for each

    def __enter__(self) -> None:
        if not is_dynamo_compiling() or is_compiling_only("__enter__"):
            return call_uncompiled(self._enter)
        found = _uncached_layers(self._model, list(self._model.modules()))
        for layer in found:
            layer[0]._cached = _alone(layer, traced=True)
        self._entries.append(([layer[0] for layer in found], None))

    def __exit__(self, *error: object) -> None:
        if is_dynamo_compiling() and self._entries[-1][1] is None:
            for norm in self._entries.pop()[0]:
                norm._cached = None
        else:
            call_uncompiled(self._exit)

    def _enter(self) -> None:
        found = _uncached_layers(self._model, all_modules(self._model))
        together = [layer for layer in found if layer[3] is None and layer[0].convolution is None]
        norms = [layer[0] for layer in found]
        made: list[CachedWeight] = []

        def note_step(optimiser: Optimizer, *_: object) -> None:
            # A fused optimiser leaves versions as they were.
            stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
            for each in made:
                each.was_stepped |= id(each.source) in stepped and each.source.grad is not None

        self._entries.append((norms, (made, register_optimizer_step_post_hook(note_step))))
        freshness.blocks[id(made)] = made
        try:
            made += _together(together)
            for layer in found if len(together) < len(found) else ():
                if layer[3] is not None or layer[0].convolution is not None:
                    made.append(_alone(layer, traced=False))
                    _install(layer[:1], made[-1:])
        except BaseException:
            self._exit()
            raise

    def _exit(self) -> None:
        norms, (made, step_hook) = self._entries.pop()
        step_hook.remove()
        del freshness.blocks[id(made)]
        for norm in norms:
            each = norm.__dict__.pop("_cached", None)
            if each is not None and each.has_broken_graphs:
                each.output, norm.__dict__["_cached"] = None, each


def _together(found: list[_Layer]) -> list[CachedWeight]:
    if not found:
        return []
    norms, modes, triples, _ = zip(*found, strict=True)
    tensors = list(itertools.chain.from_iterable(triples))
    options = list(map(PowerIteration.options, norms, modes))
    outputs = spectral_norms(tensors, options, [norm._key for norm in norms])
    weights, regions = tensors[::3], find_regions() if may_be_in_checkpoint() else None
    made = [
        CachedWeight(output, weight, training, stamp(weight), regions)
        for output, weight, training in zip(outputs, weights, modes, strict=True)
    ]
    _install(norms, made)
    return made


def _install(norms: Sequence[Any], made: list[CachedWeight]) -> None:
    for norm, new in zip(norms, made, strict=True):
        if norm._cached is not None:  # a recomputation of an earlier block may be to come
            new.has_broken_graphs = True
        norm.__dict__["_cached"] = new


def _alone(layer: _Layer, traced: bool) -> CachedWeight:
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


def _uncached_layers(model: nn.Module, modules: list[nn.Module]) -> list[_Layer]:
    """Those that a block around this one hasn't taken. Nothing has changed if this raises."""
    found: list[_Layer] = []
    for module in modules:
        for hook in layers.forward_pre_hooks(module).values():
            if isinstance(hook, layers.StockHook) and _is_free(hook, module, model):
                if hook.name + "_orig" not in layers.own_parameters(module):
                    _refuse(model, module, "whose weight is pruned or parametrized")
                found.append(
                    (hook, module.training, layers.hooked_tensors(module, hook.name), None)
                )
        if type(module) is ParametrizationList:
            found += _in_chain(module, model)
    return found


def _in_chain(chain: ParametrizationList, model: nn.Module) -> list[_Layer]:
    found: list[_Layer] = []
    for index, link in enumerate(layers.children(chain).values()):
        if isinstance(link, layers.StockParametrization) and _is_free(link, chain, model):
            if not chain.is_tensor:
                _refuse(model, chain, "whose weight is made from several tensors")
            if (vectors := layers.parametrization_vectors(link)) is not None:
                original = layers.own_parameters(chain).get("original")
                tensors = (chain.original if original is None else original, *vectors)
                found.append((link, link.training, tensors, chain if index else None))
    return found


def _is_free(norm: Any, module: nn.Module, model: nn.Module) -> bool:
    if not isinstance(norm, PowerIteration):
        raise TypeError(
            f"{_path(model, module)} has torch's spectral norm, which cached() can't compute. "
            "Call ddpnorm.convert(model) first."
        )
    if layers.is_sharded(module) and not is_dynamo_compiling():
        _refuse(model, module, "under FSDP, which gathers its weight only when it is called")
    return norm._cached is None or norm._cached.output is None


def _refuse(model: nn.Module, module: nn.Module, what: str) -> None:
    raise NotImplementedError(
        f"ddpnorm.cached does not support a spectral norm {what}: {_path(model, module)}"
    )


def _path(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, each in model.named_modules() if each is module) or "the model"
