"""Compiled synchronized layers make eager code's collectives, and are checked as it is."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, snapshot
from .oracle import WIDTH, assert_close, build, collectives_so_far, shard
from .test_sync_batch_norm import OUT_OF_STEP, Either, backwards_of_different_penalties, heads

pytestmark = pytest.mark.compiler

COMPILERS = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
SIZES = [5, 6]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return (self.left(x) * self.right(x.sin())).sin()


def step_as_one_process(rank, wrap, loss=lambda y, x: y.sum(), device="cpu"):
    """Return the number of collectives in a step of `wrap(model)`, which must be exact."""
    model, twin = (each.to(device) for each in build(Branches))
    call = wrap(ddpnorm.convert(model, sync=True))
    batches = shard(rank), torch.cat([shard(0), shard(1)])
    x, joined = (batch.to(device).requires_grad_() for batch in batches)
    loss(twin(joined), joined).backward()
    before = collectives_so_far()
    loss(call(x), x).backward()
    assert_close(x.grad, joined.grad.split(SIZES)[rank])
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    return collectives_so_far() - before


def in_checkpoints(rank, compiler, device="cpu"):
    compile = functools.partial(torch.compile, backend=compiler, fullgraph=True)

    def outside(model):
        return functools.partial(checkpoint, compile(model), use_reentrant=False)

    def inside(model):
        return compile(lambda x: checkpoint(model, x, use_reentrant=False))

    def reentrant(model, first_is_compiled, again_is_compiled):
        calls = iter(compile(model) if c else model for c in (first_is_compiled, again_is_compiled))
        return functools.partial(checkpoint, lambda x: next(calls)(x), use_reentrant=True)

    wraps = [compile, outside, inside]
    for first, again in list(itertools.product([False, True], repeat=2))[1:]:
        wraps.append(functools.partial(reentrant, first_is_compiled=first, again_is_compiled=again))
    wraps = wraps if rank else [lambda model: model] * len(wraps)
    return [step_as_one_process(rank, wrap, device=device) for wrap in wraps]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_one_rank_may_compile_and_checkpoint_alone(compiler):
    assert run_ranks(2, in_checkpoints, compiler, group_timeout=300) == [[4] * 6] * 2


def under_a_penalty(rank):
    def penalty(y, x):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()

    compile = functools.partial(torch.compile, backend="eager", fullgraph=True)
    wraps = [compile, compile if rank else lambda model: model]
    return [step_as_one_process(rank, wrap, penalty) for wrap in wraps]


def test_the_eager_backend_is_exact_under_a_penalty():
    assert run_ranks(2, under_a_penalty) == [[8, 8]] * 2


def out_of_step(rank, compiler):
    model = ddpnorm.convert(heads(), sync=True)
    compiled = nn.ModuleDict(
        {name: torch.compile(model[name], backend=compiler, fullgraph=True) for name in model}
    )
    x, before = shard(rank).requires_grad_(), snapshot(model)
    with pytest.raises(RuntimeError, match="out of step in a synchronized"):
        compiled[("left", "right")[rank]](x)
    assert_identical(model.state_dict(), before)
    for scenario in OUT_OF_STEP:
        if scenario is not backwards_of_different_penalties:  # AOTAutograd refuses any penalty
            with pytest.raises(RuntimeError, match="in the same order"):
                scenario(compiled, x, rank)
            with pytest.raises(RuntimeError, match="in the same order"):
                scenario(compiled if rank else model, x, rank)
    for is_tracking in (True, False):
        model["left"].track_running_stats = is_tracking
        outputs = [compiled["left"](x) for _ in range(2)]  # on the same data
        with pytest.raises(RuntimeError, match="in the same order"):
            outputs[rank].square().sum().backward()
    outputs = []
    for _ in range(2):  # from the same state too
        with ddpnorm.fork_state(model):
            outputs.append(compiled["right"](x))
    with pytest.raises(RuntimeError, match="in the same order"):
        outputs[rank].square().sum().backward()
    assert x.grad is None


@COMPILERS
def test_ranks_that_are_out_of_step_raise(compiler):
    run_ranks(2, out_of_step, compiler, group_timeout=300)


def after_only_an_import_change(rank):
    options = {"backend": "aot_eager", "fullgraph": True}
    whole, in_blocks, alone = (Either().double() for _ in range(3))
    for block in in_blocks.blocks:
        block.compile(**options)
    for model in (torch.compile(whole, **options), in_blocks):
        with pytest.raises(RuntimeError, match="out of step in a synchronized"):
            model(shard(rank), rank)
        model(shard(rank), 0)
        torch.compiler.reset()
    with pytest.raises(RuntimeError, match="in the same order"):
        (torch.compile(alone, **options) if rank else alone)(shard(rank), rank)


def test_layers_that_nothing_has_converted_raise_in_their_first_call():
    run_ranks(2, after_only_an_import_change)


def out_of_step_on_two_threads(rank):
    torch.set_num_threads(2)
    blocks = [nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), nn.BatchNorm2d(64)) for _ in range(2)]
    ddpnorm.convert(nn.ModuleList(blocks), sync=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="out of step"):
        torch.compile(blocks[rank])(torch.randn(16, 64, 32, 32))


def test_the_error_survives_inductors_threads():
    run_ranks(2, out_of_step_on_two_threads, group_timeout=300)


def one_graph(rank):
    blocks = nn.ModuleList(nn.Sequential(nn.BatchNorm1d(WIDTH)) for _ in range(3))
    ddpnorm.convert(blocks, sync=True).double()
    call = torch.compile(lambda block, x: block(x), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for block in blocks:
            call(block, shard(rank))


def test_layers_with_different_identities_share_a_graph():
    run_ranks(2, one_graph)


def test_the_identity_follows_its_layer_and_keeps_its_value():
    with torch.device("meta"):
        layer = ddpnorm.convert(nn.BatchNorm1d(WIDTH), sync=True)
    number = layer._identity[0]
    for change in (
        lambda m: m.to_empty(device="cpu"),
        nn.Module.half,
        lambda m: m.type(torch.half),
    ):
        assert change(layer)._layer_number.item() == number
    assert len(layer.state_dict()) == 5 and len(list(layer.buffers())) == 3
