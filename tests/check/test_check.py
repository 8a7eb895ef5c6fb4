"""Each fault is caught and named, and its script is clean once it is mended as the report says."""

import contextlib
import gc
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ddpnorm.check import cli
from ddpnorm.check.watcher import Watcher

from ..ranks import run_ranks
from . import scripts

ROOT, SCRIPTS = Path(__file__).parents[2], scripts.__file__


def check(*arguments):
    """The exit status and the output."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.multiple(sys, argv=[], path=list(sys.path)),
        mock.patch("os._exit"),
    ):
        status = cli.main(list(arguments))
    return status, output.getvalue()


def assert_reported(report, *parts):
    assert report.count("ddpnorm check: 1 problem found") == 1, report
    for part in parts:
        assert part in report, report


ALONE = {
    "rewritten": ["written again", "0 (Linear) in Sequential: weight_u, weight_v", "convert"],
    "rewritten_by_hand": ["written again", "0 (Scaled) in Sequential: scale", "protect"],
    "overwritten": ["pending backward", "1 (BatchNorm1d) in Sequential: running_", "convert"],
    "overwritten_by_hand": ["pending backward", "0 (Scaled) in Sequential: scale", "protect"],
    "overwritten_loudly": ["pending backward", ": weight_", "the script failed"],
    "overwritten_before_recomputing": ["pending backward", "running_mean, running_var"],
    "not_finite": ["not finite", "1 (BatchNorm1d)", "model(data() / 0)", "convert"],
    "stalled": ["stalled", "0 (BatchNorm1d)", "float()"],
    "stale": ["stale vectors", "0 (Linear)", "average(data())", "recalibrate"],
    "idle_hook": ["never runs", "out_proj", "parametrizations.spectral_norm"],
}


@pytest.mark.parametrize("name", ALONE)
def test_in_one_process(name):
    status, report = check(SCRIPTS, name)
    assert status == 1
    assert_reported(report, "scripts.py:", *ALONE[name])
    status, report = check(SCRIPTS, name, "mended")
    assert status == 0 and "no problems" in report, report


def test_a_healthy_script_is_clean_and_gives_the_same_numbers(capsys):
    torch.manual_seed(0)
    scripts.healthy(False)
    expected = capsys.readouterr().out
    assert check(SCRIPTS, "healthy") == (
        0,
        f"{expected}\nddpnorm check: no problems found in 3 optimizer steps\n",
    )


def test_steps_modules_and_exit_statuses(tmp_path):
    status, report = check("--steps", "2", "-m", "tests.check.scripts", "healthy")
    assert (status, report) == (0, "\nddpnorm check: no problems found in 2 optimizer steps\n")
    script = tmp_path / "leaves.py"
    script.write_text("import sys; sys.exit(len(sys.argv))")
    status, report = check(str(script), "--steps", "-m")
    assert status == 3 and "the script failed" in report and "nothing was checked" in report
    for arguments in ([], ["--steps", "0", SCRIPTS], ["absent.py"]):
        with pytest.raises(SystemExit, match="2"):
            check(*arguments)


def test_memory_does_not_grow_with_the_steps():
    model, counts = scripts.network(), []
    with Watcher(None).watching():
        for _ in range(3):
            scripts.train(model, lambda: model(scripts.data()).sum().backward(), steps=100)
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 50


ON_RANKS = {
    "diverged": ["differ between ranks", "0.weight in Sequential: its gradient", "ddpnorm.Dist"],
    "unused": ["no gradient", "right.weight in Heads", "ddpnorm.Dist"],
    "broadcast": ["pending backward", "1 (BatchNorm1d)", "convert"],
    "another_layer": ["rank 0 is at the forward of left", "rank 1 is at the forward of right"],
    "another_order": ["rank 0 is at the forward of left", "rank 1 is at the forward of right"],
    "another_width": ["of width 4", "rank 1 is at the forward of BatchNorm1d, of width 5"],
    "eval_on_one_rank": ["the forward of left", "rank 1 is at the end of a backward"],
    "head_left_out": ["rank 1 is at the backward of right"],
}


def _check_on_a_rank(rank, *arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return *check(SCRIPTS, *arguments), errors.getvalue()


@pytest.mark.parametrize("name", ON_RANKS)
def test_on_two_ranks(name):
    statuses, reports, errors = zip(*run_ranks(2, _check_on_a_rank, name), strict=True)
    assert statuses == (1, 1)
    report = "".join(reports)
    assert report.count("ddpnorm check:") == 1
    assert all(part in report for part in ON_RANKS[name]), report
    if "rank 1 is" in ON_RANKS[name][-1]:
        assert all("about to disagree" in error for error in errors)
    statuses, reports, errors = zip(*run_ranks(2, _check_on_a_rank, name, "mended"), strict=True)
    assert statuses == (0, 0), (reports, errors)


def test_two_forwards_are_named_exactly_where_torch_raises():
    statuses, reports, errors = zip(*run_ranks(2, _check_on_a_rank, "real_and_fake"), strict=True)
    has_raised = "modified by an inplace operation" in errors[0]
    assert statuses == (has_raised, has_raised)
    assert ("1 (BatchNorm1d) in Sequential: running_" in "".join(reports)) == has_raised
    assert has_raised or torch.__version__ >= "2.7"


def test_healthy_ranks_are_clean():
    results = run_ranks(2, _check_on_a_rank, "healthy_ranks")
    assert [status for status, *_ in results] == [0, 0], results


def run(*arguments, cwd):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    environment["MASTER_ADDR"] = "127.0.0.1"
    line = [sys.executable, "-m", "ddpnorm", "check", *arguments]
    result = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout


@pytest.mark.slow
def test_ranks_that_the_script_spawns(tmp_path):
    status, report = run(SCRIPTS, "spawning", cwd=tmp_path)
    assert status == 1
    assert_reported(report, "differ between ranks", "in 3 optimizer steps")


@pytest.mark.slow
def test_ranks_that_lightning_starts(tmp_path):
    status, report = run("--steps", "3", SCRIPTS, "under_lightning", cwd=tmp_path)
    assert status != 0
    assert_reported(report, "written again", "net.0 (Linear) in Module", "in 3 optimizer steps")


def test_the_readme_shows_a_real_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text()
    script, shown = re.search(
        r"(# train.py\n.*?)```.*?(ddpnorm check: .*?)```", readme, re.S
    ).groups()
    Path("train.py").write_text(script)
    assert check("train.py") == (1, f"\n{shown}")
