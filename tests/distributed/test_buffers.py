"""`sync_buffers`, called directly and by the wrapper."""

import copy
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpnorm
from ddpnorm.distributed import buffers as syncing
from ddpnorm.distributed import comm

from ..ranks import run_ranks
from .oracle import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    build,
    collectives_so_far,
    descend,
    from_every_rank,
    mlp,
    ranks,
    run_every_rank,
    seeded,
    shard,
)
from .test_gradients import loss, ordinary, retained_graph, two_forwards_two_backwards

on_two_and_three_ranks = pytest.mark.parametrize("world_size", [2, 3])
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def zoo(rank):
    """Every kind of buffer, with values that differ by rank."""
    torch.manual_seed(rank)
    model = nn.ModuleDict(
        {
            "hook": ddpnorm.spectral_norm(nn.Linear(3, 5)),
            "parametrized": ddpnorm.parametrizations.spectral_norm(nn.Linear(3, 5)),
            "torchs_hook": nn.utils.spectral_norm(nn.Linear(3, 5)),
            "frozen": ddpnorm.FrozenBatchNorm2d(3),
            "untracked": ddpnorm.BatchNorm1d(3, track_running_stats=False),
            "norm_torchs": nn.BatchNorm1d(3),
            "norm_instance": nn.InstanceNorm1d(3, track_running_stats=True),
            "norm_activated": ddpnorm.BatchNormAct2d(3),
            **{f"norm_{i}": ddpnorm.BatchNorm1d(3, dtype=dtype) for i, dtype in enumerate(FLOATS)},
        }
    )
    for name, buffer in model.named_buffers():
        if name.startswith(("norm", "frozen")):
            buffer.copy_(10 * torch.rand(buffer.shape) + rank)
    model.register_buffer("mask", torch.rand(7) > 0.5, persistent=False)
    model.register_buffer("large", torch.tensor(2**62 + 1 + rank))
    model.register_buffer("complex", torch.randn(2, dtype=torch.complex64))
    model.register_buffer("strided", torch.randn(4, 6).T[::2])
    model.register_buffer("column", torch.randint(99, (3, 3), dtype=torch.int16)[:1, 1])
    model.register_buffer("expanded", torch.arange(3).expand(2, 3))
    model.register_buffer("empty", torch.empty(0, 3))
    with torch.inference_mode():
        model.register_buffer("cached_in_validation", torch.randn(3))
    return model


def every_kind_of_buffer(rank):
    everyone = [dict(zoo(r).named_buffers()) for r in ranks()]
    for mode in (torch.enable_grad, torch.inference_mode):
        model = zoo(rank)
        before = dict(model.named_buffers())
        parameters = copy.deepcopy(list(model.parameters()))
        with mode():
            ddpnorm.sync_buffers(model)
        for name, buffer in model.named_buffers():
            assert buffer is before[name]
            if name.startswith("norm") and "running" in name:
                mean = torch.stack([own[name].double() for own in everyone]).mean(0)
                error = (buffer.double() - mean).abs()
                assert (error <= torch.finfo(buffer.dtype).eps * mean).all(), name
                assert all(torch.equal(buffer, other) for other in from_every_rank(buffer)), name
            else:
                assert torch.equal(buffer, everyone[0][name]), name
        assert all(map(torch.equal, model.parameters(), parameters))


@on_two_and_three_ranks
def test_statistics_are_averaged_and_the_rest_comes_from_rank_zero(world_size):
    run_ranks(world_size, every_kind_of_buffer)


def agreeing_values(rank):
    for dtype in FLOATS:
        limits = torch.finfo(dtype)
        special = [-0.0, torch.inf, -torch.inf, torch.nan, limits.max, limits.smallest_normal / 4]
        values = torch.cat([seeded(0, 500), torch.tensor(special, dtype=torch.float64)]).to(dtype)
        norm = nn.BatchNorm1d(len(values) + 1, dtype=dtype)
        norm.running_mean[:-1] = values
        norm.running_mean[-1] = rank
        ddpnorm.sync_buffers(norm)
        assert torch.equal(norm.running_mean[:-1].view(torch.uint8), values.view(torch.uint8))
        assert norm.running_mean[-1] == 1


def test_values_that_agree_keep_their_bits():
    run_ranks(3, agreeing_values)


def with_and_without_looking(rank):
    for dtype in FLOATS:
        limits, results = torch.finfo(dtype), []
        shared = torch.tensor([-0.0, 0.1, limits.smallest_normal / 4], dtype=dtype)
        for may_look in (True, False, rank == 1):
            norm = nn.BatchNorm1d(103, dtype=dtype)
            norm.running_mean.copy_(torch.cat([shared, seeded(rank, 100).to(dtype)]))
            with mock.patch.object(comm, "is_free_to_read", return_value=may_look):
                ddpnorm.sync_buffers(norm)
            results.append(norm.running_mean.view(torch.uint8))
        assert all(torch.equal(result, results[0]) for result in results)
        assert torch.equal(results[0][: shared.nbytes], shared.view(torch.uint8))


def test_the_mean_has_the_same_bits_where_the_host_cannot_look_for_overflows():
    run_ranks(3, with_and_without_looking)


def count_collectives(rank):
    counts = []
    for layers in (1, 20):
        model = nn.ModuleList(zoo(rank) for _ in range(layers))
        before = collectives_so_far()
        ddpnorm.sync_buffers(model)
        counts.append(collectives_so_far() - before)
    return counts


def test_three_collectives_however_many_layers():
    assert run_ranks(2, count_collectives) == [[3, 3]] * 2


def subgroup(rank):
    group = dist.new_group([1, 2])
    norm = nn.BatchNorm1d(1)
    for buffer in norm.buffers():
        buffer.fill_(rank)
    if rank:
        ddpnorm.sync_buffers(norm, group)
    return [buffer.item() for buffer in norm.buffers()]


def test_a_subgroup_takes_from_its_first_rank():
    assert run_ranks(3, subgroup) == [[0, 0, 0], [1.5, 1.5, 1], [1.5, 1.5, 1]]


def bad_models(rank):
    norm = nn.BatchNorm1d(3 + rank)
    norm.running_mean.fill_(rank)
    for model in (norm, norm if rank else nn.Identity()):
        with pytest.raises(RuntimeError, match="same number, shapes and dtypes on every rank"):
            ddpnorm.sync_buffers(model)
    assert (norm.running_mean == rank).all()

    sparse = nn.Module()
    sparse.register_buffer("edges", torch.eye(2).to_sparse())
    for model, message in [
        (sparse, r"Module\.edges .* torch\.sparse_coo"),
        (nn.LazyBatchNorm1d(), "running_mean .* uninitialized"),
        (nn.BatchNorm1d(2, device="meta"), "running_mean .* meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            ddpnorm.sync_buffers(model)


def test_buffers_that_cannot_be_synced_raise_on_every_rank():
    run_ranks(2, bad_models)


def test_without_a_process_group_nothing_happens():
    model = zoo(0)
    ddpnorm.sync_buffers(model)
    assert all(map(torch.equal, model.buffers(), zoo(0).buffers()))
    with pytest.raises(TypeError, match=r"nn\.Module, got OrderedDict"):
        ddpnorm.sync_buffers(model.state_dict())


def normalized():
    return nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH), nn.utils.spectral_norm(nn.Linear(WIDTH, 2)))


def statistics_under_the_wrapper(rank):
    for convert in (ddpnorm.convert, lambda model: model):
        model, twin = build(normalized)
        net = ddpnorm.DistributedDataParallel(convert(model))
        for step in range(3):
            model.zero_grad()
            retained_graph(net, shard(rank, step), rank, step)

            start, ends = copy.deepcopy(twin.state_dict()), []

            def from_the_same_state(twin, x, rank, step, start=start, ends=ends):
                twin.load_state_dict(start)
                retained_graph(twin, x, rank, step)
                ends.append(copy.deepcopy(twin[1]))

            run_every_rank(from_the_same_state, twin, step)
            twin[1].running_mean.copy_(sum(end.running_mean for end in ends) / len(ends))
            twin[1].running_var.copy_(sum(end.running_var for end in ends) / len(ends))
            assert_same_gradients(model, twin)
            descend(model, twin)
            assert_close(dict(model.state_dict()), dict(twin.state_dict()))
            for value in model.state_dict().values():
                assert all(torch.equal(value, other) for other in from_every_rank(value))


@on_two_and_three_ranks
def test_all_ranks_data_counts_and_all_save_the_same_checkpoint(world_size):
    run_ranks(world_size, statistics_under_the_wrapper)


def no_buffer_sync(rank):
    for broadcast in (True, False):
        model, twin = build(normalized)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Newer releases rename the option.
            net = ddpnorm.DistributedDataParallel(model, broadcast_buffers=broadcast)
        with net.no_sync() if broadcast else torch.enable_grad():
            ordinary(net, shard(rank), rank, 0)
        twin(shard(rank))
        assert_close(model[1].running_mean, twin[1].running_mean)


def test_buffers_stay_local_under_no_sync_or_with_broadcast_off():
    run_ranks(2, no_buffer_sync)


class Scale(nn.Module):
    """Saves its buffer for backward."""

    def __init__(self, read):
        super().__init__()
        self.read = read
        self.register_buffer("scale", torch.full((WIDTH,), 2.0))

    def forward(self, x):
        return x * self.read(self.scale)


def saved_buffers(rank):
    def second_backward(net, stale):
        y = net(shard(rank))
        net.train()
        loss(y).backward(retain_graph=True)
        with net.no_sync():
            if stale:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss(y).backward()
            else:
                loss(y).backward()

    for read in (lambda x: x, lambda x: x[None], torch.Tensor.detach):
        model, twin = build(lambda read=read: nn.Sequential(mlp(), Scale(read)))
        net = ddpnorm.DistributedDataParallel(model)
        two_forwards_two_backwards(net, shard(rank), rank, 0)
        run_every_rank(two_forwards_two_backwards, twin)
        assert_same_gradients(model, twin)

        # The end of a backward leaves this buffer alone, and the next forward doesn't.
        net(shard(rank))
        model[1].scale += rank
        y = net(shard(rank))
        for _ in range(2):
            loss(y).backward(retain_graph=True)
        net(shard(rank))
        with net.no_sync(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss(y).backward()

    for layer, stale in [(nn.BatchNorm1d, True), (ddpnorm.BatchNorm1d, False)]:
        net = ddpnorm.DistributedDataParallel(nn.Sequential(mlp(), layer(WIDTH)).double())
        net(shard(rank))
        second_backward(net.eval(), stale)


def test_a_sync_never_silently_changes_a_pending_backward():
    run_ranks(2, saved_buffers)


def held_state_dict(rank):
    model = ddpnorm.convert(build(normalized)[0])
    model.append(ddpnorm.parametrizations.spectral_norm(nn.Linear(2, 2)).double())
    net = ddpnorm.DistributedDataParallel(model)
    held = model.state_dict()
    with mock.patch("torch.equal", wraps=torch.equal) as equal:
        loss(net(shard(rank))).backward()
    assert not equal.called
    for value in held.values():
        assert all(torch.equal(value, other) for other in from_every_rank(value))

    # Other code may still save one of those buffers.
    for read in (lambda x: x, lambda x: x[None]):
        y = net.eval()(shard(rank)) * read(model[1].running_var)[..., :2]
        for _ in range(2):
            loss(y).backward(retain_graph=True)


def test_a_state_dict_that_is_still_held_costs_no_comparisons():
    run_ranks(2, held_state_dict)


@pytest.mark.parametrize(
    ("config", "devices", "bound", "expected"),
    [
        ("cuda:nccl", ["cpu", "cuda:3"], None, "cuda:3"),
        ("cuda:nccl", ["cpu"], torch.device("cuda", 2), "cuda:2"),
        ("cuda:nccl", ["cpu", "meta"], None, "cuda:1"),
        ("cpu:gloo,cuda:nccl", ["cpu"], None, "cpu"),
        ("cpu:gloo,cuda:nccl", ["cpu", "cuda:3"], None, "cuda:3"),
        ("cpu:gloo", ["cuda:3"], None, "cpu"),
    ],
)
def test_messages_go_from_a_device_that_the_backend_takes(config, devices, bound, expected):
    buffers, parameters = (
        [SimpleNamespace(device=torch.device(name), is_cpu=name == "cpu") for name in part]
        for part in (devices[:1], devices[1:])
    )
    model = nn.Module()
    model.buffers, model.parameters = lambda: buffers, lambda: parameters
    with (
        mock.patch("torch.distributed.get_backend_config", return_value=config),
        mock.patch("torch.cuda.current_device", return_value=1),
        mock.patch.object(syncing, "replica_group") as group,
        mock.patch.object(syncing, "BufferSync") as sync,
    ):
        group.return_value.bound_device_id = bound
        ddpnorm.sync_buffers(model)
    assert sync.call_args.args[1] == torch.device(expected)


def overflows(rank):
    for culprit in ranks():
        model, twin = build(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
        net = ddpnorm.DistributedDataParallel(model)
        # The means stay finite, and only the variances overflow.
        loss(net(shard(rank) * (1e200 if rank == culprit else 1))).backward()
        others = [copy.deepcopy(twin) for _ in ranks()]
        for r, other in enumerate(others):
            other(shard(r))
        del others[culprit]
        for name in ("running_mean", "running_var"):
            expected = sum(getattr(other[1], name) for other in others) / len(others)
            assert_close(getattr(model[1], name), expected)


@on_two_and_three_ranks
def test_one_ranks_overflow_is_left_out(world_size):
    run_ranks(world_size, overflows)


class Heads(nn.ModuleList):
    def forward(self, x, head):
        return self[head](x)


def layers_that_some_ranks_ran(rank):
    for convert in (ddpnorm.convert, lambda model: model):
        model, twin = build(lambda: Heads(normalized() for _ in ranks()))
        net = ddpnorm.DistributedDataParallel(convert(model))
        for step in range(3):
            loss(net(shard(rank, step), (rank + step) % len(model))).backward()
            for r in ranks():
                twin(shard(r, step), (r + step) % len(model))
            assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


@on_two_and_three_ranks
def test_a_layer_takes_its_state_from_the_ranks_that_ran_it(world_size):
    run_ranks(world_size, layers_that_some_ranks_ran)


def changing_sizes(rank):
    model, twin = build(normalized)
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    net = ddpnorm.DistributedDataParallel(model)

    def step(size):
        model.cache = torch.arange(float(size)) + rank
        loss(net(shard(rank))).backward()

    for size in (2, 5, 5, 0, 3):
        step(size)
        model.state_dict()
        assert model.cache.tolist() == list(range(size))
    for sizes, message in [((4, 6), r"cache is .*\[4\].*\[6\]"), ((7, 3), "same number, shapes")]:
        with pytest.raises(RuntimeError, match=message):
            step(sizes[rank])
        twin.load_state_dict(model.state_dict())
        assert model.cache.tolist() == [rank + i for i in range(sizes[rank])]
        assert twin[1].running_var.all()
    step(3)
    ddpnorm.check_replicas(net)


def test_a_buffer_may_change_size_on_all_ranks_and_raises_on_all_if_they_differ():
    run_ranks(2, changing_sizes)


def ignore_lists(rank):
    class Queue(nn.Sequential):
        _ddp_params_and_buffers_to_ignore = ("queue", "1.weight")

    def make():
        model = Queue(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)).double()
        model.register_buffer("queue", torch.tensor(float(rank)))
        return model

    net = ddpnorm.DistributedDataParallel(make())
    net.module.queue, net.module[1] = torch.tensor(5.0 + rank), make()[1]
    loss(net(shard(rank))).backward()
    assert net.module.queue == 5 + rank
    ddpnorm.check_replicas(net)

    outer = ddpnorm.DistributedDataParallel(nn.Sequential(make()))  # Torch reads no inner list.
    outer.module[0].queue.fill_(rank)
    loss(outer(shard(rank))).backward()
    assert outer.module[0].queue == 0


def test_the_ignore_list_is_taken_by_name_from_the_wrapped_module():
    run_ranks(2, ignore_lists)
