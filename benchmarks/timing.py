"""Checks and times the contenders of one case, side by side."""

import contextlib
import ctypes
import operator
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop

OURS, TORCH, COMPILED, FLOOR = "ddpnorm", "torch", "compiled", "floor"
LARGE = 16 * 2**20  # bytes, from which a tensor is bound by memory
Step = Callable[[], Sequence[Tensor]]


@dataclass
class Case:
    group: str
    name: str
    contenders: dict[str, Step]  # each starts from the same state
    size: int = 0  # bytes in the main tensor of a single layer
    tolerance: float = 1e-3


def keep_freed_memory() -> bool:
    """Stop glibc from giving memory back, since page faults would dominate large tensors."""
    if platform.libc_ver()[0] != "glibc":
        return False
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL("libc.so.6")
    if not (libc.mallopt(trim_threshold, 2**31 - 1) and libc.mallopt(mmap_max, 0)):
        return False
    torch.ones(3 << 29, dtype=torch.uint8)  # the heap fragments, and would grow into fresh pages
    return True


def use_a_side_stream(device: torch.device) -> None:
    """Call this before making any tensor, so that a step which has run can still be captured.

    The default stream can't be captured. And a hooked spectral norm keeps the node that accumulates
    its gradient, which stays on the stream of its first step.
    """
    torch.cuda.set_stream(torch.cuda.Stream(device))


def measure(
    case: Case, device: torch.device, seconds: float, agree: Callable[[int], int] = lambda n: n
) -> dict[str, Any]:
    """`agree` makes ranks settle on one number of calls."""
    with without_tf32():
        check(case)
    results = _time_in_turn(case.contenders, device, seconds, agree)
    for name, step in case.contenders.items():
        results[name]["peak_bytes"] = peak_memory(step, device)
    return {"group": case.group, "name": case.name, "bytes": case.size, "results": results}


def measure_replays(case: Case, device: torch.device, seconds: float) -> dict[str, Any]:
    """The kernels' time with the host's left out. The CPU only rehearses this, with plain calls."""
    steps = {name: step for name, step in case.contenders.items() if name != COMPILED}
    if device.type == "cuda":
        steps = {name: _captured(step) for name, step in steps.items()}
    results = _time_in_turn(steps, device, seconds, lambda n: n)
    group = f"{case.group}, {'replayed' if device.type == 'cuda' else 'replay rehearsed'}"
    return {"group": group, "name": case.name, "bytes": case.size, "results": results}


def _captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        step()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):  # see use_a_side_stream()
        results = step()
    results = [result.detach() for result in results]

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """It rounds a convolution's inputs to 10 bits, which would hide the layers' own errors."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _time_in_turn(
    steps: dict[str, Step], device: torch.device, seconds: float, agree: Callable[[int], int]
) -> dict[str, dict[str, float]]:
    slowest = max(min(time_calls(step, 1, device) for _ in range(2)) for step in steps.values())
    # Several calls to a sample, so that none pays for the cache that the last contender left.
    calls = agree(1 if slowest > 0.2 else min(max(int(0.004 / slowest), 2), 200))
    rounds = agree(min(max(int(seconds / (len(steps) * calls * slowest)), 7), 200))
    if not seconds:  # a rehearsal
        rounds = 2
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in list(steps)[:: 1 if turn % 2 else -1]:
            if calls > 1:
                steps[name]()
            samples[name].append(time_calls(steps[name], calls, device))

    results = {}
    for name, times in samples.items():
        low, median, high = torch.tensor(times).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
        # A shared machine's speed drifts, so each ratio is of two times from one round.
        ratio = statistics.median(map(operator.truediv, times, samples[OURS]))
        results[name] = {"median": median, "p10": low, "p90": high, "over_ours": ratio}
    return results


def check(case: Case) -> None:
    results = {name: step() for name, step in case.contenders.items() if name != FLOOR}
    expected = results.pop(TORCH, None)
    for name, actual in results.items() if expected is not None else ():
        for got, wanted in zip(actual, expected or (), strict=True):
            if not (error := relative_error(got, wanted)) <= case.tolerance:
                raise AssertionError(f"{case.group}, {case.name}: {name} is off by {error:.2g}")


def relative_error(got: Tensor, wanted: Tensor) -> float:
    got, wanted = got.detach().float(), wanted.detach().float()
    return float((got - wanted).norm() / wanted.norm())


def time_calls(step: Step, calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def peak_memory(step: Step, device: torch.device) -> int:
    """The most that one step holds from torch's allocator, beyond what it started with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
