"""Protects state that autograd has saved itself, where the mode had no chance to pass a copy.

No mode sees what an autograd Function, a custom operator or TorchScript saves. So afterwards, hooks
go on each such saved tensor. A node that hides what it has saved is made to raise instead.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from ..._compat.autograd import (
    hides_saved_tensors,
    next_node_number,
    nodes_behind,
    number_of,
    saved_slots,
)
from ..._compat.checkpoint import (
    find_regions,
    is_in_function,
    recomputed_function,
    users_saved_tensor_hooks,
)
from ..._compat.tensor import (
    as_if_written,
    is_capturing,
    may_be_saved,
    may_be_saved_itself,
    version,
)
from ...ops.memory import bytes_of, plain_address, shared_copy, unseen, view_like, watch
from .late_writes import refuse_writes

# Gives the tensor of the state whose memory its argument shares, or None.
OwnerOf = Callable[[Tensor], Tensor | None]

_MOST_BYTES = 32 * 2**20  # of one tensor's earlier copies, since a loop may write it in every step


class _Write(NamedTuple):
    next_node: int  # the nodes with lower numbers came before it
    owner: Tensor
    before: Tensor  # an alias of the owner, which stays if its `.data` is assigned
    old: Tensor | None  # the storage's bytes until then, if they were kept


class SavedState:
    """What running calls do to their state, for the search of a call's graph at its end."""

    def __init__(self) -> None:
        self._writes_by_owner: dict[int, list[_Write]] = {}
        self._writes_by_address: dict[int, list[_Write]] = {}
        self._aliases: dict[int, list[Tensor]] = {}  # by address

    def note_alias(self, alias: Tensor) -> None:
        """Note the `.data` of a tensor of the state, which has a version counter of its own."""
        self._aliases.setdefault(plain_address(alias), []).append(alias)

    def is_held(self, tensor: Tensor) -> bool:
        """Return whether something else, and so perhaps a node, holds this state."""
        if not self._aliases:
            return may_be_saved(tensor)
        aliases = self._aliases.get(plain_address(tensor), ())
        return may_be_saved(tensor, len(aliases)) or any(map(may_be_saved_itself, aliases))

    @unseen()
    def note_write(self, owner: Tensor) -> None:
        """Keep the values of state that is about to be written, since a node may hold it."""
        writes = self._writes_by_owner.setdefault(id(owner), [])
        number = next_node_number() - is_in_function()  # a Function saves when it ends
        if not writes or writes[-1].next_node != number:
            memory = bytes_of(owner)
            old = memory.clone() if len(writes) * memory.nbytes < _MOST_BYTES else None
            writes.append(_Write(number, owner, owner.detach(), old))
            self._writes_by_address.setdefault(plain_address(owner), []).append(writes[-1])

    @unseen()
    def keep_in_graph(
        self, outputs: Iterable[Tensor], first_node: int, state: list[Tensor], owner_of: OwnerOf
    ) -> None:
        """Protect the state that the nodes behind `outputs` have saved, back to this number."""
        held = [each for each in state if not each.is_inference() and self.is_held(each)]
        held += [alias for each in held for alias in self._aliases.get(plain_address(each), ())]
        for node in nodes_behind(outputs, first_node):
            if hides_saved_tensors(node):
                _count_writes(node, self._uses(node, held, owner_of))
                continue
            for tensor, slot in saved_slots(node):
                for use in self._uses(node, [tensor], owner_of):
                    _register_hooks(slot, use)

    def _uses(self, node: Node, tensors: list[Tensor], owner_of: OwnerOf) -> list[_Use]:
        uses = []
        for tensor in tensors:
            if (owner := owner_of(tensor)) is not None:
                by_address = self._writes_by_address.get(plain_address(tensor), ())
                writes = self._writes_by_owner.get(id(tensor), by_address)
                later = (write for write in writes if write.next_node > number_of(node))
                uses.append(_Use(tensor, owner, next(later, None)))
        return uses


class _Use:
    """A tensor of the state that a node has saved. `write` is the first since, if there is one."""

    def __init__(self, tensor: Tensor, owner: Tensor, write: _Write | None = None) -> None:
        self.tensor, self._owner, self._write = tensor, owner, write
        self._saved = write.before if write and write.owner is tensor else tensor.detach()
        self._memory, self._versions = watch(self._saved), (version(tensor), version(owner))

    def _has_moved(self) -> bool:
        return plain_address(self.tensor) != plain_address(self._saved)

    def was_written(self) -> bool:
        by_a_call = self._write is not None or self._memory.copy is not None
        is_counted = (version(self.tensor), version(self._owner)) != self._versions
        return by_a_call or is_counted or self._has_moved()

    @unseen()
    def has_changed(self) -> bool:
        """Return whether it was written, and with other values. A GPU's host waits for this."""
        if self._has_moved() and may_be_saved_itself(self.tensor):  # an alias would have stayed
            return True
        old = self._memory.copy if self._write is None else self._write.old
        if old is None or is_capturing(old):
            return self.was_written()
        return not old.equal(self._memory.live)

    def old_values(self) -> Tensor | None:
        """Return a copy of what the node saved, or None if that is lost. Ask before any write."""
        if self._write is None:
            return shared_copy(self.tensor)
        return None if self._write.old is None else view_like(self._write.old, self._saved)

    def unpack(self, present: Tensor, old: Tensor | None) -> Tensor:
        """Return the tensor itself while it is unchanged, since the backward may write to it."""
        if not self.was_written():
            return present
        if old is None:
            raise RuntimeError(
                f"a protected module wrote several times to a tensor of shape {list(present.shape)}"
                " that a custom operator, a Function or TorchScript had saved. Pass that a clone."
            )
        region = find_regions().replaying
        if region is not None and not recomputed_function(region):  # whose writes are repeats
            refuse_writes([old])
        return old


@unseen()
def keep_saved(slots: Iterable[tuple[Tensor, Any]], owner_of: OwnerOf) -> None:
    """Protect the state in these SavedTensors, which nothing has written since."""
    for tensor, slot in slots:
        if (owner := owner_of(tensor)) is not None:
            _register_hooks(slot, _Use(tensor, owner))


def _register_hooks(slot: Any, use: _Use) -> None:
    old = use.old_values()
    with contextlib.suppress(RuntimeError):  # it has hooks already
        slot.register_hooks(lambda _: (use.tensor, old), lambda packed: use.unpack(*packed))


def _count_writes(node: Any, uses: list[_Use]) -> None:
    """Make torch's own check raise, if the node saved state that changed with no new version."""
    stack = node.metadata.setdefault("ddpnorm", contextlib.ExitStack())  # nested calls share it

    def before_node(_: Any) -> None:
        for use in uses:
            if use.has_changed():
                stack.enter_context(as_if_written(use.tensor))

    node.register_prehook(before_node)
    node.register_hook(lambda *_: stack.close())


def around_users_hooks(owner_of: OwnerOf) -> saved_tensors_hooks | None:
    """Return hooks that run the user's, if any. Those may keep the state itself, unchecked."""
    if (hooks := users_saved_tensor_hooks()) is None:
        return None
    pack, unpack = hooks
    reference = weakref.WeakMethod(owner_of)  # a graph holds its hooks, and state may hold a graph

    def pack_state(tensor: Tensor) -> tuple[Any, _Use | None, Tensor | None]:
        with unseen():
            owner = find_owner(tensor) if (find_owner := reference()) else None
            use = None if owner is None else _Use(tensor, owner)
            old = None if use is None else use.old_values()
        return pack(tensor), use, old

    def unpack_state(packed: tuple[Any, _Use | None, Tensor | None]) -> Tensor:
        theirs, use, old = packed
        return unpack(theirs) if use is None else use.unpack(unpack(theirs), old)

    return saved_tensors_hooks(pack_state, unpack_state)
