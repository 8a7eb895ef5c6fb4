"""The two scripts in benchmarks/ that concern CUDA."""

import json
import os
import subprocess
import sys
import time

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Step
from builder.ninja import ROOT

pytestmark = pytest.mark.toolchain


def run_script(name, folder, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, "--json", "out.json", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return result, json.loads((folder / "out.json").read_text())


@pytest.mark.cuda_sim
def test_counts_are_labelled_and_add_up(tmp_path):
    result, report = run_script("cuda_counts.py", tmp_path, "--quick")
    assert "not timings" in result.stdout
    row = next(row for row in report["counts"] if row["shape"] == "256x512")
    (launch,) = row["forward"]
    # The output, `statistics`, two running vectors and the count.
    assert launch["written"] == 256 * 512 * 4 + (2 * 512 + 1) * 8 + 2 * 512 * 4 + 8


def test_the_gpu_report_stops_where_there_is_no_gpu(tmp_path):
    result, report = run_script("gpu_report.py", tmp_path)
    assert result.returncode == 1
    assert "no GPU is visible" in report.pop("machine")["output"]
    assert {step["status"] for step in report.values()} == {"not run"}


def test_the_gpu_report_records_each_outcome_and_keeps_to_its_time(tmp_path):
    tests, junit, timings = (tmp_path / name for name in ("test_a.py", "a.xml", "a.json"))
    tests.write_text("def test_good(): pass\ndef test_bad(): raise ValueError('off by one')")
    steps = [
        Step("tests", [sys.executable, "-m", "pytest", tests, f"--junitxml={junit}"], 0.5, junit),
        Step("hangs", ["sleep", "1000"], 0.001),
        Step("timings", ["sh", "-c", 'echo "[1.5]" > "$0"', timings], 0.5, timings),
        Step("sanitizer", None, 1),
    ]
    start = time.monotonic()
    assert not gpu_report.report(steps, 300, tmp_path / "out.json")
    assert time.monotonic() - start < 300
    report = json.loads((tmp_path / "out.json").read_text())
    statuses = [step["status"] for step in report.values()]
    assert statuses == ["failed", "out of time", "passed", "not installed"]
    assert report["tests"]["results"]["tests"] == 2
    assert list(report["tests"]["results"]["failed"].values()) == ["ValueError: off by one"]
    assert report["timings"]["results"] == [1.5]
    assert gpu_report.report(steps[2:], 300, tmp_path / "out.json")
