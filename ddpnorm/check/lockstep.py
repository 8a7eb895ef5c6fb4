"""Has the ranks compare what they are about to do, before each collective of a synchronized layer.

A rank that skips a layer shows it by reaching something else that all ranks must: the end of a
backward that averages, an optimizer step, or the end of the script.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.utils.hooks import unserializable_hook

from .._compat.autograd import call_when_task_ends, current_task, task_is_restricted
from .._compat.distributed import has_entered_torchs_join
from .._compat.module import all_modules, own_parameters
from ..distributed import join
from ..distributed.parallel import DistributedDataParallel
from ..distributed.reducer.outputs import find_tensors
from ..distributed.sync_layers import is_synchronized
from ..modules.norm_base import NormBase
from ..ops.checkpoint import is_recomputing
from .inspection import Abort, Call, Inspection
from .store import Store, wait_until

# After this, a rank goes on to the collective itself. The others may just be busy.
_PATIENCE_SECONDS = 20
_FIX = (
    "On every rank, call this layer in the same order and mode, and use its output in the loss.\n"
    "Or keep it local: layer.sync = False"
)
Ranks = tuple[int, ...]


class Lockstep(Inspection):
    subject = "synchronized layers"

    def start(self) -> None:
        self._counts: collections.Counter[tuple[Store, Ranks]] = collections.Counter()
        self._layers = weakref.WeakSet[nn.Module]()  # that have been called
        self._wrapped = weakref.WeakSet[nn.Module]()
        self._due: dict[int, set[Ranks]] = {}  # for the latest backward: who meets at its end
        self._has_absentees = False

    def wrapped(self, wrapper: Any) -> None:
        self._wrapped.update(filter(_is_layer, all_modules(wrapper)))

    def before(self, call: Call) -> None:
        layer = call.module
        if not _is_layer(layer) or self.stores.current() is None:
            return
        self._layers.add(layer)
        # Ours keep what they gathered for a recomputation.
        if layer.training and not (isinstance(layer, NormBase) and is_recomputing()):
            self._meet_at(layer, "forward")

    def after(self, call: Call, output: object) -> None:
        module = call.module
        if isinstance(module, TorchDDP):
            self._watch_backward(module, output)
        elif module in self._layers and module.training and _is_layer(module):
            has_collective = any(tensor.requires_grad for tensor in find_tensors(call.args[:1]))
            if has_collective and isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(
                    lambda _: self.safely(self._meet_at, module, "backward")
                )

    def stepped(self, parameters: list[Tensor]) -> None:
        if bare := [layer for layer in self._layers if layer not in self._wrapped]:
            stepped = set(map(id, parameters))
            theirs = [
                layer
                for layer in bare
                if any(id(p) in stepped for p in own_parameters(layer).values())
            ]
            self._meet_all(set(map(_ranks, theirs)), "an optimizer step")

    def _watch_backward(self, wrapper: Any, output: object) -> None:
        if self.stores.current() is None or _may_have_joined(wrapper):
            return
        layers = list(filter(_is_layer, all_modules(wrapper)))
        self._wrapped.update(layers)
        if layers and wrapper.require_backward_grad_sync:
            reference, groups = weakref.ref(wrapper), set(map(_ranks, layers))
            hook = unserializable_hook(lambda _: self.safely(self._reach_output, reference, groups))
            for tensor in find_tensors(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)

    def _reach_output(self, wrapper: Any, groups: set[Ranks]) -> None:
        if task_is_restricted() or not getattr(wrapper(), "require_backward_grad_sync", False):
            return
        if (task := current_task()) not in self._due:
            self._due = {task: set()}
            meeting = self._due[task], "the end of a backward"
            call_when_task_ends(lambda: self.safely(self._meet_all, *meeting))
        self._due[task].update(groups)

    def _meet_all(self, groups: set[Ranks], event: str) -> None:
        for ranks in sorted(groups):
            self._meet(ranks, {"event": event})

    def _meet_at(self, layer: Any, direction: str) -> None:
        path, _, structure = self.findings.names.of(layer)
        place = self.findings.names.describe(layer)
        identity = {"width": layer.num_features, "path": path, "structure": structure}
        self._meet(_ranks(layer), {"event": direction, "layer": place, **identity})

    def _meet(self, ranks: Ranks, own: dict[str, Any]) -> None:
        """Post this rank's next event, wait for the others', and raise if they don't match."""
        store = self.stores.current()
        if store is None or len(ranks) < 2 or join.sessions or self._has_absentees:
            return
        self._counts[store, ranks] += 1
        name, count = f"lockstep {hash(ranks)}", self._counts[store, ranks]
        store.put(f"{name} {count}", own)
        events = {store.rank: own}

        def have_all_come() -> bool:
            for rank in set(ranks) - set(events):
                if event := store.get(f"{name} {count}", rank):
                    events[rank] = event
                elif (ending := store.get("ended", rank)) is not None:
                    late = store.get(f"{name} {count}", rank)
                    events[rank] = late or {"event": "the end of the script", **ending}
            return len(events) == len(ranks)

        if wait_until(have_all_come, _PATIENCE_SECONDS):
            store.drop(f"{name} {count - 1}", store.rank)  # they have all read that one
        else:
            self._has_absentees = not all(store.get("present", rank) for rank in ranks)
        self._raise_any_disagreement(dict(sorted(events.items())))

    def _raise_any_disagreement(self, events: dict[int, dict[str, Any]]) -> None:
        first = next((event for event in events.values() if "layer" in event), None)
        if first is None or any(event.get("was_cut_short") for event in events.values()):
            return
        if all(_agree(first, event) for event in events.values()):
            return
        detail = "; ".join(
            f"rank {rank} is at {_describe(event)}" for rank, event in events.items()
        )
        self.findings.add("disagreement", first["layer"], detail, 1.0, _FIX)
        raise Abort(f"the ranks are about to disagree on a synchronized layer: {detail}")


def _may_have_joined(wrapper: TorchDDP) -> bool:
    return not isinstance(wrapper, DistributedDataParallel) and has_entered_torchs_join(wrapper)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, NormBase | nn.SyncBatchNorm) and is_synchronized(module)


def _ranks(layer: Any) -> Ranks:
    group = layer.process_group or dist.group.WORLD
    return tuple(dist.get_process_group_ranks(group)) if dist.get_world_size(group) > 0 else ()


def _agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """Return whether two events match. Paths mean the same only in models of one structure."""
    if (a["event"], a["width"]) != (b["event"], b.get("width")):
        return False
    return a["structure"] != b["structure"] or a["path"] == b["path"]


def _describe(event: dict[str, Any]) -> str:
    if "layer" not in event:
        return event["event"]
    return f"the {event['event']} of {event['layer']}, of width {event['width']}"
