"""Errors that a GPU finds, raised once the host can read of them without waiting."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

# A batch is read when the next is full. No host gets that far ahead of its GPU, and counting calls
# makes every rank raise at the same one.
_BATCH = 128


class LateErrors(threading.local):
    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._messages: list[str] = []
        self._travelling: tuple[Tensor, torch.Event | None, list[str]] | None = None

    def raise_later_if(self, flags: Tensor, message: str) -> None:
        """If any of `flags` is set."""
        if flags.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if self._flags and self._flags[0].device != flags.device:
            self._flags, self._messages = [], []
        self._flags.append(flags.flatten())
        self._messages += [message] * flags.numel()
        if len(self._flags) < _BATCH:
            return

        batch = torch.cat(self._flags)
        on_host, arrival = batch.to("cpu", non_blocking=True), None
        if not flags.is_cpu:
            arrival = (
                torch.get_device_module(flags.device).current_stream(flags.device).record_event()
            )
        previous, self._travelling = self._travelling, (on_host, arrival, self._messages)
        self._flags, self._messages = [], []
        if previous is not None:
            on_host, arrival, messages = previous
            if arrival is not None:
                arrival.synchronize()
            if on_host.any():
                self._travelling = None
                raise RuntimeError(f"In an earlier call, {messages[on_host.tolist().index(True)]}")
