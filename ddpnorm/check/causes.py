"""Explains a checkpoint by its modules' state: what changed between the runs, or in both."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import nn

from ..distributed.sync_layers import GUARD
from .layers import State, fix_for, is_replayed, is_stored, is_unread
from .report import how_far
from .summary import Summary, difference

# For each module of a checkpoint: its state at the start of a run, and its tensors at the end.
Starts = dict[nn.Module, State]
Ends = dict[nn.Module, dict[str, Summary]]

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
        return f", after {', '.join(names)}{f' of {path}' * bool(path)} changed", [fix]
    return "", [_PRESERVE_RNG] * (not preserves_rng) + [_PASS_IN]


def _changed(first: State, again: State, module: nn.Module) -> list[str]:
    """Return the state that differs at a recomputation's start, and that it may have read."""
    names = [name for name, value in first.plain.items() if again.plain.get(name, value) != value]
    names += [name for name in again.tensors if name in first.plain]  # it was None
    names += _differing(first.tensors, again.tensors)
    return [name for name in names if not (is_replayed(module, name) or is_unread(module, name))]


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
