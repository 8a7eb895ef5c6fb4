"""The hook from which a rank that has run out of data answers the others' collectives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from torch.distributed.algorithms.join import Join, JoinHook

from .._compat.distributed import arguments_of_calling_join, join_hooks_of, surround_join
from .buffer_pooling import count_as_idle
from .join import Event, JoinState, Session, sessions
from .reducer import Reducer
from .sync_layers import is_synchronized


def join_hook_for(reducer: Reducer, divides_by_all: bool) -> JoinHook:
    """Return a wrapper's hook. The first of our wrappers in a Join gets one that serves all."""
    arguments = arguments_of_calling_join()
    if not arguments["enable"]:
        return JoinHook()
    context = arguments["self"]
    if first := vars(context).get("_ddpnorm_hook"):
        first.reducers.append(reducer)
        return JoinHook()
    hook = _Hook(context, reducer, divides_by_all, arguments["throw_on_early_termination"])
    vars(context)["_ddpnorm_hook"] = hook
    surround_join(context, hook.scope)
    return hook


class _Hook(JoinHook):
    def __init__(self, context: Join, first: Reducer, divides_by_all: bool, throws: bool) -> None:
        self.reducers = [first]
        self._context, self._divides_by_all, self._throws = context, divides_by_all, throws

    @contextlib.contextmanager
    def scope(self, finish: Callable[[], None]) -> Iterator[None]:
        """Surround the block. `finish` is torch's exit, which calls the two methods below."""
        self._has_joined = False
        self._session = Session([reducer.wrapper for reducer in self.reducers], self._throws)
        with contextlib.ExitStack() as at_the_end:
            for index, reducer in enumerate(self.reducers):
                announce = partial(self._session.announce, which=index)
                reducer.join_state = JoinState(reducer.wrapper, self._divides_by_all, announce)
                at_the_end.callback(setattr, reducer, "join_state", None)
            sessions.append(self._session)
            try:
                yield
            finally:
                sessions.remove(self._session)
            if self._session.in_iteration:  # Torch has counted this rank in, so see that through.
                hooks = join_hooks_of(self._context)
                for hook in [self] if self._throws else hooks[hooks.index(self) :]:
                    hook.main_hook()
            finish()

    def main_hook(self) -> None:
        """Follow the active ranks through one iteration."""
        while announcement := self._session.listen():
            self._has_joined = True
            if announcement.event == Event.BACKWARD:
                reducer = self.reducers[announcement.which]
                # These layers have gone on without this rank, and hold all that it gave them.
                count_as_idle(filter(is_synchronized, reducer.wrapper.modules()))
                return reducer.average_without_a_backward(first_active=announcement.rank)
            if announcement.event == Event.BUFFERS:
                self.reducers[announcement.which].buffers.broadcast(announcement.rank)
            else:
                self._session.answer_layer(announcement)

    def post_hook(self, is_last_joiner: bool) -> None:
        # `is_last_joiner` misses a rank that joined in the middle of the last iteration.
        for reducer in self.reducers:
            assert reducer.join_state is not None
            reducer.join_state.close(reducer.parameters, self._has_joined)
            reducer.buffers.end_join(self._has_joined)
