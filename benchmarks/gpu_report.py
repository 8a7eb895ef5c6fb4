"""Builds the kernels offline, then tests, sanitises and times them on this machine's GPU.

    python benchmarks/gpu_report.py [--json FILE] [--minutes M] [--rehearse]

It needs nvcc, torch and the `test` extra, and installs nothing. The report is rewritten after each
step, so it survives an interruption. The exit status is 1 if a step failed or ran out of time.
With --rehearse the CPU takes the GPU's place, to show that the script works.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]

_DESCRIBE = """
import json, platform, torch
gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps({
    "python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda,
    "cudnn": torch.backends.cudnn.version(), "gpus": [str(gpu) for gpu in gpus],
}))
"""
_REQUIRE_GPU = 'raise SystemExit(0 if gpus else "no GPU is visible to torch")'
_KERNEL_CASES = """
import sys, torch
from ddpnorm.backends import selection
from tests import simulator
from tests.cuda.cases import SMALL_CASES, check
backend = selection.open_device(0) if sys.argv[1] == "cuda" else simulator.backend()
for case in SMALL_CASES.values():
    for dtype in (torch.float32, torch.bfloat16):
        check(case, backend, dtype, sys.argv[1])
"""


class Step(NamedTuple):
    name: str
    command: Sequence[str] | None  # None if its program is not installed
    share: float  # of the time that is left when it starts
    results: Path | None = None  # a JSON or JUnit file that it writes
    essential: bool = False  # the later steps make no sense without it


def plan(folder: Path, rehearse: bool) -> list[Step]:
    python, device = sys.executable, "cpu" if rehearse else "cuda"
    tests, timings = folder / "tests.xml", folder / "timings.json"
    chosen = ["tests/ops/test_state.py", "-k", "cpu"] if rehearse else ["-m", "cuda"]
    pytest = [python, "-m", "pytest", "-q", f"--junitxml={tests}", *chosen]
    benchmark = [python, "benchmarks/run.py", "--device", device, "--quick", "--json", str(timings)]
    describe = _DESCRIBE if rehearse else _DESCRIBE + _REQUIRE_GPU
    steps = [
        Step("machine", [python, "-c", describe], 0.2, essential=True),
        Step("build", [python, "setup.py", "-q", "build_ext", "--inplace"], 0.5, essential=True),
        Step("self-check", [python, "-m", "ddpnorm"], 0.2),
        Step("benchmark", benchmark + ["--rehearse"] * rehearse, 0.4, timings),
        Step("tests", pytest, 0.65, tests),
    ]
    cases = [python, "-c", _KERNEL_CASES, device]
    if rehearse:
        return [*steps, Step("the sanitizer's cases, on the simulator", cases, 1)]
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    tools = ("memcheck", "racecheck", "synccheck")
    for index, tool in enumerate(tools):
        options = ["--tool", tool, "--error-exitcode", "1", *cases]
        command = [sanitizer, *options] if sanitizer else None
        steps.append(Step(f"compute-sanitizer {tool}", command, 1 / (len(tools) - index)))
    return steps


def run(step: Step, seconds: float) -> dict[str, Any]:
    if step.command is None:
        return {"status": "not installed"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"DDPNORM_CUDA": "1", **os.environ, "PYTHONPATH": path}
    if step.name.startswith("compute-sanitizer"):
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that it sees each tensor's bounds
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers or ranks
                process.wait()
        log.seek(0)
        output = log.read()[-8000:]
    outcome = {"status": status, "seconds": round(time.monotonic() - start, 1), "output": output}
    if step.results and step.results.exists():
        with contextlib.suppress(ElementTree.ParseError):  # it was being written
            outcome["results"] = read_results(step.results)
    return outcome


def read_results(path: Path) -> Any:
    if path.suffix == ".json":
        return json.loads(path.read_text())
    suite = next(ElementTree.parse(path).iter("testsuite"))
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    failed = {
        f"{case.attrib['classname']}::{case.attrib['name']}": problem.get("message", "")[:500]
        for case in suite.iter("testcase")
        for problem in (*case.iter("failure"), *case.iter("error"))
    }
    return {**counts, "failed": failed}


def report(steps: Sequence[Step], seconds: float, path: Path) -> bool:
    """Run `steps` within `seconds`, and say whether all that could run passed."""
    deadline = time.monotonic() + seconds
    outcomes: dict[str, dict[str, Any]] = {step.name: {"status": "not run"} for step in steps}
    path.parent.mkdir(parents=True, exist_ok=True)
    for step in steps:
        print(f"{step.name}: ", end="", flush=True)
        outcome = outcomes[step.name] = run(step, step.share * (deadline - time.monotonic()))
        path.write_text(json.dumps(outcomes, indent=1) + "\n")
        print(outcome["status"])
        if step.essential and outcome["status"] != "passed":
            print(outcome["output"])
            break
    return all(outcome["status"] in ("passed", "not installed") for outcome in outcomes.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default=ROOT / "out/gpu_report.json", metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all the steps")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU, not a GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = report(
            plan(Path(folder), arguments.rehearse), 60 * arguments.minutes, arguments.json
        )
    print(f"wrote {arguments.json}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
