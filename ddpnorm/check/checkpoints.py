"""Verifies each checkpoint: compares its recomputation with a summary of its first run."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from .._compat.autograd import NO_TASK, call_when_task_ends, current_task
from .._compat.checkpoint import find_regions, is_torch_checkpoint, may_be_in_checkpoint
from .._compat.module import all_modules, is_scripted
from .._compat.tensor import version
from .._compat.watching import may_unpack_scratch
from .inspection import Call, Inspection
from .module_state import (
    Ends,
    Starts,
    find_cause,
    fix_for,
    state_of,
    untrained_tensors,
    written_twice,
)
from .names import users_line
from .report import CHECKPOINTS, how_far
from .summary import (
    Summary,
    autocast_tolerance,
    difference,
    fingerprint,
    first_tensors,
    summarize,
    summarize_all,
)

# Rounding errors grow a little in each layer. A fault makes the difference jump by this factor.
_JUMP, _NEVER_ROUNDING = 10, 0.25
_UNREADABLE = "a checkpoint had tensors that are not compared, such as sparse ones or DTensors."


class Event(NamedTuple):
    """Tensors that a first run made: a module's inputs or outputs, or one that it saved."""

    summaries: list[Summary | None]
    authors: tuple[nn.Module, ...]  # the modules that were running, innermost first


@dataclass(eq=False)
class Tape:
    """A summary of one checkpoint's first run, and its Listener. It lives as long as the graph."""

    owner: Checkpoints
    preserves_rng: bool = True
    line: str | None = None
    outer: Tape | None = None  # whose recomputation will provide this one's inputs
    events: dict[object, Event] = field(default_factory=dict)
    constants: set[int] = field(default_factory=set)  # the saved tensors that have no gradient
    tolerance: float = 0.0  # that of autocast's dtype
    first_start: Starts = field(default_factory=dict)
    first_end: Ends | None = None
    # For the latest recomputation: how far each event is off, and which feed the backward.
    offs: dict[object, float] = field(default_factory=dict)
    used: set[object] = field(default_factory=set)

    def open(self) -> Run:
        run = Run(self)
        self.owner.safely(self.owner.open, run)
        return run

    def close(self, run: Run, result: object) -> None:
        self.owner.safely(self.owner.close, run, result)

    def saved(self, number: int, tensor: Tensor) -> None:
        self.owner.safely(self._record_saved, number, tensor)

    def recomputed(self, number: int, tensor: Tensor) -> None:
        self.used.add(number)
        self.owner.safely(self._compare_saved, number, tensor)

    def _record_saved(self, number: int, tensor: Tensor) -> None:
        self.events[number] = self.owner.event(tensor, self.owner.running())
        if not tensor.requires_grad:
            self.constants.add(number)

    def _compare_saved(self, number: int, tensor: Tensor) -> None:
        if number in self.events and not (number in self.constants and may_unpack_scratch()):
            (first,) = self.events[number].summaries
            self.compare(number, [first and summarize(tensor, reads_all=first.norm is not None)])

    def compare(self, key: object, summaries: list[Summary | None]) -> None:
        if key in self.events and len(first := self.events[key].summaries) == len(summaries):
            offs = [0.0]
            for again, once in zip(summaries, first, strict=True):
                off = difference(again, once)
                if once and (once.dtype.is_floating_point or off > once.tolerance):
                    offs.append(off)
            self.offs[key] = max(offs)

    def first_difference(self) -> tuple[Event, float] | None:
        """Return where the runs part by more than rounding, and the most that the backward sees."""
        if not any(self.offs.values()):
            return None
        culprit, noise, tolerance, worst = None, 0.0, self.tolerance, 0.0
        for key, event in self.events.items():
            off = self.offs.get(key, 0.0)
            # A float32 result of 16-bit inputs is only as precise as they are.
            floats = (each for each in event.summaries if each and each.dtype.is_floating_point)
            tolerance = max([tolerance, *(each.tolerance for each in floats)])
            if culprit is None and off > max(tolerance, min(_JUMP * noise, _NEVER_ROUNDING)):
                culprit = event
            noise = max(noise, off)
            # If the backward used nothing, it has raised.
            if culprit is not None and off > tolerance and (key in self.used or not self.used):
                worst = max(worst, off)
        return (culprit, worst) if culprit is not None and worst else None


class Run:
    """The first run of a checkpoint, or a recomputation."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.is_first = tape, tape.first_end is None
        self.start = tape.first_start if self.is_first else {}
        self.end: Ends = {}
        self._counts: collections.Counter[object] = collections.Counter()

    def see(self, what: object, event: Event) -> object:
        """Record an event in a first run, or else compare it. Return its key on the tape."""
        self._counts[what] += 1
        key = what, self._counts[what]
        if self.is_first:
            self.tape.events[key] = event
        else:
            self.tape.compare(key, event.summaries)
        return key


class _Runs(threading.local):
    def __init__(self) -> None:
        self.open: list[Run] = []
        # The last tensor that was summarized, its version then, and its summary.
        self.latest: tuple[weakref.ref[Tensor], int | None, Summary | None] | None = None


class Checkpoints(Inspection):
    subject = "checkpoints"

    def start(self) -> None:
        self._runs = _Runs()
        self._unjudged: collections.deque[Run] = collections.deque()

    def running(self) -> tuple[nn.Module, ...]:
        return tuple(call.module for call in self.calls.outward())

    def event(self, nest: object, authors: tuple[nn.Module, ...]) -> Event:
        return Event(list(map(self._summarize, first_tensors(nest))), authors)

    def _summarize(self, tensor: Tensor) -> Summary | None:
        """Summarize a tensor only once, though it is an output, an input and saved in turn."""
        latest = self._runs.latest
        if latest and latest[0]() is tensor and latest[1] == version(tensor):
            return latest[2]
        summary = summarize(tensor, reads_all=not isinstance(tensor, nn.Parameter))
        self._runs.latest = weakref.ref(tensor), version(tensor), summary
        if summary is None and tensor.numel():
            self.findings.remark("unreadable", _UNREADABLE)
        return summary

    def open(self, run: Run) -> None:
        runs, tape = self._runs.open, run.tape
        self._runs.latest = None
        if run.is_first:
            if current_task() == NO_TASK and not runs:
                self.finish()  # a backward that raised has called nothing back
            tape.line, tape.tolerance = users_line(), autocast_tolerance()
            tape.outer = runs[-1].tape if runs and runs[-1].is_first else None
            # The checkpoint may run a method of the module around it.
            tape.first_start.update({module: state_of(module) for module in self.running()[:1]})
        else:
            tape.offs, tape.used = {}, set()
            run.start = {module: state_of(module) for module in tape.first_start}
        runs.append(run)

    def close(self, run: Run, result: object) -> None:
        if run not in self._runs.open:
            return
        del self._runs.open[self._runs.open.index(run) :]
        if result is not None:
            run.tape.used.add(run.see("result", self.event(result, self.running())))
        run.end = {module: untrained_tensors(module) for module in run.start}
        if run.is_first:
            run.tape.first_end = run.end
        else:
            self._unjudged.append(run)
            if current_task() != NO_TASK:
                call_when_task_ends(lambda: self.safely(self.finish))

    def before(self, call: Call) -> None:
        if may_be_in_checkpoint():
            self._open_hand_written(call)
        if runs := self._listening():
            event = self.event(call.args, self.running()[1:])
            for run in runs:
                run.see((id(call.module), "inputs"), event)
                if run.is_first and call.module not in run.start:
                    inside = itertools.filterfalse(is_scripted, all_modules(call.module))
                    run.start.update({m: state_of(m) for m in inside if m not in run.start})

    def after(self, call: Call, output: object) -> None:
        if output is not None and (runs := self._listening()):
            event = self.event(output, (call.module, *self.running()))
            for run in runs:
                run.see((id(call.module), "outputs"), event)
        if own := call.notes.get("run"):
            self.close(own, output)

    def _listening(self) -> list[Run]:
        """Return the runs that this code is part of. A recomputation belongs to none around it."""
        runs = self._runs.open
        return runs[max((i for i, run in enumerate(runs) if not run.is_first), default=0) :]

    def _open_hand_written(self, call: Call) -> None:
        """In any other autograd Function, treat each outermost call as a checkpoint of its own.

        Its backward may do anything, so a call counts as a recomputation only on the same inputs.
        """
        if any("run" in each.notes for each in call.outward()):
            return
        recording, replaying, _ = find_regions()
        region = recording[0] if recording else replaying
        if region is None or is_torch_checkpoint(region):
            return
        if not any(inputs := summarize_all(call.args)):
            return
        options = [each for each in call.args if isinstance(each, int | float | str)]
        key = call.module, fingerprint(inputs), *options
        tapes = vars(region).setdefault("_ddpnorm_check", {}).setdefault(key, [])
        if recording:
            tapes.append(Tape(self))
        if recording or len(tapes) == 1:
            call.notes["run"] = Run(tapes[-1])
            self.open(call.notes["run"])

    def finish(self) -> None:
        while self._unjudged:
            self._judge(self._unjudged.popleft())

    def _judge(self, run: Run) -> None:
        tape = run.tape
        if tape.line is not None:  # or it is ddpnorm's own probe
            self.findings.count(CHECKPOINTS)
        if tape.outer is not None and tape.outer.first_difference():
            return
        found = tape.first_difference()
        twice = written_twice(run.start, run.end, tape.first_end or {}, runs_agree=found is None)
        if found is None:
            for module, (detail, off, names) in twice.items():
                fix = fix_for(module, names)
                self.findings.add("rewritten", module, detail, off, fix, line=tape.line)
            return
        (_, authors), off = found
        place = authors[0] if authors else "the checkpointed function"
        cause, fixes = find_cause(tape.first_start, run.start, authors, tape.preserves_rng)
        fixes += [fix_for(module, names) for module, (_, _, names) in twice.items()]
        self.findings.add("recomputed", place, how_far(off) + cause, off, *fixes, line=tape.line)
        for module, (detail, _, _) in twice.items():
            self.findings.add("recomputed", module, f"written twice, {detail}", 0.0)
