"""The base of the classes that each look for one family of faults."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat.dynamo import call_uncompiled
from .._compat.modes import active_tracer, without_dispatch_modes, without_function_modes
from .._compat.watching import is_recording
from .report import Findings
from .store import Stores


class Abort(RuntimeError):
    """The one error that `check` lets reach the script, which would otherwise hang or abort."""


class Call:
    """One call of a module. Inspections keep what they need from its start in `notes`.

    `shared` is like `notes`, but is one dict for an outermost call and all those inside it.
    """

    def __init__(self, module: nn.Module, args: tuple[Any, ...], outer: Call | None) -> None:
        self.module, self.args, self.outer = module, args, outer
        self.kwargs: dict[str, Any] = {}  # torch tells them only at the call's end
        self.shared: dict[str, Any] = {} if outer is None else outer.shared
        self.notes: dict[str, Any] = {}

    def outward(self) -> Iterator[Call]:
        """Yield this call, and then those around it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer


class Calls(threading.local):
    """The calls of modules that are running on each thread."""

    innermost: Call | None = None

    def outward(self) -> Iterable[Call]:
        return () if self.innermost is None else self.innermost.outward()


class Inspection:
    """A subclass overrides the events that it needs. The Watcher calls each through `look`."""

    subject = "the script"  # what goes unchecked if this fails

    def __init__(self, findings: Findings, stores: Stores, calls: Calls) -> None:
        self.findings, self.stores, self.calls = findings, stores, calls
        self.start()

    def start(self) -> None:
        """Set up whatever this keeps between events."""

    def before(self, call: Call) -> None:
        """Look at a call, ahead of the module's own hooks."""

    def after(self, call: Call, output: object) -> None:
        """Look at a call's result. `output` is None if it raised."""

    def wrapped(self, wrapper: Any) -> None:
        """Look at a DDP wrapper that has just been constructed."""

    def stepping(self, parameters: list[Tensor]) -> None:
        """Look at the parameters of an optimizer that is about to take a step."""

    def stepped(self, parameters: list[Tensor]) -> None:
        """Look at the parameters of an optimizer that has taken a step."""

    def message(self) -> Any:
        """Return JSON for rank 0's `compare`, since this rank is ending."""

    def compare(self, messages: dict[int, Any]) -> None:
        """Look at the messages of the ranks that have ended."""

    def finish(self) -> None:
        """Draw any last conclusions, since the script has ended."""

    def safely(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function(*args)` as `look` does. A hook that an inspection registers needs this."""
        look([self], lambda _: function(*args))

    def note_failure(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        text = f"check itself failed on {self.subject}, so some went unchecked ({cause})."
        self.findings.remark(self.subject, text)


def look(inspections: Iterable[Inspection], function: Callable[[Any], object]) -> None:
    """Call `function` with each inspection, unseen by the script. An error becomes a note."""
    if not is_compiling():
        call_uncompiled(look_now, inspections, function)


def look_now(inspections: Iterable[Inspection], function: Callable[[Any], object]) -> bool:
    """Be `look` with Dynamo off. Return False, and call nothing, if a tracer would record it."""
    tracer = active_tracer()
    if tracer not in (None, "a dispatch mode") or is_recording():
        return False
    # Selective checkpointing, for one, expects the same operators in both runs.
    with without_dispatch_modes() if tracer else contextlib.nullcontext(), without_function_modes():
        for inspection in inspections:
            try:
                function(inspection)
            except Abort:
                raise
            except Exception as error:
                inspection.note_failure(error)
    return True


def is_due(count: int) -> bool:
    """Return whether to take a costly look at the `count`th time: often at first, then less."""
    return count.bit_count() <= 1 or count % 16 == 0
