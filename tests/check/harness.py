"""Runs a case under the check, applies the advice that it prints, and compares with the truth.

A case takes an `Advice`. It returns its result, and a function that computes the right one.
"""

import contextlib
import io
import re
import sys
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpnorm
from ddpnorm.check import cli
from ddpnorm.check.ending import Ending
from ddpnorm.check.watcher import Watcher

from ..support import assert_identical, assert_same


class Advice:
    """The lines under "Fix:" in a report."""

    def __init__(self, report=""):
        blocks = re.findall(r"^   Fix:    (.*(?:\n {11}.*)*)", report, re.MULTILINE)
        self.lines = [line.strip() for block in blocks for line in block.splitlines()]

    def says(self, words):
        return any(words in line for line in self.lines)

    def run(self, start, model, **names):
        """Run each line that starts like this, as it was printed, and return the model."""
        names |= {"ddpnorm": ddpnorm, "dist": dist, "model": model}
        for line in self.lines:
            if line.startswith(start):
                exec(line, names)
        return names["model"]

    def prepare(self, model):
        return self.run(("model = ddpnorm.convert", "model = ddpnorm.protect"), model)

    def wrap(self, model, **options):
        wrapped = self.run("model = ddpnorm.DistributedDataParallel", model)
        is_done = wrapped is not model
        return wrapped if is_done else nn.parallel.DistributedDataParallel(model, **options)

    def context(self, model):
        found = [line for line in self.lines if line.startswith("with ")]
        expression = found[0][5:].partition(":")[0] if found else "nullcontext()"
        return eval(expression, {"ddpnorm": ddpnorm, "model": model, **vars(contextlib)})


def seeded(function, *args):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        return function(*args)
    finally:
        torch.set_default_dtype(torch.float32)


def watched(function, *args):
    """Return the function's result or its error, and the report, which all ranks get."""
    watcher = Watcher(None)
    with watcher.watching():
        watcher.stores.current()
        try:
            result = seeded(function, *args)
        except RuntimeError as error:
            result = error
    ending = Ending(watcher, can_print=True)
    is_due = ending.conclude(has_failed=isinstance(result, RuntimeError))
    ending.finish()
    reports = [watcher.findings.report() if is_due else ""]
    if dist.is_initialized():
        own, reports = reports[0], [None] * dist.get_world_size()
        dist.all_gather_object(reports, own)
    report = "".join(reports)
    assert report.count("ddpnorm check:") == 1 and "check itself failed" not in report, report
    return result, report


def assert_clean(report):
    assert "no problems found" in report and "Note" not in report, report


def assert_caught_and_fixed(case, *parts, is_note=False, raises=False):
    """The fault is real, the report has these parts, and its advice gives the right result."""
    outcome, report = watched(case, Advice())
    assert ("no problems found" if is_note else "1 problem found") in report, report
    assert all(part in report for part in parts), report
    assert re.search(r"Line: .*(_cases|test_trainers).py:", report), report
    assert isinstance(outcome, RuntimeError) == raises, outcome
    if not raises:
        assert_identical(outcome[0], seeded(case, Advice())[0])  # the check changes no number
        truth = seeded(outcome[1])
        if not dist.is_initialized() or dist.get_rank() == 1:
            with pytest.raises(AssertionError):
                assert_same(outcome[0], truth, 1e-4)

    (result, truth), again = watched(case, Advice(report))
    assert_same(result, seeded(truth), getattr(case, "tolerance", 1e-9))
    assert_clean(again)
    return report


def check(*arguments):
    """Run the command in this process. Return its exit status and its report."""
    output, main = io.StringIO(), sys.modules["__main__"]
    try:
        with (
            mock.patch.multiple(sys, argv=[], path=list(sys.path)),
            mock.patch.object(cli, "_wind_down"),
            mock.patch("os._exit"),
        ):
            status = cli.check(list(map(str, arguments)), output)
    finally:
        sys.modules["__main__"] = main
    return status, output.getvalue()


HEAD = """\
import atexit, multiprocessing, os, subprocess, sys, threading, time
import torch, torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

def faulty(name):
    model = type(name, (nn.Sequential,), {})(nn.utils.spectral_norm(nn.Linear(8, 16)), nn.Tanh())
    checkpoint(model, torch.randn(4, 8), use_reentrant=False).sum().backward()

"""


def script(folder, source, name="train.py"):
    (folder / name).write_text(HEAD + textwrap.dedent(source))
    return folder / name
