"""What each part of the check may listen to."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .findings import Findings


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
        """Ahead of the module's own hooks."""

    def after(self, call: Call, output: object) -> None:
        """`output` is None if the call raised."""

    def wrapped(self, wrapper: nn.Module) -> None:
        """A DDP wrapper has been constructed."""

    def stepped(self, parameters: list[Tensor]) -> None:
        """An optimiser has taken a step."""

    def finish(self) -> None:
        """The script has ended."""
