"""What is launched, and where, as the simulator records it."""

import pytest
import torch

from .. import simulator
from ..simulator.device import Backend
from ..support import FLOATS
from .cases import (
    BATCH_CASES,
    CASES,
    SMALL_CASES,
    SPECTRAL_CASES,
    ListCase,
    SpectralCase,
    check,
    placer,
)

pytestmark = pytest.mark.cuda_sim

_FORWARD = ("forward", "merge_slices", "merge_ranks", "end_stage", "spectral_norm")


def launches(case, dtype=torch.float32, last_blocks=0):
    """Those of the forward, and those of the backward."""
    with simulator.device().configured(last_blocks=last_blocks), simulator.device().record() as log:
        case.results(simulator.backend(), placer(dtype))
    forward = [
        launch
        for launch in log
        if launch.kernel.startswith(_FORWARD) or "ForwardPlan" in launch.kernel
    ]
    return forward, log[len(forward) :]


def planned(case, dtype=torch.float32):
    """The same, running just one block of each."""
    return launches(case, dtype, last_blocks=1)


@pytest.mark.parametrize("name", CASES)
def test_each_case_takes_the_branch_that_it_is_named_for(name):
    case = CASES[name]
    forward, backward = planned(case)
    grids = tuple(launch.grid for launch in forward)
    if isinstance(case, ListCase):
        assert (len(forward), len(backward)) == case.launches
    elif isinstance(case, SpectralCase):
        assert grids == (case.grids if len(grids) == 1 else (*case.grids, case.grids[-1]))
        assert (len(grids) == 1) == (case.grids == ((1, 1),))
    else:
        assert (forward[-1].kernel.split(",")[1], forward[-1].blocks, len(forward)) == case.plan


@pytest.mark.parametrize("layers", [2, 12, 56])
def test_a_list_takes_the_same_launches_at_any_length(layers):
    case = ListCase((SPECTRAL_CASES["whole products"],) * layers, None)
    assert [len(part) for part in planned(case)] == [4, 3]


def test_the_cases_reach_every_kernel(simulated):
    reached = set()
    for case in SMALL_CASES.values():
        for dtype in FLOATS:
            reached.update(launch.kernel for part in planned(case, dtype) for launch in part)
    assert "forward_kernel<BatchTile<__half,columns,relu>>" in reached
    assert reached == set(simulated.kernels.values())


@pytest.mark.parametrize("name", SMALL_CASES)
def test_launch_budgets(name):
    case = SMALL_CASES[name]
    if isinstance(case, SpectralCase):
        budget = (max(2 * case.iterations + 1, 2), 2)
    elif isinstance(case, ListCase):
        budget = (4, 3)
    else:
        # Two passes, and a merge for each of slices, ranks and, in the backward, samples.
        budget = (3 + case.synchronized + case.deferred, 3 + case.synchronized + case.per_sample)
    forward, backward = planned(case)
    assert 1 <= len(forward) <= budget[0]
    assert getattr(case, "has_backward", True) <= len(backward) <= budget[1]


@pytest.mark.parametrize(
    "case",
    [
        SPECTRAL_CASES["one block, three iterations"],
        BATCH_CASES["columns in one block"],
        BATCH_CASES["a channel to a block"],
        BATCH_CASES["small maps with a residual"],
    ],
)
def test_one_launch_each_way_where_the_problem_fits_a_block(case):
    assert [len(part) for part in planned(case)] == [1, 1]


@pytest.mark.parametrize("previous", [-1, 0, 3])
def test_runs_on_its_device_and_stream_and_creates_no_other_context(simulated, previous):
    backend = Backend(simulated, index=3, stream=0xABC0)
    simulated.library.simulator_reset_contexts(previous)
    with simulated.record() as log:
        for case in (SPECTRAL_CASES["whole products"], BATCH_CASES["synchronized in slices"]):
            case.results(backend, placer(torch.float32))
        BATCH_CASES["small maps"].results(backend, placer(torch.float32, offset=1))
    assert "copy" in {launch.kernel for launch in log}
    assert {(launch.device, launch.stream) for launch in log} == {(3, 0xABC0)}
    assert simulated.library.simulator_current_device() == previous
    contexts = {3, previous} - {-1}
    assert simulated.library.simulator_devices_with_context() == sum(1 << i for i in contexts)


def test_a_failed_launch_is_an_exception(simulated):
    simulated.library.simulator_reset_contexts(2)
    with simulated.configured(launch_status=1), pytest.raises(RuntimeError, match="CUDA error"):
        planned(BATCH_CASES["eval"])
    assert simulated.library.simulator_current_device() == 2


@pytest.mark.parametrize("name", SMALL_CASES)
def test_one_multiprocessor_takes_all_the_tasks_in_turn(simulated, name):
    with simulated.configured(multiprocessors=1):
        check(SMALL_CASES[name], simulator.backend())
