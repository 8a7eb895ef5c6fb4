"""On two ranks, each fault is caught, and the printed advice gives one process's result."""

import gc
import shutil
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import ddpnorm
from ddpnorm.check.ending import Ending
from ddpnorm.check.watcher import Watcher

from ..ranks import run_ranks
from ..support import assert_identical
from . import rank_cases as cases
from .harness import Advice, assert_caught_and_fixed, assert_clean, seeded, watched
from .rank_cases import shard, unsynced

OurDDP = ddpnorm.DistributedDataParallel
DIFFER, ORDERS = "differ between ranks", [("left", "right"), ("right", "left")]
AT_FORWARDS = ["rank 0 is at the forward of left", "rank 1 is at the forward of right"]
problem, note = dict, partial(dict, is_note=True)
error = partial(dict, raises=True)
needs_fsdp = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch shards only on GPUs"
)
GROUPS = {
    "parameters": [
        (
            problem,
            cases.two_backwards("step"),
            "0.weight in Sequential: its gradient is",
            "in place",
        ),
        (
            problem,
            cases.two_backwards("by hand"),
            "0.weight in Sequential: its value is",
            "in place",
        ),
        (problem, partial(cases.never_averaged, OurDDP), DIFFER, "Fix:    Before each step"),
        (problem, partial(cases.never_averaged, TorchDDP), DIFFER, "Fix:    Before each step"),
        (problem, cases.dropped(TorchDDP, "step"), DIFFER, "Keep the wrapper"),
        (problem, cases.dropped(TorchDDP, "by hand"), DIFFER, "Keep the wrapper"),
        (problem, cases.dropped(OurDDP, "step"), DIFFER, "Keep the wrapper"),
        (
            problem,
            cases.first_batch(TorchDDP, "step"),
            "shift in Shift: its value",
            "dist.broadcast",
        ),
        (problem, cases.first_batch(OurDDP, "step"), DIFFER, "dist.broadcast"),
        (problem, cases.first_batch(TorchDDP, "by hand"), DIFFER, "dist.broadcast"),
        (problem, cases.first_batch(TorchDDP, "closure"), DIFFER, "dist.broadcast"),
        (problem, cases.own_rate, DIFFER, "same learning rate"),
        (error, cases.unused, "no gradient", "right.weight in Heads", "ddpnorm.Dist"),
    ],
    "sharded buffers": [
        (problem, cases.own_vectors(nn.utils.spectral_norm, shard), "vectors differ", "0 (Linear)"),
        (problem, cases.own_vectors(ddpnorm.parametrizations.spectral_norm, shard), "vectors"),
        (note, cases.local_statistics(shard), "different on each rank", "running_mean is"),
        (note, cases.sharded_codebook, "different on each rank", '(layer, "center", "mean")'),
    ],
    "buffers": [
        (problem, cases.own_vectors(nn.utils.spectral_norm, unsynced), "vectors differ"),
        (note, cases.local_statistics(unsynced), "different on each rank", "0 (BatchNorm1d)"),
        (note, cases.discarded(Advice.wrap), "with rank 0's", "1 (Center) in Sequential: center"),
        (note, cases.discarded(lambda _, model: OurDDP(model)), "register_buffer_sync"),
        (note, cases.few_samples, "very few samples", "on 2 samples", "sync=True"),
        (error if torch.__version__ < "2.7" else problem, cases.broadcast, "pending backward"),
    ],
    "synchronized layers": [
        (error, cases.disagreeing(lambda m, x, rank: m(x, ORDERS[rank][0])[0]), *AT_FORWARDS),
        (error, cases.disagreeing(lambda m, x, rank: sum(m(x, *ORDERS[rank]))), *AT_FORWARDS),
        (error, cases.another_width, "of width 4", "the forward of BatchNorm1d, of width 5"),
        (
            error,
            cases.disagreeing(lambda m, x, rank: m.train(rank == 0)(x, "left")[0]),
            *["the forward of left", "rank 1 is at the end of a backward"],
        ),
        (
            error,
            cases.disagreeing(lambda m, x, rank: sum(m(x, *ORDERS[0])[: 1 + rank])),
            "rank 1 is at the backward of right",
        ),
    ],
}


def _catch_and_fix(rank, group, indices):
    gc.freeze()  # so that naming a module needn't search all that has been imported
    for index in indices:
        options, case, *parts = GROUPS[group][index]
        report = assert_caught_and_fixed(case, *parts, **options())
        if "dist.broadcast" in parts:
            assert len(Advice(report).lines) == 1


@pytest.mark.parametrize(
    "group", ["parameters", "buffers", pytest.param("sharded buffers", marks=needs_fsdp)]
)
def test_faults_in(group):
    run_ranks(2, _catch_and_fix, group, range(len(GROUPS[group])))


@pytest.mark.parametrize("index", range(len(GROUPS["synchronized layers"])))
def test_ranks_that_disagree(index):
    run_ranks(2, _catch_and_fix, "synchronized layers", [index])


def _two_forwards(rank):
    outcome, report = watched(cases.real_and_fake)
    has_raised = "modified by an inplace operation" in str(outcome)
    assert ("1 (BatchNorm1d) in Sequential: running_" in report) == has_raised
    assert has_raised or torch.__version__ >= "2.7"


def test_two_forwards_are_named_exactly_where_torch_raises():
    run_ranks(2, _two_forwards)


def _sound_programs(rank, *programs):
    gc.freeze()
    for program in programs:
        result, report = watched(program)
        assert_identical(result, seeded(program))
        assert_clean(report)
        assert "Seen: 2 ranks" in report


def test_sound_programs_are_clean():
    run_ranks(
        2,
        _sound_programs,
        cases.everyday,
        cases.counts_that_the_script_pools,
        cases.a_forked_first_pass,
        cases.a_model_for_each_rank,
        cases.a_trial_before_wrapping_and_other_weights_at_the_end,
    )


@needs_fsdp
def test_sharded_checkpoints_are_clean():
    run_ranks(2, _sound_programs, cases.sharded_checkpoints)


def _use_stores_of_its_own(rank, folder):
    """A store that outlived its group would keep its file, and give the next group stale keys."""
    watcher, file = Watcher(None), folder / "inner" / "store"
    ending = Ending(watcher, can_print=True)
    dist.barrier()
    first = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    with watcher.watching(), ending.before_the_group_goes():
        dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
        nn.Tanh()(torch.ones(1))
        source = weakref.ref(watcher.stores.latest.source)
        dist.barrier()
        dist.destroy_process_group()
        assert source() is None
        dist.init_process_group("gloo", f"file://{file}2", rank=rank, world_size=2)
        nn.Tanh()(torch.ones(1))
        dist.barrier()
    if rank == 0:
        shutil.rmtree(file.parent)
        first.set("removed", "")
    first.wait(["removed"])
    return ending.conclude(has_failed=False)


def test_it_lets_go_of_a_store_and_does_not_wait_for_one_that_has_gone(tmp_path):
    (tmp_path / "inner").mkdir()
    assert run_ranks(2, _use_stores_of_its_own, tmp_path, timeout=100) == [True, False]


def _fail_in_turn(rank):
    def program(failing):
        if dist.get_rank() == failing:
            raise RuntimeError("saving went wrong")

    return [watched(program, failing)[1] for failing in range(2)]


def test_it_says_which_rank_failed():
    for rank, report in enumerate(run_ranks(2, _fail_in_turn)[0]):
        assert report.count("the script failed") == 1 and f"failed on rank {rank}" in report
