"""Finds ranks whose copies of a model drift apart, and which part of a step made them."""

from __future__ import annotations

import collections
import weakref
import zlib
from collections.abc import Container
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.distributed import collectives_so_far, comm_hook_names
from ..distributed.parallel import DistributedDataParallel
from ..ops.checkpoint import is_recomputing
from .inspection import Call, Inspection, is_due
from .kinds import WRAP
from .names import users_line
from .report import percent
from .store import Store
from .summary import distance, listed

_MOST_UNANSWERED = 32
_TOLERANCE = 1e-5  # ranks may add up a norm in different orders
_KEEP_WRAPPER = "Keep the wrapper, and call it. Once it is dropped, nothing averages gradients."
_AVERAGE = "Before each step, call backward() on every rank, and outside no_sync()."
_ONE_BACKWARD = "Torch's averages one backward for each of its forwards, and none that bypasses it."
_SAME_EDITS = "If the script edits .grad afterwards, it must do the same on every rank."
_BROADCAST = "for p in model.parameters(): dist.broadcast(p.detach(), 0)  # once they are set"
_SAME_OPTIMIZER = "Give every rank's optimizer the same learning rate and state."


def replicated(model: nn.Module, ignored: Container[str]) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if name not in ignored}


class _Replica:
    """A model that DDP has wrapped. This outlives the wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.group = weakref.ref(wrapper), weakref.ref(wrapper.process_group)
        self.ignored = set(wrapper.parameters_to_ignore)
        self.is_local_sgd = False
        self.was_in_no_sync = False  # at its latest forward
        self.forwards = 0
        self.stepped: set[str] = set()  # by an optimizer
        self.written: set[str] = set()  # by a forward
        self.cause: tuple[str, ...] | None = None  # the fixes for its first difference

    def is_meant_to_differ(self) -> bool:
        self.is_local_sgd |= any("localSGD" in name for name in comm_hook_names(self.wrapper()))
        return self.is_local_sgd

    def gradient_fixes(self) -> tuple[str, ...]:
        if (wrapper := self.wrapper()) is None:
            return (_KEEP_WRAPPER,)
        if isinstance(wrapper, DistributedDataParallel) or self.was_in_no_sync:
            return _AVERAGE, _SAME_EDITS
        return WRAP, _ONE_BACKWARD, _SAME_EDITS


class _Stage(NamedTuple):
    """Short summaries of some tensors at one point of a step, and what it means if they differ."""

    summaries: dict[str, list[float]]
    what: str
    fixes: tuple[str, ...]


class _Post(NamedTuple):
    """What this rank has posted, until the peer's post on the same topic is there to compare."""

    store: Store
    topic: str
    peer: int
    replica: _Replica
    model: str
    stages: list[_Stage]
    line: str | None


class Replicas(Inspection):
    """At each step, a rank posts summaries for the next rank. It never waits for an answer."""

    subject = "differences between ranks"

    def start(self) -> None:
        self._replicas = weakref.WeakKeyDictionary[Any, _Replica]()
        # By model: the group's count of collectives at the last post, and the posts since it rose.
        self._times: dict[int, tuple[int, int]] = {}
        self._before_step: dict[int, list[float]] = {}  # by the parameter's id
        self._unanswered: collections.deque[_Post] = collections.deque()

    def wrapped(self, wrapper: Any) -> None:
        if wrapper.process_group.size() > 1:
            self._replicas[wrapper.module] = _Replica(wrapper)

    def before(self, call: Call) -> None:
        """Compare the parameters that no optimizer steps, since the script may do so by hand."""
        replica = self._replicas.get(call.module) if self._replicas else None
        if replica is None or not torch.is_grad_enabled() or is_recomputing():
            return
        replica.forwards += 1
        named = replicated(call.module, replica.ignored | replica.stepped)
        if named and call.module.training and is_due(replica.forwards):
            self._post_values(call, replica, named)
        replica.was_in_no_sync = not getattr(replica.wrapper(), "require_backward_grad_sync", True)

    def _post_values(self, call: Call, replica: _Replica, named: dict[str, Tensor]) -> None:
        values = call.notes["parameters"] = _summaries(named)
        trained = {n for n, p in named.items() if p.requires_grad and replica.forwards > 1}
        trained -= replica.written
        stages = [
            _Stage({n: values[n] for n in named if n not in trained}, "value", (_BROADCAST,)),
            _Stage({n: values[n] for n in trained}, "value", replica.gradient_fixes()),
        ]
        self._post(call.module, f"forward {replica.forwards}", named, stages)

    def after(self, call: Call, output: object) -> None:
        if values := call.notes.get("parameters"):
            now = _summaries({n: p for n, p in call.module.named_parameters() if n in values})
            changed = (name for name in now if distance(now[name], values[name]))
            self._replicas[call.module].written.update(changed)

    def stepping(self, parameters: list[Tensor]) -> None:
        if self._replicas:
            self._before_step = {id(parameter): listed(parameter) for parameter in parameters}

    def stepped(self, parameters: list[Tensor]) -> None:
        before, self._before_step = self._before_step, {}
        for model, replica in list(self._replicas.items()):
            named = {n: p for n, p in replicated(model, replica.ignored).items() if id(p) in before}
            if named:
                replica.stepped.update(named)
                gradients = _summaries({name: p.grad for name, p in named.items()})
                # A step's closure runs the forward, so that may have set a parameter since.
                after = _summaries(named)
                written = {name: after.pop(name) for name in replica.written & named.keys()}
                stages = [
                    _Stage({n: before[id(p)] for n, p in named.items()}, "value", (_BROADCAST,)),
                    _Stage(gradients, "gradient", replica.gradient_fixes()),
                    _Stage(written, "value", (_BROADCAST,)),
                    _Stage(after, "value", (_SAME_OPTIMIZER,)),
                ]
                self._post(model, "step", named, stages)

    def _post(
        self, model: nn.Module, event: str, named: dict[str, Tensor], stages: list[_Stage]
    ) -> None:
        replica, store = self._replicas[model], self.stores.current()
        if store is None or (group := replica.group()) is None or replica.is_meant_to_differ():
            return
        # Ranks may take different numbers of steps, as in `join`, but not of collectives.
        ranks = dist.get_process_group_ranks(group)
        shapes = [(name, tuple(p.shape)) for name, p in named.items()]
        which, when = zlib.crc32(repr((ranks, shapes)).encode()), collectives_so_far(group)
        last, since = self._times.get(which, (when, -1))
        self._times[which] = when, since + 1 if last == when else 0
        topic = f"{event} {which} {self._times[which]}"

        store.put(topic, [stage.summaries for stage in stages])
        peer, name = ranks[ranks.index(store.rank) - 1], self.findings.names.describe(model)
        self._unanswered.append(_Post(store, topic, peer, replica, name, stages, users_line()))
        self.finish()

    def finish(self) -> None:
        for _ in range(len(self._unanswered)):
            post = self._unanswered.popleft()
            if (theirs := post.store.get(post.topic, post.peer)) is not None:
                self._compare(post, theirs)
                post.store.drop(post.topic, post.peer)
            elif len(self._unanswered) < _MOST_UNANSWERED:
                self._unanswered.append(post)
            else:
                post.store.drop(post.topic, post.store.rank)

    def _compare(self, post: _Post, theirs: list[dict[str, list[float]]]) -> None:
        """Report the earliest stage that differs. Later stages and steps follow from it."""
        for stage, other in zip(post.stages, theirs, strict=True):
            offs = {n: _apart(own, other.get(n, own)) for n, own in stage.summaries.items()}
            if offs := {name: off for name, off in offs.items() if off > _TOLERANCE}:
                fixes = post.replica.cause = post.replica.cause or stage.fixes
                for name, off in offs.items():
                    place = f"{name} in {post.model}"
                    detail = f"its {stage.what} is {percent(off)} apart"
                    self.findings.add("diverged", place, detail, off, *fixes, line=post.line)
                return


def _summaries(named: dict[str, Any]) -> dict[str, list[float]]:
    return {
        name: listed(t.coalesce().values() if t is not None and t.is_sparse else t)
        for name, t in named.items()
    }


def _apart(own: list[float], theirs: list[float]) -> float:
    """Return the distance between two ranks' summaries. A missing gradient counts as zeros."""
    if len(own) != len(theirs):
        return float(any(own) or any(theirs))
    return min(distance(own, theirs), distance(theirs, own))
