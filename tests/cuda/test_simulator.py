"""The simulator finds each kind of mistake, and guard pages agree that the kernels make none."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from builder.ninja import ROOT

from ..simulator.build import build
from ..simulator.device import Backend, Device

pytestmark = [pytest.mark.cuda_sim, pytest.mark.toolchain]

# In the order of `Mistake`, from 2.
_REPORTS = (
    "divergent threads",
    "divergent threads.* the end of the kernel",
    "divergent threads.*block.cuh",
    "misaligned read of 16 bytes",
    "write of 4 bytes out of bounds",
    "write of 4 bytes out of bounds",
    "read of unwritten shared memory",
    "race on shared memory",
    "race on grad_weight",
    "write to the input weight",
    "__ldg from grad_weight",
    "left part of grad_weight unwritten",
    "illegal launch: an empty grid",
    "illegal launch: a huge grid",
    "illegal launch: too much shared memory",
)


@pytest.fixture(scope="module")
def faulty():
    return Device(build("faulty", [Path(__file__).parent / "faulty/spectral_norm_backward.cu"]))


def rotate(device, mistake):
    input, output = torch.arange(512.0), torch.zeros(512)
    fields = {"weight": input, "grad_weight": output, "rows": mistake, "inner": 512}
    Backend(device).run("spectral_norm_backward", **fields)
    return output


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mistake", "report"), list(enumerate(_REPORTS, 2)))
def test_a_mistake_is_reported_and_the_next_launch_works(faulty, mistake, report, seed):
    with faulty.configured(seed=seed), pytest.raises(RuntimeError, match=report):
        rotate(faulty, mistake)
    assert torch.equal(rotate(faulty, 1), torch.arange(512.0).view(2, -1).roll(-1, 1).view(-1))


def test_the_seed_orders_blocks_and_threads(faulty):
    def report(seed):
        with faulty.configured(seed=seed), pytest.raises(RuntimeError) as caught:
            rotate(faulty, 2 + _REPORTS.index("race on shared memory"))
        return str(caught.value)

    reports = [report(seed) for seed in range(30)]
    assert len(set(reports)) == 4  # either block, and either of the two threads
    assert reports == [report(seed) for seed in range(30)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_as_torch_does(simulated, dtype):
    # Every value of the type, times 1.5: half of the products are ties.
    weight = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    weight = weight[weight.isfinite()]
    saved = torch.cat([torch.zeros(1 + len(weight)), torch.tensor([1.5, 0.0])])
    fields = {"rows": 1, "inner": len(weight), "saved": saved, "grad_output": weight}
    output = torch.empty_like(weight)
    Backend(simulated).run("spectral_norm_backward", weight=weight, grad_weight=output, **fields)
    assert torch.equal(output, (weight.float() * 1.5).to(dtype))


def _python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_no_kernel_touches_a_guard_page():
    result = _python("""
import torch
from tests import simulator
from tests.cuda.cases import SMALL_CASES, check
torch.set_num_threads(1)
with simulator.device().guard_pages():
    for case in SMALL_CASES.values():
        for dtype in (torch.float32, torch.bfloat16):
            check(case, simulator.backend(), dtype)
""")
    assert result.returncode == 0, result.stderr


def test_a_guard_page_stops_an_overrun():
    result = _python("""
import ctypes, resource, torch
from tests.simulator.device import before_guard_page
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tensor = before_guard_page(torch.zeros(5), 1)
print(ctypes.string_at(tensor.data_ptr(), 20).hex(), flush=True)
ctypes.string_at(tensor.data_ptr(), 21)
""")
    assert (result.stdout.strip(), result.returncode) == ("00" * 20, -11)
