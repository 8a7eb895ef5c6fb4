"""Makes all ranks' buffers equal."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.nn.parameter import is_lazy

from .._compat.dynamo import not_compiled
from .._compat.module import all_modules, own_buffers
from .._compat.tensor import copy_all, may_be_saved, may_be_saved_itself, version
from . import held_buffers
from .buffer_packs import (
    CUMULATIVE,
    EVERY_ROLE,
    MIXED,
    RULED,
    Layout,
    Pack,
    Role,
    describe,
    describe_buffers,
    find_packs,
    is_our_state,
    layout_of,
)
from .buffer_pooling import Pool, WeightedMean, partners_of
from .buffer_rules import note_zeroing, ruled_buffers
from .comm import gather, gather_json, message_device
from .replicas import rank_local_ids, replica_group
from .step_flags import StepFlags, checksum

# A rank's weight in a mean. Each tier vanishes beside the next, so it counts only in its absence.
_IDLE, _RAN, _LEADS = 2.0**-600, 1.0, 2.0**300
_MOST_PATTERNS = 16

Weighting = tuple[Tensor, Tensor]  # The weights and partners of a WeightedMean.
PerBuffer = list[list[bool]]  # For each buffer of each pack.

# For each module with buffers, how often they had been written when they were last synced.
_synced: weakref.WeakKeyDictionary[nn.Module, list[object]] = weakref.WeakKeyDictionary()


@not_compiled
def sync_buffers(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
    """Make every rank's buffers equal, in at most four collectives.

    Running means and variances become the mean over the ranks that have run their layer since it
    was last synced, and whose values are finite. A buffer with a rule from `register_buffer_sync`
    follows that. Every other buffer comes from the group's first rank. Values that already agree
    keep their bits, and buffers keep their identity. Without a process group this does nothing.

    Args:
        model: The module to sync, wrapped in DDP or not.
        process_group: The ranks, all of which must call this. Defaults to the group of the
            model's DDP wrapper, or else to the default group.

    Example:
        >>> model = ddpnorm.BatchNorm1d(4)
        >>> _ = model(torch.randn(8, 4))
        >>> ddpnorm.sync_buffers(model)
    """
    group = replica_group(model, process_group)
    if group is not None:
        buffers, modules = BufferSync(), all_modules(model)
        _refuse_overwritten_sums(modules)
        note_zeroing(modules)
        buffers.collect(modules, rank_local_ids(model))
        tensors = itertools.chain(model.buffers(), model.parameters())
        buffers.sync_after_checking(group, message_device(tensors, group))


def _refuse_overwritten_sums(modules: list[nn.Module]) -> None:
    for wrapper in modules:
        is_torchs = isinstance(wrapper, TorchDDP) and "_our_reducer" not in vars(wrapper)
        if is_torchs and wrapper.broadcast_buffers:
            for module, name, _, rule in ruled_buffers(wrapper.modules()):
                if rule in ("sum", "moments"):
                    raise ValueError(
                        f"torch's DDP overwrites {type(module).__name__}.{name} with rank 0's, "
                        f"which the rule {rule!r} would count once for each rank. Turn its buffer "
                        "broadcast off, or use ddpnorm.DistributedDataParallel."
                    )


@contextlib.contextmanager
def _outside_autograd() -> Iterator[None]:
    """Turn off grad, and inference mode too, whose tensors the group's threads can't write."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class BufferSync:
    """Syncs buffers, in messages of the layout that the ranks last agreed on.

    So a buffer that changes size on one rank gives an error, and not an abort or a hang.
    """

    def __init__(self, just_broadcast: nn.Module | None = None, *, holds: bool = False) -> None:
        """With `holds`, buffers of `Role.OTHER` get their values later, from `held_buffers`."""
        self._holds = holds
        self._agreed: Layout = []
        self._weightings: dict[object, Weighting] = {}  # Kept on the device, for CUDA graphs.
        self._partners: Tensor | None = None
        count_as_idle(() if just_broadcast is None else all_modules(just_broadcast))

    def collect(
        self,
        modules: list[nn.Module],
        ignored: Container[int],
        roles: Container[Role] = EVERY_ROLE,
        were_in_eval: Container[int] = (),
        has_joined: bool = False,
    ) -> None:
        """Find the buffers of `modules`, root first. `were_in_eval` has `id`s of modules."""
        self._model = weakref.ref(modules[0])
        self._packs = find_packs(modules, ignored, roles)
        self._layout = layout_of(self._packs)
        self._in_eval, self._has_joined = were_in_eval, has_joined

    def has_agreed_on(self, role: Role) -> bool:
        return any(role is agreed for _, agreed, _ in self._agreed)

    def layout_flags(self) -> dict[str, int]:
        """Return the fields of `Flags` that tell the other ranks of a new layout."""
        is_new = self._layout != self._agreed
        return {"new_layout": 1, "layout": checksum(self._layout)} if is_new else {}

    def sync_any_new_layout(
        self, group: dist.ProcessGroup, device: torch.device, source: int, flags: StepFlags
    ) -> None:
        """Sync again if these flags, which have been read, say that a rank sent nothing."""
        if not flags.totals.new_layout:
            return
        if not flags.all_agree_on("layout", group.size()):
            # On a GPU, only the ranks whose buffers changed are sure to have come this far.
            self._raise_mismatch(group, device, can_talk=flags.totals.new_layout == group.size())
        self._agree()
        self.sync(group, device, source)

    def sync_after_checking(
        self, group: dist.ProcessGroup, device: torch.device, source: int = 0
    ) -> None:
        layouts = gather(torch.tensor([checksum(self._layout)], device=device), group)
        if (layouts != layouts[0]).any():
            self._raise_mismatch(group, device, can_talk=True)
        if self._layout != self._agreed:
            self._agree()
        self.sync(group, device, source)

    def sync(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        source: int,
        flags: StepFlags | None = None,
    ) -> None:
        for _ in self.sync_with_a_pause(group, device, source, flags):
            pass

    def sync_with_a_pause(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        source: int,
        flags: StepFlags | None,
    ) -> Iterator[None]:
        """Sync by a broadcast from `source`, an all-gather for rules, and an all-reduce.

        That sums `flags` too. It yields once, while the all-reduce is under way.
        """
        with _outside_autograd():
            riders = [] if flags is None else [flags.place_on(device)]
        if self._layout != self._agreed:
            self._send_nothing(group, device, source, riders)
            yield
            return

        packs = self._packs
        held = [list(map(_may_be_saved, pack.buffers, pack.places)) for pack in packs]
        saved = [self._may_be_read(*both) for both in zip(packs, held, strict=True)]
        mixed = [index for index, pack in enumerate(packs) if pack.role in MIXED]
        ruled = [index for index, pack in enumerate(packs) if pack.role in RULED]
        with _outside_autograd():
            owns = [pack.flatten().to(device) for pack in packs]
            values = _from_source(
                [own for i, own in enumerate(owns) if i not in ruled], group, source
            )
            pool = Pool([packs[i] for i in ruled], device)
            pooled = pool.results([owns[i] for i in ruled], group, source, self._has_joined)
            for index, value in zip(ruled, pooled, strict=True):
                values.insert(index, value)
            votes = _votes(packs, values, saved, device)
            shares = []
            if mixed:
                is_source = group.rank() == source
                weighting = self._weighting([packs[i] for i in mixed], is_source, device)
                mean = WeightedMean(
                    [owns[i] for i in mixed], [values[i] for i in mixed], *weighting
                )
                shares = mean.shares
            finish_summing = _start_summing([*shares, votes, *riders], group)
        yield
        with _outside_autograd():
            finish_summing()
            for index, value in zip(mixed, mean.results() if mixed else (), strict=True):
                values[index] = value
            is_valid = None
            if flags is not None and packs:  # Another rank may have sent nothing.
                is_valid = flags.ranks_with_new_layout() == 0
                values = [torch.where(is_valid, *pair) for pair in zip(values, owns, strict=True)]
            pool.note_sync(pooled, is_valid)
            self._hold_back(owns, values, is_source=group.rank() == source)
        self._write(values, held, saved, votes)

    def _is_held_back(self, pack: Pack) -> bool:
        return self._holds and pack.role is Role.OTHER

    def _hold_back(self, owns: list[Tensor], values: list[Tensor], is_source: bool) -> None:
        model = self._model()
        if model is not None and self.has_agreed_on(Role.OTHER):
            held_buffers.drop(all_modules(model))
            for pack, own, first in zip(self._packs, owns, values, strict=True):
                if self._is_held_back(pack) and not is_source:
                    held_buffers.hold(model, pack, own, first)

    def _may_be_read(self, pack: Pack, held: list[bool]) -> list[bool]:
        """Return which buffers a pending backward may read, of those that are to be written."""
        if self._is_held_back(pack):
            return [False] * len(held)
        if pack.role is not Role.AVERAGED:
            return held
        return [  # Torch's batch norm reads its statistics only in eval mode.
            is_held and (not module.training or id(module) in self._in_eval)
            for is_held, (module, _) in zip(held, pack.places, strict=True)
        ]

    def _agree(self) -> None:
        self._agreed, self._weightings, self._partners = self._layout, {}, None

    @_outside_autograd()
    def _send_nothing(
        self, group: dist.ProcessGroup, device: torch.device, source: int, riders: list[Tensor]
    ) -> None:
        sizes = [(dtype, role, sum(map(math.prod, shapes))) for dtype, role, shapes in self._agreed]
        copied = [(dtype, n) for dtype, role, n in sizes if role not in RULED]
        _from_source([torch.zeros(n, dtype=t, device=device) for t, n in copied], group, source)
        pooled = [t.itemsize * n * (1 + (r in CUMULATIVE)) for t, r, n in sizes if r in RULED]
        if pooled:
            gather(torch.zeros(sum(pooled) + 1, dtype=torch.uint8, device=device), group)
        size = 2 * sum(n for _, role, n in sizes if role in MIXED)
        size += sum(len(shapes) for _, _, shapes in self._agreed)
        _start_summing([torch.zeros(size, dtype=torch.float64, device=device), *riders], group)()

    def _weighting(self, packs: list[Pack], is_source: bool, device: torch.device) -> Weighting:
        modules = {id(module): module for pack in packs for module, _ in pack.places}
        ran = {key: _synced.get(module) != _writes(module) for key, module in modules.items()}
        pattern = (is_source, *ran.values())
        if (known := self._weightings.get(pattern)) is not None:
            return known

        places = [(pack.role, *place) for pack in packs for place in pack.places]
        sizes = torch.tensor(
            [buffer.numel() for pack in packs for buffer in pack.buffers], device="cpu"
        )
        tiers = [
            (_RAN if ran[id(module)] else _IDLE)
            * (_LEADS if is_source and role is Role.FOLLOWED else 1)
            for role, module, _ in places
        ]
        weights = (
            torch.tensor(tiers, dtype=torch.float64, device="cpu")
            .repeat_interleave(sizes)
            .to(device)
        )
        if self._partners is None:
            self._partners = partners_of([place[1:] for place in places], sizes.tolist()).to(device)
        if len(self._weightings) < _MOST_PATTERNS:
            self._weightings[pattern] = weights, self._partners
        return weights, self._partners

    @torch.inference_mode()  # A buffer that was made during validation can only be written so.
    def _write(
        self, values: list[Tensor], held: PerBuffer, saved: PerBuffer, votes: Tensor
    ) -> None:
        """Bump a saved buffer's version only if a pending backward would read a changed value.

        That backward then raises, on every rank, instead of being silently wrong on some.
        """
        changed = iter(votes.tolist() if any(map(any, saved)) else [0] * len(votes))
        for pack, flat, *both in zip(self._packs, values, held, saved, strict=True):
            own_votes = list(itertools.islice(changed, len(pack.buffers)))
            if self._is_held_back(pack):
                continue
            targets, sources = [], []
            rows = zip(pack.buffers, pack.unflatten(flat), own_votes, *both, strict=True)
            for buffer, value, has_changed, is_held, is_read in rows:
                if not has_changed and is_read and torch.equal(buffer, value):
                    continue
                targets.append(buffer.data if is_held and not is_read else buffer)
                sources.append(value)
            copy_all(targets, sources)
        norms = (pack for pack in self._packs if pack.role in MIXED)
        count_as_idle({module for pack in norms for module, _ in pack.places})
        self._packs = []

    def _raise_mismatch(
        self, group: dist.ProcessGroup, device: torch.device, can_talk: bool
    ) -> None:
        own = describe_buffers(self._model() or nn.Module(), self._packs)
        if can_talk:
            everyone = gather_json(own, group, device)
            found = {
                name: [theirs.get(name) for theirs in everyone] for one in everyone for name in one
            }
            details = [f"{name} is {kinds}" for name, kinds in found.items() if len(set(kinds)) > 1]
        else:
            known = {
                describe(dtype, role, shape)
                for dtype, role, shapes in self._agreed
                for shape in shapes
            }
            details = [
                f"{name} has become {kind}" for name, kind in own.items() if kind not in known
            ]
        raise RuntimeError(
            "expected buffers of the same number, shapes and dtypes on every rank, but "
            f"{'; '.join(details) or 'they have changed on some'}. If each rank keeps a buffer "
            'for itself, call ddpnorm.register_buffer_sync(module, name, "local").'
        )


def count_as_idle(modules: Iterable[nn.Module]) -> None:
    """Let any other rank's statistics for these modules prevail, until they next run here."""
    for module in modules:
        if own_buffers(module):
            _synced[module] = _writes(module)


def _writes(module: nn.Module) -> list[object]:
    buffers = own_buffers(module).values()
    return [(id(b), version(b)) for b in buffers if b is not None and not is_lazy(b)]


def _may_be_saved(buffer: Tensor, place: tuple[nn.Module, str]) -> bool:
    """Return whether a graph may hold a buffer. An alias of ours is taken for a `state_dict`'s."""
    return may_be_saved(buffer) and (may_be_saved_itself(buffer) or not is_our_state(*place))


def _votes(
    packs: list[Pack], firsts: list[Tensor], saved: PerBuffer, device: torch.device
) -> Tensor:
    """Return, for each buffer, whether this rank has it saved and differs from the source."""
    votes = torch.zeros(sum(map(len, saved)), dtype=torch.float64, device=device)
    start = 0
    for pack, flat, are_read in zip(packs, firsts, saved, strict=True):
        if any(are_read):
            pairs = zip(pack.buffers, pack.unflatten(flat), strict=True)
            for index, (buffer, first) in enumerate(pairs):
                if are_read[index] and not torch.equal(buffer, first):
                    votes[start + index] = 1
        start += len(are_read)
    return votes


def _from_source(flats: list[Tensor], group: dist.ProcessGroup, source: int) -> list[Tensor]:
    if not flats:
        return []
    message = torch.cat([flat.view(torch.uint8) for flat in flats])
    dist.broadcast(message, group=group, group_src=source)
    pieces = message.split([flat.nbytes for flat in flats])
    return [piece.view(flat.dtype) for piece, flat in zip(pieces, flats, strict=True)]


def _start_summing(flats: list[Tensor], group: dist.ProcessGroup) -> Callable[[], None]:
    """Return the function that waits, and then puts the sums over all ranks in `flats`."""
    message = torch.cat(flats)
    work = dist.all_reduce(message, group=group, async_op=True) if len(message) else None

    def finish() -> None:
        if work is not None:
            work.wait()
            copy_all(flats, list(message.split([len(flat) for flat in flats])))

    return finish
