"""Makes all ranks' buffers equal."""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import weakref
from collections.abc import Callable, Container, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.dynamo import not_compiled
from .._compat.module import all_modules
from .._compat.tensor import copy_all, may_be_saved, may_be_saved_itself
from . import held_buffers
from .buffer_packs import (
    CUMULATIVE,
    EVERY_ROLE,
    RULED,
    WEIGHTED,
    Flats,
    Layout,
    Pack,
    Role,
    describe,
    describe_buffers,
    find_packs,
    is_our_state,
)
from .buffer_pooling import Pool, WeightedMean, Weighting, count_as_idle
from .buffer_rules import note_zeroing, ruled_buffers
from .comm import gather, gather_json, message_device
from .replicas import rank_local_ids, replica_group
from .step_flags import StepFlags, checksum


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
        modules = all_modules(model)
        _refuse_overwritten_sums(modules)
        note_zeroing(modules)
        tensors = itertools.chain(model.buffers(), model.parameters())
        buffers = BufferSync(group, message_device(tensors, group))
        buffers.collect(modules, rank_local_ids(model))
        buffers.sync_after_checking()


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


class _Use(enum.Enum):
    """What a pending backward may want with a buffer that is about to be written."""

    NONE = enum.auto()
    SAVED = enum.auto()  # it checks the buffer's version, but never reads its values
    READ = enum.auto()


class BufferSync:
    """Syncs buffers, in messages of the layout that the ranks last agreed on.

    So a buffer that changes size on one rank gives an error, and not an abort or a hang.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, holds: bool = False) -> None:
        """With `holds`, buffers of `Role.OTHER` get their values later, from `held_buffers`."""
        self._group, self._device, self._holds = group, device, holds
        self._agreed: Layout = []
        self._weighting: Weighting | None = None  # for that layout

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
        self._layout = [(pack.dtype, pack.role, pack.shapes) for pack in self._packs]
        self._in_eval, self._has_joined = were_in_eval, has_joined

    def has_agreed_on(self, role: Role) -> bool:
        return any(role is agreed for _, agreed, _ in self._agreed)

    def layout_flags(self) -> dict[str, int]:
        """Return the fields of `Flags` that tell the other ranks of a new layout."""
        is_new = self._layout != self._agreed
        return {"new_layout": 1, "layout": checksum(self._layout)} if is_new else {}

    def sync_any_new_layout(self, source: int, flags: StepFlags) -> None:
        """Sync again if these flags, which have been read, say that a rank sent nothing."""
        if not flags.totals.new_layout:
            return
        if not flags.all_agree_on("layout", self._group.size()):
            # On a GPU, only the ranks whose buffers changed are sure to have come this far.
            self._raise_mismatch(can_talk=flags.totals.new_layout == self._group.size())
        self._agree_and_sync(source)

    def sync_after_checking(self, source: int = 0) -> None:
        """Compare the ranks' layouts in a collective of its own, and then sync."""
        layouts = gather(torch.tensor([checksum(self._layout)], device=self._device), self._group)
        if (layouts != layouts[0]).any():
            self._raise_mismatch(can_talk=True)
        self._agree_and_sync(source)

    def _agree_and_sync(self, source: int) -> None:
        if self._layout != self._agreed:
            self._agreed, self._weighting = self._layout, None
        self.sync(source)

    def sync(self, source: int, flags: StepFlags | None = None) -> None:
        for _ in self.sync_with_a_pause(source, flags):
            pass

    def sync_with_a_pause(self, source: int, flags: StepFlags | None) -> Iterator[None]:
        """Sync by a broadcast from `source`, an all-gather for rules, and an all-reduce.

        That sums `flags` too. It yields once, while the all-reduce is under way.
        """
        group, device, packs = self._group, self._device, self._packs
        with _outside_autograd():
            own_flags = [] if flags is None else [flags.place_on(device)]
        if self._layout != self._agreed:
            self._send_nothing(source, own_flags)
            yield
            return

        is_source = group.rank() == source
        uses = {pack: self._uses_of(pack) for pack in packs}
        with _outside_autograd():
            owns = {pack: pack.flatten().to(device) for pack in packs}
            copied = _with_roles(owns, EVERY_ROLE - RULED)
            firsts = _from_source(list(copied.values()), group, source)
            values = dict(zip(copied, firsts, strict=True))
            pool = Pool(_with_roles(owns, RULED))
            values |= pool.results(group, source, self._has_joined)
            votes = _votes(uses, values, device)
            weighted = _with_roles(owns, WEIGHTED)
            mean = self._mean(weighted, values, is_source) if weighted else None
            shares = mean.shares if mean else []
            finish_summing = _start_summing([*shares, votes, *own_flags], group)
        yield
        with _outside_autograd():
            finish_summing()
            if mean:
                values |= mean.results()
            is_valid = None
            if flags is not None and packs:  # Another rank may have sent nothing.
                is_valid = flags.ranks_with_new_layout() == 0
                values = {pack: torch.where(is_valid, values[pack], owns[pack]) for pack in packs}
            pool.note_sync(values, is_valid)
            self._hold_back(owns, values, is_source)
        self._write(values, uses, votes)
        count_as_idle({module for pack in weighted for module, _ in pack.places})
        self._packs = []

    @_outside_autograd()
    def _send_nothing(self, source: int, own_flags: list[Tensor]) -> None:
        """Make the collectives of the agreed layout, with zeros for all but the flags."""
        group, device = self._group, self._device
        copied, gathered_bytes, summed = [], 0, 0
        for dtype, role, shapes in self._agreed:
            size = sum(map(math.prod, shapes))
            if role in RULED:
                gathered_bytes += size * dtype.itemsize * (2 if role in CUMULATIVE else 1)
            else:
                copied.append(torch.zeros(size, dtype=dtype, device=device))
            summed += len(shapes) + (2 * size if role in WEIGHTED else 0)  # votes and shares
        _from_source(copied, group, source)
        if gathered_bytes:  # and one more, which says whether the rank is active
            gather(torch.zeros(gathered_bytes + 1, dtype=torch.uint8, device=device), group)
        zeros = torch.zeros(summed, dtype=torch.float64, device=device)
        finish_summing = _start_summing([zeros, *own_flags], group)
        finish_summing()

    def _mean(self, owns: Flats, firsts: Flats, is_source: bool) -> WeightedMean:
        if self._weighting is None:
            self._weighting = Weighting(list(owns), self._device)
        weights = self._weighting.weights(list(owns), is_source)
        return WeightedMean(owns, firsts, weights, self._weighting.partners)

    def _is_held_back(self, pack: Pack) -> bool:
        return self._holds and pack.role is Role.OTHER

    def _hold_back(self, owns: Flats, values: Flats, is_source: bool) -> None:
        model = self._model()
        if model is not None and self.has_agreed_on(Role.OTHER):
            held_buffers.drop(all_modules(model))
            for pack in self._packs:
                if self._is_held_back(pack) and not is_source:
                    held_buffers.hold(model, pack, owns[pack], values[pack])

    def _uses_of(self, pack: Pack) -> list[_Use]:
        uses = [_Use.NONE] * len(pack.buffers)
        if self._is_held_back(pack):
            return uses
        for index, is_saved in enumerate(map(_may_be_saved, pack.buffers, pack.places)):
            if is_saved:
                module, _ = pack.places[index]
                # Torch's batch norm reads its statistics only in eval mode.
                only_trained = module.training and id(module) not in self._in_eval
                is_unread = pack.role is Role.AVERAGED and only_trained
                uses[index] = _Use.SAVED if is_unread else _Use.READ
        return uses

    @torch.inference_mode()  # A buffer that was made during validation can only be written so.
    def _write(self, values: Flats, uses: dict[Pack, list[_Use]], votes: Tensor) -> None:
        """Bump a saved buffer's version only if a pending backward would read a changed value.

        That backward then raises, on every rank, instead of being silently wrong on some. For each
        buffer, `votes` counts the ranks on which that is so.
        """
        read, saved = _Use.READ, _Use.SAVED  # an enum's members are slow to look up
        is_any_read = any(read in of_pack for of_pack in uses.values())
        changed = iter(votes.tolist() if is_any_read else [0] * len(votes))
        for pack in self._packs:
            own_votes = list(itertools.islice(changed, len(pack.buffers)))
            if self._is_held_back(pack):
                continue
            targets, sources = [], []
            rows = zip(pack.buffers, pack.unflatten(values[pack]), uses[pack], strict=True)
            for (buffer, value, use), vote in zip(rows, own_votes, strict=True):
                if use is read and not vote and torch.equal(buffer, value):
                    continue
                targets.append(buffer.data if use is saved else buffer)
                sources.append(value)
            copy_all(targets, sources)

    def _raise_mismatch(self, can_talk: bool) -> None:
        own = describe_buffers(self._model() or nn.Module(), self._packs)
        if can_talk:
            everyone = gather_json(own, self._group, self._device)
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


def _with_roles(flats: Flats, roles: Container[Role]) -> Flats:
    return {pack: flat for pack, flat in flats.items() if pack.role in roles}


def _may_be_saved(buffer: Tensor, place: tuple[nn.Module, str]) -> bool:
    """Return whether a graph may hold a buffer."""
    # Our layers never save their state, so an alias of that is taken for a `state_dict`'s.
    return may_be_saved(buffer) and (may_be_saved_itself(buffer) or not is_our_state(*place))


def _votes(uses: dict[Pack, list[_Use]], values: Flats, device: torch.device) -> Tensor:
    """Return, for each buffer, whether a backward here may read it and `values` would change it."""
    votes = torch.zeros(sum(map(len, uses.values())), dtype=torch.float64, device=device)
    start = 0
    for pack, of_pack in uses.items():
        if _Use.READ in of_pack:
            rows = zip(pack.buffers, pack.unflatten(values[pack]), of_pack, strict=True)
            for index, (buffer, value, use) in enumerate(rows, start):
                if use is _Use.READ and not torch.equal(buffer, value):
                    votes[index] = 1
        start += len(of_pack)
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
