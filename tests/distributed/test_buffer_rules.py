"""`register_buffer_sync`, against one process that sees every rank's data."""

import contextlib
import copy
import pickle
import random

import pytest
import torch
from torch import nn

import ddpnorm
from ddpnorm import DistributedDataParallel, register_buffer_sync
from ddpnorm.distributed.buffer_rules import rules_of

from ..ranks import run_ranks
from .oracle import WIDTH, assert_close, collectives_so_far, from_every_rank, ranks, shard

MOMENTS = ("mean", "var", "count")


class Observer(nn.Linear):
    """Keeps one buffer for each rule, some in place and some by assignment."""

    def __init__(self):
        super().__init__(WIDTH, 1, dtype=torch.float64)
        starts = {"mean": 0, "var": 1, "total": 3, "low": torch.inf, "high": -torch.inf, "last": 0}
        for name, start in starts.items():
            self.register_buffer(name, torch.full((WIDTH,), start, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("calls", torch.tensor(2**60))
        self.register_buffer("own", torch.empty(0, WIDTH))
        register_buffer_sync(self, MOMENTS, "moments")
        register_buffer_sync(self, ["total", "calls"], "sum")
        for name, rule in {"low": "min", "high": "max", "last": "mean", "own": "local"}.items():
            register_buffer_sync(self, name, rule)

    def forward(self, x):
        count, step = self.count + len(x), x.mean(0) - self.mean
        squares = self.var * self.count + len(x) * x.var(0, correction=0)
        self.var = (squares + step**2 * self.count * len(x) / count) / count
        self.mean += step * len(x) / count
        self.count = count
        self.total += x.sum(0)
        self.calls += 1
        self.low, self.high = self.low.minimum(x.amin(0)), self.high.maximum(x.amax(0))
        self.last.copy_(x[0])
        self.own = x.clone()
        return super().forward(x - self.mean)


def assert_has_seen(layer, batches):
    x = torch.cat(batches)
    expected = {"mean": x.mean(0), "var": x.var(0, correction=0), "total": 3 + x.sum(0)}
    expected |= {"low": x.amin(0), "high": x.amax(0)}
    assert_close({name: getattr(layer, name) for name in expected}, expected)
    assert (layer.count.item(), layer.calls.item()) == (len(x), 2**60 + len(batches))
    for name in (*expected, "last"):
        value = getattr(layer, name)
        assert all(torch.equal(value, other) for other in from_every_rank(value)), name


def random_programs(rank):
    for seed in range(6):
        draw, layer, seen = random.Random(seed), Observer(), []
        layer.own = torch.zeros(rank + 1)
        net = DistributedDataParallel(layer, broadcast_buffers=seed % 2 == 0)
        assert len(layer.own) == rank + 1
        for step in range(8):
            net.require_backward_grad_sync = action = draw.choice([False, True, "copy", "load"])
            net(shard(rank, step)).sum().backward()
            seen += [shard(r, step) for r in ranks()]
            if not action and draw.random() < 0.5:
                layer = draw.choice([copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])(layer)
                ddpnorm.sync_buffers(layer)
                net = DistributedDataParallel(layer)
            elif not action:
                continue
            assert_has_seen(layer, seen)
            assert_close(layer.last, sum(shard(r, step)[0] for r in ranks()) / len(ranks()))
            assert torch.equal(layer.own, shard(rank, step))
            if action == "load":
                state, layer = layer.state_dict(), Observer()
                net = DistributedDataParallel(layer)
                layer.load_state_dict({k: v for k, v in state.items() if k != "own"}, strict=False)


def uneven_inputs(rank):
    lengths, layer = (1, 5, 3), Observer()
    net = DistributedDataParallel(layer)
    with net.join():
        for step in range(lengths[rank]):
            with contextlib.nullcontext() if step % 2 else net.no_sync():
                net(shard(rank, step)).sum().backward()
            if step == 3:
                assert_close(layer.last, shard(1, 3)[0])
    assert_has_seen(layer, [shard(r, step) for r in ranks() for step in range(lengths[r])])
    assert torch.equal(layer.own, shard(rank, lengths[rank] - 1))


def one_rank_loads_before_wrapping(rank):
    layer, trained = Observer(), Observer()
    trained(shard(7))
    layer.own = shard(7)
    if rank == 0:
        layer.load_state_dict(trained.state_dict())
    net = DistributedDataParallel(layer)
    net(shard(rank)).sum().backward()
    assert_has_seen(layer, [shard(7), *map(shard, ranks())])


def zeroing(rank):
    layer = Observer()
    net = DistributedDataParallel(layer)
    for step in range(3):
        layer.total.zero_(), layer.count.zero_()
        net(shard(rank, step)).sum().backward()
        x = torch.cat([shard(r, step) for r in ranks()])
        assert_close([layer.total, layer.var], [x.sum(0), x.var(0, correction=0)])
    layer.total.fill_(5)
    register_buffer_sync(layer, "total", "sum")
    ddpnorm.sync_buffers(layer)
    assert (layer.total == 5).all()


def syncing_again_changes_no_bit(rank):
    counts = []
    for size in (1, 5):
        model = nn.ModuleList(Observer() for _ in range(size))
        model.register_buffer("alias", model[0].total)
        for layer in model:
            layer(shard(rank))
        ddpnorm.sync_buffers(model)
        assert_has_seen(model[0], list(map(shard, ranks())))
        ddpnorm.check_replicas(model)
        before, start = copy.deepcopy(list(model.buffers())), collectives_so_far()
        ddpnorm.sync_buffers(model)
        counts.append(collectives_so_far() - start)
        assert all(map(torch.equal, model.buffers(), before))
    assert counts == [3, 3]


def other_dtypes_and_shapes(rank):
    layer = nn.Module()
    cases = {
        "min": (torch.tensor([True, rank != 1]), [True, False]),
        "max": (torch.tensor([[rank, -rank]], dtype=torch.int8), [[2, 0]]),
        "mean": (torch.tensor([3e4 * rank, -torch.inf], dtype=torch.half), [3e4, -torch.inf]),
        "sum": (torch.tensor([rank + 1j]), [3 + 3j]),
    }
    for rule, (value, _) in cases.items():
        layer.register_buffer(rule, None)
        register_buffer_sync(layer, rule, rule)
        setattr(layer, rule, value)
    ddpnorm.sync_buffers(layer)
    assert [b.tolist() for b in layer.buffers()] == [expected for _, expected in cases.values()]

    layer.sum = torch.zeros(())
    with pytest.raises(RuntimeError, match=r"Module.sum has gone from shape \[1\] to \[\]"):
        ddpnorm.sync_buffers(layer)
    register_buffer_sync(layer, "sum", "min" if rank else "max")
    with pytest.raises(RuntimeError, match=r"sum is .*rule max.*rule min"):
        ddpnorm.sync_buffers(layer)
    with pytest.raises(ValueError, match=r"torch's DDP overwrites Observer\.mean"):
        ddpnorm.sync_buffers(nn.parallel.DistributedDataParallel(Observer()))
    layer = Observer()
    layer.last = layer.last.long()
    with pytest.raises(TypeError, match="can't pool last"):
        ddpnorm.sync_buffers(layer)
    layer = Observer()
    layer.count = torch.zeros(WIDTH + 1)
    with pytest.raises(ValueError, match="a count that fits"):
        ddpnorm.sync_buffers(layer)


def a_mismatch_loses_nothing(rank):
    layer = Observer()
    layer.register_buffer("cache", torch.zeros(1))
    register_buffer_sync(layer, "cache", "max")
    net = DistributedDataParallel(layer)
    for step, size in enumerate((1, 1 + rank, 4)):
        layer.cache = torch.zeros(size)
        fails = pytest.raises(RuntimeError, match="same number, shapes")
        with fails if step == 1 else contextlib.nullcontext():
            net(shard(rank, step)).sum().backward()
    assert_has_seen(layer, [shard(r, step) for r in ranks() for step in range(3)])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "scenario",
    [
        random_programs,
        uneven_inputs,
        one_rank_loads_before_wrapping,
        zeroing,
        syncing_again_changes_no_bit,
        other_dtypes_and_shapes,
        a_mismatch_loses_nothing,
    ],
)
def test_on_three_ranks(scenario):
    run_ranks(3, scenario)


@pytest.mark.parametrize(
    ("names", "rule", "error", "message"),
    [
        ("weight", "sum", ValueError, "own buffers"),
        ([], "sum", ValueError, "own buffers"),
        (None, "sum", ValueError, "own buffers"),
        ("total", "median", ValueError, "one of"),
        (["low", "high"], "moments", ValueError, "a mean, a variance and a count"),
        ("mean", "max", ValueError, "all three"),
        (["low", "calls"], "mean", TypeError, "calls, whose dtype is torch.int64"),
        (["low", "calls", "high"], "moments", TypeError, "calls"),
    ],
)
def test_bad_input_raises_and_changes_no_rule(names, rule, error, message):
    layer = Observer()
    with pytest.raises(error, match=message):
        register_buffer_sync(layer, names, rule)
    assert rules_of(layer) == rules_of(Observer())
