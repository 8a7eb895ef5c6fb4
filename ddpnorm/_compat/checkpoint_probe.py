"""Checks, once, that checkpoints.py can see the checkpoints of this torch and Python."""

import contextlib
import functools
import sys
import threading
import warnings

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import checkpoints


@functools.cache
def warn_if_checkpoints_are_hidden() -> None:
    # A new thread is outside the caller's checkpoints, hooks and modes.
    failures: list[Exception] = []
    thread = threading.Thread(target=_probe, args=(failures,))
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts none after the main one has ended
        thread.start()
        thread.join()
    if failures:
        warnings.warn(
            f"ddpnorm can't follow activation checkpointing on torch {torch.__version__} with "
            f"Python {sys.version.split()[0]} ({failures[0]!r}). Checkpointed layers will update "
            "their state twice, and their gradients may be wrong.",
            stacklevel=3,
        )


def _probe(failures: list[Exception]) -> None:
    seen = []

    def look(input: Tensor) -> Tensor:
        seen.append(checkpoints.may_be_in_checkpoint() and checkpoints.find_regions())
        return input * input

    try:
        for reentrant in (False, True):
            input = torch.ones((), device="cpu", requires_grad=True)
            checkpoint(look, input, use_reentrant=reentrant, preserve_rng_state=False).backward()
            first, again = seen[-2:]
            if not (first and again and first.recording == [again.replaying]):
                raise LookupError(f"use_reentrant={reentrant} went unnoticed")
    except Exception as error:
        failures.append(error)
