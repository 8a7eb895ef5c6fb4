"""What can be found, where it happened, and how it is reported."""

from __future__ import annotations

import functools
import gc
import linecache
import os
import sys
import sysconfig
import textwrap
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.module import all_modules, is_compile_wrapper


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
        "Gradients or parameters differ between ranks at an optimizer step",
        "Each rank trains a model of its own. Torch's wrapper averages one backward for each of "
        "its forwards, and none that bypasses it.",
    ),
    "unused": Kind(
        "Parameters got no gradient on some rank, under torch's wrapper",
        "The wrapper waits for them, so the other gradients are not averaged. Then it raises at "
        "the next forward, or the other ranks hang.",
    ),
    "disagreement": Kind(
        "Ranks disagree on a synchronized layer",
        "Their collectives no longer match, so they would abort, hang or mix unrelated statistics.",
    ),
    "not finite": Kind(
        "Running statistics are not finite",
        "Training may look normal, but the model gives NaN or nonsense in eval mode for good.",
    ),
    "stalled": Kind(
        "Running statistics have stalled in 16 bits",
        "Each update is rounded away, so eval mode normalizes by the wrong statistics.",
    ),
    "stale": Kind(
        "A spectral norm is used in eval with stale vectors",
        "Its vectors are untrained, or belong to other weights, as in a moving average of a model. "
        "So the weight is divided by something else than its norm.",
    ),
    "idle hook": Kind(
        "A spectral norm's hook never runs",
        "The weight is used without calling its module, so it is neither normalized nor trained.",
    ),
}
_MOST_PLACES = 10


class Findings:
    """Each kind of fault, with the places where it was first seen. `entries` can go into JSON."""

    def __init__(self) -> None:
        self.names = Names()
        self.entries: dict[str, dict[str, Any]] = {}  # by kind

    def add(
        self, kind: str, fix: str, module: nn.Module, detail: str = "", line: str | None = None
    ) -> None:
        self.add_place(kind, fix, self.names.describe(module), detail, line)

    def add_place(
        self, kind: str, fix: str, place: str, detail: str = "", line: str | None = None
    ) -> None:
        if kind not in self.entries:
            self.entries[kind] = {"line": line or users_line(), "fixs": [], "places": {}}
        self.merge({kind: {"line": None, "fixs": [fix], "places": {place: detail}}})

    def merge(self, entries: dict[str, dict[str, Any]]) -> None:
        for kind, theirs in entries.items():
            own = self.entries.setdefault(kind, theirs)
            own["line"] = own["line"] or theirs["line"]
            own["fixs"] = list(dict.fromkeys(own["fixs"] + theirs["fixs"]))
            for place, detail in list(theirs["places"].items()):
                own["places"].setdefault(place, detail)

    def report(self, steps: int, notes: list[str]) -> str:
        count = len(self.entries)
        verdict = f"{count} problem{'s' * (count > 1)}" if count else "no problems"
        lines = [f"ddpnorm check: {verdict} found in {steps} optimizer step{'s' * (steps != 1)}"]
        for number, (kind, entry) in enumerate(self.entries.items(), 1):
            places = [f"{p}: {detail}" if detail else p for p, detail in entry["places"].items()]
            if len(places) > _MOST_PLACES:
                places[_MOST_PLACES:] = [f"and {len(places) - _MOST_PLACES} more"]
            fixs = [m for m in entry["fixs"] if m != CONVERT or PROTECT not in entry["fixs"]]
            lines += ["", f"{number}. {KINDS[kind].title}", *_field("Where", places)]
            lines += _field("Line", [entry["line"]] if entry["line"] else [])
            lines += _field("Effect", textwrap.wrap(KINDS[kind].effect, 80)) + _field("Fix", fixs)
        return "\n".join([*lines, *(f"\nNote: {note}" for note in notes)])


def _field(label: str, values: list[str]) -> list[str]:
    return [f"   {'' if i else label + ':':8}{value}" for i, value in enumerate(values)]


_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Name(NamedTuple):
    path: str
    model: str
    structure: int  # equal for models with the same paths


class Names:
    """Names each module by its path in the largest model that holds it."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, Name] = weakref.WeakKeyDictionary()

    def of(self, module: nn.Module) -> Name:
        if module not in self._known:
            self._survey()
        return self._known.setdefault(module, Name("", type(module).__name__, 0))

    def describe(self, module: nn.Module) -> str:
        path, model, _ = self.of(module)
        return f"{path} ({type(module).__name__}) in {model}" if path else model

    def _survey(self) -> None:
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        models = [m for m in modules if "_modules" in vars(m) and not _is_wrapper(m)]
        named = set()
        for model in sorted(models, key=lambda model: -len(all_modules(model))):
            if id(model) not in named:
                paths = dict(_paths(model, "", set()))
                structure = zlib.crc32(repr(list(paths)).encode())
                for path, module in paths.items():
                    if id(module) not in named:
                        named.add(id(module))
                        self._known.setdefault(module, Name(path, type(model).__name__, structure))


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _WRAPPERS) or is_compile_wrapper(module)


def _paths(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        if id(child) not in seen:
            yield from _paths(
                child, path if _is_wrapper(module) else f"{path}.{name}".lstrip("."), seen
            )


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> str | None:
    """Return the innermost running line that is in no installed package."""
    for frame in frames():
        if _is_users(file := frame.f_code.co_filename):
            shown = os.path.relpath(file) if file.startswith(os.getcwd()) else file
            return f"{shown}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}"
    return None


@functools.cache
def _is_users(file: str) -> bool:
    libraries = [
        Path(__file__).parents[1],
        Path(torch.__file__).parent,
        Path(sysconfig.get_path("stdlib")),
    ]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not (file[0] == "<" or is_installed or any(map(Path(file).is_relative_to, libraries)))


class Call:
    """One call of a module. Inspections keep what they need from its start in `notes`."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], outer: Call | None) -> None:
        self.module, self.args = module, args
        self.is_outermost = outer is None
        self.shared: dict[str, Any] = {} if outer is None else outer.shared  # with the outermost
        self.notes: dict[str, Any] = {}


class Inspection:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings

    def before(self, call: Call) -> None:
        """Look at a call, ahead of the module's own hooks."""

    def after(self, call: Call, output: object) -> None:
        """Look at a call's result. `output` is None if it raised."""

    def wrapped(self, wrapper: nn.Module) -> None:
        """Look at a DDP wrapper that has just been constructed."""

    def stepped(self, parameters: list[Tensor]) -> None:
        """Look at the parameters of an optimizer that has taken a step."""

    def finish(self) -> None:
        """Draw any last conclusions, since the script has ended."""
