"""Builds the kernels offline, then times, tests and sanitizes them on this machine's GPU.

    python benchmarks/gpu_report.py [PART ...] [--json FILE] [--minutes M] [--rehearse]

It needs nvcc, torch and the `test` extra, and installs nothing. Each step is a process of its own,
since a failed graph capture or a bad address breaks all later CUDA calls in a process. Results go
into the report as they come, beside those of the parts that were run before. The exit status is 1
if a step failed or ran out of time. With --rehearse the CPU takes the GPU's place, to show that the
script works.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]

# Those of run.py that have rows under --quick.
BENCHMARK_SUITES = (
    *("large", "local-sync", "spectral", "batch", "eval", "variants", "reference"),
    *("model", "vision", "penalty", "sync"),
)
# Where the tests that are marked `cuda` are, except for those of SHARED_GPU_TESTS.
TEST_SUITES = (
    *("tests/cuda/test_kernels.py", "tests/backends", "tests/modules", "tests/ops", "tests/tools"),
    *("tests/check", "tests/cuda/test_gpu.py"),
)
SHARED_GPU_TESTS = "tests/distributed/test_shared_device.py"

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
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        check(case, backend, dtype, sys.argv[1])
"""


Outcome = dict[str, Any]


class Step(NamedTuple):
    name: str
    command: Sequence[str | Path] | None  # None if something that it needs is not installed
    results: Path | None = None  # a JSON file that it rewrites, or a journal of tests
    essential: bool = False  # the later steps make no sense without it


def preparation(rehearse: bool) -> Iterator[Step]:
    describe = _DESCRIBE if rehearse else _DESCRIBE + _REQUIRE_GPU
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    yield Step("machine", [sys.executable, "-c", describe], essential=True)
    yield Step("build", build, essential=True)
    yield Step("self-check", [sys.executable, "-m", "ddpnorm"])


def benchmark(folder: Path, rehearse: bool) -> Iterator[Step]:
    device = ["--device", "cpu", "--rehearse"] if rehearse else ["--device", "cuda"]
    for suite in BENCHMARK_SUITES:
        rows = folder / f"{suite}.json"
        options: list[str | Path] = [*device, "--quick", "--only", suite, "--json", rows]
        yield Step(f"benchmark: {suite}", [sys.executable, "benchmarks/run.py", *options], rows)


def fuse(folder: Path, rehearse: bool) -> Iterator[Step]:
    """A part of its own, since compiling the rivals takes minutes."""
    device = ["--device", "cpu", "--quick"] if rehearse else ["--device", "cuda"]
    for name, options in (("fuse", ["--no-compile"]), ("fuse, beside torch.compile", [])):
        rows = folder / f"{len(options)}.json"
        script = [sys.executable, "benchmarks/fused_models.py", *device, *options]
        yield Step(name, [*script, "--json", rows], rows)


def tests(folder: Path, rehearse: bool) -> Iterator[Step]:
    for suite in ["tests/ops/test_state.py"] if rehearse else TEST_SUITES:
        yield pytest_step(suite, folder, *selection(rehearse))


def ranks(folder: Path, rehearse: bool) -> Iterator[Step]:
    """Two ranks on gloo can share a GPU. With one rank, nothing would be synced or joined."""
    yield pytest_step(SHARED_GPU_TESTS, folder, *selection(rehearse))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = [*torchrun, "examples/digits_gan.py", "--steps=300", f"--out={folder}"]
    is_installed = all(map(importlib.util.find_spec, ("PIL", "sklearn", "tqdm")))
    yield Step("example", ["env", "DDPNORM_BACKEND=native", *example] if is_installed else None)


def sanitizer(folder: Path, rehearse: bool) -> Iterator[Step]:
    cases = [sys.executable, "-c", _KERNEL_CASES, "cpu" if rehearse else "cuda"]
    if rehearse:
        yield Step("the sanitizer's cases, on the simulator", cases)
        return
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]  # so that it sees each tensor's bounds
    for tool in ("memcheck", "racecheck", "synccheck"):
        options = ["--tool", tool, "--error-exitcode", "1", *cases]
        yield Step(f"compute-sanitizer {tool}", [*uncached, program, *options] if program else None)


PARTS = {part.__name__: part for part in (benchmark, fuse, tests, ranks, sanitizer)}


def selection(rehearse: bool) -> list[str]:
    return ["-k", "cpu"] if rehearse else ["-m", "cuda"]


def pytest_step(path: str, folder: Path, *options: str) -> Step:
    journal = folder / f"{Path(path).stem}.jsonl"
    plugin = ["-p", "benchmarks.pytest_journal", f"--journal={journal}"]
    return Step(path, [sys.executable, "-m", "pytest", "-q", *plugin, path, *options], journal)


def run(step: Step, seconds: float, record: Callable[[Outcome], None]) -> Outcome:
    """Run one step, and pass what it has found so far to `record` every few seconds."""
    if step.command is None:
        return {"status": "not installed"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    defaults = {"DDPNORM_CUDA": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = {**defaults, **os.environ, "PYTHONPATH": path}
    start = time.monotonic()
    with tempfile.NamedTemporaryFile() as log:

        def outcome(status: str) -> Outcome:
            output = Path(log.name).read_text(errors="replace")[-8000:]
            so_far = {"status": status, "seconds": round(time.monotonic() - start, 1)}
            return {**so_far, "output": output, "results": read_results(step.results)}

        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while process.poll() is None and (left := start + seconds - time.monotonic()) > 0:
                record(outcome("unfinished"))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, 3))
        finally:
            if ran_out := process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers or ranks
                process.wait()
        return outcome("out of time" if ran_out else "failed" if process.returncode else "passed")


def read_results(path: Path | None) -> Any:
    if path is None or not path.exists():
        return None
    if path.suffix == ".json":
        return json.loads(path.read_text())
    whole_lines = path.read_text().split("\n")[:-1]
    latest = {test: (outcome, text) for test, outcome, text in map(json.loads, whole_lines)}
    problems = {
        test: text or outcome
        for test, (outcome, text) in latest.items()
        if outcome in ("failed", "unfinished")
    }
    return {**Counter(outcome for outcome, _ in latest.values()), "problems": problems}


class Report:
    """Each step's outcome by its name, in a file that is always whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: dict[str, Outcome] = json.loads(path.read_text()) if path.exists() else {}
        self.has_failed = False
        path.parent.mkdir(parents=True, exist_ok=True)

    def record(self, step: Step, outcome: Outcome) -> None:
        self.outcomes[step.name] = outcome
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.outcomes, indent=1) + "\n")
        draft.replace(self.path)

    def run(self, steps: Sequence[Step], seconds: float) -> bool:
        """Run `steps` within `seconds`. Return False if an essential one failed."""
        deadline = time.monotonic() + seconds
        for step in steps:
            self.record(step, {"status": "not run"})
        for index, step in enumerate(steps):
            print(f"{step.name}: ", end="", flush=True)
            # Steps differ in length, but one that hangs must leave time for the others.
            share = 1 if step.essential else 3 / (len(steps) - index + 2)
            allowed = share * (deadline - time.monotonic())
            outcome = run(step, allowed, partial(self.record, step))
            self.record(step, outcome)
            print(outcome["status"])
            if outcome["status"] not in ("passed", "not installed"):
                self.has_failed = True
                if step.essential:
                    print(outcome["output"])
                    return False
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, default=ROOT / "out/gpu_report.json", metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for each part")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU, not a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"expected parts among {', '.join(PARTS)}, but got {', '.join(unknown)}")

    report, first_steps = Report(arguments.json), list(preparation(arguments.rehearse))
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or PARTS:
            steps = [*first_steps, *PARTS[part](Path(folder), arguments.rehearse)]
            if not report.run(steps, 60 * arguments.minutes):
                break
            first_steps = []
    print(f"wrote {arguments.json}")
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
