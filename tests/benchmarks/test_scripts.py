"""The scripts in benchmarks/ run, and report what happened."""

import json
import os
import re
import subprocess
import sys
from statistics import geometric_mean, median

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Step
from builder.ninja import ROOT

pytestmark = pytest.mark.toolchain


def run_script(name, folder, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, "--json", "out.json", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return result, json.loads((folder / "out.json").read_text())


def test_the_benchmarks_write_a_table_json_and_a_plot(tmp_path):
    result, report = run_script("run.py", tmp_path, "--quick", "--only", "spectral")
    assert result.returncode == 0, result.stderr
    ratios = [row["results"]["torch"]["over_ours"] for row in report["rows"]]
    figures = " | ".join(f"{figure(ratios):.2f}" for figure in (median, geometric_mean, min))
    assert f"| spectral norm | 4 | {figures} |" in result.stdout
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.json", "out.md", "out.png"]


def test_a_failed_case_or_suite_is_recorded_and_the_rest_still_run(tmp_path):
    (tmp_path / "faulty.py").write_text(f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
import run
def suite(settings):
    for value in (2.0, 1.0):
        steps = {{"ddpnorm": lambda: [torch.tensor(value)], "torch": lambda: [torch.tensor(1.0)]}}
        yield run.Case("group", str(value), steps, size=4)
    raise MemoryError
run.LAYER_SUITES.update(batch=suite, eval=suite)
sys.exit(run.main())
""")
    result, report = run_script(tmp_path / "faulty.py", tmp_path, "--only", "batch", "eval")
    assert result.returncode == 1
    assert [row["name"] for row in report["rows"]] == ["1.0", "1.0"]
    assert list(report["failures"]) == ["group, 2.0", "batch", "eval"]
    assert "ddpnorm is off by 1" in report["failures"]["group, 2.0"]


def test_host_time_has_a_row_for_each_layer_and_kind_of_work(tmp_path):
    _, rows = run_script("host_time.py", tmp_path, "--quick")
    works = [row["work"] for row in rows if row["layer"] == "spectral norm, hook"]
    assert works == ["training step", "inference", "checkpointed step"]


def test_fuse_has_a_row_for_each_rival(tmp_path):
    _, report = run_script("fused_models.py", tmp_path, "--quick", "--only", "U-Net", "YOLO-like")
    peaks = {(row["model"], row["with"]): row["peak_bytes"] for row in report["rows"]}
    assert len(peaks) == 8
    for model in ("U-Net", "YOLO-like"):
        assert peaks[model, "fuse, recompute=True"] < peaks[model, "fuse"] < peaks[model, "torch"]


@pytest.mark.cuda_sim
def test_counts_are_labeled_and_add_up(tmp_path):
    result, report = run_script("cuda_counts.py", tmp_path, "--quick", "--resnet", "1")
    converted, fused = re.search(r"contiguous_format \| (\S+) \| (\S+)", result.stdout).groups()
    assert float(fused) < 305 < float(converted)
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
    tests, timings, path = (tmp_path / name for name in ("test_a.py", "a.json", "out.json"))
    tests.write_text(f"""
import os, pathlib, time
def test_good(): pass
def test_bad(): raise ValueError('off by one')
def test_the_report_has_those_already():
    while 'off by one' not in pathlib.Path({str(path)!r}).read_text():
        time.sleep(0.1)
def test_crash(): os.abort()
""")
    report = gpu_report.Report(path)
    report.run([gpu_report.pytest_step(str(tests), tmp_path)], 120)
    assert report.has_failed
    report = gpu_report.Report(path)  # as a later part does
    steps = [
        Step("hangs", ["sleep", "1000"]),
        Step("timings", ["sh", "-c", 'echo "[1.5]" > "$0"', timings], timings),
        Step("sanitizer", None),
    ]
    report.run(steps, 5)
    assert report.has_failed

    outcomes = json.loads(path.read_text())
    statuses = [step["status"] for step in outcomes.values()]
    assert statuses == ["failed", "out of time", "passed", "not installed"]
    results = outcomes[str(tests)]["results"]
    (bad, crash), problems = results["problems"].values(), results.pop("problems")
    assert results == {"passed": 2, "failed": 1, "unfinished": 1}, problems
    assert "off by one" in bad and crash == "unfinished"
    assert outcomes["timings"]["results"] == [1.5]

    report = gpu_report.Report(path)
    assert report.run(steps[1:], 300) and not report.has_failed


def test_the_gpu_report_leaves_out_no_test_that_needs_a_gpu():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "cuda"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    suites = (*gpu_report.TEST_SUITES, gpu_report.SHARED_GPU_TESTS)
    homes = {next(filter(test.startswith, suites), test) for test in listed if "::" in test}
    assert homes == set(suites)


def test_cached_has_its_rows():
    command = [sys.executable, ROOT / "benchmarks/cached_norms.py", "--quick"]
    output = subprocess.check_output(
        command, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True
    )
    assert "| 48 small layers, hook |" in output and "| SNGAN discriminator" in output
