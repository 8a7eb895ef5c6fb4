"""Summarizes a module's state, and says what changed it between a checkpoint's runs, or in both."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from .._compat.module import own_buffers, own_parameters
from ..distributed.sync_layers import GUARD
from ..modules.derived import is_ours
from ..modules.spectral_base import PowerIteration
from ..modules.state import is_norms_state, is_statistic, plain_attributes, spectral_norm_of
from ..modules.variants import FrozenBatchNorm2d
from .kinds import CONVERT, PROTECT
from .report import how_far
from .summary import Summary, difference, summarize

_PLAIN = frozenset({type(None), bool, int, float, str})
_KEEP_MODE = "Call train() or eval() after the backward, and not before it."
_KEEP_PARAMETERS = (
    "Change parameters after the backward, and not before it.\n"
    "If the forward updates one that no gradient trains, freeze it and call ddpnorm.protect."
)
_PRESERVE_RNG = "checkpoint(..., preserve_rng_state=True)  # if it draws random numbers"
_PASS_IN = (
    "Read any global, and draw from any generator but torch's own, before the checkpoint.\n"
    "Pass the values in as arguments, and leave them unchanged until the backward."
)


class State(NamedTuple):
    """All that a module holds itself, by name."""

    tensors: dict[str, Summary]  # as from untrained_tensors()
    trainable: dict[str, Summary | None]
    plain: dict[str, object]  # numbers, flags and strings, and what is None


# For each module of a checkpoint: its state at the start of a run, and its tensors at the end.
Starts = dict[nn.Module, State]
Ends = dict[nn.Module, dict[str, Summary]]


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


def fix_for(module: nn.Module, names: Iterable[str]) -> str:
    return CONVERT if all(is_norms_state(module, name) for name in names) else PROTECT


def find_cause(
    firsts: Starts, agains: Starts, authors: tuple[nn.Module, ...], preserves_rng: bool
) -> tuple[str, list[str]]:
    """Name the state that changed between the runs, nearest to `authors[0]`, and its fixes."""
    inside = dict(authors[0].named_modules()) if authors else {}
    is_protected = any(GUARD in vars(author) for author in authors)
    for path, module in [*inside.items(), *(("its caller", m) for m in authors[1:])]:
        if module not in firsts:
            continue
        first, again = firsts[module], agains[module]
        if names := _differing(first.trainable, again.trainable):
            fix = _KEEP_PARAMETERS
        elif is_protected or not (names := _changed(first, again, module)):
            continue
        elif "training" in names:
            fix, names = _KEEP_MODE, ["the mode"]
        else:
            fix = fix_for(module, names)
        whose = f" of {path}" if path else ""
        return f", after {', '.join(names)}{whose} changed", [fix]
    return "", [_PASS_IN] if preserves_rng else [_PRESERVE_RNG, _PASS_IN]


def _changed(first: State, again: State, module: nn.Module) -> list[str]:
    """Return the state that differs at a recomputation's start, and that it may have read."""
    names = [name for name, value in first.plain.items() if again.plain.get(name, value) != value]
    names += [name for name in again.tensors if name in first.plain]  # it was None
    names += _differing(first.tensors, again.tensors)
    if module.training:  # which writes running statistics, and never reads them
        names = [name for name in names if not is_statistic(module, name)]
    return [name for name in names if not _is_replayed(module, name)]


def _is_replayed(module: nn.Module, name: str) -> bool:
    """Return whether ddpnorm gives a recomputation the value that its first run had."""
    if (norm := spectral_norm_of(module, name)) is not None:
        return isinstance(norm, PowerIteration)
    return is_ours(module) or isinstance(module, FrozenBatchNorm2d)


def _differing(old: Mapping[str, Summary | None], new: Mapping[str, Summary | None]) -> list[str]:
    return [name for name, summary in old.items() if difference(new.get(name), summary)]


def written_twice(
    starts: Starts, ends: Ends, first_ends: Ends, runs_agree: bool
) -> dict[nn.Module, tuple[str, float, list[str]]]:
    """Describe the state that a recomputation wrote, and left otherwise than its first run did."""
    found = {}
    for module, once in first_ends.items():
        start, end = starts[module].tensors, ends[module]
        details, worst = {}, 0.0
        for name, expected in once.items():
            # A plain attribute may only be a record of an activation.
            is_state = runs_agree or is_stored(module, name)
            if not (is_state and difference(end.get(name), start.get(name))):
                continue
            off = difference(end[name], expected)
            if not expected.dtype.is_floating_point and 0 < off < math.inf:
                details[name] = f"{name} counts twice"
            elif expected.tolerance < off < math.inf:
                details[name], worst = f"{name} is {how_far(off)}", max(worst, off)
        if details:
            found[module] = ", ".join(details.values()), worst, list(details)
    return found
