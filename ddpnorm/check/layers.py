"""Summarizes a module's state, and says which of it ddpnorm replays, or which call would."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from .._compat.module import (
    TorchBatchNorm,
    own_buffers,
    own_parameters,
)
from ..modules.derived import is_ours
from ..modules.norm_base import NormBase
from ..modules.spectral_base import PowerIteration
from ..modules.state import is_norms_state, is_statistic, plain_attributes, spectral_norm_of
from ..modules.variants import FrozenBatchNorm2d
from .kinds import CONVERT, PROTECT
from .summary import Summary, summarize

_PLAIN = frozenset({type(None), bool, int, float, str})


class State(NamedTuple):
    """All that a module holds itself, by name."""

    tensors: dict[str, Summary]  # as from untrained_tensors()
    trainable: dict[str, Summary | None]
    plain: dict[str, object]  # numbers, flags and strings, and what is None


def state_of(module: nn.Module) -> State:
    trainable = {
        n: p for n, p in own_parameters(module).items() if p is not None and p.requires_grad
    }
    held = itertools.chain(plain_attributes(module).items(), own_buffers(module).items())
    return State(
        untrained_tensors(module),
        {name: summarize(parameter, reads_all=False) for name, parameter in trainable.items()},
        {name: value for name, value in held if type(value) in _PLAIN and value == value},
    )


def untrained_tensors(module: nn.Module) -> dict[str, Summary]:
    """Summarize a module's own buffers, frozen parameters and tensors in plain attributes."""
    parameters = own_parameters(module)
    held = {**plain_attributes(module), **own_buffers(module), **parameters}
    return {
        name: summary
        for name, tensor in held.items()
        if issubclass(type(tensor), Tensor) and not tensor.requires_grad
        if f"{name}_orig" not in parameters  # a hook, as a spectral norm's, makes it in each call
        if (summary := summarize(tensor, reads_all=name not in parameters))
    }


def is_stored(module: nn.Module, name: str) -> bool:
    return name in own_buffers(module) or name in own_parameters(module)


def is_unread(module: nn.Module, name: str) -> bool:
    """Return whether this is a running statistic, which training writes and never reads."""
    return module.training and is_statistic(module, name)


def is_replayed(module: nn.Module, name: str) -> bool:
    """Return whether ddpnorm gives a recomputation the value that its first run had."""
    if (norm := spectral_norm_of(module, name)) is not None:
        return isinstance(norm, PowerIteration)
    return is_ours(module) or isinstance(module, FrozenBatchNorm2d)


def is_tracking_batch_norm(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, TorchBatchNorm | NormBase)
    return is_batch_norm and own_buffers(module).get("running_var") is not None


def fix_for(module: nn.Module, names: Iterable[str]) -> str:
    return CONVERT if all(is_norms_state(module, name) for name in names) else PROTECT
