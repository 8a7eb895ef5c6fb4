"""Computes all of a model's spectral norms at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._compat import dynamo
from .._compat.autograd import nodes_behind
from .._compat.checkpoint import Regions, regions_around
from .._compat.dynamo import call_uncompiled, is_compiling_only
from .._compat.module import (
    TorchParametrization,
    all_modules,
    children_of,
    forward_pre_hooks,
    is_sharded,
    own_parameters,
    parametrization_vectors,
    spectral_hooks,
)
from .._compat.tensor import has_gradient_hooks
from ..backends.interface import SpectralTensors
from ..distributed.replicas import require_module
from ..modules.spectral_base import BlockEntry, CachedWeight, PowerIteration
from ..modules.spectral_hook import SpectralNorm
from ..ops.checkpoint import replay_if_cached
from ..ops.spectral_norm import spectral_norm, spectral_norms


def cached(model: nn.Module) -> AbstractContextManager[None]:
    """Within a `with` block, compute each spectral norm of `model` once, and all of them together.

    On entry every one takes its iterations, even if the block never calls it, or none in eval mode.
    Every call in the block then uses that weight. The backward may come after the block. Using a
    layer after an optimizer step, a load or a switch of mode inside the block is an error.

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


class _Layer(NamedTuple):
    norm: Any
    owner: nn.Module  # the hooked module, or the list of parametrizations
    earlier: list[nn.Module]  # the parametrizations that come before the norm


@dataclass
class _OpenBlock:
    replaced: list[tuple[Any, CachedWeight | None]]  # each norm that it took, and what that held
    cleanup: contextlib.ExitStack | None  # None if one compiled graph holds the whole block


class _Block:
    """The context manager. It may be entered again, and inside a compiled graph."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._open: list[_OpenBlock] = []

    def __enter__(self) -> None:
        if not is_dynamo_compiling() or is_compiling_only("__enter__"):
            return call_uncompiled(self._enter)
        layers = _find_layers(self._model, list(self._model.modules()))
        layers = [x for x in layers if x.norm._cached is None or x.norm._cached.output is None]
        for layer in layers:
            tensors, training = _tensors_and_mode(layer)
            output = spectral_norm(tensors, layer.norm.options(training), layer.norm._key)
            weight = None if layer.earlier else tensors.weight
            layer.norm._cached = CachedWeight(output, weight, (), training, None)
        self._open.append(_OpenBlock([(layer.norm, None) for layer in layers], None))

    def __exit__(self, *error: object) -> None:
        if is_dynamo_compiling() and self._open[-1].cleanup is None:
            for norm, _ in self._open.pop().replaced:
                norm._cached = None
        else:
            call_uncompiled(self._exit)

    def _enter(self) -> None:
        regions = regions_around()
        layers = _find_layers(self._model, all_modules(self._model))
        # A compiled graph guards on this name, so it must be the same in each step.
        entry = BlockEntry(regions, f"guard_cached_{id(self._model)}")
        layers = [layer for layer in layers if not _is_served(layer.norm, regions)]
        cleanup, made = contextlib.ExitStack(), []
        block = _OpenBlock([], cleanup)
        self._open.append(block)
        try:
            for group in _groups(layers):
                made += _compute(group, entry, block)
        except BaseException:
            self._exit()
            raise
        if made:
            cleanup.enter_context(_watching(made, entry.guard))

    def _exit(self) -> None:
        block = self._open.pop()
        if block.cleanup is not None:
            block.cleanup.close()
        for norm, before in block.replaced:
            own = vars(norm)  # a module's __setattr__ is slow
            if (ending := own.get("_cached")) is not None:  # or it has been reverted
                ending.output = None
                own["_cached"] = ending if ending.breaks_graphs and before is None else before


def _find_layers(model: nn.Module, modules: list[nn.Module]) -> list[_Layer]:
    """Return the spectral norms in `modules`, or raise if a block can't compute one."""
    layers = []
    for module in modules:
        if type(module) is ParametrizationList:
            links = list(children_of(module).values())
            for index, link in enumerate(links):
                if isinstance(link, TorchParametrization) and parametrization_vectors(link):
                    layers.append(_Layer(link, module, links[:index]))
        elif forward_pre_hooks(module):
            layers += [_Layer(hook, module, []) for hook in spectral_hooks(module)]
    for norm, owner, _ in layers:
        if not isinstance(norm, PowerIteration):
            raise TypeError(
                f"{_path(model, owner)} has torch's spectral norm, which cached() can't compute. "
                "Call ddpnorm.convert(model) first."
            )
        if is_sharded(owner) and not is_dynamo_compiling():
            what = "under FSDP, which gathers its weight only when it is called"
        elif not isinstance(norm, SpectralNorm):
            what = "" if owner.is_tensor else "whose weight is made from several tensors"
        else:
            is_own = norm.name + "_orig" in own_parameters(owner)
            what = "" if is_own else "whose weight is pruned or parametrized"
        if what:
            raise NotImplementedError(
                f"ddpnorm.cached does not support a spectral norm {what}: {_path(model, owner)}"
            )
    return layers


def _path(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, each in model.named_modules() if each is module) or "the model"


def _is_served(norm: Any, regions: Regions) -> bool:
    """Return whether a block around this one has the norm's weight, or had it in the first run."""
    if norm._cached is not None and norm._cached.serves(regions):
        norm._cached.record_use(norm._key, regions)
        return True
    return regions.replaying is not None and replay_if_cached(regions, norm._key)


def _groups(layers: list[_Layer]) -> Iterator[list[_Layer]]:
    """Yield the layers that can share a node, and then each other one alone."""
    shared: list[_Layer] = []
    alone: list[_Layer] = []
    for layer in layers:
        # A shared node sends None to a weight that the backward doesn't use. A hook on the weight
        # would be called with that, and an earlier parametrization would free what it has saved.
        is_apart = layer.earlier or has_gradient_hooks(_original(layer))
        (alone if is_apart or layer.norm.convolution is not None else shared).append(layer)
    if shared:
        yield shared
    yield from ([layer] for layer in alone)


def _original(layer: _Layer) -> Tensor:
    name = layer.norm.name + "_orig" if isinstance(layer.norm, SpectralNorm) else "original"
    parameter = own_parameters(layer.owner).get(name)
    return getattr(layer.owner, name) if parameter is None else parameter


def _tensors_and_mode(layer: _Layer) -> tuple[SpectralTensors, bool]:
    norm, owner, earlier = layer
    if isinstance(norm, SpectralNorm):
        return norm.tensors_for(owner, owner.training), owner.training
    weight, vectors = _original(layer), parametrization_vectors(norm)
    assert vectors is not None
    for link in earlier:
        weight = link(weight)
    return SpectralTensors(weight, *vectors), norm.training


def _compute(group: list[_Layer], entry: BlockEntry, block: _OpenBlock) -> list[CachedWeight]:
    """Normalize the weights of `group`, and hand each to its norm."""
    norms = [layer.norm for layer in group]
    tensors, modes = zip(*map(_tensors_and_mode, group), strict=True)
    options = list(map(PowerIteration.options, norms, modes))
    outputs = spectral_norms(tensors, options, (norm._key for norm in norms))
    made = []
    for layer, (weight, _, _), training, output in zip(group, tensors, modes, outputs, strict=True):
        if layer.earlier:
            new = CachedWeight(output, None, _sources(layer, weight), training, entry)
        else:
            new = CachedWeight(output, weight, (weight,), training, entry)
        own = vars(layer.norm)
        block.replaced.append((layer.norm, own.get("_cached")))
        own["_cached"] = new
        made.append(new)
    return made


def _sources(layer: _Layer, weight: Tensor) -> list[Tensor]:
    """Return all that the parametrizations before a norm hold, or have trained `weight` from."""
    held = [t for link in layer.earlier for t in (*link.parameters(), *link.buffers())]
    leaves = (getattr(node, "variable", None) for node in nodes_behind([weight]))
    return [_original(layer), *held, *(leaf for leaf in leaves if leaf is not None)]


@contextlib.contextmanager
def _watching(made: list[CachedWeight], guard: str) -> Iterator[None]:
    """Tell the weights of each optimizer step, and let compiled graphs ask if they are fresh."""

    def note_step(optimizer: Optimizer, *_: object) -> None:
        # A fused optimizer leaves versions as they were.
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        stepped = {id(parameter) for parameter in parameters if parameter.grad is not None}
        for each in made:
            each.was_stepped |= not stepped.isdisjoint(map(id, each.sources))

    outer = dynamo.guards.get(guard)
    dynamo.guards[guard] = lambda: all(map(CachedWeight.is_fresh, made))
    try:
        with register_optimizer_step_post_hook(note_step):
            yield
    finally:
        if outer is None:
            dynamo.guards.pop(guard, None)
        else:
            dynamo.guards[guard] = outer
