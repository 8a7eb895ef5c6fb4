"""What a run has found and seen, and the report of that."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from torch import nn

from .kinds import CONVERT, KINDS, PROTECT, TRAINERS, WRAP, Harm
from .names import Names, outermost_running, users_line

_MOST_PLACES = 10
STEPS, RANKS, CHECKPOINTS, LAYERS = "optimizer step", "rank", "checkpoint", "stateful layer"
MODULES, EVALUATIONS = "module", "evaluation"


class _Entry(TypedDict):
    """All the findings of one kind."""

    line: str | None
    fixes: list[str]
    places: dict[str, tuple[float, str]]  # the worst difference at each, and its description


class Findings:
    """One process's findings, and those that it has merged in. `data` can go into JSON."""

    def __init__(self) -> None:
        self.names = Names()
        self.on_change: Callable[[], None] = lambda: None
        self.entries: dict[str, _Entry] = {}  # by their key in KINDS
        self.seen: dict[str, int] = {}
        self.remarks: dict[str, str] = {}  # on what went unchecked, by topic
        self.trainer: str | None = None  # a key of TRAINERS

    @property
    def data(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("entries", "seen", "remarks", "trainer")}

    @property
    def problems(self) -> list[str]:
        return [kind for kind in self._shown() if KINDS[kind].harm < Harm.NOTE]

    def add(
        self,
        kind: str,
        place: nn.Module | str,
        detail: str,
        off: float,
        *fixes: str,
        line: str | None = None,
    ) -> None:
        """Note a finding. `off` is the measured difference, as a fraction."""
        place = place if isinstance(place, str) else self.names.describe(place)
        is_new = place not in self._places(kind)
        if is_new:
            self.note_trainer()
            line = line or users_line()
        self._merge(kind, {"line": line, "fixes": [*fixes], "places": {place: (off, detail)}})
        if is_new:
            self.on_change()

    def withdraw(self, kind: str, module: nn.Module) -> None:
        if kind in self.entries:
            self.entries[kind]["places"].pop(self.names.describe(module), None)

    def count(self, what: str) -> None:
        self.seen[what] = self.seen.get(what, 0) + 1
        if self.seen[what].bit_count() == 1:
            self.on_change()

    def remark(self, topic: str, text: str) -> None:
        if topic not in self.remarks:
            self.remarks[topic] = text
            self.on_change()

    def note_trainer(self) -> None:
        self.trainer = self.trainer or outermost_running(TRAINERS)

    def merge(self, data: dict[str, Any]) -> None:
        """Take in another process's `data`. Doing so twice changes nothing."""
        for kind, entry in data["entries"].items():
            self._merge(kind, entry)
        for what, count in data["seen"].items():
            self.seen[what] = max(count, self.seen.get(what, 0))
        self.remarks = data["remarks"] | self.remarks
        self.trainer = self.trainer or data["trainer"]

    def _merge(self, kind: str, theirs: _Entry) -> None:
        own = self.entries.setdefault(kind, {"line": None, "fixes": [], "places": {}})
        own["line"] = own["line"] or theirs["line"]
        own["fixes"] = list(dict.fromkeys([*own["fixes"], *theirs["fixes"]]))
        for place, found in theirs["places"].items():
            if found[0] > own["places"].setdefault(place, found)[0]:
                own["places"][place] = found

    def _places(self, kind: str) -> dict[str, tuple[float, str]]:
        return self.entries[kind]["places"] if kind in self.entries else {}

    def _shown(self) -> dict[str, list[tuple[str, float, str]]]:
        """Return the places of each kind, with the worst kind and the worst place first."""
        shown = {}
        for kind in self.entries:
            # Where a recomputation differs, that it also writes twice goes without saying.
            covered = self._places("recomputed") if kind == "rewritten" else {}
            places = [(p, *found) for p, found in self._places(kind).items() if p not in covered]
            if places:
                shown[kind] = sorted(places, key=lambda each: -each[1])
        return dict(sorted(shown.items(), key=lambda item: (KINDS[item[0]].harm, -item[1][0][1])))

    def report(self) -> str:
        count = len(self.problems)
        verdict = _counted(count, "problem") if count else "no problems"
        lines = [f"ddpnorm check: {verdict} found in {_counted(self.seen.get(STEPS, 0), STEPS)}"]
        for number, (kind, found) in enumerate(self._shown().items(), 1):
            harm, title, effect = KINDS[kind]
            places = [f"{place}: {detail}" for place, _, detail in found]
            if len(places) > _MOST_PLACES:
                places[_MOST_PLACES:] = [f"and {len(places) - _MOST_PLACES} more"]
            lines += ["", f"Note: {title}" if harm is Harm.NOTE else f"{number}. {title}"]
            lines += _field("Where", places)
            lines += _field("Line", filter(None, [self.entries[kind]["line"]]))
            lines += _field("Effect", textwrap.wrap(effect, 80))
            lines += _field("Fix", self._advice(self.entries[kind]["fixes"]))
        for remark in self.remarks.values():
            lines += ["", f"Note: {remark}"]
        return "\n".join([*lines, "", *self._coverage()])

    def _advice(self, fixes: list[str]) -> list[str]:
        fixes = [fix for fix in fixes if fix != CONVERT or PROTECT not in fixes]  # it converts too
        if self.trainer is not None:
            trainer = TRAINERS[self.trainer]
            fixes = [trainer.wrapper if fix == WRAP else fix for fix in fixes]
            if any(fix.startswith("model = ") and fix != WRAP for fix in fixes):
                fixes.append(f"Here `model` {trainer.model}")
        return [line for fix in fixes for line in fix.splitlines()]

    def _coverage(self) -> list[str]:
        seen = {RANKS: 1, CHECKPOINTS: 0, LAYERS: 0} | self.seen
        if not seen.get(MODULES) and not seen[CHECKPOINTS]:
            return ["Seen: no module was called, so nothing was checked."]
        counts = [_counted(seen[what], what) for what in (RANKS, CHECKPOINTS, LAYERS)]
        absent = {
            "an optimizer step": not seen.get(STEPS),
            "several ranks": seen[RANKS] == 1,
            "a checkpoint": not seen[CHECKPOINTS],
            "a stateful layer in eval mode": not seen.get(EVALUATIONS),
        }
        unseen = ", ".join(what for what, is_absent in absent.items() if is_absent)
        return [f"Seen: {', '.join(counts)}."] + ([f"Not seen: {unseen}."] if unseen else [])


def percent(off: float) -> str:
    return f"{off:.0%}" if off >= 0.095 else f"{100 * off:.2g}%"


def how_far(off: float) -> str:
    return f"{percent(off)} off" if math.isfinite(off) else "of another shape"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _field(label: str, values: Iterable[str]) -> list[str]:
    return [f"   {'' if i else label + ':':8}{value}" for i, value in enumerate(values)]
