"""The plain attributes of all the modules that a checkpoint's code could read.

Nothing reports a read of one, so a checkpoint keeps those of every module inside the running calls.
That is done for every pair of a checkpoint and a module, so an unchanged one costs little.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from operator import is_

from torch import nn

from ..._compat.module import awaits_initialization, is_wrapper
from ..snapshot import Snapshot, Table, write_back
from ..state import ATOMS, attribute_table, can_change_unseen


class Attributes:
    """What one module's plain attributes referred to, at one time."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.table = module, Table.read(*attribute_table(module))
        self._count = len(vars(module))
        self.mutable = {
            name: value
            for name, value in self.table.contents.items()
            if type(value) not in ATOMS and can_change_unseen(value)
        }

    def are_current(self) -> bool:
        """Return whether none has been assigned since. What is in `mutable` may have changed."""
        live, old, _ = self.table
        return len(live) == self._count and all(map(is_, map(live.get, old), old.values()))

    def refreshed(self) -> Attributes:
        return self if self.are_current() else Attributes(self.module)


def has_attributes(module: nn.Module) -> bool:
    """Return whether a module's plain attributes are state."""
    return not (is_wrapper(module) or awaits_initialization(module))


def attributes_of(
    modules: Iterable[nn.Module], earlier: dict[nn.Module, Attributes]
) -> dict[nn.Module, Attributes]:
    """Return each module's present attributes, reusing those of `earlier` that are current."""
    return {
        module: earlier[module].refreshed() if module in earlier else Attributes(module)
        for module in modules
        if module in earlier or has_attributes(module)
    }


@contextlib.contextmanager
def replayed(attributes: Iterable[Attributes], snapshot: Snapshot) -> Iterator[None]:
    """Give `snapshot` those that have changed. At the end, undo any change to the others."""
    unchanged = []
    for each in attributes:
        if each.are_current():
            unchanged.append(each)
        else:
            snapshot.add_table(each.table)
    try:
        yield
    finally:
        write_back(each.table for each in unchanged if not each.are_current())
