"""A snapshot of modules' state: what each table contained, and each tensor's old values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.module import (
    awaits_initialization,
    spectral_hooks,
    structure_of,
)
from .._compat.tensor import version, view_base
from ..distributed.buffer_rules import baselines_of
from ..ops.checkpoint import mark_replayed
from ..ops.memory import Memory, plain_address, unseen, view_like, watch
from .state import (
    ATOMS,
    GeneratorAccess,
    array_like,
    as_generator,
    bytes_of_array,
    container_in,
    is_trained,
    tables_of,
)

# The addresses of the copies that running recomputations have put in some tensor's `.data`.
_installed_as_data: set[int] = set()


class Table(NamedTuple):
    """A mutable container, and what it held at one time."""

    container: Any
    contents: dict[Any, Any]  # a collection's are by position
    ignored: frozenset[str] = frozenset()

    @classmethod
    def read(cls, container: Any, ignored: frozenset[str] = frozenset()) -> Table:
        contents = dict(container if isinstance(container, dict) else enumerate(container))
        for key in ignored:
            contents.pop(key, None)
        return cls(container, contents, ignored)

    def write(self, contents: dict[Any, Any]) -> None:
        container = self.container
        if not (container or contents):
            return
        if isinstance(container, dict):
            if self.ignored:
                for key in container.keys() - contents.keys() - self.ignored:
                    del container[key]
            elif list(container) != list(contents):  # otherwise another thread may go on reading
                container.clear()
            for key, value in contents.items():
                container[key] = value
        else:
            container.clear()
            (container.update if type(container) is set else container.extend)(contents.values())


def write_back(tables: Iterable[Table]) -> None:
    for table in tables:
        table.write(table.contents)


class _KeptTensor(NamedTuple):
    tensor: Tensor
    alias: Tensor  # its old shape and storage. Without `memory`, a copy.
    memory: Memory | None
    version: int | None
    required_grad: bool
    grad: Tensor | None


class Snapshot:
    """The state that some modules had when each was added."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self.modules: set[nn.Module] = set()
        self._tables: dict[int, Table] = {}
        self._searched: set[tuple[int, bool]] = set()  # containers, and whether for tensors too
        self._tensors: dict[int, _KeptTensor] = {}
        self.captured: dict[int, Tensor] = {}  # by `id`
        self._memories: dict[int, Memory] = {}
        self._arrays: dict[int, tuple[Any, Tensor]] = {}  # each with the bytes that it is part of
        self._generators: dict[int, tuple[GeneratorAccess, Any]] = {}
        self.add(modules)

    def __contains__(self, module: nn.Module) -> bool:
        return module in self.modules

    def awaits_writes(self) -> bool:
        """Return whether it has a frozen parameter, which is copied only before it is written."""
        return any(m.copy is None and not m.is_trainable for m in self._memories.values())

    def add(self, modules: Iterable[nn.Module]) -> None:
        with unseen():
            for module in modules:
                if module not in self.modules and not awaits_initialization(module):
                    self._add_module(module)

    def add_table(self, table: Table) -> Table:
        """Add a container's contents, unless it has earlier ones. Return those that stand."""
        return self._tables.setdefault(id(table.container), table)

    def add_containers(self, values: Iterable[Any]) -> None:
        """Add lists, generators and the like, but not yet the values of the tensors in them."""
        with unseen():
            for value in values:
                self._add_value(value, with_tensors=False)

    def add_captured(self, tensor: Tensor, owner: Tensor) -> None:
        """Add a tensor that code may hold by itself. It shares its memory with `owner`."""
        with unseen():
            for each in (owner, tensor):
                if id(each) not in self._tensors:
                    self._add_tensor(each, is_usually_constant=isinstance(owner, nn.Parameter))
        self.captured[id(tensor)] = tensor

    def _add_module(self, module: nn.Module) -> None:
        self.modules.add(module)
        tables = [self.add_table(Table.read(*table)) for table in tables_of(module)]
        untrained = filter(None, (vars(hook).get("_untrained") for hook in spectral_hooks(module)))
        others = *structure_of(module), baselines_of(module), *map(vars, untrained)
        for container in others:
            self.add_table(Table.read(container))
        for table in tables:
            for value in table.contents.values():
                self._add_value(value)

    def _add_value(self, value: Any, with_tensors: bool = True) -> None:
        if type(value) in ATOMS:
            return
        contents: Iterable[Any] = ()
        if isinstance(value, Tensor):
            if with_tensors and id(value) not in self._tensors and not is_lazy(value):
                self._add_tensor(value, value.requires_grad or isinstance(value, nn.Parameter))
        elif isinstance(value, tuple):
            contents = value
        elif generator := as_generator(value):
            self._generators.setdefault(id(value), (generator, generator.get_state()))
        elif id(value) not in self._arrays and (memory := bytes_of_array(value)) is not None:
            self._arrays[id(value)] = value, memory
            self._add_value(memory)
        elif (container := container_in(value)) is not None:
            is_new = (id(container), with_tensors) not in self._searched
            self._searched.add((id(container), with_tensors))
            contents = self.add_table(Table.read(container)).contents.values() if is_new else ()
        for each in contents:
            self._add_value(each, with_tensors)

    def _add_tensor(self, tensor: Tensor, is_usually_constant: bool) -> None:
        alias, memory, address = tensor.detach(), None, plain_address(tensor)
        # A nested reentrant checkpoint is recomputed after `.data` is put back, so it needs a copy.
        is_usually_constant = is_usually_constant and address not in _installed_as_data
        if address and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj()):
            if address not in self._memories:
                self._memories[address] = watch(tensor) if is_usually_constant else Memory(tensor)
            memory = self._memories[address]
            if not is_usually_constant:
                memory.keep()
        elif is_usually_constant:
            return
        else:
            alias = tensor.clone()
        grad = None if tensor.requires_grad else tensor.grad
        self._tensors[id(tensor)] = _KeptTensor(
            tensor, alias, memory, version(tensor), tensor.requires_grad, grad
        )
        self._add_value(grad)

    def restore(self) -> None:
        """Put the state back for good, in the tensors that held it. Trained parameters stay."""
        with unseen(), torch.no_grad():
            kept = [each for each in self._tensors.values() if not is_trained(each.tensor)]
            written = {m for m in {each.memory for each in kept} if m is not None and m.restore()}
            for tensor, alias, memory, old_version, _, grad in kept:
                if tensor.shape != alias.shape or (memory and not tensor.is_set_to(alias)):
                    tensor.data = alias
                elif memory is None and version(tensor) != old_version:
                    tensor.copy_(alias)
                if memory in written and not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
                if not tensor.requires_grad and tensor.grad is not grad:
                    tensor.grad = grad
        write_back(self._tables.values())
        for generator, state in self._generators.values():
            generator.set_state(state)
        self._refuse_lost_values(kept)

    @contextlib.contextmanager
    def installed(self) -> Iterator[Copies]:
        """Within this, the modules have copies of the state. After it, what they had before."""
        with contextlib.ExitStack() as stack:
            with unseen():
                self._refuse_lost_values(self._tensors.values())
                copies = Copies(self._tensors, self._arrays)
                # These can't be replaced where they are held, so they take the copies' memory.
                captured = [(tensor, copies.of(tensor)) for tensor in self.captured.values()]
                for tensor, value in (*copies.of_parameters(), *captured):
                    if value is not tensor:
                        stack.callback(setattr, tensor, "data", tensor.data)
                        tensor.data = value
                        if address := plain_address(value):
                            _installed_as_data.add(address)
                            stack.callback(_installed_as_data.discard, address)
                tables = self._tables.values()
                stack.callback(write_back, [Table.read(t.container, t.ignored) for t in tables])
                for table in tables:
                    table.write({key: copies.of(value) for key, value in table.contents.items()})
                for generator, state in self._generators.values():
                    stack.callback(generator.set_state, generator.get_state())
                    generator.set_state(state)
            yield copies

    @staticmethod
    def _refuse_lost_values(tensors: Iterable[_KeptTensor]) -> None:
        for tensor, _, memory, old_version, required_grad, _ in tensors:
            is_unkept = memory is not None and memory.copy is None and not required_grad
            if is_unkept and version(tensor) != old_version:
                raise RuntimeError(
                    f"a frozen parameter of shape {list(tensor.shape)} was modified in place, "
                    "outside a protected module's call or by a compiled or custom operator, and "
                    "its old value is needed. Modify it after the backward, or make it a buffer."
                )


class FreedSnapshot(Snapshot):
    """Replaces a reentrant checkpoint's snapshot after its last backward.

    A loss in the state leads to the previous step's graph, and so to every earlier snapshot.
    """

    def installed(self) -> NoReturn:
        raise RuntimeError(
            "a checkpoint of a protected module is being recomputed a second time, but its first "
            "backward has freed the old state. Pass retain_graph=True to that one."
        )


class Copies:
    """Writable copies of a snapshot's tensors, which share memory where those did."""

    def __init__(
        self, tensors: dict[int, _KeptTensor], arrays: dict[int, tuple[Any, Tensor]]
    ) -> None:
        self._kept, self._arrays = tensors, arrays
        self._memories: dict[Memory, Tensor] = {}
        self.by_id: dict[int, Tensor] = {}

    def of(self, value: Any) -> Any:
        """Return `value`, with a copy in place of each of the snapshot's tensors."""
        if type(value) in ATOMS:
            return value
        if isinstance(value, tuple):
            items = list(map(self.of, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", type(value))(items)
        if id(value) in self._arrays:
            _, memory = self._arrays[id(value)]
            return array_like(self.of(memory), value, memory)
        kept = self._kept.get(id(value))
        if kept is None or is_trained(value) or (kept.memory and kept.memory.copy is None):
            return value
        if id(value) not in self.by_id:
            self.by_id[id(value)] = self._copy(kept)
        return self.by_id[id(value)]

    def of_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each trained parameter that a call has written, and a copy of its old value."""
        for kept in self._kept.values():
            if is_trained(kept.tensor) and kept.memory and kept.memory.copy is not None:
                yield kept.tensor, self._values(kept)

    def _values(self, kept: _KeptTensor) -> Tensor:
        if kept.memory is None or kept.memory.copy is None:
            return kept.alias.clone()
        if kept.memory not in self._memories:
            self._memories[kept.memory] = kept.memory.copy.clone()
        return view_like(self._memories[kept.memory], kept.alias)

    def _copy(self, kept: _KeptTensor) -> Tensor:
        copy, base = self._values(kept), view_base(kept.tensor)
        is_view = base is not None and base.dtype == copy.dtype
        if is_view and plain_address(self.of(base)) == plain_address(copy) != 0:
            place = copy.shape, copy.stride(), copy.storage_offset()
            copy = self.of(base).as_strided(*place)  # a compiler must know that it is a view
        elif isinstance(kept.tensor, nn.Parameter):
            copy = nn.Parameter(copy, requires_grad=False)
        elif kept.required_grad:
            with torch.enable_grad():  # a leaf couldn't be written in place
                copy = copy.requires_grad_().clone()
        vars(copy).update(vars(kept.tensor))
        if kept.grad is not None:
            copy.grad = self.of(kept.grad)
        mark_replayed([copy])
        return copy
