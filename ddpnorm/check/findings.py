"""What can be found, and how it is reported."""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple

from torch import nn

from .places import Names, users_line


class Kind(NamedTuple):
    title: str
    effect: str


CONVERT = "model = ddpnorm.convert(model)"
PROTECT = "model = ddpnorm.protect(model)"
WRAP = "model = ddpnorm.DistributedDataParallel(model)  # in place of torch's"
RECALIBRATE = "ddpnorm.recalibrate(model, batches)"

KINDS = {
    "rewritten": Kind(
        "A buffer is written again in a checkpoint's recomputation",
        "The state advances twice in each step. If the layer reads it, as spectral norm does, the "
        "gradient is that of a different function from the one that gave the loss.",
    ),
    "overwritten": Kind(
        "A buffer that a pending backward depends on was changed",
        "A later forward, or DDP's buffer broadcast, wrote to it. Torch either raises its in-place "
        "error, or computes a wrong gradient from the new value.",
    ),
    "diverged": Kind(
        "Gradients or parameters differ between ranks at an optimiser step",
        "Each rank trains a model of its own. Torch's wrapper averages one backward for each of "
        "its forwards, and none that bypasses it.",
    ),
    "unused": Kind(
        "Parameters got no gradient on some rank, under torch's wrapper",
        "The wrapper waits for them, so the other gradients are not averaged. Then it raises at "
        "the next forward, or the other ranks hang.",
    ),
    "disagreement": Kind(
        "Ranks disagree on a synchronised layer",
        "Their collectives no longer match, so they would abort, hang or mix unrelated statistics.",
    ),
    "not finite": Kind(
        "Running statistics are not finite",
        "Training may look normal, but the model gives NaN or nonsense in eval mode for good.",
    ),
    "stalled": Kind(
        "Running statistics have stalled in 16 bits",
        "Each update is rounded away, so eval mode normalises by the wrong statistics.",
    ),
    "stale": Kind(
        "A spectral norm is used in eval with stale vectors",
        "Its vectors are untrained, or belong to other weights, as in a moving average of a model. "
        "So the weight is divided by something else than its norm.",
    ),
    "idle hook": Kind(
        "A spectral norm's hook never runs",
        "The weight is used without calling its module, so it is neither normalised nor trained.",
    ),
}
_MOST_PLACES = 10


class Findings:
    """Each kind of fault, with the places where it was first seen. `entries` can go into JSON."""

    def __init__(self) -> None:
        self.names = Names()
        self.entries: dict[str, dict[str, Any]] = {}  # by kind

    def add(
        self, kind: str, mend: str, module: nn.Module, detail: str = "", line: str | None = None
    ) -> None:
        self.add_place(kind, mend, self.names.describe(module), detail, line)

    def add_place(
        self, kind: str, mend: str, place: str, detail: str = "", line: str | None = None
    ) -> None:
        if kind not in self.entries:
            self.entries[kind] = {"line": line or users_line(), "mends": [], "places": {}}
        self.merge({kind: {"line": None, "mends": [mend], "places": {place: detail}}})

    def merge(self, entries: dict[str, dict[str, Any]]) -> None:
        for kind, theirs in entries.items():
            own = self.entries.setdefault(kind, theirs)
            own["line"] = own["line"] or theirs["line"]
            own["mends"] = list(dict.fromkeys(own["mends"] + theirs["mends"]))
            for place, detail in list(theirs["places"].items()):
                own["places"].setdefault(place, detail)

    def report(self, steps: int, notes: list[str]) -> str:
        count = len(self.entries)
        verdict = f"{count} problem{'s' * (count > 1)}" if count else "no problems"
        lines = [f"ddpnorm check: {verdict} found in {steps} optimiser step{'s' * (steps != 1)}"]
        for number, (kind, entry) in enumerate(self.entries.items(), 1):
            places = [f"{p}: {detail}" if detail else p for p, detail in entry["places"].items()]
            if len(places) > _MOST_PLACES:
                places[_MOST_PLACES:] = [f"and {len(places) - _MOST_PLACES} more"]
            mends = [m for m in entry["mends"] if m != CONVERT or PROTECT not in entry["mends"]]
            lines += ["", f"{number}. {KINDS[kind].title}", *_field("Where", places)]
            lines += _field("Line", [entry["line"]] if entry["line"] else [])
            lines += _field("Effect", textwrap.wrap(KINDS[kind].effect, 80)) + _field("Mend", mends)
        return "\n".join([*lines, *(f"\nNote: {note}" for note in notes)])


def _field(label: str, values: list[str]) -> list[str]:
    return [f"   {'' if i else label + ':':8}{value}" for i, value in enumerate(values)]
