"""Carries the check into the ranks that a script starts for itself."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

# These start workers, which don't train.
_HELPERS = ("torch.utils.data", "torch._inductor", "multiprocessing", "concurrent")


@contextlib.contextmanager
def checked_too(
    wrap: Callable[[Any], Any], program: list[str], options: list[str]
) -> Iterator[None]:
    """`wrap` is given each new process's target. `program` is the script, or -m and the module."""
    start, construct = BaseProcess.start, subprocess.Popen.__init__

    def start_checked(process: Any) -> None:
        target = getattr(process, "_target", None)
        if target is not None and not str(getattr(target, "__module__", "")).startswith(_HELPERS):
            process._target = wrap(target)
        start(process)

    def construct_checked(process: Any, args: Any, *rest: Any, **named: Any) -> None:
        """Lightning runs the script again for each further rank."""
        is_a_rank = "LOCAL_RANK" in (named.get("env") or {})
        again = [[sys.executable, *program], [sys.executable, os.path.abspath(program[0])]]
        if is_a_rank and isinstance(args, list) and args[: 1 + len(program)] in again:
            args = [sys.executable, "-m", "ddpnorm", "check", *options, *args[1:]]
        construct(process, args, *rest, **named)

    with (
        mock.patch.object(BaseProcess, "start", start_checked),
        mock.patch.object(subprocess.Popen, "__init__", construct_checked),
    ):
        yield
