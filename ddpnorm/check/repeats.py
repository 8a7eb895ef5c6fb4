"""Finds a training pass under `no_grad` that is run again with grad, as GradCache does."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._compat.checkpoint import find_regions, may_be_in_checkpoint
from .._compat.module import is_scripted
from ..modules.state import is_norms_state, spectral_norm_of
from .inspection import Call, Inspection, is_due
from .kinds import CONVERT, PROTECT
from .module_state import is_stored, untrained_tensors
from .names import users_line
from .report import how_far
from .summary import Summary, difference, fingerprint, summarize_all

_MOST_PASSES = 1024
_FORK = "with ddpnorm.fork_state(model):  # around all the passes under no_grad"


class _Pass(NamedTuple):
    has_grad: bool
    inputs: int  # a fingerprint, as the next two are
    state: int  # at its start
    vectors: int  # the spectral norms' part of that
    outputs: list[Summary | None]
    written: list[tuple[weakref.ref[nn.Module], str]]
    line: str | None


class RepeatedPasses(Inspection):
    subject = "repeated passes"

    def start(self) -> None:
        # For each module, its passes that wrote state since the last step, and of those, the ones
        # that nothing has undone.
        self._passes = weakref.WeakKeyDictionary[nn.Module, tuple[list[_Pass], list[_Pass]]]()
        self._repeated: set[nn.Module] = set()  # these must live until they are judged
        self._idle = weakref.WeakKeyDictionary[nn.Module, int]()

    def before(self, call: Call) -> None:
        module, has_grad = _unwrapped(call.module), torch.is_grad_enabled()
        if not module.training or (has_grad and module not in self._passes):
            return
        if any("pass" in each.notes for each in call.outward()):
            return
        if may_be_in_checkpoint():
            recording, replaying, _ = find_regions()
            # A reentrant checkpoint's first run has no grad either.
            if replaying is not None or (recording and not has_grad):
                return
        # Look less and less at a module whose passes write nothing, as in generating text.
        idle = self._idle[module] = self._idle.get(module, 0) + 1
        looks = is_due(idle) or module in self._passes
        call.notes["pass"] = has_grad, _state(module) if looks else {}

    def after(self, call: Call, output: object) -> None:
        if output is None or "pass" not in call.notes:
            return
        module, (has_grad, start) = _unwrapped(call.module), call.notes["pass"]
        end = _state(module) if start else {}
        # FSDP changes the shapes of parameters, which is no write.
        written = [key for key in start if 0 < difference(end.get(key), start[key]) < math.inf]
        if not written or not any(inputs := summarize_all([call.args, call.kwargs])):
            return
        self._idle[module] = 0
        new = _Pass(
            has_grad,
            fingerprint(inputs),
            fingerprint(start.values()),
            fingerprint(summary for key, summary in start.items() if spectral_norm_of(*key)),
            summarize_all(output),
            [(weakref.ref(owner), name) for owner, name in written],
            users_line(),
        )
        passes, lasting = self._passes.setdefault(module, ([], []))
        _drop_undone(lasting, new.state)
        if has_grad:
            self._repeated.add(module)
        passes.append(new)
        lasting.append(new)
        if len(passes) == _MOST_PASSES:
            self._judge(module, new.state)

    def stepping(self, parameters: list[Tensor]) -> None:
        self.finish()

    def finish(self) -> None:
        for module in list(self._passes):
            self._judge(module, fingerprint(_state(module).values()))

    def _judge(self, module: nn.Module, state: int) -> None:
        passes, lasting = self._passes.pop(module)
        self._repeated.discard(module)
        _drop_undone(lasting, state)
        firsts, have_lasted = {}, set(map(id, lasting))
        for each in passes:
            if not each.has_grad:
                firsts[each.inputs] = each
            elif (first := firsts.get(each.inputs)) is not None:
                self._compare(module, first, each, {id(first), id(each)} <= have_lasted)

    def _compare(self, module: nn.Module, first: _Pass, again: _Pass, is_doubled: bool) -> None:
        pairs = zip(again.outputs, first.outputs, strict=False)
        off = max((d for a, b in pairs if b and (d := difference(a, b)) > b.tolerance), default=0.0)
        # Outputs may also differ on purpose, by dropout.
        if not (is_doubled or (off and first.vectors != again.vectors)):
            return
        written = [(owner, name) for ref, name in again.written if (owner := ref()) is not None]
        details = [f"its second output is {how_far(off)}" if off else "its outputs agree"]
        if is_doubled:
            names = list(dict.fromkeys(name for _, name in written))
            details.append(f"{', '.join(names[:4])} advanced twice")
        safe = CONVERT if all(is_norms_state(*each) for each in written) else PROTECT
        fixes = _FORK, f"{safe}  # first, if a backward is pending meanwhile"
        self.findings.add("repeated", module, "; ".join(details), off, *fixes, line=first.line)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Look inside DDP, whose broadcast comes in mid-pass and would hide that one was undone."""
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _state(root: nn.Module) -> dict[tuple[nn.Module, str], Summary]:
    """Summarize the stored floats. Counts go on even in a batch norm with a momentum of 0."""
    return {
        (module, name): summary
        for module in root.modules()
        if module.training and not is_scripted(module)
        for name, summary in untrained_tensors(module).items()
        if is_stored(module, name) and summary.dtype.is_floating_point
    }


def _drop_undone(lasting: list[_Pass], state: int) -> None:
    """Drop the pass that started from this state, and all since, for they have been undone."""
    starts = [each.state for each in lasting]
    if state in starts:
        del lasting[starts.index(state) :]
