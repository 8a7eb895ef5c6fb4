"""The multi-task example and the overhead benchmark, on two ranks."""

import io
import re
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from ..ranks import run_ranks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(_rank, program, *arguments):
    with (
        mock.patch("torch.distributed.init_process_group"),  # `run_ranks` has done it.
        mock.patch("torch.cuda.device_count", lambda: 0),
        mock.patch("sys.argv", [program, *arguments]),
        redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(ROOT / program), run_name="__main__")
    return output.getvalue()


def test_the_example_learns_both_tasks():
    output, silence = run_ranks(2, run, "examples/multitask.py", "--steps", "80")
    before, after = re.findall(r"wave (\S+), ring (\S+)", output)
    assert all(float(end) < float(start) / 2 for start, end in zip(before, after, strict=True))
    assert "all 2 ranks agree" in output
    assert silence == ""


def test_the_benchmark_reports_every_model():
    output, _ = run_ranks(2, run, "benchmarks/ddp_overhead.py", "--step-ms", "1", "--rounds", "2")
    assert len(re.findall(r"ddpnorm +[\d.]+ ms +[+-][\d.]+%", output)) == 2
